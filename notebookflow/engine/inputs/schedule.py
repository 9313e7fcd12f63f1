"""The one order of a run's inputs: any recorded ones, each finite source to its end, then live ones as they come."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Mapping

from notebookflow.archive.storage.history import EVENTS
from notebookflow.engine.inputs.admission import Admissions
from notebookflow.engine.inputs.feeding import End, Fault, Feeder, Piece
from notebookflow.engine.inputs.pumping import Pump
from notebookflow.engine.inputs.script import Script
from notebookflow.engine.inputs.timers import Firing
from notebookflow.events.validation import validator_for
from notebookflow.graph.feeds import Feed
from notebookflow.graph.topology import Topology

FIRST_READ_SECONDS = 0.25  # So that the first step of a live generator finds what it yields at once.

Intake = list[Piece] | Fault | End | Firing


class Schedule:
    def __init__(
        self, topology: Topology, admissions: Admissions, identity: str, records: Callable[[str], bool]
    ) -> None:
        self._admissions = admissions
        self._records = records
        self.script: Script | None = None
        self.finite = deque(topology.finite_sources)
        self.live = [name for name, source in topology.sources.items() if source.live]
        self.feeders = {
            name: Feeder(name, source.feed, validator_for(topology.classes[name][0]), identity)
            for name, source in topology.sources.items()
            if isinstance(source.feed, Feed)
        }
        self._pumps: list[Pump] | None = None
        self._is_ending = False

    def leave_out(self, sources: set[str]) -> None:
        """These have ended, or will in the script."""
        self.finite = deque(name for name in self.finite if name not in sources)
        self.live = [name for name in self.live if name not in sources]

    @property
    def is_replaying(self) -> bool:
        return bool(self.script and self.script.spans)

    @property
    def is_over(self) -> bool:
        return not (self.is_replaying or self.finite or self.live)

    @property
    def has_input(self) -> bool:
        has_feeds_to_open = self._pumps is None and self.has_open_feeds
        is_queued = self._admissions.queue or (self._is_ending and self.live)
        return bool(self.is_replaying or self.finite or is_queued or has_feeds_to_open)

    @property
    def is_trickling(self) -> bool:
        """Inboxes are the only input, and are still being sent to, but hold little and are far from full."""
        if self.is_replaying or self.finite or self.has_open_feeds or self._is_ending:
            return False
        return self._admissions.is_trickling

    def size(self, taken: Counter[str]) -> int | None:
        """How many source events the run will have taken in all, if that is known."""
        sizes = {name: self.feeders[name].feed.size() for name in self.finite if name in self.feeders}
        if self.has_open_feeds or None in sizes.values():
            return None
        totals = taken.copy()
        for span in self.script.spans if self.script else ():
            totals[span.stage] += span.count if span.kind == EVENTS else 0
        return (totals | self._admissions.admitted | Counter(sizes)).total()

    @property
    def is_reading(self) -> bool:
        """A live feed may have more at once."""
        return not all(pump.caught_up.is_set() for pump in self._pumps or ())

    @property
    def has_open_feeds(self) -> bool:
        return any(name in self.feeders for name in self.live)

    def note_processed(self) -> None:
        """Let live feeds know that all that was taken has been through the flow."""
        for name, feeder in self.feeders.items():
            feeder.processed = self._admissions.taken[name]

    def next(self, limit: int, rooms: Mapping[str, int]) -> Intake | None:
        """None when nothing is available now. `rooms` has a further limit for the sources that followers hold back."""
        if self.script and self.script.spans:
            return self.script.next(limit)
        if self.finite:
            limit = min(limit, rooms.get(self.finite[0], limit))
            return self._next_finite(limit) if limit else None
        if self._pumps is None:
            self.note_processed()
            names = [name for name in self.live if name in self.feeders and not self._is_ending]
            self._pumps = [Pump(self.feeders[name], self._admissions, self._records) for name in names]
            for pump in self._pumps:
                pump.has_read.wait(FIRST_READ_SECONDS)
        return self._next_live(limit, rooms)

    def _next_finite(self, limit: int) -> Intake:
        feeder = self.feeders.get(self.finite[0])
        item = feeder.take(limit) if feeder else End(self.finite[0])
        if isinstance(item, End):
            self.finite.popleft()
            if feeder:
                feeder.close()
        return [item] if isinstance(item, Piece) else item

    def _next_live(self, limit: int, rooms: Mapping[str, int]) -> Intake | None:
        queue, pieces = self._admissions.queue, list[Piece]()
        taken = 0
        while queue and isinstance(queue[0], Piece):
            if (room := min(limit, rooms.get(queue[0].source, limit)) - taken) <= 0:
                return pieces or None
            piece, rest = queue[0].split(room)
            if rest:
                queue[0] = rest
            else:
                queue.popleft()
            pieces.append(piece)
            taken += len(piece.events)
        if pieces:
            return pieces
        item = queue.popleft() if queue else End(self.live[0]) if self._is_ending and self.live else None
        if isinstance(item, End):
            self.live.remove(item.source)
        return [item] if isinstance(item, Piece) else item

    def end_input(self, why: str) -> None:
        """Admit no more. Each live source ends after the events that it has admitted."""
        for pump in self._pumps or ():
            pump.stop()
        self._admissions.close(why)
        self._is_ending = True

    def close(self, why: str) -> None:
        self.end_input(why)
        for feeder in self.feeders.values():
            feeder.close()
