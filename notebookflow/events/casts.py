"""One Arrow column, without nulls, to the stored form of one field: just what pydantic would give, or `Doubt`.

The kernels take the plain spellings only. They never have to explain a refusal, because the per-row validator does.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic_core import SchemaValidator

from notebookflow.events import kernels as pc
from notebookflow.events.scalars import TEXT, Column, Moment, Notes
from notebookflow.events.tagged import zone_label, zone_of

# Field metadata, for what an Arrow type cannot say.
ZONE = b"notebookflow.zone"  # The label of a timestamp column's zone.
DECIMALS = b"notebookflow.decimals"  # This text column stands for Decimal objects.

MICROS = 1_000_000
_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
_DAY_SECONDS = 86_400
_DAYS = range(-719_160, 2_932_895)  # Python's years 1 to 9999, less a margin for any UTC offset.
_ZONE_SPANS_SECONDS = (_DAY_SECONDS, 900, 1)
_DATE = r"\d{4}-\d\d-\d\d"
_TIME = r"[T ]([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d{1,6})?)?"
_TRUE, _FALSE = ["true", "t", "yes", "y", "on", "1"], ["false", "f", "no", "n", "off", "0"]
_BOUNDS = {"ge", "gt", "le", "lt"}
_LENGTHS = {"min_length", "max_length"}
_OTHER_CHECKS = {"allow_inf_nan", "multiple_of", "pattern", "max_digits", "decimal_places", "tz_constraint"}
_CHOSEN = ("literal", "enum", "uuid")  # Pydantic converts each distinct value.
_NO_RULE = {"type", "metadata", "ref", "serialization", "strict", "microseconds_precision"}
_KINDS: dict[str, tuple[Callable[[pa.DataType], bool], ...]] = {
    "str": (pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view),
    "int": (pa.types.is_integer,),
    "float": (pa.types.is_floating,),
    "bool": (pa.types.is_boolean,),
    "datetime": (pa.types.is_timestamp,),
    "date": (pa.types.is_date32,),
    "decimal": (pa.types.is_decimal,),
    "timedelta": (pa.types.is_duration,),
    "bytes": (pa.types.is_binary, pa.types.is_large_binary),
}


class Doubt(Exception):
    """Kernels cannot tell what the validator would make of these rows."""


class Given(NamedTuple):
    array: pa.Array
    kind: str  # Pydantic's name for the type of its values.
    zone: dt.tzinfo | None


def require(condition: object) -> None:
    if not condition:
        raise Doubt


def zone_in(field: pa.Field) -> dt.tzinfo | None:
    """The zone of a timestamp column. Arrow's "UTC" is `datetime.UTC`, as in pandas."""
    name = getattr(field.type, "tz", None)
    if name is None:
        return None
    is_fixed = name == "UTC" or name[0] in "+-"
    offset = dt.datetime.strptime(name, "%z").utcoffset() if name[0] in "+-" else None
    label = (field.metadata or {}).get(ZONE, b"").decode() or ("(fixed)" if is_fixed else name)
    return zone_of(label, int(offset.total_seconds()) if offset else 0)


class Cast:
    """For a node of a pydantic core schema, and the column that stores its values."""

    def __init__(self, node: Mapping[str, Any], column: Column, strict: bool) -> None:
        self._kind = node["type"]
        self._column = column
        self._strict = node.get("strict", strict)
        self._rules = node.keys() - _NO_RULE
        self._validate = SchemaValidator({"type": "list", "items_schema": node}, {"strict": strict}).validate_python

    def __call__(self, array: pa.Array, field: pa.Field) -> pa.Array:
        kind = next((name for name, tests in _KINDS.items() if any(test(array.type) for test in tests)), "")
        if kind == "str":
            array = array.cast(TEXT)
            array.validate(full=True)
        given = Given(array, "decimal" if DECIMALS in (field.metadata or {}) else kind, zone_in(field))
        if self._kind in _CHOSEN:
            require(given.kind in ("str", "int", "bool"))
            coded = array.dictionary_encode()
            return self._column.encode(self._validate(coded.dictionary.to_pylist()), Notes()).take(coded.indices)
        require(given.kind == self._kind or not self._strict)
        stored = _CASTS[self._kind](given)
        if self._rules:
            self._validate(self._column.decode(self._witnesses(stored)))
        return stored

    def _witnesses(self, stored: pa.Array) -> pa.Array:
        """A few values that keep the field's constraints only if all do. Pydantic judges them."""
        if self._kind == "datetime":
            require(self._rules <= {"tz_constraint"})
            return stored[:1]  # A cast gives all aware or all naive.
        if self._rules <= _LENGTHS:
            measure = pc.utf8_length(stored) if self._kind == "str" else pc.binary_length(stored)
        elif self._rules <= _BOUNDS | {"allow_inf_nan"}:
            measure = stored.cast(pa.float64()) if self._kind == "decimal" else stored
        else:
            return stored.unique()
        values = measure.to_numpy(zero_copy_only=False)
        if self._kind == "decimal":  # Several may round to the same float.
            return stored.filter((values == values.min()) | (values == values.max())).unique()
        require(self._kind != "float" or not np.isnan(values).any())
        return stored.take([values.argmin(), values.argmax()])


def is_castable(node: Mapping[str, Any]) -> bool:
    """Whether a value is only ever checked and converted: never rewritten, and never shown to the user's code."""
    if node["type"] in _CHOSEN:
        return "missing" not in node
    return node["type"] in _CASTS and node.keys() <= _NO_RULE | _BOUNDS | _LENGTHS | _OTHER_CHECKS


def _all_match(text: pa.Array, pattern: str) -> bool:
    return bool(pc.match_substring_regex(text, f"^(?:{pattern})$").false_count == 0)


def _same(kind: str, stored: pa.DataType) -> Callable[[Given], pa.Array]:
    def cast(given: Given) -> pa.Array:
        require(given.kind == kind)
        return given.array.cast(stored)

    return cast


def _int(given: Given) -> pa.Array:
    array = given.array
    if given.kind == "str":
        require(pc.ascii_is_decimal(array).false_count == 0 or _all_match(array, r"-[1-9]\d*|\d+"))
        require(pc.max(pc.binary_length(array)).as_py() <= 20)
    elif given.kind == "float":
        array = array.cast(pa.float64())
        require((np.abs(array.to_numpy()) <= 2**53).all())
    else:
        require(given.kind == "int")
    return array.cast(pa.int64())


def _float(given: Given) -> pa.Array:
    is_text = given.kind == "str" and _all_match(given.array, r"-?\d{1,40}(\.\d{1,40})?([eE][-+]?\d\d?)?")
    require(is_text or given.kind in ("int", "float"))
    return given.array.cast(pa.float64())


def _bool(given: Given) -> pa.Array:
    if given.kind == "bool":
        return given.array
    require(given.kind in ("str", "int"))
    places = pc.index_in(pc.ascii_lower(given.array.cast(TEXT)), pa.array(_TRUE + _FALSE, TEXT))
    require(places.null_count == 0)
    return pc.less(places, len(_TRUE))


def _decimal(given: Given) -> pa.Array:
    require(given.kind in ("str", "int", "decimal"))
    text = given.array.cast(TEXT)
    # The spellings that `str(Decimal(text))` gives back. Below a millionth it turns to an exponent.
    require(_all_match(text, r"-?([1-9]\d*(\.\d+)?|0(\.0{0,5}[1-9]\d*|\.0{1,6}|E-([7-9]|[1-9]\d))?)"))
    return text


def _date(given: Given) -> pa.Array:
    require(given.kind != "str" or _all_match(given.array, _DATE))
    require(given.zone is None)
    days, rest = np.divmod(_micros(given), _DAY_SECONDS * MICROS)
    require(not rest.any())
    return pa.array(days.astype(np.int32), pa.date32())


def _micros(given: Given, zone: str | None = None) -> Any:
    require(given.kind in ("str", "date", "datetime"))
    if given.kind == "date":  # Arrow does not check this cast for overflow.
        _within_calendar(given.array.view(pa.int32()).to_numpy(), 1)
    micros = given.array.cast(pa.timestamp("us", zone)).view(pa.int64()).to_numpy()
    _within_calendar(micros, _DAY_SECONDS * MICROS)
    return micros


def _within_calendar(values: Any, per_day: int) -> None:
    require(int(values.min()) // per_day in _DAYS and int(values.max()) // per_day in _DAYS)


def _datetime(given: Given) -> pa.Array:
    count, label = len(given.array), None
    offsets, folds = pa.nulls(count, pa.int32()), np.zeros(count, np.bool_)
    if given.kind == "str" and not _all_match(given.array, f"{_DATE}({_TIME})?"):
        require(_all_match(given.array, rf"{_DATE}{_TIME}(Z|[-+]([01]\d|2[0-3]):[0-5]\d)"))
        micros, label = _micros(given, "UTC"), "(parsed)"
        walls = pc.replace_substring_regex(given.array, r"(Z|[-+]\d\d:\d\d)$", "")
        offsets = pa.array((_micros(given._replace(array=walls)) - micros) // MICROS, pa.int32())
    else:
        micros = _micros(given)
        if given.zone is not None:
            seconds, folds = zone_offsets(micros, given.zone)
            offsets, label = pa.array(seconds), zone_label(given.zone)
    children = [pa.array(micros, pa.timestamp("us")), offsets, pa.repeat(pa.scalar(label, TEXT), count), folds]
    return pa.StructArray.from_arrays(children, type=Moment.type)


def zone_offsets(micros: Any, zone: dt.tzinfo) -> tuple[Any, Any]:
    """The UTC offset in seconds, and the fold, of each instant. Python's own rules are asked once a day, not a row."""

    def state(second: int) -> tuple[int, int]:
        local = (_EPOCH + dt.timedelta(seconds=second)).astimezone(zone)
        return int((local.utcoffset() or dt.timedelta()).total_seconds()), local.fold

    if isinstance(zone, dt.timezone):
        return np.full(len(micros), state(0)[0], np.int32), np.zeros(len(micros), np.bool_)
    states, pending = np.empty((len(micros), 2), np.int32), np.arange(len(micros))
    for span in _ZONE_SPANS_SECONDS:
        coded = pa.array(micros[pending] // (span * MICROS)).dictionary_encode()
        ends = [(*state(each * span), *state(each * span + span - 1)) for each in coded.dictionary.to_pylist()]
        found = np.array(ends, np.int32).reshape(-1, 4)
        codes = coded.indices.to_numpy()
        states[pending] = found[codes, :2]
        pending = pending[(found[:, :2] != found[:, 2:]).any(axis=1)[codes]]
    return states[:, 0].copy(), states[:, 1].astype(np.bool_)


def _timedelta(given: Given) -> pa.Array:
    require(given.kind == "timedelta")
    stored = given.array.cast(pa.duration("us"))
    require(pc.min(stored.view(pa.int64())).as_py() > -(2**63))  # That one is numpy's NaT.
    return stored


_CASTS: dict[str, Callable[[Given], pa.Array]] = {
    "str": _same("str", TEXT),
    "bytes": _same("bytes", pa.large_binary()),
    "int": _int,
    "float": _float,
    "bool": _bool,
    "decimal": _decimal,
    "date": _date,
    "datetime": _datetime,
    "timedelta": _timedelta,
}
