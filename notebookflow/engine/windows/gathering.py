"""The outcomes of many windows' operators, as one outcome in the order of the inputs that caused them.

A window's operator is given each input's position in place of its origin, since several inputs can share an origin.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from notebookflow.engine.batches import LINK, NO_REFS, ORIGIN, Failure, Outcome, Refs, stack
from notebookflow.events.codec import Events, Indices, concat

SLOTS_PER_WINDOW = 1 << 32


def _renumbered(pieces: list[tuple[int, Refs]]) -> Refs:
    refs = np.concatenate([refs for _, refs in pieces], axis=1)
    refs[LINK] += np.repeat([serial * SLOTS_PER_WINDOW for serial, _ in pieces], [refs.shape[1] for _, refs in pieces])
    return refs


def _in_order(refs: Refs) -> tuple[Refs, Indices | None]:
    positions = refs[ORIGIN]
    if (positions[1:] >= positions[:-1]).all():
        return refs, None
    order = np.argsort(positions, kind="stable")
    return refs.take(order, axis=1), order


class Gathering:
    """What has the same position stays in the order in which it was added."""

    def __init__(self) -> None:
        self._events: list[Events] = []
        self._lineage: list[tuple[int, Refs]] = []
        self._folded: list[tuple[int, Refs]] = []
        self.failures: list[Failure] = []

    def add(self, serial: int, outcomes: Sequence[Outcome]) -> None:
        """What the operator of the stage's window number `serial` emitted and folded."""
        for outcome in outcomes:
            if outcome.events:
                self._events.append(outcome.events)
                self._lineage.append((serial, outcome.lineage))
            if outcome.folded is not None:
                self._folded.append((serial, outcome.folded))

    def add_whole(self, serial: int, outcomes: Sequence[Outcome]) -> None:
        """The same, and its failures too."""
        self.add(serial, outcomes)
        self.failures += [failure for outcome in outcomes for failure in outcome.failures]

    def outcome(self, origins: Indices, processed: list[Refs], late: Refs = NO_REFS) -> Outcome:
        """With each position turned back into its origin."""
        outcome = Outcome(processed=stack(processed) if processed else NO_REFS, dropped=[("late", late)])
        if self._events:
            outcome.lineage, order = _in_order(_renumbered(self._lineage))
            outcome.lineage[ORIGIN] = origins[outcome.lineage[ORIGIN]]
            outcome.events = concat(self._events) if order is None else concat(self._events).take(order)
        if self._folded:
            outcome.folded = _in_order(_renumbered(self._folded))[0]
            outcome.folded[ORIGIN] = origins[outcome.folded[ORIGIN]]
        failures = sorted(self.failures, key=lambda failure: failure.origin)
        outcome.failures = [failure._replace(origin=int(origins[failure.origin])) for failure in failures]
        return outcome
