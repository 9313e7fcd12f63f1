"""Finding the differences between two runs. Only a stage whose journals differ is read into memory.

Sources are aligned by content. Every other row is compared with those of the same cause: the source event, or the
end of input, that it came of. A key, where one is given, takes the place of the cause.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from enum import Enum
from itertools import chain, compress, repeat
from operator import ne
from typing import Any, NamedTuple

from notebookflow.archive.diffs.alignment import Pair, Row, align
from notebookflow.archive.diffs.equality import same_journal, same_value
from notebookflow.archive.reading.envelope import NONE, causes, origins_of
from notebookflow.archive.reading.reader import StageReader, unknown
from notebookflow.archive.reading.summary import plural
from notebookflow.archive.storage.history import History
from notebookflow.events.columns import TYPE

WHOLE_EVENT, WHOLE_STAGE, UNRECORDED_CALL = "(event)", "(stage)", "(effect)"


class Absent(Enum):
    """Stands for a field that one side lacks, which is not the same as holding None."""

    ABSENT = "absent"

    def __repr__(self) -> str:
        return "(absent)"

    __str__ = __repr__


ABSENT = Absent.ABSENT


class Difference(NamedTuple):
    """`seq` is the row's before, or after if it is new."""

    stage: str
    seq: int | None
    field: str
    before: Any
    after: Any


class _Side:
    """One run's rows of a stage, as dicts."""

    def __init__(self, reader: StageReader, count: int) -> None:
        rows = reader.read(0, count)
        self.reader = reader
        self.events: list[dict[str, Any]] = rows.events.decode()
        self.origins = origins_of(reader, rows)
        self._implied = {TYPE: next(iter(reader.codec.events))} if reader.codec.only else {}

    def value(self, seq: int, name: str) -> Any:
        return self.events[seq].get(name, self._implied.get(name, ABSENT))

    def tokens(self, names: Sequence[str]) -> list[Row]:
        columns = (map(dict.get, self.events, repeat(name), repeat(self._implied.get(name, ABSENT))) for name in names)
        return list(zip(*(map(repr, column) for column in columns), strict=True))


class Comparison:
    def __init__(self, before: History, after: History, key: Sequence[str], rtol: float) -> None:
        self._histories = before, after
        self._key = key
        self._rtol = rtol
        self._origins = _replayed_part(before, after)
        self._shared = before.manifest["stages"].keys() & after.manifest["stages"].keys()
        self._earlier_seqs: dict[str, dict[int | None, int | None] | None] = {}

    def differences(self, stage: str | None) -> Iterator[Difference]:
        stages = list(self._histories[0].manifest["stages"] | self._histories[1].manifest["stages"])
        if stage is not None and stage not in stages:
            raise unknown("This pair of runs", "stage", stage, stages)
        stages = stages if stage is None else [stage]
        if self._key and not any(map(self._has_key, stages)):
            known = dict.fromkeys(name for each in stages for one in self._schemas(each) for name in one["fields"])
            owner = "This pair of runs" if stage is None else f"Stage {stage!r}"
            raise unknown(owner, "field", next((name for name in self._key if name not in known), self._key), known)
        for name in stages:
            yield from self._of_stage(name) if name in self._shared else self._of_lone_stage(name)

    def _schemas(self, stage: str) -> list[Any]:
        having = (history for history in self._histories if stage in history.manifest["stages"])
        return [schema for history in having for schema in StageReader(history, stage).codec.schemas]

    def _has_key(self, stage: str) -> bool:
        return any(schema.get("extra") or schema["fields"].keys() >= set(self._key) for schema in self._schemas(stage))

    def _extent(self, history: History, stage: str) -> tuple[StageReader, int]:
        reader = StageReader(history, stage)
        return reader, reader.rows_before(history.origins if self._origins is None else self._origins)

    def _of_lone_stage(self, stage: str) -> Iterator[Difference]:
        sizes = [
            plural(self._extent(history, stage)[1], "event") if stage in history.manifest["stages"] else None
            for history in self._histories
        ]
        yield Difference(stage, None, WHOLE_STAGE, *sizes)

    def _sides(self, stage: str) -> tuple[_Side, _Side] | None:
        """Both runs' rows, or None if they are the same."""
        (old, old_count), (new, new_count) = (self._extent(history, stage) for history in self._histories)
        if old_count == new_count and same_journal(old, new, old_count):
            return None
        return _Side(old, old_count), _Side(new, new_count)

    def _of_stage(self, stage: str) -> Iterator[Difference]:
        if (sides := self._sides(stage)) is None:
            self._earlier_seqs[stage] = None
            return
        old, new = sides
        names = _names(old, new)
        olds, news = old.tokens(names), new.tokens(names)
        if olds == news:
            return
        for before, after in self._pairs(stage, old, new, olds, news):
            if before is None or after is None:
                events = (None if seq is None else side.events[seq] for side, seq in ((old, before), (new, after)))
                yield Difference(stage, after if before is None else before, WHOLE_EVENT, *events)
            elif olds[before] != news[after]:
                for name in compress(names, map(ne, olds[before], news[after])):
                    values = old.value(before, name), new.value(after, name)
                    if not same_value(*values, self._rtol):
                        yield Difference(stage, before, name, *values)

    def _pairs(self, stage: str, old: _Side, new: _Side, olds: list[Row], news: list[Row]) -> list[Pair]:
        labels: list[Sequence[Hashable]]
        if self._key and self._has_key(stage):
            labels = [old.tokens(self._key), new.tokens(self._key)]
        elif old.reader.kind == "source" or new.reader.kind == "source":
            return self._align_source(stage, olds, news)
        else:
            labels = [self._causes(old, is_after=False), self._causes(new, is_after=True)]
        if labels[0] == labels[1] and len(set(labels[0])) == len(olds):  # The usual case: one row for each cause.
            return [(seq, seq) for seq in compress(range(len(olds)), map(ne, olds, news))]
        groups: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side, side_labels in enumerate(labels):
            for seq, label in enumerate(side_labels):
                groups[label][side].append(seq)
        pairs: list[Pair] = [
            (None if i is None else left[i], None if j is None else right[j])
            for left, right in groups.values()
            for i, j in align([olds[seq] for seq in left], [news[seq] for seq in right])
        ]
        return sorted(pairs, key=lambda pair: (pair[1] or 0) if pair[0] is None else pair[0])

    def _align_source(self, source: str, olds: list[Row], news: list[Row]) -> list[Pair]:
        pairs = align(olds, news)
        self._earlier_seqs[source] = {after: before for before, after in pairs}
        return pairs

    def _causes(self, side: _Side, is_after: bool) -> list[Hashable]:
        """Each row's source and seq there, numbered as in the run before. A source that one run lacks says nothing."""
        stages = list(side.reader.history.manifest["stages"])
        found = causes(side.reader.history, side.origins)
        labels: list[Hashable] = []
        for place, seq in zip(found.sources.tolist(), found.seqs.tolist(), strict=True):
            if (source := stages[place]) not in self._shared:
                labels.append(None)
            elif seq == NONE:
                labels.append("end")  # Which source ends last is no part of the output.
            else:
                labels.append((source, self._earlier_seq(source, seq) if is_after else seq))
        return labels

    def _earlier_seq(self, source: str, seq: int) -> int | None:
        if source not in self._earlier_seqs:
            self._earlier_seqs[source] = None
            if sides := self._sides(source):
                names = _names(*sides)
                self._align_source(source, sides[0].tokens(names), sides[1].tokens(names))
        seqs = self._earlier_seqs[source]
        return seq if seqs is None else seqs.get(seq)


def _names(*sides: _Side) -> list[str]:
    return list(dict.fromkeys([TYPE, *chain.from_iterable(chain(*(side.events for side in sides)))]))


def _replayed_part(before: History, after: History) -> int | None:
    """The number of origins that were replayed, if one run replayed only the start of the other."""
    for original, copy in ((before, after), (after, before)):
        replay = copy.manifest.get("replay")
        if replay and replay["upto"] is not None and replay["replayed_from"] == original.manifest["run_id"]:
            return int(replay["origins"])
    return None
