"""Comparing runs whose rows need not be in the same order, as when one of them was sharded.

Equal rows cancel out. The rest are paired by key if there is one, and otherwise by the input that caused them.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from notebookflow.archive.diffs.comparison import ABSENT, WHOLE_EVENT, Difference
from notebookflow.archive.diffs.equality import same_value
from notebookflow.archive.reading.envelope import envelope_fields
from notebookflow.archive.reading.reader import StageReader


def differences(before: StageReader, after: StageReader, key: Sequence[str], rtol: float) -> Iterator[Difference]:
    (old, old_causes), (new, new_causes) = _rows(before, key), _rows(after, key)
    gone, added = list(range(len(old))), list(range(len(new)))
    _, gone, added = _paired(gone, added, list(map(repr, old)), list(map(repr, new)))
    pairs, gone, added = _paired(gone, added, old_causes, new_causes)
    for seq, other in pairs:
        for name in old[seq] | new[other]:
            values = old[seq].get(name, ABSENT), new[other].get(name, ABSENT)
            if not same_value(*values, rtol):
                yield Difference(before.name, seq, name, *values)
    yield from (Difference(before.name, seq, WHOLE_EVENT, old[seq], None) for seq in gone)
    yield from (Difference(before.name, seq, WHOLE_EVENT, None, new[seq]) for seq in added)


def _rows(reader: StageReader, key: Sequence[str]) -> tuple[list[dict[str, Any]], list[Hashable]]:
    rows = reader.read(0, reader.visible)
    events = rows.events.decode()
    if key and all(name in schema["fields"] for schema in reader.codec.schemas for name in key):
        return events, [repr([event[name] for name in key]) for event in events]
    return events, reader.derive(envelope_fields, rows)["_origin"].values()


def _paired(
    old: list[int], new: list[int], old_marks: Sequence[Hashable], new_marks: Sequence[Hashable]
) -> tuple[list[tuple[int, int]], list[int], list[int]]:
    """The seqs that have the same mark, paired in order, and those left over on each side."""
    waiting: dict[Hashable, deque[int]] = defaultdict(deque)
    for seq in new:
        waiting[new_marks[seq]].append(seq)
    pairs, left = [], []
    for seq in old:
        if partners := waiting.get(old_marks[seq]):
            pairs.append((seq, partners.popleft()))
        else:
            left.append(seq)
    return pairs, left, sorted(seq for seqs in waiting.values() for seq in seqs)
