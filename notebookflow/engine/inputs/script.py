"""The recorded inputs of a run, given again in their order. This is all that makes a replay a replay."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator

from notebookflow.archive.storage.history import EVENTS, TIMER, History, Span
from notebookflow.archive.storage.journal import Cursor, envelope, payload
from notebookflow.engine.inputs.feeding import End, Piece
from notebookflow.engine.inputs.timers import Firing
from notebookflow.events.tagged import as_python
from notebookflow.graph.topology import Topology


def origins_upto(history: History, upto: int | None) -> int:
    """How many origins it takes to reach the `upto`th source event."""
    if upto is None:
        return history.origins
    if type(upto := as_python(upto)) is not int or upto < 0:
        raise ValueError(f"upto= counts source events, so it is a whole number of 0 or more, not {upto!r}.")
    for span in history.spans:
        if upto == 0 or (span.kind == EVENTS and upto <= span.count):
            return span.origin + upto
        upto -= span.count if span.kind == EVENTS else 0
    return history.origins


def _between(history: History, start: int, stop: int) -> Iterator[Span]:
    for span in history.spans_reaching(start):
        skipped = max(0, start - span.origin)
        if (count := min(span.count, stop - span.origin) - skipped) > 0:
            yield span._replace(origin=span.origin + skipped, count=count, first=span.first + skipped)


def consumed_before(history: History, origin: int) -> Counter[str]:
    consumed: Counter[str] = Counter()
    for span in _between(history, 0, origin):
        if span.kind == EVENTS:
            consumed[span.stage] += span.count
    return consumed


class Script:
    def __init__(
        self, topology: Topology, history: History, start: int, stop: int, has_live_rows: bool = False
    ) -> None:
        """With `has_live_rows`, the run that this feeds has its live sources' journals already."""
        self._topology = topology
        self._history = history
        self._has_live_rows = has_live_rows
        self._cursors: dict[str, Cursor] = {}
        self.spans = deque(_between(history, start, stop))

    def next(self, limit: int) -> list[Piece] | End | Firing:
        if self.spans[0].kind != EVENTS:
            span = self.spans.popleft()
            return Firing(span.stage) if span.kind == TIMER else End(span.stage)
        pieces: list[Piece] = []
        while limit and self.spans and (span := self.spans[0]).kind == EVENTS:
            count = min(limit, span.count)
            limit -= count
            self.spans[0] = span._replace(count=span.count - count)
            if count == span.count:
                self.spans.popleft()
            if span.stage not in self._cursors:
                self._cursors[span.stage] = Cursor(self._history.journal(span.stage), span.first)
            codec = self._topology.codecs[span.stage]
            journaled = self._has_live_rows and self._topology.sources[span.stage].live
            for batch in self._cursors[span.stage].read(count):
                pieces.append(Piece(span.stage, payload(codec, [batch]), None if journaled else envelope(codec, batch)))
        return pieces
