"""Finding the differences between two runs.

Sources are aligned by content. Every other row is compared with those of the same cause: the source event, or the
end of input, that it came of. A key, where one is given, takes the place of the cause.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from notebookflow.archive.diffs.alignment import mixed
from notebookflow.archive.diffs.difference import WHOLE_STAGE, Difference
from notebookflow.archive.diffs.pairing import Pairing
from notebookflow.archive.diffs.sides import Side, Sides
from notebookflow.archive.reading.envelope import causes, origins_of
from notebookflow.archive.reading.reader import StageReader, unknown
from notebookflow.archive.reading.summary import plural
from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.layout import NONE
from notebookflow.events.codec import Indices
from notebookflow.events.collector import collector_paused

_END, _LONE_SOURCE = -1, -2  # Causes. Which source ends last is no part of the output.


class Comparison:
    def __init__(self, before: History, after: History, key: Sequence[str], rtol: float) -> None:
        self._histories = before, after
        self._key = key
        self._rtol = rtol
        self._origins = _replayed_part(before, after)
        shared = (name for name in before.manifest["stages"] if name in after.manifest["stages"])
        self._shared = {name: place for place, name in enumerate(shared)}
        self._earlier_seqs: dict[str, Indices | None] = {}

    def differences(self, stage: str | None) -> list[Difference]:
        stages = list(self._histories[0].manifest["stages"] | self._histories[1].manifest["stages"])
        if stage is not None and stage not in stages:
            raise unknown("This pair of runs", "stage", stage, stages)
        stages = stages if stage is None else [stage]
        if self._key and not any(map(self._has_key, stages)):
            known = dict.fromkeys(name for each in stages for one in self._schemas(each) for name in one["fields"])
            owner = "This pair of runs" if stage is None else f"Stage {stage!r}"
            raise unknown(owner, "field", next((name for name in self._key if name not in known), self._key), known)
        with collector_paused(True):
            found = (self._of_stage(name) if name in self._shared else [self._of_lone_stage(name)] for name in stages)
            return list(chain.from_iterable(found))

    def _schemas(self, stage: str) -> list[Any]:
        having = (history for history in self._histories if stage in history.manifest["stages"])
        return [schema for history in having for schema in StageReader(history, stage).codec.schemas]

    def _has_key(self, stage: str) -> bool:
        return any(schema.get("extra") or schema["fields"].keys() >= set(self._key) for schema in self._schemas(stage))

    def _extent(self, history: History, stage: str) -> tuple[StageReader, int]:
        reader = StageReader(history, stage)
        return reader, reader.rows_before(history.origins if self._origins is None else self._origins)

    def _of_lone_stage(self, stage: str) -> Difference:
        sizes = [
            plural(self._extent(history, stage)[1], "event") if stage in history.manifest["stages"] else None
            for history in self._histories
        ]
        return Difference(stage, None, WHOLE_STAGE, *sizes)

    def _sides(self, stage: str) -> Sides | None:
        """Both runs' rows, or None if they are the same."""
        sides = Sides(*(Side(*self._extent(history, stage)) for history in self._histories))
        return None if sides.are_same() else sides

    def _of_stage(self, stage: str) -> list[Difference]:
        if (sides := self._sides(stage)) is None:
            self._earlier_seqs[stage] = None
            return []
        old, new = sides.old, sides.new
        if self._key and self._has_key(stage):
            pairing = Pairing(sides, *(mixed(side.marks(self._key, side.seqs)) for side in (old, new)))
        elif "source" in (old.reader.kind, new.reader.kind):
            return self._align_source(stage, sides).differences(self._rtol, by_seq=False)
        else:
            pairing = Pairing(sides, self._causes(old, is_after=False), self._causes(new, is_after=True))
        return pairing.aligned(self._rtol).differences(self._rtol, by_seq=True)

    def _align_source(self, source: str, sides: Sides) -> Pairing:
        pairing = Pairing(sides, np.zeros(sides.old.count, np.int64), np.zeros(sides.new.count, np.int64))
        olds, news = pairing.aligned(self._rtol).pairs()
        self._earlier_seqs[source] = earlier = np.full(sides.new.count, NONE)
        earlier[news] = olds
        return pairing

    def _causes(self, side: Side, is_after: bool) -> Indices:
        """A number for each row's source and seq there, as in the run before, if both have that source."""
        history = side.reader.history
        stages, found = list(history.manifest["stages"]), causes(history, side.numbers(origins_of))
        labels = np.full(side.count, _LONE_SOURCE)
        for place in np.flatnonzero(np.bincount(found.sources)).tolist():
            if (source := stages[place]) in self._shared:
                labels[found.sources == place] = _END
                rows = np.flatnonzero((found.sources == place) & (found.seqs != NONE))
                seqs = self._earlier(source, found.seqs[rows]) if is_after else found.seqs[rows]
                labels[rows] = (seqs - NONE) * len(self._shared) + self._shared[source]
        return labels

    def _earlier(self, source: str, seqs: Indices) -> Indices:
        """The seqs that these source events had in the run before, or NONE."""
        if source not in self._earlier_seqs and len(seqs):
            self._earlier_seqs[source] = None
            if sides := self._sides(source):
                self._align_source(source, sides)
        earlier = self._earlier_seqs.get(source)
        return seqs if earlier is None else earlier[seqs]


def _replayed_part(before: History, after: History) -> int | None:
    """The number of origins that were replayed, if one run replayed only the start of the other."""
    for original, copy in ((before, after), (after, before)):
        replay = copy.manifest.get("replay")
        if replay and replay["upto"] is not None and replay["replayed_from"] == original.manifest["run_id"]:
            return int(replay["origins"])
    return None
