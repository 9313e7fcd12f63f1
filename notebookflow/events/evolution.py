"""Columns stored under one schema, as those of another. This works on arrays, so it needs none of the user's code."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from notebookflow.events import tagged
from notebookflow.events.columns import BIG, EXTRA, TYPE, UNSET, Event, Record, column_for, spread
from notebookflow.events.defaults import Incompatible, default_of
from notebookflow.events.scalars import TEXT, Notes, Untyped
from notebookflow.events.schema import COLLECTIONS, Schema, type_text
from notebookflow.events.tagged import Classes, Unstorable

Convert = Callable[[pa.Array], pa.Array]
Added = dict[str, dict[str, Any]]  # By earlier class and new field: its "schema", and its default's stored "value".


def same(old: Schema | list[Schema], new: Schema | list[Schema]) -> bool:
    """Unlike `==`, this minds the order of fields."""
    return json.dumps(old) == json.dumps(new)


def unchanged(array: pa.Array) -> pa.Array:
    return array


def where_present(convert: Convert, array: pa.Array) -> pa.Array:
    if not array.null_count:
        return convert(array)
    return spread(convert(array.drop_null()), array.is_valid().to_numpy(zero_copy_only=False))


def variant(options: Mapping[str, Convert], array: pa.Array) -> pa.Array:
    """Several records, each converted by its own function. One that `array` lacks has no rows."""
    children = [
        where_present(convert, array.field(name) if name in array.type.names else pa.nulls(len(array)))
        for name, convert in options.items()
    ]
    return pa.StructArray.from_arrays([array.field(TYPE), *children], [TYPE, *options])


def _each(convert: Convert, array: pa.Array) -> pa.Array:
    offsets = array.offsets.to_numpy()
    return pa.ListArray.from_arrays(pa.array(offsets - offsets[0]), convert(array.flatten()))


def _nulls(kind: pa.DataType, array: pa.Array) -> pa.Array:
    return pa.nulls(len(array), kind)


class Evolution:
    """Plans conversions. With `classes` (even none) the target is a model; with None, what `merged` gave.

    A default is taken from `added` if it is there, and is put there if not.
    """

    def __init__(self, added: Added, classes: Classes | None = None) -> None:
        self._added = added
        self._classes = classes
        self.depends_on_rows = False  # Something was removed that matters only if a row has it.
        self.loses_fields = False

    def event(self, old: Schema, new: Schema) -> Convert:
        return unchanged if same(old, new) else self._record(Event(old, {}), Event(new, {}), "")

    def _plan(self, old: Schema, new: Schema, path: str) -> Convert:
        kind = new["type"]
        if same(old, new):
            return unchanged
        if self._classes is None:
            if kind == "any":
                column = column_for({"type": "optional", "of": old}, {})
                return lambda array: Untyped({}).encode(column.decode(array), Notes())
            if kind == "optional" and old["type"] != kind:
                return self._plan(old, new["of"], path)
        if old["type"] == kind:
            if kind == "optional":
                return partial(where_present, self._plan(old["of"], new["of"], path))
            if kind in COLLECTIONS:
                return partial(_each, self._plan(old["of"], new["of"], path))
            if kind == "dict":
                parts = [self._plan(old[part], new[part], path) for part in ("key", "of")]
                return partial(_each, partial(_pairs, *parts))
            if kind == "record":
                return self._record(Record(old, {}), Record(new, {}), f"{path}.")
            if kind == "union":
                return self._union(old, new, path)
            if kind in ("enum", "literal") and old["of"] == new["of"]:
                return self._without([each for each in old["members"] if each not in new["members"]], path)
        raise Incompatible(f"field {path!r} was {type_text(old)} and is now {type_text(new)}")

    def _without(self, removed: list[Any], path: str) -> Convert:
        def checked(array: pa.Array) -> pa.Array:
            for value in array.unique().to_pylist():
                if value in removed:
                    raise Incompatible(f"field {path!r} holds {value!r}, which it no longer allows")
            return array

        self.depends_on_rows |= bool(removed)
        return checked if removed else unchanged

    def _union(self, old: Schema, new: Schema, path: str) -> Convert:
        olds, news = ({option["class"]: option for option in each["options"]} for each in (old, new))
        check = self._without([name for name in olds if name not in news], path)
        options = {
            name: self._plan(olds[name], option, path) if name in olds else partial(_nulls, Record(option, {}).type)
            for name, option in news.items()
        }

        def convert(array: pa.Array) -> pa.Array:
            check(array.field(TYPE))
            return variant(options, array)

        return convert

    def _record(self, old: Record, new: Record, prefix: str) -> Convert:
        children = [self._child(old, new, field.name, prefix) for field in new.type]
        self.loses_fields |= not old.fields.keys() <= new.fields.keys()
        declared = (
            new.fields.keys() - old.fields.keys() if self._classes is not None and old.schema.get("extra") else set()
        )
        self.depends_on_rows |= bool(declared)

        def convert(array: pa.Array) -> pa.Array:
            for extra in old.untyped.decode(array.field(EXTRA)) if declared else ():
                for name in declared.intersection(extra or ()):
                    raise Incompatible(f"field {prefix + name!r} is now declared, and was an extra of any type")
            if not children:
                return pa.Array.from_buffers(new.type, len(array), [None], children=[])
            return pa.StructArray.from_arrays([child(array) for child in children], type=new.type)

        return convert

    def _child(self, old: Record, new: Record, name: str, prefix: str) -> Convert:
        """From the old struct, one child of the new."""
        if name == UNSET:
            return lambda array: new.unset(np.array([_was_unset(old, array, each) for each in new.defaults]))
        if name in (BIG, EXTRA):
            if name in old.type.names:
                return lambda array: array.field(name)
            return lambda array: pa.repeat(pa.scalar("{}" if name == EXTRA else None, TEXT), len(array))
        if name not in old.fields:
            return self._default(old, new, name, prefix + name)
        before, after = old.schema["fields"][name], new.schema["fields"][name]
        if self._classes is None and after["type"] == "any" != before["type"]:  # `values` has integers past 64 bits.
            return lambda array: new.untyped.encode(old.values(array, name), Notes())
        convert = self._plan(before, after, prefix + name)
        return lambda array: convert(array.field(name))

    def _default(self, old: Record, new: Record, name: str, path: str) -> Convert:
        schema, added = new.schema["fields"][name], self._added.setdefault(old.schema["class"], {})
        if name not in added:
            if self._classes is None:
                return partial(_nulls, new.fields[name].type)
            if not self._classes:
                raise Incompatible(f"field {path!r} is new, and no default was recorded for it")
            value, notes = default_of(self._classes[new.schema["class"]], name, path), Notes()
            try:
                (stored,) = column_for(schema, self._classes).encode([value], notes).to_pylist()
            except Unstorable as error:
                raise Incompatible(f"the default of the new field {path!r} {error.cause}") from None
            if notes.overflowed:
                raise Incompatible(f"the default of the new field {path!r} does not fit 64 bits")
            added[name] = {"schema": schema, "value": tagged.dumps(stored, {})}
        recorded = added[name]
        one = pa.array([tagged.loads(recorded["value"], {})], column_for(recorded["schema"], {}).type)
        try:
            one = self._plan(recorded["schema"], schema, path)(one)
        except Incompatible:
            if self._classes is not None:
                raise
            return partial(_nulls, new.fields[name].type)  # The default is of a version that no row was written by.
        return lambda array: one.take(np.zeros(len(array), np.int64))


def _pairs(key: Convert, item: Convert, array: pa.Array) -> pa.Array:
    return pa.StructArray.from_arrays([key(array.field(0)), item(array.field(1))], ["key", "value"])


def _was_unset(old: Record, array: pa.Array, name: str) -> Any:
    if name not in old.defaults or not len(array):
        return np.full(len(array), name not in old.fields)
    masks, bit = array.field(UNSET), old.defaults.index(name)
    width = masks.type.byte_width
    rows = np.frombuffer(masks.buffers()[1], np.uint8, len(masks) * width, masks.offset * width).reshape(-1, width)
    return (rows[:, bit // 8] >> bit % 8 & 1).astype(np.bool_)


def _optional(schema: Schema) -> Schema:
    return schema if schema["type"] in ("optional", "any") else {"type": "optional", "of": schema}


def merged(old: Schema, new: Schema, added: Added) -> Schema:
    """A schema that holds the values of both: every field of either, and `any` where their types differ."""
    kind = new["type"]
    if same(old, new):
        return new
    if "optional" in (old["type"], kind):
        before, after = (each["of"] if each["type"] == "optional" else each for each in (old, new))
        return _optional(merged(before, after, added))
    if old["type"] == kind:
        if kind == "record":
            defaults = {name: each["schema"] for name, each in added.get(old["class"], {}).items()}
            olds, news = defaults | old["fields"], new["fields"]
            fields = {
                name: merged(olds[name], field, added) if name in olds and name in news else _optional(field)
                for name, field in (news | old["fields"] | news).items()
            }
            return new | {"fields": fields} | ({"extra": True} if old.get("extra") else {})
        if kind == "union":
            options = {option["class"]: option for option in new["options"]}
            for option in old["options"]:
                options[option["class"]] = merged(option, options.get(option["class"], option), added)
            return new | {"options": list(options.values())}
        if kind in COLLECTIONS or kind == "dict":
            return new | {part: merged(old[part], new[part], added) for part in ("key", "of") if part in new}
        if kind in ("enum", "literal") and old["of"] == new["of"]:
            return new | {"members": list(dict.fromkeys(new["members"] + old["members"]))}
    return {"type": "any"}


def new_fields(old: Schema, new: Schema) -> set[tuple[str, str]]:
    """The class and name of each field of `new`, at any depth, that `old` lacks."""
    if old["type"] == "optional":
        return new_fields(old["of"], new)
    if new["type"] == "optional":
        return new_fields(old, new["of"])
    pairs = [(old[part], new[part]) for part in ("key", "of") if part in old and part in new]
    pairs += [(a, b) for a in old.get("options", ()) for b in new.get("options", ()) if a["class"] == b["class"]]
    found = set()
    if old["type"] == new["type"] == "record":
        pairs += [(old["fields"][name], field) for name, field in new["fields"].items() if name in old["fields"]]
        found = {(new["class"], name) for name in new["fields"].keys() - old["fields"].keys()}
        found |= {(new["class"], "model_extra")} if old.get("extra") != new.get("extra") else set()
    return found.union(*(new_fields(*pair) for pair in pairs))
