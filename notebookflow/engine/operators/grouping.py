"""Batches as columns: their rows grouped by key, and new batches put together, with no object for each row."""

from __future__ import annotations

from collections.abc import Sequence
from math import nan
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from notebookflow.engine.batches import Inputs
from notebookflow.engine.operators.emission import Errors, extend
from notebookflow.events.codec import Codec, Events, Indices
from notebookflow.events.columns import BIG, EXTRA, UNSET, Event
from notebookflow.events.scalars import TEXT, Notes
from notebookflow.graph.keys import Key

Values: TypeAlias = pa.Array | list[Any]  # One field of some rows: as it is stored, or as Python values.


class Rows:
    """Events of one class."""

    def __init__(self, codec: Codec, array: pa.Array) -> None:
        assert codec.only is not None
        self.codec = codec
        self.record: Event = codec.only
        self.array = array

    @classmethod
    def of(cls, inputs: Inputs, codec: Codec) -> Rows:
        """The inputs as events of the codec's class. Those of a subclass lose the fields that it adds."""
        arrays, start, order = [], 0, inputs.order
        for part in inputs.parts:
            if part.codec.shapes == codec.shapes:
                arrays.append(part.array)
            elif order is None or ((order >= start) & (order < start + len(part))).any():
                return cls.from_objects(inputs.fresh(), codec)
            else:
                arrays.append(pa.nulls(len(part), codec.type))
            start += len(part)
        whole = arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)
        return cls(codec, whole if order is None else whole.take(order))

    @classmethod
    def from_objects(cls, events: list[Any], codec: Codec) -> Rows:
        assert codec.only is not None
        columns = {name: [getattr(event, name) for event in events] for name in codec.only.fields}
        if codec.only.schema.get("extra"):
            columns[EXTRA] = [getattr(event, "__pydantic_extra__", None) or {} for event in events]
        return cls(codec, codec.encode(build(codec, columns, len(events))).array)

    def __len__(self) -> int:
        return len(self.array)

    def take(self, indices: Indices) -> Rows:
        return Rows(self.codec, self.array.take(indices))

    def objects(self) -> list[Any]:
        return self.codec.decode(self.array)

    def is_wide(self, name: str) -> bool:
        """Whether the field may have integers past 64 bits, which its column lacks."""
        has_big = self.array.type.get_field_index(BIG) >= 0 and self.array.field(BIG).null_count < len(self)
        return has_big and "int64" in str(self.record.fields[name].type)

    def column(self, name: str) -> Values:
        return self.record.values(self.array, name) if self.is_wide(name) else self.array.field(name)


class Groups(NamedTuple):
    codes: Indices  # For each row, its place in `keys`.
    keys: list[Any]  # In the order of their first rows. Keys that are stored differently may still be equal.
    errors: Errors  # By place in `keys`, where the key function failed.


def group(rows: Rows, key: Key) -> Groups:
    """Only a key that is a function or a property needs the events as objects."""
    if key.handler or not set(key.fields) <= rows.record.fields.keys():
        keys: list[Any] = []
        errors: Errors = {}
        extend(keys, map(key.of, rows.objects()), errors, None)
        return Groups(np.arange(len(rows)), keys, errors)
    names = [*key.fields, *([BIG] if any(map(rows.is_wide, key.fields)) else [])]
    codes, firsts = distinct([rows.array.field(name) for name in names])
    sample = rows.array.take(firsts)
    columns = [rows.record.values(sample, name) for name in key.fields]
    return Groups(codes, list(zip(*columns, strict=True)) if key.is_tuple else columns[0], {})


def keys_of(events: Events, key: Key) -> list[Any]:
    """Each event's key, from its columns if the key is made of fields."""
    record = events.codec.only
    if record is None or key.handler or not set(key.fields) <= record.fields.keys():
        return list(map(key.of, events.decode()))
    columns = [record.values(events.array, name) for name in key.fields]
    return list(zip(*columns, strict=True)) if key.is_tuple else columns[0]


def with_one_nan(key: Any) -> Any:
    """A dict finds a NaN only by its identity."""
    if type(key) is tuple:
        return tuple(map(with_one_nan, key))
    return nan if type(key) is float and key != key else key


def distinct(arrays: Sequence[pa.Array]) -> tuple[Indices, Indices]:
    """A number for each row, the same for rows that are stored alike, and in order the first row with each."""
    codes, count = _codes(arrays)
    firsts = np.full(count, len(codes))
    np.minimum.at(firsts, codes, np.arange(len(codes)))
    return codes, firsts


def _codes(arrays: Sequence[pa.Array]) -> tuple[Indices, int]:
    if len(arrays) > 1:
        (codes, _), (others, count) = _codes(arrays[:1]), _codes(arrays[1:])
        return _codes([pa.array(codes * count + others)])
    (array,) = arrays
    if pa.types.is_struct(array.type):
        return _codes([array.is_valid(), *array.flatten()])
    if pa.types.is_nested(array.type):  # Arrow cannot hash lists.
        return np.arange(len(array)), len(array)
    encoded = array.dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy().astype(np.int64), len(encoded.dictionary)


def last_rows(codes: Indices, count: int) -> Indices:
    lasts = np.zeros(count, np.int64)
    np.maximum.at(lasts, codes, np.arange(len(codes)))
    return lasts


def take(values: Values, indices: Indices) -> Values:
    return list(map(values.__getitem__, indices.tolist())) if isinstance(values, list) else values.take(indices)


def stored(record: Event, name: str, values: Values) -> Values:
    """The values of a field as they are stored, unless an integer among them is too wide for that."""
    if not isinstance(values, list):
        return values
    notes = Notes()
    array = record.fields[name].encode(values, notes)
    return values if notes.overflowed else array


def build(codec: Codec, columns: dict[str, Values], count: int) -> list[Any]:
    """Events as objects, from their columns."""
    record = codec.only
    assert record is not None and record.access is not None
    lists = {
        name: values if isinstance(values, list) else record.fields.get(name, record.untyped).decode(values)
        for name, values in columns.items()
    }
    extra = lists.pop(EXTRA, None)
    return record.access.build(lists, count, None, extra)


def assemble(codec: Codec, columns: dict[str, Values], count: int) -> Events:
    """Events from their columns, with every field given."""
    assert codec.only is not None
    columns = {name: stored(codec.only, name, values) for name, values in columns.items()}
    if any(isinstance(values, list) for values in columns.values()):
        return codec.encode(build(codec, columns, count))
    if codec.only.defaults:
        columns[UNSET] = codec.only.unset(np.zeros((len(codec.only.defaults), count), np.bool_))
    children = [pa.nulls(count, TEXT) if field.name == BIG else columns[field.name] for field in codec.type]
    return Events(codec, pa.StructArray.from_arrays(children, type=codec.type))
