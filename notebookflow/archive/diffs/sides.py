"""One stage in two runs, read a batch at a time. Values are built only where the stored columns differ."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain, compress, repeat
from operator import ne
from typing import Any

import numpy as np

from notebookflow.archive.diffs.difference import ABSENT, WHOLE_EVENT, Difference
from notebookflow.archive.diffs.equality import Mask, same_value, stored_apart
from notebookflow.archive.reading.reader import Rows, StageReader, are_consecutive
from notebookflow.events.codec import Events, Indices
from notebookflow.events.columns import BIG, TYPE
from notebookflow.events.schema import shape

PASSES_MAX = 16  # Over a journal whose rows are wanted in another order than its own.


class Side:
    """The first `count` rows of a stage in one run."""

    def __init__(self, reader: StageReader, count: int) -> None:
        self.reader, self.count = reader, count
        codec = reader.codec
        self.record = None if reader.has_extra else codec.only  # If every row has the same fields.
        self.implied = {TYPE: next(iter(codec.events))} if codec.only else {}

    @property
    def seqs(self) -> Indices:
        return np.arange(self.count)

    def numbers(self, of: Callable[[StageReader, Rows], Indices]) -> Indices:
        return np.concatenate([np.empty(0, np.int64), *(of(self.reader, rows) for rows in self.reader.scan(self.seqs))])

    def names(self) -> Iterator[str]:
        """The fields that the rows have, as they appear, with repeats."""
        if self.record:
            yield from self.record.fields if self.count else ()
            return
        for _, events, _ in self.reader.scan(self.seqs):
            if not self.reader.has_extra:  # The first row of each type speaks for the rest.
                types = events.array.field(TYPE).dictionary_encode().indices
                events = events.take(np.unique(types, return_index=True)[1])
            yield from chain.from_iterable(events.decode())

    def columns(self, events: Events, names: Sequence[str]) -> Iterator[list[Any]]:
        dicts = [] if self.record else events.decode()
        for name in names:
            default = self.implied.get(name, ABSENT)
            if self.record is None:
                yield list(map(dict.get, dicts, repeat(name), repeat(default)))
            else:
                yield self.record.values(events.array, name) if name in self.record.fields else [default] * len(events)

    def marks(self, names: Sequence[str], seqs: Indices) -> list[Indices]:
        """For each field, a hash of its value in each of these rows. It guides pairing, and decides no verdict."""
        marks, order, done = np.empty((len(names), len(seqs)), np.int64), np.argsort(seqs, kind="stable"), 0
        for _, events, _ in self.reader.scan(seqs[order]):
            for column, values in zip(marks, self.columns(events, names), strict=True):
                column[order[done : done + len(events)]] = _marks(values)
            done += len(events)
        return list(marks)

    def events(self, seqs: Indices) -> Iterator[tuple[int, Any]]:
        for rows in self.reader.scan(seqs):
            yield from zip(rows.seqs.tolist(), rows.events.decode(), strict=True)


class Sides:
    """Pairs of rows are given as their seqs before, which ascend, and their seqs after."""

    def __init__(self, old: Side, new: Side) -> None:
        self.old, self.new = old, new
        self._stage = old.reader.name

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys(chain([TYPE], self.old.names(), self.new.names())))

    def are_same(self) -> bool:
        return self.old.count == self.new.count and not any(self._reading_apart(self.old.seqs, self.new.seqs))

    def may_differ(self, olds: Indices, news: Indices) -> Iterator[Indices]:
        """A batch at a time, the seqs before of the pairs that are not stored alike."""
        for before, after in self._batches(olds, news):
            yield before.seqs[self._suspects(before.events, after.events)[0]]

    def changed(self, olds: Indices, news: Indices, rtol: float) -> Iterator[Difference]:
        """The fields that differ in these pairs. Those of any one pair are in the order of `names`."""
        for seq, name, before, after in self._reading_apart(olds, news):
            if not same_value(before, after, rtol):
                yield Difference(self._stage, seq, name, before, after)

    def removed(self, seqs: Indices) -> list[Difference]:
        return [Difference(self._stage, seq, WHOLE_EVENT, event, None) for seq, event in self.old.events(seqs)]

    def added(self, seqs: Indices) -> list[Difference]:
        return [Difference(self._stage, seq, WHOLE_EVENT, None, event) for seq, event in self.new.events(seqs)]

    def _batches(self, olds: Indices, news: Indices) -> Iterator[tuple[Rows, Rows]]:
        old, new = self.old.reader, self.new.reader
        if are_consecutive(olds) and are_consecutive(news):
            cuts = sorted({*old.cuts(olds), *new.cuts(news)})
        else:
            size = min(old.batch_rows, new.batch_rows)
            if (news[1:] < news[:-1]).any():
                size = max(size, len(olds) // PASSES_MAX + 1)
            cuts = list(range(size, len(olds), size))
        return zip(old.scan(olds, cuts), new.scan(news, cuts), strict=True)

    def _reading_apart(self, olds: Indices, news: Indices) -> Iterator[tuple[int, str, Any, Any]]:
        """The seq, name and both values of each field whose `repr` differs."""
        for before, after in self._batches(olds, news):
            mask, names = self._suspects(before.events, after.events)
            if len(rows := np.flatnonzero(mask)):
                seqs, names = before.seqs[rows].tolist(), names or self.names
                old_columns = self.old.columns(before.events.take(rows), names)
                new_columns = self.new.columns(after.events.take(rows), names)
                for name, old, new in zip(names, old_columns, new_columns, strict=True):
                    yield from compress(zip(seqs, repeat(name), old, new), map(ne, map(repr, old), map(repr, new)))

    def _suspects(self, before: Events, after: Events) -> tuple[Mask, list[str] | None]:
        """The rows that may differ, and in which fields if that can be told."""
        old, new, every_row = self.old.record, self.new.record, np.ones(len(before), np.bool_)
        is_alike = before.codec.shapes == after.codec.shapes and before.array.type == after.array.type
        mask = stored_apart(before.array, after.array) if is_alike else every_row
        if not (old and new and mask.any()) or _has_big(before) or _has_big(after):
            return mask, None
        mask, names = ~every_row, []
        for name in self.names:
            if name == TYPE:
                apart = every_row & (self.old.implied != self.new.implied)
            elif name in old.fields.keys() & new.fields.keys() and self._is_stored_alike(name):
                apart = stored_apart(before.array.field(name), after.array.field(name))
            else:
                apart = every_row
            if apart.any():
                mask |= apart
                names.append(name)
        return mask, names

    def _is_stored_alike(self, name: str) -> bool:
        old, new = (
            (shape(record.schema["fields"][name]), record.fields[name].type)
            for record in (self.old.record, self.new.record)
            if record
        )
        return old == new


def _marks(values: list[Any]) -> list[int]:
    """A string's `repr` would be a copy of it. Its hash is inverted so that "1" and 1 differ."""
    return [~hash(value) if type(value) is str else hash(repr(value)) for value in values]


def _has_big(events: Events) -> bool:
    """Whether some integer is kept outside its own column."""
    return BIG in events.array.type.names and events.array.field(BIG).null_count < len(events)
