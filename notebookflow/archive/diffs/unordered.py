"""Comparing runs whose rows need not be in the same order, as when one of them was sharded.

Equal rows cancel out. The rest are paired by key if there is one, and otherwise by the input that caused them.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from notebookflow.archive.diffs.alignment import mixed
from notebookflow.archive.diffs.difference import Difference
from notebookflow.archive.diffs.pairing import Pairing
from notebookflow.archive.diffs.sides import Side, Sides
from notebookflow.archive.reading.envelope import envelope_fields
from notebookflow.archive.reading.reader import StageReader
from notebookflow.archive.storage.layout import NONE
from notebookflow.events.codec import Indices


def differences(before: StageReader, after: StageReader, key: Sequence[str], rtol: float) -> list[Difference]:
    sides = Sides(old := Side(before, before.visible), new := Side(after, after.visible))
    if sides.are_same():
        return []
    equal = Pairing(sides, *(mixed(side.marks(sides.names, side.seqs)) for side in (old, new)))
    labels = np.zeros(old.count, np.int64), np.zeros(new.count, np.int64)
    for side, side_labels, paired, rest in zip((old, new), labels, equal.pairs(), equal.lone(), strict=True):
        side_labels[paired] = -2 * np.arange(len(paired)) - 1  # Odd, and those of the rest are even.
        side_labels[rest] = 2 * _causes(side, rest, key)
    pairing = Pairing(sides, *labels)
    removed, added = pairing.lone()
    changed = sorted(sides.changed(*pairing.pairs(), rtol), key=lambda difference: difference.seq or 0)
    return changed + sides.removed(removed) + sides.added(added)


def _causes(side: Side, seqs: Indices, key: Sequence[str]) -> Indices:
    if key and all(name in schema["fields"] for schema in side.reader.codec.schemas for name in key):
        return mixed(side.marks(key, seqs))
    found = (side.reader.derive(envelope_fields, rows)["_origin"].values() for rows in side.reader.scan(seqs))
    return np.array([NONE if origin is None else origin for origins in found for origin in origins], np.int64)
