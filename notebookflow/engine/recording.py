"""A tick as the rows and counts of one commit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from notebookflow.archive.storage.journal import to_batch
from notebookflow.archive.storage.layout import DROPPED, ERRORS, FOLDED, REASONS, count_key, side
from notebookflow.engine.batches import EDGE, LINK, ORIGIN, OWN, SEQ, Failure, Outcome, Refs, stack, with_link
from notebookflow.engine.failures import details
from notebookflow.errors import FlowError
from notebookflow.events.codec import Events, concat
from notebookflow.graph.topology import Topology

_LINKS = {"join": "_catalog", "stateful": "_slot"}
_INT64 = pa.int64()
_ERRORS = pa.schema(
    [(name, _INT64) for name in ("_origin", "_edge", "_parent")]
    + [(name, pa.large_string()) for name in ("error", "message", "traceback", "event")]
)


def lineage_rows(topology: Topology, stage: str) -> dict[str, int]:
    """The lineage columns that a stage's journal stores, and the row of the matrix that each is."""
    rows = {"_origin": ORIGIN, "_parent": SEQ} | ({"_edge": EDGE} if len(topology.inputs[stage]) > 1 else {})
    link = _LINKS.get(topology.stages[stage].kind)
    return rows | {link: LINK} if link else rows


def _columns(refs: Refs, rows: Mapping[str, int]) -> dict[str, pa.Array]:
    count = refs.shape[1]
    return {
        name: pa.Array.from_buffers(_INT64, count, [None, pa.py_buffer(np.ascontiguousarray(refs[row]))])
        for name, row in rows.items()
    }


def _table(columns: dict[str, pa.Array]) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(list(columns.values()), names=list(columns))


class Recording:
    """Gathers one commit."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self.batches: dict[str, pa.RecordBatch] = {}
        self.counts: Counter[str] = Counter()
        self.emitted: dict[str, tuple[Events, Refs]] = {}

    def add(self, stage: str, outcomes: Sequence[Outcome]) -> None:
        edges = len(self._topology.inputs[stage])
        emitting = [outcome for outcome in outcomes if outcome.events]
        if emitting:
            events = concat([outcome.events for outcome in emitting if outcome.events])
            self.emitted[stage] = events, stack([outcome.lineage for outcome in emitting])
        if not edges:  # A source's own rows are written with their envelopes, elsewhere.
            return
        rows = lineage_rows(self._topology, stage)
        if emitting:
            self.batches[stage] = to_batch(events, _columns(self.emitted[stage][1], rows))
        drops, folded, failures = [], [], []
        for outcome in outcomes:
            self._count(stage, edges, "received", outcome.received)
            self._count(stage, edges, "processed", outcome.processed)
            for reason, refs in outcome.dropped:
                if refs.shape[1]:
                    self._count(stage, 0 if reason == "unrouted" else edges, reason, refs)
                    drops.append(with_link(refs, REASONS.index(reason)))
            if outcome.folded is not None and outcome.folded.shape[1]:
                folded.append(outcome.folded)
            failures += outcome.failures
        if drops:
            refs = stack(drops)
            refs = refs if len(drops) == 1 else refs.take(np.lexsort((refs[LINK], refs[ORIGIN])), axis=1)
            names = {"_origin": ORIGIN, "_edge": EDGE, "_parent": SEQ, "_reason": LINK}
            self.batches[side(stage, DROPPED)] = _table(_columns(refs, names))
        if folded:
            del rows["_origin"]
            self.batches[side(stage, FOLDED)] = _table(_columns(stack(folded), rows))
        if failures:
            self.add_failures(stage, sorted(failures, key=lambda failure: failure.origin))

    def add_failures(self, stage: str, failures: Sequence[Failure]) -> None:
        rows = [{"_origin": each.origin, "_edge": each.edge, "_parent": each.seq} | details(each) for each in failures]
        self.batches[side(stage, ERRORS)] = pa.RecordBatch.from_pylist(rows, _ERRORS)
        self.counts.update(count_key(stage, failure.edge, "failed") for failure in failures)

    def _count(self, stage: str, edges: int, what: str, refs: Refs) -> None:
        if not refs.shape[1]:
            return
        if edges > 1:
            for edge, count in enumerate(np.bincount(refs[EDGE]).tolist()):
                if count:
                    self.counts[count_key(stage, edge, what)] += count
        else:
            self.counts[count_key(stage, 0 if edges else OWN, what)] += refs.shape[1]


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
