"""Columns that hold other columns, and the column for any schema.

Given no classes, a column reads records as dicts and enums as their values.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, compress, pairwise, repeat
from operator import contains, is_not
from typing import Any

import numpy as np
import pyarrow as pa

from notebookflow.events import tagged
from notebookflow.events.buffers import positions, texts, to_indices
from notebookflow.events.records import extra_fields, is_record, record_class, to_dicts, undeclared
from notebookflow.events.scalars import (
    TEXT,
    Choice,
    Column,
    Moment,
    Native,
    Notes,
    Textual,
    Untyped,
    all_of,
    exactly,
    mismatch,
)
from notebookflow.events.schema import COLLECTIONS, INT64, Schema, describe, first_difference, is_definition_of
from notebookflow.events.tagged import Classes, Unstorable

UNSET, EXTRA, BIG, TYPE = "_unset", "_extra", "_big", "_type"


def column_for(schema: Schema, classes: Classes) -> Column:
    match schema["type"]:
        case "any":
            return Untyped(classes)
        case "datetime":
            return Moment()
        case "text":
            return Textual(schema["class"])
        case "literal" | "enum":
            return Choice(column_for(schema["of"], classes), schema["members"], classes.get(schema.get("class", "")))
        case "optional":
            return Optional(column_for(schema["of"], classes))
        case "dict":
            return Pairs(column_for(schema["key"], classes), column_for(schema["of"], classes))
        case "record":
            return Record(schema, classes)
        case "union":
            return Variant({option["class"]: Record(option, classes) for option in schema["options"]})
        case kind if kind in COLLECTIONS:
            return Items(COLLECTIONS[kind], column_for(schema["of"], classes))
        case kind:
            return Native(kind)


def spread(array: pa.Array, present: Any) -> pa.Array:
    """`array`'s values at the true places of the mask `present`, with nulls between."""
    if len(array) in (0, len(present)):
        return array if len(array) else pa.nulls(len(present), array.type)
    return array.take(positions(np.cumsum(present) - 1, present))


def _fill(values: list[Any], column: Column, array: pa.Array) -> list[Any]:
    """Decode what is not null in `array` into the same places of `values`."""
    if array.null_count < len(array):
        places = np.flatnonzero(array.is_valid().to_numpy(zero_copy_only=False)).tolist()
        for place, value in zip(places, column.decode(array.drop_null()), strict=True):
            values[place] = value
    return values


class Optional(Column):
    def __init__(self, inner: Column) -> None:
        self.inner = inner
        self.type = inner.type
        self.mutable = inner.mutable

    def encode(self, values: Sequence[Any], notes: Notes) -> pa.Array:
        if isinstance(self.inner, Native) and (array := self.inner.with_nulls(values)) is not None:
            return array
        present = bytes(map(is_not, values, repeat(None)))
        if 1 not in present:
            return pa.nulls(len(values), self.type)
        if 0 not in present:
            return self.inner.encode(values, notes)
        return spread(self.inner.encode(list(compress(values, present)), notes), np.frombuffer(present, np.bool_))

    def decode(self, array: pa.Array) -> list[Any]:
        if array.null_count == 0 or isinstance(self.inner, Native):
            return self.inner.decode(array)
        return _fill([None] * len(array), self.inner, array)


def _nest(groups: Sequence[Any], flat: pa.Array) -> pa.Array:
    offsets = np.zeros(len(groups) + 1, np.int32)
    np.cumsum(np.fromiter(map(len, groups), np.int32, len(groups)), out=offsets[1:])
    return pa.Array.from_buffers(pa.list_(flat.type), len(groups), [None, pa.py_buffer(offsets)], children=[flat])


def _unnest(array: pa.Array, flat: list[Any]) -> list[list[Any]]:
    offsets = array.offsets.to_numpy()
    return [flat[start:stop] for start, stop in pairwise((offsets - offsets[0]).tolist())]


class Items(Column):
    def __init__(self, kind: type, item: Column) -> None:
        self.kind = kind
        self.item = item
        self.type = pa.list_(item.type)
        self.mutable = item.mutable or kind in (list, set)

    def encode(self, values: Sequence[Any], notes: Notes) -> pa.Array:
        groups = exactly(self.kind, values, notes)
        if self.kind in (set, frozenset):
            # Equal sets must give equal bytes, and a handler must meet their members in the order a replay would.
            groups = [sorted(group, key=repr) for group in groups]
            notes.convert()
        return _nest(groups, self.item.encode(list(chain.from_iterable(groups)), notes))

    def decode(self, array: pa.Array) -> list[Any]:
        flat = self.item.decode(array.flatten())
        if self.kind in (set, frozenset):
            flat = list(map(tagged.hashable, flat))
        groups = _unnest(array, flat)
        return groups if self.kind is list else list(map(self.kind, groups))


class Pairs(Column):
    mutable = True

    def __init__(self, key: Column, item: Column) -> None:
        self.key = key
        self.item = item
        self.type = pa.list_(pa.struct([("key", key.type), ("value", item.type)]))

    def encode(self, values: Sequence[Any], notes: Notes) -> pa.Array:
        groups = exactly(dict, values, notes)
        keys = self.key.encode(list(chain.from_iterable(groups)), notes)
        items = self.item.encode(list(chain.from_iterable(map(dict.values, groups))), notes)
        return _nest(groups, pa.StructArray.from_arrays([keys, items], type=self.type.value_type))

    def decode(self, array: pa.Array) -> list[Any]:
        flat = array.flatten()
        keys = self.key.decode(flat.field(0))
        hashed = map(tagged.hashable, keys) if self.key.mutable or isinstance(self.key, Record) else keys
        return list(map(dict, _unnest(array, list(zip(hashed, self.item.decode(flat.field(1)), strict=True)))))


class Struct(Column):
    def encode(self, values: Sequence[Any], notes: Notes) -> pa.Array:
        return pa.Array.from_buffers(self.type, len(values), [None], children=self.children(values, notes))

    @abstractmethod
    def children(self, values: Sequence[Any], notes: Notes) -> list[pa.Array]: ...


class Record(Struct):
    """A struct with a child for each field, then `_unset` (a bit for each default that was used) and `_extra`."""

    def __init__(self, schema: Schema, classes: Classes) -> None:
        self.schema = schema
        self.cls: Any = classes.get(schema["class"])
        self.access = record_class(self.cls) if self.cls else None
        self.fields = {name: column_for(field, classes) for name, field in schema["fields"].items()}
        getters = map(self.access.getter, self.fields) if self.access else ()
        self._readers = list(zip(self.fields, self.fields.values(), getters, strict=False))
        self.defaults: list[str] = schema.get("defaults", [])
        self.untyped = Untyped(classes)
        children = [(name, column.type) for name, column in self.fields.items()]
        if self.defaults:
            children.append((UNSET, pa.binary((len(self.defaults) + 7) // 8)))
        if schema.get("extra"):
            children.append((EXTRA, TEXT))
        self.type = pa.struct(children)
        self.nested = bool(schema.get("extra")) or any(column.mutable for column in self.fields.values())
        self.mutable = self.nested or not (self.access and self.access.frozen)
        takes_extra = getattr(self.cls, "__pydantic_config__", {}).get("extra") == "allow"
        self._adds_attributes = takes_extra or hasattr(self.cls, "__post_init__")

    def matches(self, kind: type) -> bool:
        """Whether instances of `kind` belong here: it is this class, or another definition of it."""
        return is_definition_of(kind, self.cls)

    def refusal(self, value: Any) -> Unstorable:
        name, kind = self.schema["class"], type(value)
        if is_record(kind) and kind.__name__ == name and not isinstance(value, self.cls):
            difference = first_difference(self.schema, describe(kind)[0])
            return Unstorable(f"is from another definition of {name}: {difference}. Run the cell that made it again")
        if isinstance(value, self.cls):
            return Unstorable(f"is declared {name} but holds its subclass {kind.__name__}. Declare a union of the two")
        return mismatch(value, name)

    def children(self, values: Sequence[Any], notes: Notes) -> list[pa.Array]:
        assert self.access is not None
        if not all_of(self.cls, values):
            notes.convert()
            for kind, value in dict(zip(map(type, values), values, strict=True)).items():
                if not self.matches(kind):
                    raise self.refusal(value)
        rows = self.access.rows(values)
        if sum(map(len, rows)) != len(rows) * len(self.fields) if self.access.is_model else self._adds_attributes:
            if stray := undeclared(self.cls, values):
                raise Unstorable("is not declared, so a replay would lack it. Declare it as a field", (stray,))
            if self.access.is_model:
                notes.convert()  # A cached property may be out of date, and a replay would work it out afresh.
        children = []
        for name, column, getter in self._readers:
            try:
                children.append(column.encode(list(map(getter, rows)), notes))
            except Unstorable as error:
                raise error.under(name) from None
            except (KeyError, AttributeError) as error:
                raise Unstorable(f"lacks a field: {error}") from None
        if self.defaults:
            given = [value.__pydantic_fields_set__ for value in values]
            flags = b"".join([bytes(map(contains, given, repeat(name))) for name in self.defaults])
            children.append(self.unset(~np.frombuffer(flags, np.bool_).reshape(len(self.defaults), len(values))))
        if self.schema.get("extra"):
            try:
                children.append(self.untyped.encode(list(map(extra_fields, values)), notes))
            except Unstorable as error:
                raise error.under(EXTRA) from None
        return children

    def unset(self, flags: Any) -> pa.Array:
        """The `_unset` child, from a row of flags for each field that has a default."""
        bits = flags.view(np.uint8) if len(flags) == 1 else np.packbits(flags, axis=0, bitorder="little")
        return pa.Array.from_buffers(pa.binary(len(bits)), flags.shape[1], [None, pa.py_buffer(bits.T.tobytes())])

    def values(self, array: pa.Array, name: str) -> list[Any]:
        """One field of every row."""
        return self.fields[name].decode(array.field(name))

    def decode(self, array: pa.Array) -> list[Any]:
        columns = {name: self.values(array, name) for name in self.fields}
        extra = self.untyped.decode(array.field(EXTRA)) if self.schema.get("extra") else None
        if self.access is None:
            rows = to_dicts(columns, len(array))
            return [row | (more or {}) for row, more in zip(rows, extra, strict=True)] if extra else rows
        return self.access.build(columns, len(array), self._given(array, extra), extra)

    def _given(self, array: pa.Array, extra: list[Any] | None) -> Iterable[set[str]] | None:
        if not self.defaults and not extra:
            return None
        masks = array.field(UNSET).to_pylist() if self.defaults else [b""] * len(array)
        names = {
            mask: set(self.fields) - {name for bit, name in enumerate(self.defaults) if mask[bit // 8] >> bit % 8 & 1}
            for mask in set(masks)
        }
        given = map(names.__getitem__, masks)
        return map(set.union, given, (more or () for more in extra)) if extra else map(set.copy, given)


class Event(Record):
    """A record at the top of a journal. A field with an integer past 64 bits in it is kept whole in `_big`."""

    def __init__(self, schema: Schema, classes: Classes) -> None:
        super().__init__(schema, classes)
        self._integral = [name for name, column in self.fields.items() if "int64" in str(column.type)]
        if self._integral:
            self.type = pa.struct([*self.type, pa.field(BIG, TEXT)])

    def children(self, values: Sequence[Any], notes: Notes) -> list[pa.Array]:
        notes.overflowed = False
        children = super().children(values, notes)
        if notes.overflowed:
            wide = ({name: getattr(value, name) for name in self._integral} for value in values)
            big = [{name: part for name, part in fields.items() if _overflows(part)} or None for fields in wide]
            children.append(self.untyped.encode(big, notes))
        elif self._integral:
            children.append(pa.nulls(len(values), TEXT))
        return children

    def values(self, array: pa.Array, name: str) -> list[Any]:
        values = super().values(array, name)
        if name in self._integral and (big := array.field(BIG)).null_count < len(array):
            kept = self.untyped.decode(big)
            return [fields.get(name, value) if fields else value for fields, value in zip(kept, values, strict=True)]
        return values


def _overflows(value: Any) -> bool:
    if isinstance(value, int | np.integer):
        return int(value) not in INT64
    if is_record(type(value)):
        return any(_overflows(getattr(value, name)) for name in record_class(type(value)).fields)
    if isinstance(value, dict):
        return _overflows(list(value.items()))
    return isinstance(value, list | tuple | set | frozenset) and any(map(_overflows, value))


class Variant(Struct):
    """One of several records: `_type` names it, and only the child of that name is not null."""

    def __init__(self, options: Mapping[str, Record]) -> None:
        self.options = options
        self.type = pa.struct([(TYPE, TEXT), *((name, option.type) for name, option in options.items())])
        self.mutable = any(option.mutable for option in options.values())

    def children(self, values: Sequence[Any], notes: Notes) -> list[pa.Array]:
        kinds = list(map(type, values))
        codes = {kind: self._code(values[kinds.index(kind)]) for kind in dict.fromkeys(kinds)}
        chosen = to_indices(list(map(codes.__getitem__, kinds)))
        children = [texts(list(self.options)).take(positions(chosen))]
        for code, option in enumerate(self.options.values()):
            present = chosen == code
            children.append(spread(option.encode(list(compress(values, present.tobytes())), notes), present))
        return children

    def _code(self, value: Any) -> int:
        options = list(self.options.values())
        for code, option in sorted(enumerate(options), key=lambda pair: pair[1].cls is not type(value)):
            if option.matches(type(value)):
                return code
        for option in options:
            if isinstance(value, option.cls):
                raise option.refusal(value)
        raise mismatch(value, " | ".join(option.schema["class"] for option in options))

    def decode(self, array: pa.Array) -> list[Any]:
        values: list[Any] = [None] * len(array)
        for name, option in self.options.items():
            _fill(values, option, array.field(name))
        if any(option.access is None for option in self.options.values()):  # A dict alone would not say which it is.
            return [{TYPE: name} | row for name, row in zip(array.field(TYPE).to_pylist(), values, strict=True)]
        return values
