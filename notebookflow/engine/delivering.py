"""Sinks trail the commit. A sink's cursor moves after each delivery, so a kill repeats at most one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from notebookflow.archive.cursors import STRIDE
from notebookflow.archive.writer import Writer
from notebookflow.engine.batches import ORIGIN, Failure, Refs, failure_at
from notebookflow.events.codec import Events
from notebookflow.graph.stages import Delivery, Sink

Show = Callable[[str, str, bool], None]  # A console's name, its text, and whether that is replayed.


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
        prefix, origins = f"{self._writer.manifest['identity']}:{sink.name}:", lineage[ORIGIN].tolist()

        def with_delivery(event: Any) -> object:
            seq = self.delivered
            return handler(event, Delivery(f"{prefix}{seq}", seq, origins[seq - first], replayed))

        return with_delivery

    def show_again(self, events: Events) -> None:
        """A console's recorded deliveries."""
        for event in events.decode():
            try:
                text = str(self.sink.handler.function(event))
            except Exception as error:  # It may have failed the first time too, and is then in `errors()`.
                text = f"{event!r} cannot be shown: {error!r}"
            self._show(self.sink.name, text, True)
