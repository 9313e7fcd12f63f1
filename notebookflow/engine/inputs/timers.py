"""Wall-clock timers. A firing is an input like any other: it takes an origin, and a replay reads it from the log."""

from __future__ import annotations

import time
from collections import Counter
from typing import NamedTuple

from notebookflow.graph.stateful import Stateful
from notebookflow.graph.topology import Topology
from notebookflow.graph.triggers import Trigger


class Firing(NamedTuple):
    stage: str


def now_microseconds() -> int:
    return time.time_ns() // 1000


def periods(topology: Topology) -> dict[str, int]:
    """In microseconds, for each stage that emits by the clock."""
    emits = {name: stage.emit for name, stage in topology.stages.items() if isinstance(stage, Stateful)}
    return {name: emit.microseconds for name, emit in emits.items() if isinstance(emit, Trigger) and emit.microseconds}


class Timers:
    """A stage's timer is set by its first input since it last fired, so a quiet stream writes nothing."""

    def __init__(self, topology: Topology) -> None:
        self._periods = periods(topology)
        self._upstream = {name: [edge.upstream for edge in topology.inputs[name]] for name in self._periods}
        self._offered = dict.fromkeys(self._periods, 0)
        self._due: dict[str, int] = {}

    def note(self, emitted: Counter[str]) -> None:
        """Set the timer of each stage that has been offered more, for the end of the present period."""
        for stage, period in self._periods.items():
            offered = sum(emitted[name] for name in self._upstream[stage])
            if offered > self._offered[stage]:
                self._offered[stage] = offered
                self._due.setdefault(stage, (now_microseconds() // period + 1) * period)

    def seconds_left(self) -> float | None:
        """Until the next firing; None if no timer is set."""
        due = min(self._due.copy().values(), default=None)
        return None if due is None else max(0, due - now_microseconds()) / 1e6

    def take(self) -> Firing | None:
        if self.seconds_left() != 0:
            return None
        stage = min(self._due, key=self._due.__getitem__)
        del self._due[stage]
        return Firing(stage)
