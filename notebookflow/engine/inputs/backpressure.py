"""What the leases of a run's followers allow it: how many events a tick may take, and an inbox admit."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from notebookflow.archive.storage.leases import FOLLOWERS, Lease, living
from notebookflow.archive.storage.writer import Writer
from notebookflow.errors import FollowerBehind
from notebookflow.graph.paths import CATALOG, FEEDBACK
from notebookflow.graph.stages import Source, Stage
from notebookflow.graph.stateful import Stateful
from notebookflow.graph.topology import Topology
from notebookflow.graph.triggers import always

# A run that is held back looks at the leases again after a pause, which doubles for as long as it is held.
HELD_SECONDS_MIN = 0.0005
HELD_SECONDS_MAX = 0.025


class Supply(NamedTuple):
    """Where a stage's events come from."""

    sources: frozenset[str]
    multiplies: bool  # One source event may become several of them.


def _may_emit_several(stage: Stage) -> bool:
    """For one input, as opposed to a timer or the end of input."""
    if not isinstance(stage, Stateful):
        return stage.holds_inputs or stage.returns.many
    if stage.window is not None:
        return not stage.waits_for_end
    return not stage.is_deferred and (stage.emit != always or stage.returns.many)


def supplies(topology: Topology) -> dict[str, Supply]:
    found: dict[str, Supply] = {}
    for name, stage in topology.stages.items():
        if isinstance(stage, Source):
            found[name] = Supply(frozenset([name]), False)
        elif any(edge.kind == FEEDBACK for edge in topology.inputs[name]):
            found[name] = Supply(frozenset(topology.reach(name) & topology.sources.keys()), True)
        else:
            # A catalog's row makes a join emit only if that holds events for it.
            parts = [found[e.upstream] for e in topology.inputs[name] if e.kind != CATALOG or stage.holds_inputs]
            sources = [source for part in parts for source in part.sources]
            many = _may_emit_several(stage) or len(set(sources)) < len(sources)
            found[name] = Supply(frozenset(sources), many or any(part.multiplies for part in parts))
    return found


class Backpressure:
    def __init__(self, topology: Topology, writer: Writer, emitted: Callable[[], Counter[str]]) -> None:
        self._topology = topology
        self._emitted = emitted
        self._folder = None if "replay" in writer.manifest else str(writer.folder.parent.parent / FOLLOWERS)
        self._identity = writer.manifest["identity"]
        self._supplies: dict[str, Supply] = {}
        self.counting = threading.Lock()  # Held while `emitted` has only a part of a tick.
        self.held_seconds = 0.0  # Above 0 while there is input that the leases leave no room for.

    def leases(self) -> list[Lease]:
        found = living(self._folder) if self._folder else []
        return [
            each for each in found if each.identity in (None, self._identity) and each.stage in self._topology.stages
        ]

    def _limiting(self, leases: list[Lease]) -> Iterator[tuple[Lease, int, Supply]]:
        """Each lease that has a capacity, with the seq that it lets its stage reach."""
        for lease in leases:
            if lease.capacity is not None:
                self._supplies = self._supplies or supplies(self._topology)
                yield lease, lease.processed + lease.capacity, self._supplies[lease.stage]

    def rooms(self, leases: list[Lease]) -> dict[str, int]:
        """For each source that a lease limits, the most events that a tick with any of its events may take."""
        rooms: dict[str, int] = {}
        for lease, end, supply in self._limiting(leases):
            room = max(0, end - self._emitted()[lease.stage])
            room = min(room, 1) if supply.multiplies else room
            rooms |= {source: min(room, rooms.get(source, room)) for source in supply.sources}
        return rooms

    def note(self, is_held: bool) -> None:
        self.held_seconds = min(max(2 * self.held_seconds, HELD_SECONDS_MIN), HELD_SECONDS_MAX) if is_held else 0.0

    def check(self, leases: list[Lease], source: str, count: int, admitted: Mapping[str, int]) -> None:
        """Refuse `count` more events, if a follower has no room for them after those that are `admitted`."""
        for lease, end, supply in self._limiting(leases):
            if source not in supply.sources:
                continue
            with self.counting:
                emitted = self._emitted()
                waiting = sum(total - emitted[name] for name, total in admitted.items() if name in supply.sources)
                reached = emitted[lease.stage] + waiting
            if reached + count > end:
                advice = "in smaller batches" if count > end - lease.processed else "again when it has caught up"
                raise FollowerBehind(
                    f"The follower {lease.consumer!r} is {reached - lease.processed} events behind {lease.stage!r} and "
                    f"has a capacity of {lease.capacity}, so these {count} were not admitted. Send them {advice}."
                )
