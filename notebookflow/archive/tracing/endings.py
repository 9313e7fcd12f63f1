"""Why events went no further along an edge: they were dropped, a stage failed on them, or they are still waiting."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from notebookflow.archive.reading.fields import type_field
from notebookflow.archive.reading.reader import Rows, StageReader
from notebookflow.archive.storage.layout import DROPPED, ERRORS, REASONS, side
from notebookflow.archive.tracing.links import among
from notebookflow.events.codec import Indices

OUTCOMES = ("failed", "dropped", "waiting")  # The gravest first.


class Ending(NamedTuple):
    """What became of row `seq` of `stage` in the stage `at`."""

    stage: str
    seq: int
    at: str
    outcome: str
    reason: str


class Endings:
    """Finds the endings of some rows of one stage, whose seqs ascend."""

    def __init__(self, reader: StageReader, rows: Rows) -> None:
        self._history = reader.history
        self._stage = reader.name
        self._rows = rows
        self._fatal = reader.history.manifest.get("failure")

    def lost(self, taker: StageReader, edge: int, first_origin: int, last_origin: int) -> list[Ending]:
        """Those that `taker` dropped or failed on."""
        drops = self._recorded(taker.name, DROPPED, edge, first_origin, last_origin)
        found = [Ending(self._stage, row["_parent"], taker.name, "dropped", REASONS[row["_reason"]]) for row in drops]
        # A sink fails after the commit, so its failure is in a later one.
        last_origin = self._history.origins if taker.kind == "sink" else last_origin
        errors = self._recorded(taker.name, ERRORS, edge, first_origin, last_origin)
        return found + [self._failed(row["_parent"], taker.name, row) for row in errors]

    def _recorded(self, stage: str, table: str, edge: int, first: int, last: int) -> Iterator[dict[str, Any]]:
        journal = self._history.journal(side(stage, table))
        for batch in map(journal.read, journal.blocks_of(first, last)):
            is_mine = (batch["_edge"].to_numpy() == edge) & among(batch["_parent"].to_numpy(), self._rows.seqs)
            if is_mine.any():
                yield from batch.filter(is_mine).to_pylist()

    def _failed(self, seq: int, at: str, failure: dict[str, Any]) -> Ending:
        return Ending(self._stage, seq, at, "failed", f"{failure['error']}: {failure['message']}")

    def untaken(self) -> list[Ending]:
        """Admitted events that no commit has taken. The first in line is the one that stopped a failed run."""
        history, fatal, culprit = self._history, self._fatal, None
        stages = history.manifest["stages"]
        finite = {name for name, stage in stages.items() if stage["kind"] == "source" and not stage["live"]}
        is_next = [source for source, _ in history.waiting(history.consumed)[:1]] == [self._stage]
        if fatal and fatal["origin"] == history.origins and is_next and finite <= history.ended:
            culprit = history.consumed[self._stage]
        return [
            self._failed(seq, fatal["stage"], fatal)
            if fatal and seq == culprit
            else Ending(self._stage, seq, self._stage, "waiting", "not yet processed")
            for seq in self._rows.seqs.tolist()
        ]

    def undelivered(self, sink: StageReader, deliveries: Indices, seqs: Indices) -> list[Ending]:
        """Of the rows `seqs`, which a sink is to get as `deliveries`, those that it has not had."""
        fatal, is_due = self._fatal, deliveries >= sink.visible
        return [
            self._failed(seq, sink.name, fatal)
            if fatal and (fatal["stage"], delivery) == (sink.name, sink.visible)
            else Ending(self._stage, seq, sink.name, "waiting", "not yet delivered")
            for delivery, seq in zip(deliveries[is_due].tolist(), seqs[is_due].tolist(), strict=True)
        ]

    def held(self, edge: dict[str, Any], settled: list[int], reason: str) -> list[Ending]:
        """Those that an edge carried to a waiting join or a session, which has not settled them."""
        is_carried = np.isin(type_field(self._rows.events).values(), edge["types"])
        seqs = np.setdiff1d(self._rows.seqs[is_carried], settled)
        return [Ending(self._stage, seq, edge["to"], "waiting", reason) for seq in seqs.tolist()]
