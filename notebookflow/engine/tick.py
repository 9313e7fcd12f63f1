"""One tick: some consecutive origins through the whole flow, in memory.

The meaning is one origin at a time. Without feedback, taking each stage's inputs in order of origin and then of edge
gives the same result for a whole batch at once. A failure lowers the tick's limit, and only what is below it is kept.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from notebookflow.engine.assembly import operator_for
from notebookflow.engine.batches import (
    ORIGIN,
    OWN,
    Failure,
    Inputs,
    Operator,
    Outcome,
    Refs,
    failure_at,
    stack,
    with_events,
)
from notebookflow.engine.effects.ledger import Ledger
from notebookflow.engine.effects.sites import Site
from notebookflow.engine.inputs.timers import periods
from notebookflow.engine.routing import Parcel, Routes, inputs_of
from notebookflow.events.codec import Events, concat
from notebookflow.graph.paths import FEEDBACK
from notebookflow.graph.stages import OnError, Sink
from notebookflow.graph.topology import Topology

Queues = defaultdict[str, list[Parcel]]


class Stop(NamedTuple):
    """The failure that stops a run."""

    stage: str
    failure: Failure


@dataclass(slots=True)
class Tick:
    first: int
    limit: int  # One past its last origin.
    outcomes: defaultdict[str, list[Outcome]] = field(default_factory=lambda: defaultdict(list))
    stop: Stop | None = None
    queues: Queues = field(default_factory=lambda: defaultdict(list))
    fed_back: Queues = field(default_factory=lambda: defaultdict(list))


def _origins(first: int, count: int) -> Refs:
    return np.arange(first, first + count).reshape(1, count)


class Machine:
    """A flow's operators and how far they have come."""

    def __init__(self, topology: Topology, max_rounds: int, operators: dict[str, Operator] | None = None) -> None:
        self.topology = topology
        self._max_rounds = max_rounds
        if operators is None:
            operators = {name: operator_for(topology, name) for name in topology.stages if name not in topology.sources}
        self.operators = operators
        self.ledger: Ledger | None = None
        self.inspect: Callable[[str, Inputs], None] | None = None  # Sees each stage's inputs first, and may raise.
        self.origins = 0
        self.emitted: Counter[str] = Counter()
        self.ended: set[str] = set()
        self._routes = {name: Routes(topology, name, list(operators)) for name in topology.stages}

    @property
    def is_columnar(self) -> bool:
        """No stage builds an object for each event. A feed of objects keeps its own pieces small."""
        stages = (self.topology.stages[name] for name, operator in self.operators.items() if not operator.is_columnar)
        return not self.topology.has_feedback and all(isinstance(each, Sink) and each.destination for each in stages)

    def set_policy(self, on_error: OnError) -> None:
        for name, operator in self.operators.items():
            operator.keep_going = (self.topology.stages[name].on_error or on_error) == "record"

    def take(self, arrivals: Sequence[tuple[str, Events]]) -> Tick:
        """Source events, in the order given."""
        tick = Tick(self.origins, self.origins + sum(len(events) for _, events in arrivals))
        origin, by_source = tick.first, defaultdict(list)
        for source, events in arrivals:
            if self.topology.has_feedback:
                for row in range(len(events)):
                    if not tick.stop:
                        self._keep(tick, source, [Outcome(events.slice(row, row + 1), _origins(origin + row, 1))])
                        self._settle(tick)
            else:
                by_source[source].append((events, _origins(origin, len(events))))
            origin += len(events)
        for source, pieces in by_source.items():
            batches, origins = zip(*pieces, strict=True)
            self._keep(tick, source, [Outcome(concat(batches), stack(origins))])
        self._round(tick)
        return self._close(tick)

    def end(self, source: str) -> Tick:
        """The end of a source, and with it of each stage that has no other left."""
        tick, ended, sources_of = Tick(self.origins, self.origins + 1), self.ended | {source}, self.topology.sources_of
        ending = [name for name in self.operators if source in sources_of[name] and sources_of[name] <= ended]
        if not self.topology.has_feedback:
            self._round(tick, ending)
        else:
            # What one stage flushes may come round to it again, so they flush one at a time until none has more.
            for _ in range(self._max_rounds + len(ending)):
                flushed = next((name for name in ending if self._end(tick, name)), None)
                self._settle(tick)
                if flushed is None or tick.stop:
                    break
            else:
                error = RuntimeError(
                    f"it still had more to emit after max_rounds={self._max_rounds} at the end of input"
                )
                tick.stop, tick.limit = Stop(str(flushed), Failure(tick.first, OWN, OWN, error)), tick.first
        if not tick.stop:
            self.ended = ended
        return self._close(tick)

    def fire(self, stage: str) -> Tick:
        """A stage's timer. In a replay by a flow where that stage has none, it only takes its origin."""
        tick = Tick(self.origins, self.origins + 1)
        if stage in periods(self.topology) and stage in self.operators:
            with self._site(tick, stage):
                outcomes = self.operators[stage].flush(tick.first)
            self._keep(tick, stage, outcomes)
            self._settle(tick)
        return self._close(tick)

    def _site(self, tick: Tick, stage: str) -> Site:
        return Site(self.ledger, stage, partial(self._first_seq, tick))

    def _first_seq(self, tick: Tick, stage: str, edge: int, origin: int) -> int:
        """How many events the stage upstream of this edge emitted before that origin."""
        upstream = self.topology.inputs[stage][edge].upstream
        seq = self.emitted[upstream]
        for outcome in reversed(tick.outcomes.get(upstream, ())):
            if outcome.events:
                earlier = bisect_left(outcome.lineage[ORIGIN], origin)
                seq -= len(outcome.events) - earlier
                if earlier:
                    break
        return seq

    def _close(self, tick: Tick) -> Tick:
        if tick.stop:
            for outcomes in tick.outcomes.values():
                outcomes[:] = [outcome.before(tick.limit) for outcome in outcomes]
        self.origins = tick.limit
        return tick

    def _settle(self, tick: Tick) -> None:
        """Drain one origin's feedback."""
        self._round(tick)
        for _ in range(self._max_rounds):
            if not tick.fed_back or tick.stop:
                return
            tick.queues, tick.fed_back = tick.fed_back, defaultdict(list)
            self._round(tick)
        while tick.fed_back and not tick.stop:
            name, parcels = tick.fed_back.popitem()
            inputs = inputs_of(self.operators[name], parcels)
            error = RuntimeError(f"its feedback had not drained after max_rounds={self._max_rounds} rounds")
            failures = [failure_at(inputs.refs, index, error) for index in range(len(inputs))]
            self._keep(tick, name, [Outcome(failures=failures)], inputs)

    def _round(self, tick: Tick, ending: Sequence[str] = ()) -> None:
        for name, operator in self.operators.items():
            if name in tick.queues:
                inputs = inputs_of(operator, tick.queues.pop(name))
                if tick.stop:
                    inputs = inputs.take(np.flatnonzero(inputs.refs[ORIGIN] < tick.limit))
                if len(inputs):
                    if self.inspect:
                        self.inspect(name, inputs)
                    with self._site(tick, name):
                        outcomes = operator.advance(inputs)
                    for part in inputs.parts:
                        part.objects = None
                    self._keep(tick, name, outcomes, inputs)
            if name in ending:
                self._end(tick, name)

    def _end(self, tick: Tick, name: str) -> bool:
        with self._site(tick, name):
            outcomes = [] if tick.stop else self.operators[name].end(tick.first)
        self._keep(tick, name, outcomes)
        return bool(outcomes)

    def _keep(self, tick: Tick, name: str, outcomes: list[Outcome], inputs: Inputs | None = None) -> None:
        if self.ledger and (halt := self.ledger.halt) and halt.origin < tick.limit:
            tick.stop, tick.limit = Stop(halt.stage, Failure(halt.origin, OWN, OWN, halt.error)), halt.origin
        if inputs is not None:
            outcomes = outcomes or [Outcome()]
            outcomes[0].received = inputs.refs
        for outcome in outcomes:
            tick.outcomes[name].append(outcome)
            if outcome.failures:
                self._fail(tick, name, outcome, inputs)
            if outcome.events:
                self._route(tick, name, outcome, outcome.events)

    def _fail(self, tick: Tick, name: str, outcome: Outcome, inputs: Inputs | None) -> None:
        if inputs is not None:
            outcome.failures = with_events(outcome.failures, inputs)
        first = outcome.failures[0]
        if self.ledger and not self.operators[name].keep_going:
            for failure in outcome.failures:
                self.ledger.retry_later(name, failure.origin)
        if not self.operators[name].keep_going and first.origin < tick.limit:
            tick.stop, tick.limit = Stop(name, first), first.origin

    def _route(self, tick: Tick, name: str, outcome: Outcome, events: Events) -> None:
        first = self.emitted[name]
        self.emitted[name] = first + len(events)
        for edge, parcel in self._routes[name].parcels(outcome, events, first):
            (tick.fed_back if edge.kind == FEEDBACK else tick.queues)[edge.stage].append(parcel)
