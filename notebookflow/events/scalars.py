"""Columns of single values. `pa.array` coerces silently, so every column checks exact types before it encodes."""

from __future__ import annotations

import datetime as dt
import reprlib
import struct
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from enum import Enum
from itertools import repeat
from operator import attrgetter, is_, sub
from typing import Any

import numpy as np
import pyarrow as pa

from notebookflow.events import tagged
from notebookflow.events.buffers import TEXT as TEXT
from notebookflow.events.buffers import booleans, packed, texts
from notebookflow.events.records import same_member
from notebookflow.events.schema import INT64, SCALARS
from notebookflow.events.tagged import Classes, Unstorable
from notebookflow.events.zones import is_foreign, with_standard_zone

_INSTANT = pa.timestamp("us")
_EPOCH = dt.datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=dt.UTC)
_SECOND = dt.timedelta(seconds=1)
_NATIVE = {
    "bool": pa.bool_(),
    "int": pa.int64(),
    "float": pa.float64(),
    "str": TEXT,
    "bytes": pa.large_binary(),
    "date": pa.date32(),
    "timedelta": pa.duration("us"),
}
_PACKED = {"int": "q", "float": "d"}
WITH_NULLS_ROWS_MIN = 256  # Only a run with batches this large gains from calling `pa.array`.


class Notes:
    """What happened on the way to Arrow."""

    converted = False  # The objects differ from what a journal gives back, so consumers must not get them.
    overflowed = False  # An integer did not fit 64 bits and was left out.

    def convert(self) -> None:
        self.converted = True


class Column(ABC):
    """How the values of one annotation are stored."""

    type: pa.DataType
    mutable = False

    @abstractmethod
    def encode(self, values: Sequence[Any], notes: Notes) -> pa.Array: ...

    @abstractmethod
    def decode(self, array: pa.Array) -> list[Any]: ...


def mismatch(value: Any, wanted: str) -> Unstorable:
    found = "None" if value is None else f"the {type(value).__name__} {reprlib.repr(value)}"
    return Unstorable(f"is declared {wanted} but holds {found}")


def all_of(kind: type, values: Sequence[Any]) -> bool:
    return list(map(type, values)).count(kind) == len(values)


def exactly(kind: type, values: Sequence[Any], notes: Notes) -> Sequence[Any]:
    """`values`, each of the very type `kind`. Only what loses nothing is converted."""
    if all_of(kind, values):
        return values
    notes.convert()
    return [value if type(value) is kind else _convert(kind, value) for value in values]


def _convert(kind: type, value: Any) -> Any:
    plain = tagged.as_python(value)
    if kind is float and type(plain) is int and abs(plain) < 2**1023 and float(plain) == plain:
        return float(plain)
    if type(plain) is not kind:
        if isinstance(value, kind) and getattr(value, "nanosecond", getattr(value, "nanoseconds", 0)) > 0:
            raise Unstorable(f"holds {value}, and a {kind.__name__} has no nanoseconds. Round it with .dt.round('us')")
        raise mismatch(value, kind.__name__)
    return plain


def to_arrow(values: Sequence[Any], arrow_type: pa.DataType) -> pa.Array:
    try:
        return pa.array(values, arrow_type)
    except (UnicodeEncodeError, OverflowError, pa.ArrowInvalid) as error:
        raise Unstorable(f"cannot be stored: {error}") from None


def _to_text(values: Sequence[str]) -> pa.Array:
    try:
        return texts(values)
    except UnicodeEncodeError:
        return to_arrow(values, TEXT)  # Its error places the fault in the value, and not in the batch.


class Native(Column):
    def __init__(self, name: str) -> None:
        self.kind = SCALARS[name]
        self.type = _NATIVE[name]
        self._packed = _PACKED.get(name)
        self._or_none = frozenset([self.kind, type(None)])

    def with_nulls(self, values: Sequence[Any]) -> pa.Array | None:
        """The column, if it is long, and each value is None or can be stored just as it is."""
        if len(values) >= WITH_NULLS_ROWS_MIN and self._or_none.issuperset(map(type, values)):
            with suppress(Unstorable):
                return to_arrow(values, self.type)
        return None

    def encode(self, values: Sequence[Any], notes: Notes) -> pa.Array:
        values = exactly(self.kind, values, notes)
        if self.kind is str:
            return _to_text(values)
        if not self._packed:
            return booleans(bytes(values)) if self.kind is bool else to_arrow(values, self.type)
        try:
            data = packed(self._packed, values)
        except struct.error:
            notes.overflowed = True
            return pa.array([value if value in INT64 else None for value in values], self.type)
        return pa.Array.from_buffers(self.type, len(values), [None, pa.py_buffer(data)], 0)

    def decode(self, array: pa.Array) -> list[Any]:
        slow_in_arrow = self.kind in (dt.date, dt.timedelta)
        values: list[Any] = array.to_numpy(zero_copy_only=False).tolist() if slow_in_arrow else array.to_pylist()
        return values


class Textual(Column):
    """Decimals, UUIDs and the like, as the text that rebuilds them digit for digit."""

    type = TEXT

    def __init__(self, name: str) -> None:
        self.kind: Any = tagged.textual_class(name)

    def encode(self, values: Sequence[Any], notes: Notes) -> pa.Array:
        return _to_text(list(map(str, exactly(self.kind, values, notes))))

    def decode(self, array: pa.Array) -> list[Any]:
        return list(map(self.kind, array.to_pylist()))


class Choice(Column):
    """A literal, or an enum by its members' values."""

    def __init__(self, stored: Column, members: Collection[Any], enum: type[Enum] | None) -> None:
        self.stored = stored
        self.type = stored.type
        self._members = frozenset(members)
        self.enum = enum

    def encode(self, values: Sequence[Any], notes: Notes) -> pa.Array:
        if self.enum:
            if not all_of(self.enum, values):
                notes.convert()
                values = [_member(value, self.enum) for value in values]
            values = list(map(attrgetter("_value_"), values))
        array = self.stored.encode(values, notes)
        if not self._members.issuperset(values):
            stray = next(value for value in values if value not in self._members)
            raise mismatch(stray, f"one of {sorted(self._members)}")
        return array

    def decode(self, array: pa.Array) -> list[Any]:
        values = self.stored.decode(array)
        if self.enum is None:
            return values
        members = {value: self.enum(value) for value in set(values)}
        return list(map(members.__getitem__, values))


def _member(value: Any, enum: type[Enum]) -> Enum:
    """The member of `enum` that `value`, perhaps from an earlier definition of it, stands for."""
    same_name = isinstance(value, Enum) and type(value).__name__ == enum.__name__
    if same_name and type(member := same_member(value, enum)) is enum:
        return member
    raise mismatch(value, enum.__name__)


class Moment(Column):
    """A datetime: the instant in UTC (the wall time, if naive), and what restores its wall time and zone."""

    type = pa.struct([("at", _INSTANT), ("offset", pa.int32()), ("zone", TEXT), ("fold", pa.bool_())])

    def encode(self, values: Sequence[Any], notes: Notes) -> pa.Array:
        values = exactly(dt.datetime, values, notes)
        zones = [value.tzinfo for value in values]
        distinct = _distinct(zones)
        if any(map(is_foreign, distinct.values())):
            notes.convert()
            values = list(map(with_standard_zone, values))
            distinct = _distinct(zones := [value.tzinfo for value in values])
        labels = {key: each and tagged.zone_label(each) for key, each in distinct.items()}
        if len(distinct) == 1 and (zones[0] is None or zones[0].utcoffset(None) is not None):
            # One offset for all. Subtracting within a zone is several times quicker than asking each value for it.
            fixed = values[0].utcoffset()
            epochs: Iterable[dt.datetime] = repeat(_EPOCH.replace(tzinfo=zones[0]) + (fixed or dt.timedelta()))
            offset = pa.repeat(pa.scalar(_seconds(fixed), pa.int32()), len(values))
            zone = pa.repeat(pa.scalar(*labels.values(), TEXT), len(values))
        else:
            offsets = list(map(dt.datetime.utcoffset, values))
            epochs = [_EPOCH if each is None else _UTC_EPOCH for each in offsets]
            seconds = {each: _seconds(each) for each in set(offsets)}
            offset = pa.array(list(map(seconds.__getitem__, offsets)), pa.int32())
            zone = pa.array(list(map(labels.__getitem__, map(id, zones))), TEXT)
        # Given the datetimes themselves, Arrow would drop their offsets if PYARROW_IGNORE_TIMEZONE is set.
        at = to_arrow(list(map(sub, values, epochs)), pa.duration("us")).view(_INSTANT)
        fold = booleans(bytes([value.fold for value in values]))
        return pa.Array.from_buffers(self.type, len(values), [None], children=[at, offset, zone, fold])

    def decode(self, array: pa.Array) -> list[Any]:
        at, offset, zone, fold = (array.field(index) for index in range(4))
        moments = at.to_numpy(zero_copy_only=False)
        if zone.null_count == len(array):
            values: list[Any] = moments.tolist()
        else:
            seconds = offset.fill_null(0).to_numpy()
            walls = (moments + seconds.astype("timedelta64[s]")).tolist()
            keys = list(zip(zone.to_pylist(), seconds.tolist(), strict=True))
            zones = {key: key[0] and tagged.zone_of(*key) for key in set(keys)}
            values = list(map(dt.datetime.combine, walls, map(dt.datetime.time, walls), map(zones.__getitem__, keys)))
        if fold.true_count:
            for index in np.flatnonzero(fold.to_numpy(zero_copy_only=False)):
                values[index] = values[index].replace(fold=1)
        return values


def _distinct(zones: list[Any]) -> dict[int, Any]:
    """By identity, because zones that print differently can compare equal."""
    if zones and all(map(is_, zones, repeat(zones[0]))):
        zones = zones[:1]
    return dict(zip(map(id, zones), zones, strict=True))


def _seconds(offset: dt.timedelta | None) -> int | None:
    return None if offset is None else offset // _SECOND


class Untyped(Column):
    """Anything else, as tagged JSON."""

    type = TEXT
    mutable = True

    def __init__(self, classes: Classes) -> None:
        self._classes = classes

    def encode(self, values: Sequence[Any], notes: Notes) -> pa.Array:
        dumps, classes, on_convert = tagged.dumps, self._classes, notes.convert
        return to_arrow([None if value is None else dumps(value, classes, on_convert) for value in values], TEXT)

    def decode(self, array: pa.Array) -> list[Any]:
        return [None if text is None else tagged.loads(text, self._classes) for text in array.to_pylist()]
