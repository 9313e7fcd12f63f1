"""A tick as the rows and counts of one commit."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from notebookflow.archive.storage.history import EVENTS
from notebookflow.archive.storage.journal import to_batch
from notebookflow.archive.storage.layout import DROPPED, ERRORS, FOLDED, REASONS, count_key, side
from notebookflow.engine.batches import EDGE, LINK, ORIGIN, OWN, SEQ, Failure, Outcome, Refs, stack, with_link
from notebookflow.engine.failures import as_rows
from notebookflow.engine.inputs.admission import Admissions
from notebookflow.engine.inputs.feeding import Piece
from notebookflow.engine.inputs.requests import stamp
from notebookflow.engine.inputs.schedule import Schedule
from notebookflow.errors import FlowError
from notebookflow.events.codec import Events, concat
from notebookflow.graph.topology import Topology

_LINKS = {"join": "_catalog", "stateful": "_slot"}
_DROPPED_ROWS = {"_origin": ORIGIN, "_edge": EDGE, "_parent": SEQ, "_reason": LINK}
_INT64 = pa.int64()


def lineage_rows(topology: Topology, stage: str) -> dict[str, int]:
    """The lineage columns that a stage's journal stores, and the row of the matrix that each is."""
    rows = {"_origin": ORIGIN, "_parent": SEQ} | ({"_edge": EDGE} if len(topology.inputs[stage]) > 1 else {})
    link = _LINKS.get(topology.stages[stage].kind)
    return rows | {link: LINK} if link else rows


def _columns(refs: Refs, rows: Mapping[str, int]) -> dict[str, pa.Array]:
    count, buffers = refs.shape[1], [None, pa.py_buffer(np.ascontiguousarray(refs))]
    return {name: pa.Array.from_buffers(_INT64, count, buffers, 0, row * count) for name, row in rows.items()}


def _table(refs: Refs, rows: Mapping[str, int]) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(list(_columns(refs, rows).values()), list(rows))


class Commit:
    """One commit, as it is gathered."""

    __slots__ = ("batches", "counts", "emitted", "inputs", "positions")

    def __init__(self) -> None:
        self.batches: dict[str, pa.RecordBatch] = {}
        self.counts: defaultdict[str, int] = defaultdict(int)
        self.emitted: dict[str, tuple[Events, Refs]] = {}
        self.inputs: list[list[Any]] = []
        self.positions: dict[str, Any] = {}

    def record(self) -> dict[str, Any]:
        """What the commit log says of it besides its blocks. If nothing, there is nothing to commit."""
        parts = ("inputs", self.inputs), ("positions", self.positions), ("counts", self.counts)
        return {key: part for key, part in parts if part}

    def add_failures(self, stage: str, failures: Sequence[Failure]) -> None:
        self.batches[side(stage, ERRORS)] = as_rows(failures)
        for failure in failures:
            self.counts[count_key(stage, failure.edge, "failed")] += 1


class Recorder:
    """Fills the commits of one run."""

    def __init__(self, topology: Topology, schedule: Schedule, admissions: Admissions) -> None:
        self._schedule, self._admissions = schedule, admissions
        self._layouts = {name: (len(edges), lineage_rows(topology, name)) for name, edges in topology.inputs.items()}
        self._envelopes: dict[str, dict[str, pa.DataType]] = {}

    def add_sources(self, commit: Commit, pieces: list[Piece], count: int) -> None:
        """The first `count` events of these pieces. Those that were admitted are in their journals already."""
        inputs, rows = commit.inputs, defaultdict(list)
        for whole in pieces:
            (source, events, envelope, position), _ = whole.split(count)
            count -= (size := len(events))
            if position and position != (feeder := self._schedule.feeders[source]).recorded:
                commit.positions[source] = feeder.recorded = position
            if not size:
                continue
            if inputs and inputs[-1][1] == source:
                inputs[-1][2] += size
            else:
                inputs.append([EVENTS, source, size])
            if envelope is None:
                self._admissions.taken[source] += size
            else:
                rows[source].append(to_batch(events, self._envelope(source, size, envelope)))
        for source, parts in rows.items():
            commit.batches[source] = parts[0] if len(parts) == 1 else pa.concat_batches(parts)

    def _envelope(self, source: str, count: int, given: Mapping[str, pa.Array]) -> dict[str, pa.Array]:
        """A segment has one set of columns, though a fork's replayed rows may be from another kind of feed."""
        columns = stamp(count)
        columns.update(given)
        if source not in self._envelopes:
            feeder = self._schedule.feeders.get(source)
            declared = {field.name: field.type for field in feeder.feed.columns} if feeder else {}
            self._envelopes[source] = {name: column.type for name, column in columns.items()} | declared
        kinds = self._envelopes[source]
        return {name: columns[name] if name in columns else pa.nulls(count, kind) for name, kind in kinds.items()}

    def add(self, commit: Commit, stage: str, outcomes: Sequence[Outcome]) -> None:
        (edges, rows), counts = self._layouts[stage], commit.counts
        emitted, lineages, drops, folded, failures = [], [], [], [], []
        for outcome in outcomes:
            if outcome.events:
                emitted.append(outcome.events)
                lineages.append(outcome.lineage)
            if not edges:  # A source's own rows are written with their envelopes, by `add_sources`.
                continue
            _count(counts, stage, edges, "received", outcome.received)
            _count(counts, stage, edges, "processed", outcome.processed)
            for reason, refs in outcome.dropped:
                if refs.size:
                    _count(counts, stage, 0 if reason == "unrouted" else edges, reason, refs)
                    drops.append(with_link(refs, REASONS.index(reason)))
            if outcome.folded is not None and outcome.folded.size:
                folded.append(outcome.folded)
            failures += outcome.failures
        if emitted:
            events, lineage = commit.emitted[stage] = concat(emitted), stack(lineages)
            if edges:
                commit.batches[stage] = to_batch(events, _columns(lineage, rows))
        if drops:
            refs = stack(drops)
            refs = refs if len(drops) == 1 else refs.take(np.lexsort((refs[LINK], refs[ORIGIN])), axis=1)
            commit.batches[side(stage, DROPPED)] = _table(refs, _DROPPED_ROWS)
        if folded:
            of_inputs = {name: row for name, row in rows.items() if row != ORIGIN}
            commit.batches[side(stage, FOLDED)] = _table(stack(folded), of_inputs)
        if failures:
            commit.add_failures(stage, sorted(failures, key=lambda failure: failure.origin))


def _count(counts: dict[str, int], stage: str, edges: int, what: str, refs: Refs) -> None:
    if not refs.size:
        return
    if edges > 1:
        for edge, count in enumerate(np.bincount(refs[EDGE]).tolist()):
            if count:
                counts[count_key(stage, edge, what)] += count
    else:
        counts[count_key(stage, 0 if edges else OWN, what)] += refs.shape[1]


def check_balance(topology: Topology, counts: Counter[str], emitted: Counter[str], has_ended: bool) -> None:
    """Nothing vanishes: every edge was given all that its upstream stage emitted, and accounts for each event."""
    for stage, edges in topology.inputs.items():
        may_hold = not has_ended and topology.stages[stage].holds_inputs
        for edge in edges:
            received = counts[count_key(stage, edge.index, "received")]
            settled = sum(counts[count_key(stage, edge.index, what)] for what in ("processed", "failed", *REASONS))
            carries_all = len(edge.classes) == len(topology.classes[edge.upstream])
            sent = emitted[edge.upstream] if carries_all else received
            if sent != received or settled > received or (settled < received and not may_hold):
                raise FlowError(
                    f"Events vanished between {edge.upstream!r} and {stage!r}: {sent} were sent, {received} received "
                    f"and {settled} accounted for. This is a fault in notebookflow; please report it."
                )
