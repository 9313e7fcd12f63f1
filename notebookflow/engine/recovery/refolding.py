"""Rebuilding state from a run's journals, by the same ticks that made them.

Transforms are not called: their recorded outputs stand in. Folds and joins run, and must emit what they did before.
A stage whose state is in a checkpoint runs only from there on.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from notebookflow.archive.storage.checkpoints import Checkpoint
from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.journal import Cursor, payload
from notebookflow.archive.storage.layout import ERRORS, FOLDED, side
from notebookflow.archive.storage.versions import lacking
from notebookflow.engine.assembly import operator_for
from notebookflow.engine.batches import EDGE, LINK, ORIGIN, OWN, SEQ, Inputs, Operator, Outcome, Refs, stack
from notebookflow.engine.effects.ledger import Ledger
from notebookflow.engine.effects.recall import Recall
from notebookflow.engine.inputs.feeding import End
from notebookflow.engine.inputs.script import Script
from notebookflow.engine.inputs.timers import Firing
from notebookflow.engine.operators.matching import Matcher
from notebookflow.engine.pacing import Pace
from notebookflow.engine.recording import lineage_rows
from notebookflow.engine.recovery.checkpointing import START, keepers, restored
from notebookflow.engine.recovery.comparing import first_mismatch, refusal
from notebookflow.engine.step import stage_named
from notebookflow.engine.tick import Machine
from notebookflow.engine.windows.sessions import Sessions
from notebookflow.errors import FlowError, ResumeError
from notebookflow.events.codec import Events
from notebookflow.events.collector import collector_paused
from notebookflow.graph.stages import Join
from notebookflow.graph.stateful import Stateful
from notebookflow.graph.topology import Topology

REFOLD_EVENTS = 2048


def stored_lineage(topology: Topology, stage: str, batches: Sequence[pa.RecordBatch]) -> Refs:
    rows = lineage_rows(topology, stage)
    pieces = [np.zeros((4 if LINK in rows.values() else 3, len(batch)), np.int64) for batch in batches]
    for piece, batch in zip(pieces, batches, strict=True):
        for name in rows.keys() & batch.schema.names:
            piece[rows[name]] = batch.column(name).to_numpy()
    return stack(pieces)


class _Recorded(Operator):
    """Gives back the outputs that its inputs had."""

    def __init__(self, topology: Topology, stage: str, history: History, rows: Counter[str]) -> None:
        self._topology = topology
        self._stage = stage
        self._cursor = Cursor(history.journal(stage), rows[stage])

    def advance(self, inputs: Inputs) -> list[Outcome]:
        newest = np.full(len(self._topology.inputs[self._stage]), -1)
        np.maximum.at(newest, inputs.refs[EDGE], inputs.refs[SEQ])
        outcomes = []
        while (batch := self._cursor.peek()) is not None:
            lineage = stored_lineage(self._topology, self._stage, [batch])
            later = np.flatnonzero(lineage[SEQ] > newest[lineage[EDGE]])
            if count := int(later[0]) if len(later) else len(batch):
                events = payload(self._topology.codecs[self._stage], self._cursor.read(count))
                outcomes.append(Outcome(events, lineage[:, :count]))
            if len(later):
                break
        return outcomes


class _Checked(Operator):
    """Runs a real operator on the inputs that did not fail before, and holds it to its journal."""

    def __init__(self, topology: Topology, stage: str, history: History, rows: Counter[str], inner: Operator) -> None:
        self._topology = topology
        self._stage = stage
        self.inner = inner
        self._emitted = Cursor(history.journal(stage), rows[stage])
        self._lacking = lacking(history.journal(stage))
        self._folded = Cursor(history.journal(side(stage, FOLDED)), rows[side(stage, FOLDED)])
        self._failed: dict[int, list[int]] = {}
        for batch in history.journal(side(stage, ERRORS)).batches(rows[side(stage, ERRORS)]):
            for edge, seq in zip(batch["_edge"].to_pylist(), batch["_parent"].to_pylist(), strict=True):
                self._failed.setdefault(edge, []).append(seq)
        self._failed_seqs = {edge: np.sort(seqs) for edge, seqs in self._failed.items()}
        failed = ((edge, seq) for edge, seqs in self._failed.items() for seq in seqs)
        if isinstance(self.inner, Matcher):
            self.inner.forget(set(failed))
        if isinstance(self.inner, Sessions):  # An input that failed at the close had shaped its session before.
            self.inner.failed_before = set(failed)
            self.inner.keep_going, self._failed_seqs = True, {}

    def advance(self, inputs: Inputs) -> list[Outcome]:
        for edge, seqs in self._failed_seqs.items():
            nearest = seqs[np.searchsorted(seqs, inputs.refs[SEQ]).clip(max=len(seqs) - 1)]
            inputs = inputs.take(np.flatnonzero((inputs.refs[EDGE] != edge) | (nearest != inputs.refs[SEQ])))
        return self._checked(self.inner.advance(inputs) if len(inputs) else [])

    def end(self, origin: int) -> list[Outcome]:
        return self._checked(self.inner.end(origin))

    def flush(self, origin: int) -> list[Outcome]:
        return self._checked(self.inner.flush(origin))

    def _checked(self, outcomes: list[Outcome]) -> list[Outcome]:
        for outcome in outcomes:
            for origin, edge, _, error, _ in outcome.failures:
                if isinstance(error, ResumeError):
                    raise error
                if edge != OWN:
                    raise refusal(f"{self._stage!r} now fails on origin {origin}, with {error!r}") from error
            outcome.failures = []
            if outcome.events:
                self._compare(outcome.events, outcome.lineage)
            if outcome.folded is not None and (count := outcome.folded.shape[1]):
                batches = self._folded.read(count)
                slots = stored_lineage(self._topology, self._stage, batches)[LINK] if batches else []
                if not np.array_equal(slots, outcome.folded[LINK]):
                    raise refusal(f"{self._stage!r} now groups its inputs by other keys")
        return outcomes

    def _compare(self, events: Events, lineage: Refs) -> None:
        seq, batches = self._emitted.position, self._emitted.read(len(events))
        if found := first_mismatch(payload(events.codec, batches), events, seq, lacking=self._lacking):
            raise refusal(f"{self._stage!r} no longer emits what was recorded: {found}")
        moved = np.flatnonzero(stored_lineage(self._topology, self._stage, batches)[ORIGIN] != lineage[ORIGIN])
        if len(moved):
            raise refusal(f"{self._stage!r} now emits seq {seq + moved[0]} at another origin")

    def check_reached(self, origin: int) -> None:
        if (batch := self._emitted.peek()) is not None and batch["_origin"][0].as_py() < origin:
            raise refusal(f"{self._stage!r} no longer emits seq {self._emitted.position}, which was recorded")


def keeping_state(topology: Topology, stage: str) -> str:
    """The name of a stage that has a state to ask for."""
    name = stage_named(topology.stages, stage)
    if not isinstance(topology.stages[name], Stateful | Join):
        raise FlowError(f"{name!r} is a {topology.stages[name].kind}, and keeps no state.")
    return name


def refold(
    topology: Topology,
    history: History,
    max_rounds: int,
    origins: int,
    on_progress: Callable[[int], None] = lambda origins: None,
) -> dict[str, Operator]:
    """The operator of each stateful stage and join, as it was after the first `origins` origins."""
    keeping = keepers(topology)
    checkpoint, operators = restored(topology, history, origins)
    if unsaved := [name for name in keeping if name not in operators]:
        # Those upstream run too, to give them their inputs.
        fresh = {name: operator_for(topology, name) for name in topology.reach(*unsaved) if name in keeping}
        if checkpoint.origins:
            _fold_between(topology, history, max_rounds, fresh, START, checkpoint.origins, on_progress)
        operators |= fresh
    if operators:
        _fold_between(topology, history, max_rounds, operators, checkpoint, origins, on_progress)
    return operators


def _fold_between(
    topology: Topology,
    history: History,
    max_rounds: int,
    folds: dict[str, Operator],
    start: Checkpoint,
    origins: int,
    on_progress: Callable[[int], None],
) -> None:
    """Take operators that stand at `start` on to `origins`."""
    needed, rows = topology.reach(*folds) - topology.sources.keys(), Counter(start.rows)
    checked = {name: _Checked(topology, name, history, rows, inner) for name, inner in folds.items()}
    operators: dict[str, Operator] = {
        name: checked.get(name) or _Recorded(topology, name, history, rows)
        for name in topology.stages
        if name in needed
    }
    for operator in operators.values():
        operator.keep_going = True  # Past feedback that did not drain, which was recorded if it is met here.
    machine, script = Machine(topology, max_rounds, operators), Script(topology, history, start.origins, origins)
    machine.origins, machine.emitted, machine.ended = start.origins, rows.copy(), set(start.ended)
    machine.ledger = ledger = Ledger(topology, None, Recall(history))
    pace = Pace(REFOLD_EVENTS)  # Slow handlers get short batches, so that a stop need not wait for long.
    while script.spans:
        done, started = machine.origins, time.perf_counter()
        ledger.begin(done)
        with collector_paused(True):
            intake = script.next(pace.size)
            if isinstance(intake, End):
                machine.end(intake.source)
            elif isinstance(intake, Firing):
                machine.fire(intake.stage)
            else:
                machine.take([(piece.source, piece.events) for piece in intake])
                pace.observe(machine.origins - done, time.perf_counter() - started)
        if ledger.halt:
            raise ledger.halt.error
        on_progress(machine.origins)
    for operator in checked.values():
        operator.check_reached(origins)
