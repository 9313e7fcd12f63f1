"""A batch of events as named columns: several types flattened, extra fields spread out, bookkeeping left out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from notebookflow.archive.storage.filenames import PLACE
from notebookflow.events.codec import Events
from notebookflow.events.columns import BIG, EXTRA, TYPE, Event, column_for, spread
from notebookflow.events.scalars import TEXT, Notes
from notebookflow.events.schema import SCALARS, Schema
from notebookflow.events.tagged import Unstorable

ENVELOPE = ("_origin", "_parent", "_parent_stage", TYPE, "_time", "_replayed", "_actor", "_intent", "_metadata")


class Field(NamedTuple):
    """`values()` is always exact. `array` is the stored form of `schema`, or None if no one Arrow type is exact."""

    schema: Schema
    array: pa.Array | None
    nullable: bool
    values: Callable[[], list[Any]]


def required(schema: Schema) -> Schema:
    """A schema less its `| None`, and a literal or an enum as the type of its values."""
    return required(schema["of"]) if schema["type"] in ("optional", "literal", "enum") else schema


def stored_field(schema: Schema, array: pa.Array, nullable: bool = False) -> Field:
    column = column_for({"type": "optional", "of": required(schema)}, {})
    return Field(required(schema), array, nullable or schema["type"] == "optional", partial(column.decode, array))


def loose_field(values: list[Any]) -> Field:
    """A column that no annotation describes. It is typed if all its values are of one plain type."""
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) == 1 and (kind := kinds.pop()) in SCALARS.values():
        schema, notes = {"type": "optional", "of": {"type": kind.__name__}}, Notes()
        try:
            array = column_for(schema, {}).encode(values, notes)
        except Unstorable:
            return object_field(values)
        if not notes.overflowed:
            return stored_field(schema, array)
    return object_field(values)


def object_field(values: list[Any]) -> Field:
    return Field({"type": "any"}, None, True, lambda: values)


def type_field(events: Events) -> Field:
    """The event type of each row."""
    if events.codec.only:
        (name,) = events.codec.events
        return stored_field({"type": "str"}, pa.repeat(pa.scalar(name, TEXT), len(events)))
    return stored_field({"type": "str"}, events.array.field(TYPE))


def fields_of(events: Events) -> dict[str, Field]:
    """In the model's order. Several types give `_type` and then every field, null in the rows of types without it."""
    codec = events.codec
    if codec.only:
        return _event_fields(codec.only, events.array)
    parts: dict[str, list[tuple[Any, Field]]] = {}
    for event_type, event in codec.events.items():
        child = events.array.field(event_type)
        present = child.is_valid().to_numpy(zero_copy_only=False)
        for name, field in _event_fields(event, child.drop_null()).items():
            parts.setdefault(name, []).append((present, field))
    merged = {name: _merge(shares, len(shares) < len(codec.events)) for name, shares in parts.items()}
    return {TYPE: type_field(events)} | merged if codec.events else {}


def _event_fields(event: Event, array: pa.Array) -> dict[str, Field]:
    big: set[str] = set()
    if BIG in array.type.names:
        big = big.union(*event.untyped.decode(array.field(BIG).drop_null()))
    fields = {
        name: object_field(event.values(array, name)) if name in big else stored_field(schema, array.field(name))
        for name, schema in event.schema["fields"].items()
    }
    if event.schema.get("extra"):
        extras = [extra or {} for extra in event.untyped.decode(array.field(EXTRA))]
        for name in dict.fromkeys(name for extra in extras for name in extra):
            label = f"extra.{name}" if name in ENVELOPE + PLACE or name in fields else name
            fields[label] = loose_field([extra.get(name) for extra in extras])
    return fields


def _merge(shares: Sequence[tuple[Any, Field]], has_gaps: bool) -> Field:
    """One column from each type's share of it, given with the mask of that type's rows."""
    masks, fields = zip(*shares, strict=True)
    places = np.concatenate([np.flatnonzero(mask) for mask in masks])
    if all(field.array is not None and field.schema == fields[0].schema for field in fields):
        ordered = pa.concat_arrays([field.array for field in fields]).take(np.argsort(places, kind="stable"))
        nullable = has_gaps or any(field.nullable for field in fields)
        return stored_field(fields[0].schema, spread(ordered, np.any(masks, axis=0)), nullable)
    values: list[Any] = [None] * len(masks[0])
    for place, value in zip(places.tolist(), (value for field in fields for value in field.values()), strict=True):
        values[place] = value
    return object_field(values)
