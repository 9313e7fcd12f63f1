"""The codec of one journal: its event types, to a struct array and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from notebookflow.events.buffers import Indices as Indices
from notebookflow.events.buffers import positions
from notebookflow.events.columns import Event, Variant
from notebookflow.events.copiers import copier_for, detacher_for
from notebookflow.events.records import per_class
from notebookflow.events.scalars import Notes
from notebookflow.events.schema import Schema, describe, event_type, is_definition_of, shape
from notebookflow.events.tagged import Classes, Unstorable


class Codec:
    """One event type is stored as its fields; several as `_type` and a struct for each."""

    def __init__(self, schemas: Sequence[Schema], classes: Sequence[Classes] | None = None) -> None:
        self.schemas = list(schemas)
        bound = zip(schemas, classes or [{}] * len(schemas), strict=True)
        self.events = {schema["event_type"]: Event(schema, known) for schema, known in bound}
        self.only = next(iter(self.events.values())) if len(self.events) == 1 else None
        self._root = self.only or Variant(self.events)
        self.type: pa.DataType = self._root.type
        self.names: list[str] = self.type.names
        self.shapes = [(name, shape(event.schema)) for name, event in self.events.items()]
        self.mutable = self._root.mutable
        self.copy_one = copier_for(self._root)
        fields = ({name for name, part in event.fields.items() if not part.mutable} for event in self.events.values())
        self.immutable_fields = frozenset.intersection(*map(frozenset, fields)) if schemas else frozenset()
        self.detach = detacher_for(self._root)
        self.nested = any(event.nested for event in self.events.values())

    def encode(self, objects: list[Any]) -> Events:
        """Raises `Unstorable` unless a journal would give every object back exactly."""
        notes = Notes()
        columns = self._root.children(objects, notes)
        array = pa.Array.from_buffers(self.type, len(objects), [None], children=columns)
        return Events(self, array, None if notes.converted else objects, columns)

    def decode(self, array: pa.Array) -> list[Any]:
        return self._root.decode(array)

    def refusals(self, objects: list[Any], first: int = 0) -> dict[int, Unstorable]:
        """By position, why each object that cannot be stored cannot be."""
        try:
            self._root.encode(objects, Notes())
        except Unstorable as error:
            if len(objects) == 1:
                return {first: error}
            half = len(objects) // 2
            return self.refusals(objects[:half], first) | self.refusals(objects[half:], first + half)
        return {}

    def copy(self, objects: list[Any]) -> list[Any]:
        """Copies of objects that this codec has encoded, sharing nothing that can change."""
        if not self.mutable:
            return objects.copy()
        if self.only and self.only.access and not self.nested:
            return self.only.access.copy_all(objects)
        return list(map(self.copy_one, objects))


@per_class
def codec_for(*classes: type) -> Codec:
    described = [describe(cls) for cls in classes]
    first: dict[str, type] = {}
    for cls in classes:
        other = first.setdefault(event_type(cls), cls)
        if other.__name__ != cls.__name__ or not is_definition_of(cls, other):
            raise Unstorable(f"type {event_type(cls)!r} names both {other.__name__} and a different {cls.__name__}")
    return Codec([schema for schema, _ in described], [known for _, known in described])


class Events:
    """A batch. The array is the truth; `objects` are the same events where building them again can be saved."""

    __slots__ = ("_columns", "array", "codec", "objects")

    def __init__(
        self, codec: Codec, array: pa.Array, objects: list[Any] | None = None, columns: list[pa.Array] | None = None
    ) -> None:
        self.codec = codec
        self.array = array
        self.objects = objects
        self._columns = columns

    def __len__(self) -> int:
        return len(self.array)

    def columns(self) -> list[pa.Array]:
        """The children of the array."""
        return self._columns or self.array.flatten()

    def with_objects(self, objects: list[Any] | None) -> Events:
        """The same rows, for another consumer."""
        return Events(self.codec, self.array, objects, self._columns)

    def decode(self) -> list[Any]:
        """New objects, as a journal would give them."""
        return self.codec.decode(self.array)

    def slice(self, start: int, stop: int) -> Events:
        if start == 0 and stop >= len(self.array):
            return self
        return Events(self.codec, self.array[start:stop], self.objects and self.objects[start:stop])

    def take(self, indices: Indices) -> Events:
        objects = self.objects and list(map(self.objects.__getitem__, indices.tolist()))
        return Events(self.codec, self.array.take(positions(indices)), objects)

    def select(self, event_types: Sequence[str]) -> Indices:
        """The positions of the events of these types, in a batch of several types."""
        present = [self.array.field(name).is_valid().to_numpy(zero_copy_only=False) for name in event_types]
        return np.flatnonzero(np.any(present, axis=0))

    def recast(self, codec: Codec) -> Events:
        """The same events for a codec that has all of their types, perhaps among others or as other classes."""
        if codec is self.codec:
            return self
        mine = self.codec.events
        same_classes = all(event.cls is mine[name].cls for name, event in codec.events.items() if name in mine)
        return Events(codec, self._relaid(codec), self.objects if same_classes else None)

    def _relaid(self, codec: Codec) -> pa.Array:
        if list(codec.events) == list(self.codec.events):
            return self.array
        count = len(self.array)
        if self.codec.only:
            (name,) = self.codec.events
            names, children = pa.repeat(pa.scalar(name, codec.type[0].type), count), {name: self.array}
        else:
            names, children = self.array.field(0), {name: self.array.field(name) for name in self.codec.events}
        arrays = [children.get(name, pa.nulls(count, event.type)) for name, event in codec.events.items()]
        return arrays[0] if codec.only else pa.StructArray.from_arrays([names, *arrays], type=codec.type)


def concat(batches: Sequence[Events]) -> Events:
    """Batches of one codec, end to end."""
    if len(batches) == 1:
        return batches[0]
    objects = None
    if all(batch.objects is not None for batch in batches):
        objects = [each for batch in batches for each in batch.objects or ()]
    return Events(batches[0].codec, pa.concat_arrays([batch.array for batch in batches]), objects)
