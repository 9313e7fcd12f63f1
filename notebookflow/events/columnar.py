"""An Arrow table as events, with no Python object for a row.

A table means what its rows mean to the per-row validator. Kernels take it only where they are sure to give the same;
a model that runs any code, and rows with a doubtful value, go through that validator, which also words every error.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from notebookflow.errors import Problem
from notebookflow.events.casts import Cast, Doubt, is_castable, require, zone_in
from notebookflow.events.codec import Events, codec_for
from notebookflow.events.columns import BIG, Optional, spread
from notebookflow.events.records import per_class, to_dicts
from notebookflow.events.scalars import TEXT, Column, Notes
from notebookflow.events.tagged import Unstorable
from notebookflow.events.validation import Validator

OBJECT_ROWS_MAX = 4096  # Rows that are Python objects at one time.
COLUMNAR_ROWS_MAX = 1 << 17  # Rows that stay in Arrow.
# Settings that kernels follow, or that do not bear on validation.
_KNOWN_CONFIG = {
    *("title", "strict", "extra_fields_behavior", "validate_by_name", "validate_by_alias", "populate_by_name"),
    *("from_attributes", "revalidate_instances", "loc_by_alias", "hide_input_in_errors", "cache_strings"),
    *("serialize_by_alias", "ser_json_timedelta", "ser_json_bytes", "ser_json_inf_nan", "ser_json_temporal"),
}

Run = tuple[Events, Sequence[Problem], Any]  # Valid events; then what is wrong with the next row, and that row.


class _Field(NamedTuple):
    names: list[str]  # The columns that may give it, in order of preference.
    column: Column
    cast: Cast | None
    nullable: bool
    default: pa.Array | None  # One stored value.


class Plan:
    """How kernels make events of one class. Building it raises `Doubt` if they cannot."""

    def __init__(self, cls: type) -> None:
        self.codec = codec_for(cls)
        assert self.codec.only is not None
        self._event = self.codec.only
        root: Any = TypeAdapter(cls).core_schema
        self._definitions = {each["ref"]: each for each in root.get("definitions", ())}
        node = self._resolved(root["schema"] if root["type"] == "definitions" else root)
        require(node["type"] in ("model", "dataclass") and not self._event.schema.get("extra"))
        require(not any(node.get(key) for key in ("custom_init", "post_init", "root_model")))
        self._config, body = node.get("config", {}), node["schema"]
        require(self._config.keys() <= _KNOWN_CONFIG and body["type"] in ("model-fields", "dataclass-args"))
        fields = body["fields"]
        if node["type"] == "dataclass":
            require(not self._config.get("strict") and all(each.get("init", True) for each in fields))
            require(self._config.get("extra_fields_behavior") != "allow")
            fields = {each["name"]: each for each in fields}
        require(fields and fields.keys() == self._event.fields.keys())
        self.ignores_others = self._config.get("extra_fields_behavior") != "forbid"
        self.fields = {name: self._field(name, fields[name]) for name in self._event.fields}
        self.names = {name for field in self.fields.values() for name in field.names}

    def _resolved(self, node: Any) -> Any:
        return self._definitions[node["schema_ref"]] if node["type"] == "definition-ref" else node

    def _field(self, name: str, field: Mapping[str, Any]) -> _Field:
        node, column, default = field["schema"], self._event.fields[name], None
        if node["type"] == "default":
            require(not node.get("validate_default") and node.get("on_error", "raise") == "raise")
            default, node = _stored_default(node, column), node["schema"]
        node = self._resolved(node)
        if nullable := node["type"] == "nullable":
            node = self._resolved(node["schema"])
        inner = column.inner if isinstance(column, Optional) else column
        is_typed = not inner.mutable and nullable == isinstance(column, Optional)
        cast = Cast(node, inner, self._config.get("strict", False)) if is_typed and is_castable(node) else None
        return _Field(self._names(name, field.get("validation_alias")), column, cast, bool(nullable and cast), default)

    def _names(self, name: str, alias: Any) -> list[str]:
        if alias is None or self._config.get("validate_by_alias") is False:
            return [name]
        require(isinstance(alias, str))
        return [alias, name] if self._config.get("validate_by_name") else [alias]

    def events(self, table: pa.Table, null_is_unset: Collection[str]) -> Events:
        count, present = table.num_rows, table.column_names
        require(count and len(set(present)) == len(present))
        children, unset, used = [], {}, set()
        for name, field in self.fields.items():
            sources = [each for each in field.names if each in present]
            require(len(sources) <= 1)
            used.update(sources)
            if sources:
                child, unset[name] = _child(field, table, sources[0], sources[0] in null_is_unset)
            else:
                child, unset[name] = _default(field).take(np.zeros(count, np.int32)), np.ones(count, np.bool_)
            children.append(child)
        require(self.ignores_others or len(used) == len(present))
        if self._event.defaults:
            children.append(self._event.unset(np.array([unset[name] for name in self._event.defaults])))
        if BIG in self.codec.type.names:
            children.append(pa.nulls(count, TEXT))
        return Events(self.codec, pa.StructArray.from_arrays(children, type=self.codec.type))


def _stored_default(node: Mapping[str, Any], column: Column) -> pa.Array | None:
    """None for a factory, which runs for each row, and for a value that the column alone cannot hold."""
    notes = Notes()
    try:
        stored = column.encode([node["default"]], notes) if "default" in node else None
    except Unstorable:
        return None
    return None if notes.overflowed else stored


def _default(field: _Field) -> pa.Array:
    require(field.default is not None)
    return field.default


def _child(field: _Field, table: pa.Table, source: str, null_is_unset: bool) -> tuple[pa.Array, Any]:
    """A field's stored values, and the mask of the rows that leave it unset."""
    array, described = _plain_column(table, source)
    if field.cast is None:
        raise Doubt
    unset = np.zeros(len(array), np.bool_)
    if not array.null_count:
        return field.cast(array, described), unset
    require(null_is_unset or field.nullable)
    given = array.is_valid().to_numpy(zero_copy_only=False)
    values = field.cast(array.drop_null(), described) if given.any() else pa.nulls(0, field.column.type)
    if not null_is_unset:
        return spread(values, given), unset
    return pa.concat_arrays([_default(field), values]).take(np.cumsum(given) * given), ~given


def _plain_column(table: pa.Table, name: str | int) -> tuple[pa.Array, pa.Field]:
    column, field = table.column(name), table.field(name)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_string(column.type) or pa.types.is_string_view(column.type):
        column = column.cast(TEXT)
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks(), field.with_type(column.type)


@per_class
def plan_for(cls: type) -> Plan | None:
    try:
        return Plan(cls)
    except Doubt:
        return None


def table_events(cls: type, table: pa.Table, null_is_unset: Collection[str] = ()) -> Events | None:
    """Every row as an event, or None if that is for the per-row validator to decide.

    A null is None, except in the columns named by `null_is_unset`, where it is a value left out.
    """
    plan = plan_for(cls)
    try:
        return plan.events(table, null_is_unset) if plan else None
    except (Doubt, ValidationError, Unstorable, pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def table_rows(table: pa.Table, null_is_unset: Collection[str] = ()) -> list[dict[str, Any]]:
    """The rows as Python values, ready to validate."""
    columns = {name: _values(*_plain_column(table, place)) for place, name in enumerate(table.column_names)}
    rows = to_dicts(columns, table.num_rows)
    for name in columns.keys() & set(null_is_unset):
        for row in rows:
            if row[name] is None:
                del row[name]
    return rows


class _Unreadable:
    """In place of a value that Python has no type for. No field accepts it."""

    def __repr__(self) -> str:
        return "<out of range or malformed>"


def _values(array: pa.Array, field: pa.Field) -> list[Any]:
    zone = zone_in(field)
    try:
        if zone is None:
            values: list[Any] = array.to_pylist(maps_as_pydicts="strict" if array.type.num_fields else None)
            return values
        instants = array.cast(pa.timestamp(array.type.unit)).to_pylist()
        return [each and each.replace(tzinfo=dt.UTC).astimezone(zone) for each in instants]
    except (OverflowError, ValueError, KeyError):
        if len(array) == 1:
            return [_Unreadable()]
        half = len(array) // 2
        return _values(array[:half], field) + _values(array[half:], field)


def table_runs(
    validator: Validator,
    table: pa.Table,
    null_is_unset: Collection[str] = (),
    limit: Callable[[], int] = lambda: OBJECT_ROWS_MAX,
) -> Iterator[Run]:
    """The table as runs of valid events, each with the invalid row that ended it, if one did."""
    return runs(
        validator,
        table.num_rows,
        lambda start, stop: table_events(validator.cls, table[start:stop], null_is_unset),
        lambda start, stop: table_rows(table[start:stop], null_is_unset),
        limit,
    )


def runs(
    validator: Validator,
    count: int,
    by_kernels: Callable[[int, int], Events | None],
    as_rows: Callable[[int, int], Sequence[Any]],
    limit: Callable[[], int],
) -> Iterator[Run]:
    """All at once if kernels can. Otherwise in parts, so that a doubtful row slows only its neighbours."""
    if whole := by_kernels(0, count):
        yield whole, (), None
        return
    for start in range(0, count, OBJECT_ROWS_MAX):
        stop = min(start + OBJECT_ROWS_MAX, count)
        if count > OBJECT_ROWS_MAX and (part := by_kernels(start, stop)):
            yield part, (), None
        else:
            yield from row_runs(validator, as_rows(start, stop), limit)


def row_runs(validator: Validator, rows: Sequence[Any], limit: Callable[[], int]) -> Iterator[Run]:
    """Rows through the per-row validator, at most `limit()` at a time."""
    start, size = 0, OBJECT_ROWS_MAX
    while start < len(rows):
        events, problems = validator.prefix(rows[start : start + min(limit(), size)])
        start += len(events) + bool(problems)
        # Rows after an invalid one are looked at again, so look less far ahead where there are many.
        size = min(2 * (len(events) + 1 if problems else size), OBJECT_ROWS_MAX)
        yield events, problems, rows[start - 1]
