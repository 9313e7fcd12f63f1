"""A stage as a pyarrow Table of ordinary types, for tools that know nothing of the codec.

A value that no Arrow type holds becomes text, never a rounded number. Datetimes of several zones become UTC.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Sequence
from decimal import Decimal

import pyarrow as pa

from notebookflow.archive.reading.envelope import envelope_fields, file_sources, place_fields
from notebookflow.archive.reading.fields import ENVELOPE, Field, fields_of, object_field, required, stored_field
from notebookflow.archive.reading.reader import Selection, StageReader, unknown
from notebookflow.archive.storage.filenames import PLACE
from notebookflow.events import kernels as pc
from notebookflow.events import tagged
from notebookflow.events.codec import Indices
from notebookflow.events.columns import EXTRA, TYPE
from notebookflow.events.scalars import TEXT
from notebookflow.events.schema import COLLECTIONS, Schema

SEQ = "seq"
DECIMAL_DIGITS_MAX = 38

_NUMBER = r"^-?(?P<whole>\d+)\.?(?P<fraction>\d*)(?:[eE]\+?(?P<power>-?\d+))?$"


def stage_fields(
    reader: StageReader, envelope: bool, columns: Sequence[str] | None, rows: Selection
) -> tuple[Indices, dict[str, Field]]:
    """The seqs and columns that a user asks for. An envelope column can also be asked for by name."""
    selected = reader.select(rows)
    fields = fields_of(selected.events)
    names = list(fields) if columns is None else [columns] if isinstance(columns, str) else list(columns)
    if envelope:
        names += ENVELOPE + (PLACE if file_sources(reader.history) else ())
    if any(name in PLACE and name not in fields for name in names):
        fields |= reader.derive(place_fields, selected)
    if any(name in ENVELOPE and name not in fields for name in names):
        fields |= reader.derive(envelope_fields, selected)
    if absent := [name for name in names if name not in fields]:
        known = fields_of(reader.select(None).events if reader.has_extra else selected.events)
        for name in absent:
            if name not in known:
                raise unknown(f"Stage {reader.name!r}", "column", name, known)
            fields[name] = object_field([None] * len(selected.seqs))  # An extra field that only other rows have.
    return selected.seqs, {name: fields[name] for name in names}


def stage_table(
    reader: StageReader, envelope: bool = False, columns: Sequence[str] | None = None, rows: Selection = None
) -> pa.Table:
    """The columns of the stage's frame, after `seq` (`_seq`, if the event has a field of that name)."""
    seqs, fields = stage_fields(reader, envelope, columns, rows)
    index = f"_{SEQ}" if SEQ in fields else SEQ
    return pa.table({index: seqs} | {name: plain_array(field) for name, field in fields.items()})


def plain_array(field: Field) -> pa.Array:
    if field.array is not None:
        return _plain(field.schema, field.array)
    values = field.values()
    if set(map(type, values)) - {type(None)} in ({int}, {Decimal}):
        return _decimals(pa.array([None if value is None else str(value) for value in values], TEXT))
    return pa.array([None if value is None else tagged.dumps(value, None) for value in values], TEXT)


def _plain(schema: Schema, array: pa.Array) -> pa.Array:
    schema = required(schema)
    match schema["type"]:
        case "datetime":
            return _timestamps(stored_field(schema, array))
        case "text" if schema["class"] == "Decimal":
            return _decimals(array)
        case "record":
            children = {name: _plain(field, _child(array, name)) for name, field in schema["fields"].items()}
            return _struct(children | ({EXTRA: _child(array, EXTRA)} if schema.get("extra") else {}), array)
        case "union":
            options = {option["class"]: _plain(option, _child(array, option["class"])) for option in schema["options"]}
            return _struct({TYPE: _child(array, TYPE)} | options, array)
        case "dict":
            pair = {"type": "record", "fields": {"key": schema["key"], "value": schema["of"]}}
            return _plain({"type": "list", "of": pair}, array)
        case kind if kind in COLLECTIONS:
            offsets = pa.array([0, *array.value_lengths().fill_null(0).to_numpy().cumsum()], pa.int32())
            return pa.ListArray.from_arrays(offsets, _plain(schema["of"], array.flatten()), mask=array.is_null())
    return array


def _child(array: pa.Array, name: str) -> pa.Array:
    """One child of a struct, null wherever the struct is."""
    return array.flatten()[array.type.get_field_index(name)]


def _struct(children: dict[str, pa.Array], like: pa.Array) -> pa.Array:
    if not children:  # Parquet has no struct without fields.
        return pa.array(["{}"] * len(like), TEXT, mask=like.is_null())
    return pa.StructArray.from_arrays(list(children.values()), list(children), mask=like.is_null())


def _decimals(texts: pa.Array) -> pa.Array:
    """Numbers as `str` writes them, as decimals if all are finite and one scale holds them."""
    parts = pc.extract_regex(texts.drop_null(), _NUMBER)
    if parts.null_count:
        return texts
    whole, fraction, power = parts.flatten()
    powers = pc.utf8_lpad(power, 1, "0").cast(pa.int64()).to_numpy()
    exponents = powers - pc.binary_length(fraction).to_numpy()
    digits = pc.binary_length(
        pc.ascii_ltrim(pc.binary_join_element_wise(whole, fraction, pa.scalar("", TEXT)), "0")
    ).to_numpy()
    scale = -int(exponents.min(initial=0))
    if int((digits.clip(min=1) + exponents).max(initial=0)) + scale > DECIMAL_DIGITS_MAX:
        return texts
    return texts.cast(pa.decimal128(DECIMAL_DIGITS_MAX, scale))


def zones_of(field: Field) -> set[dt.tzinfo | None]:
    """The zones in a column of datetimes, with None for naive ones."""
    assert field.array is not None
    if field.schema.get("utc"):
        return {dt.UTC}
    present = field.array.drop_null()
    zones: set[dt.tzinfo | None] = set()
    for label in present.field("zone").unique().to_pylist():
        if label is None or not label.startswith("("):
            zones.add(label and tagged.zone_of(label, 0))
        else:
            offsets = present.field("offset").filter(pc.equal(present.field("zone"), label)).unique().to_pylist()
            zones.update(tagged.zone_of(label.replace("(parsed)", "(fixed)"), offset) for offset in offsets)
    return zones or {None}


def instants(field: Field) -> pa.Array:
    """A column of datetimes without their zones: UTC, or the wall time if naive."""
    return _child(field.array, "at")


def _timestamps(field: Field) -> pa.Array:
    zones = zones_of(field)
    if zones == {None}:
        return instants(field)
    if None in zones:
        return pa.array([value and value.isoformat() for value in field.values()], TEXT)
    return instants(field).cast(pa.timestamp("us", getattr(zones.pop(), "key", "UTC") if len(zones) == 1 else "UTC"))
