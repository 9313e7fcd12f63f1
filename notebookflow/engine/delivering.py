"""Sinks trail the commit. A sink's cursor moves after each delivery, so a kill repeats at most one.

A destination takes batches, and only of commits that are on disk. In a bulk run several ticks share that sync.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from notebookflow.archive.storage.cursors import STRIDE
from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.journal import payload
from notebookflow.archive.storage.layout import ERRORS, side
from notebookflow.archive.storage.versions import versions
from notebookflow.archive.storage.writer import Writer
from notebookflow.engine.batches import EDGE, ORIGIN, SEQ, Failure, Refs, failure_at
from notebookflow.engine.guarding import call_at
from notebookflow.errors import FlowError, ResumeError
from notebookflow.events.codec import Codec, Events
from notebookflow.graph.middleware import through
from notebookflow.graph.resilience import RateLimit
from notebookflow.graph.sinks import Destination, Outlet, RowFailed, SinkContext, delivery_id
from notebookflow.graph.stages import Delivery, Sink
from notebookflow.graph.topology import Topology

Show = Callable[[str, str, bool], None]  # A console's name, its text, and whether that is replayed.


class Outage(Exception):
    """A destination failed as a whole. No event is to blame, so none is passed over."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Deliverer:
    def __init__(self, sink: Sink, writer: Writer, show: Show, delivers_replayed: bool) -> None:
        self.sink = sink
        self._writer = writer
        self._show = show
        self._delivers_replayed = delivers_replayed
        self._slot = writer.cursors.slots[sink.name]

    @property
    def delivered(self) -> int:
        return self._writer.cursors.marks[self._slot] // STRIDE

    def _pass_over(self, count: int) -> None:
        self._writer.cursors.marks[self._slot] += count * STRIDE

    def deliver(self, events: Events, lineage: Refs, replayed: bool) -> Iterator[Failure]:
        """Deliver the next rows of the sink's journal. To go on after a failure passes over that event."""
        sink, first = self.sink, self.delivered
        if replayed and not (self._delivers_replayed or sink.is_console):
            self._pass_over(len(events))
            return
        function = self._function(first, lineage, replayed)
        marks, slot = self._writer.cursors.marks, self._slot
        objects = events.decode() if events.objects is None else events.objects
        pending = zip(objects, range((first + 1) * STRIDE, (first + len(events) + 1) * STRIDE, STRIDE), strict=True)
        while True:
            try:
                for event, mark in pending:
                    function(event)
                    marks[slot] = mark
                return
            except Exception as error:
                row = self.delivered - first
                failure = failure_at(lineage, row, error, events.slice(row, row + 1).decode()[0])
            yield failure
            self._pass_over(1)

    def _function(self, first: int, lineage: Refs, replayed: bool) -> Callable[[Any], object]:
        sink, handler = self.sink, self.sink.handler.function
        if sink.is_console:
            return lambda event: self._show(sink.name, str(handler(event)), replayed)
        if "delivery" not in sink.arguments:
            return handler
        # Were the commit lost to a power cut, its ids could come to stand for other events.
        self._writer.sync()
        identity, origins = self._writer.manifest["identity"], lineage[ORIGIN].tolist()

        def with_delivery(event: Any) -> object:
            seq = self.delivered
            return handler(event, Delivery(delivery_id(identity, sink.name, seq), seq, origins[seq - first], replayed))

        return with_delivery

    def show_again(self, events: Events) -> None:
        """A console's recorded deliveries."""
        for event in events.decode():
            try:
                text = str(self.sink.handler.function(event))
            except Exception as error:  # It may have failed the first time too, and is then in `errors()`.
                text = f"{event!r} cannot be shown: {error!r}"
            self._show(self.sink.name, text, True)


class BatchDeliverer(Deliverer):
    """`deliver` only queues; `flush` syncs the commits and writes."""

    def __init__(self, sink: Sink, writer: Writer, show: Show, delivers_replayed: bool, topology: Topology) -> None:
        super().__init__(sink, writer, show, delivers_replayed)
        assert sink.destination is not None
        self._destination: Destination = sink.destination
        self._topology = topology
        self._codec = topology.codecs[sink.name]
        self.middleware = topology.middleware.get(sink.name, ())
        self._outlet: Outlet | None = None
        self._queue: deque[tuple[Events, Refs]] = deque()
        self._failed: set[tuple[int, int]] = set()  # Recorded failures, which a lower `held` must not bring back.
        self.queued_bytes = 0

    @property
    def _kept(self) -> dict[str, Any]:
        return dict(self._writer.manifest.get("destinations", {}).get(self.sink.name, {}))

    def _keep(self, **facts: Any) -> None:
        others = self._writer.manifest.get("destinations", {})
        self._writer.note(destinations=others | {self.sink.name: self._kept | facts})

    @property
    def _skips_replayed(self) -> bool:
        manifest = self._writer.manifest
        return ("replay" in manifest or "fork" in manifest) and not self._delivers_replayed

    @property
    def is_open(self) -> bool:
        return self._outlet is not None

    @property
    def is_due(self) -> bool:
        """False while all that has reached it is replayed, and so not to be delivered."""
        return not self._skips_replayed or "first" in self._kept

    def _history(self) -> History:
        return History(self._writer.folder, self._writer.manifest)

    def _recorded(self, start: int, stop: int | None) -> Iterator[Events]:
        from notebookflow.engine.recovery.upgrading import as_today

        for batch in as_today(self._topology, self._history()).journal(self.sink.name).batches(start, stop):
            yield payload(self._codec, [batch])

    def _before_change(self) -> SinkContext | None:
        *earlier, _ = versions(self._writer.manifest, self.sink.name)
        if not earlier:
            return None
        codec, first = Codec(earlier[-1].schemas), earlier[-2].stop if earlier[1:] else 0

        def recorded(start: int, stop: int | None) -> Iterator[Events]:
            batches = self._history().journal(self.sink.name).batches(start, earlier[-1].stop) if start >= first else ()
            return (payload(codec, [batch]) for batch in batches)

        return replace(self._context(), codec=codec, recorded=recorded)

    def _context(self) -> SinkContext:
        return SinkContext(
            sink=self.sink.name,
            identity=self._writer.manifest["identity"],
            codec=self._codec,
            first=self._kept.get("first", self.delivered if self._skips_replayed else 0),
            delivered=self.delivered,
            folder=self._writer.folder,
            recorded=self._recorded,
            note=self._kept.get("note"),
            remember=lambda note: self._keep(note=note),
            before_change=self._before_change,
        )

    def check(self) -> None:
        if self._outlet is None:
            try:
                self._destination.check(self._context())
            except Exception as error:
                if "resume" in self._writer.manifest:
                    raise ResumeError(f"{self.sink.name!r} cannot go on: {error}") from error
                raise

    def open(self) -> None:
        if self._outlet is not None:
            return
        context = self._context()
        if not self.is_due:
            self._keep(first=context.first)
        self._outlet = self._destination.open(context)
        if (held := self._outlet.held()) is None:
            return
        history, held = self._history(), max(held, context.first)
        if held > (rows := history.journal(self.sink.name).rows):
            raise FlowError(
                f"{self._destination.describe()} holds {held} rows of {self.sink.name!r}, but the archive has only "
                f"{rows}. Was the archive restored from an older copy?"
            )
        if held < self.delivered:
            for batch in history.journal(side(self.sink.name, ERRORS)).batches():
                self._failed.update(zip(batch["_edge"].to_pylist(), batch["_parent"].to_pylist(), strict=True))
        self._pass_over(held - self.delivered)

    def deliver(self, events: Events, lineage: Refs, replayed: bool) -> Iterator[Failure]:
        if replayed and not self._delivers_replayed:
            self._pass_over(len(events))
        else:
            self.check()
            self.open()
            self._queue.append((Events(events.codec, events.array), lineage))
            self.queued_bytes += events.array.nbytes + lineage.nbytes
        return iter(())

    def flush(self) -> Iterator[Failure]:
        """Write all that is queued. To go on after a failure passes over that event."""
        queue, self._queue, self.queued_bytes = self._queue, deque(), 0
        if queue:
            self._writer.sync()
        for events, lineage in queue:
            first = self.delivered
            if self._failed:
                for row, key in enumerate(zip(lineage[EDGE].tolist(), lineage[SEQ].tolist(), strict=True)):
                    if key in self._failed:
                        yield from self._write(events, lineage, first, first + row)
                        self._pass_over(1)
            yield from self._write(events, lineage, first, first + len(events))

    def _write_guarded(self, events: Events, first: int, stop: int) -> None:
        """Middleware sees a row's own error, and another attempt begins at that row."""
        outlet, blamed = self._outlet, list[Exception]()
        assert outlet is not None

        def attempt() -> None:
            seq = self.delivered
            try:
                outlet.write(events.slice(seq - first, stop - first), seq)
                return
            except RowFailed as error:
                if not seq <= error.seq < stop:
                    raise
                self._pass_over(error.seq - seq)
                blamed[:] = [error.cause]
            raise blamed[0]

        try:
            through(self.middleware, call_at(self.sink.name, (), stop - self.delivered, is_outside=True), attempt)
        except Exception as error:
            if error in blamed:
                raise RowFailed(self.delivered, error) from None
            raise

    def _write(self, events: Events, lineage: Refs, first: int, stop: int) -> Iterator[Failure]:
        assert self._outlet is not None
        while (seq := self.delivered) < stop:
            end = seq + 1 if any(isinstance(each, RateLimit) for each in self.middleware) else stop
            try:
                if self.middleware:
                    self._write_guarded(events, first, end)
                else:
                    self._outlet.write(events.slice(seq - first, stop - first), seq)
            except Exception as error:
                if not (isinstance(error, RowFailed) and seq <= error.seq < stop):
                    raise Outage(failure_at(lineage, self.delivered - first, error)) from None
                self._pass_over(error.seq - self.delivered)
                row = error.seq - first
                failure = failure_at(lineage, row, error.cause, events.slice(row, row + 1).decode()[0])
            else:
                self._pass_over(end - self.delivered)
                continue
            yield failure
            self._pass_over(1)

    def close(self, status: str) -> None:
        outlet, self._outlet = self._outlet, None
        self._queue.clear()
        if outlet is not None:
            outlet.close(status)
