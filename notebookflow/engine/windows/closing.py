"""Folding sessions that have closed. One fold takes many at once, each as if it were alone and in the order given."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from notebookflow.engine.batches import EDGE, LINK, ORIGIN, SEQ, Inputs, Operator, Outcome, Refs, with_events
from notebookflow.engine.effects.sites import here
from notebookflow.engine.windows.gathering import SLOTS_PER_WINDOW, Gathering
from notebookflow.engine.windows.lending import HeldInputs, lender
from notebookflow.events.codec import Codec, Indices
from notebookflow.graph.stateful import Stateful
from notebookflow.graph.windows import Window

Held = tuple[int, int, int, int, Any]  # An input's time, number in order of arrival, edge, seq and event.
FoldFor = Callable[[list[Window]], Operator]

FOLDED_TOGETHER_EVENTS = 2048  # A fold takes no further session past this, so that its events stay in the cache.


class Closed(NamedTuple):
    position: int  # Of the input that closed it.
    window: Window
    held: list[Held]


class Closing:
    def __init__(self, stage: Stateful, codec: Codec, fold_for: FoldFor) -> None:
        """`codec` is that of the stage's inputs."""
        self._codec, self._fold_for, self._lend = codec, fold_for, lender(stage)
        self.count = 0  # Sessions are numbered as they close.

    def fold(self, closed: list[Closed], gathering: Gathering, origins: Indices, keep_going: bool) -> list[Refs]:
        """Add what they emit to `gathering`, and give the inputs that were processed."""
        processed = []
        for sessions in _in_groups(closed):
            positions = np.array([session.position for session in sessions])
            here().origins = own = origins[positions]
            inputs, windows = self._inputs(sessions), [session.window for session in sessions]
            outcomes = self._outcomes(inputs, windows, keep_going)
            for outcome in outcomes:
                folded = None if outcome.folded is None else self._placed(outcome.folded, positions)
                gathering.add(0, [Outcome(outcome.events, self._placed(outcome.lineage, positions), folded=folded)])
                processed.append(np.vstack([own[outcome.processed[ORIGIN]], outcome.processed[EDGE:LINK]]))
            failures = sorted((each for outcome in outcomes for each in outcome.failures), key=attrgetter("origin"))
            gathering.failures += [each._replace(origin=int(positions[each.origin])) for each in failures]
            self.count += len(sessions)
            if failures and not keep_going:
                break
        return processed

    def _inputs(self, sessions: list[Closed]) -> Inputs:
        """In order of time within each session, and with its place in the list as their origin."""
        rows = [held for session in sessions for held in sorted(session.held)]
        places = np.repeat(np.arange(len(sessions)), [len(session.held) for session in sessions])
        refs = np.array([places, [held[2] for held in rows], [held[3] for held in rows]], np.int64)
        return HeldInputs(self._codec, [held[4] for held in rows], refs, self._lend)

    def _outcomes(self, inputs: Inputs, windows: list[Window], keep_going: bool) -> list[Outcome]:
        if not len(inputs):
            return []
        fold = self._fold_for(windows)
        fold.keep_going = keep_going
        outcomes = fold.advance(inputs)
        failures = with_events([each for outcome in outcomes for each in outcome.failures], inputs)
        if keep_going or not failures:
            return [*(replace(each, failures=[]) for each in outcomes), Outcome(failures=failures), *fold.flush(0)]
        # The run stops here, but the sessions before this one still emit. Nothing of it may reach `output`.
        earlier = inputs.take(np.flatnonzero(inputs.refs[ORIGIN] < failures[0].origin))
        return [*self._outcomes(earlier, windows, keep_going), Outcome(failures=failures)]

    def _placed(self, refs: Refs, positions: Indices) -> Refs:
        places = refs[ORIGIN]
        return np.array([positions[places], refs[EDGE], refs[SEQ], (self.count + places) * SLOTS_PER_WINDOW])


def _in_groups(closed: list[Closed]) -> Iterator[list[Closed]]:
    start = events = 0
    for stop, session in enumerate(closed, 1):
        events += len(session.held)
        if events >= FOLDED_TOGETHER_EVENTS or stop == len(closed):
            yield closed[start:stop]
            start, events = stop, 0
