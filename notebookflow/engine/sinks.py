"""All the sinks of a run: when each is opened, given its rows, flushed and closed."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable

import numpy as np

from notebookflow.archive.storage.writer import Writer
from notebookflow.engine.batches import EDGE, ORIGIN, SEQ, Failure, Refs
from notebookflow.engine.delivering import BatchDeliverer, Deliverer, Outage, Show
from notebookflow.engine.effects.ledger import Halted, Ledger
from notebookflow.engine.effects.sites import Site
from notebookflow.engine.guarding import guarded
from notebookflow.engine.step import Step
from notebookflow.errors import FlowError
from notebookflow.events.codec import Events
from notebookflow.graph.middleware import Interrupted
from notebookflow.graph.stages import Sink
from notebookflow.graph.topology import Topology

# In a bulk run, destinations wait this long, or for this much, so that several ticks share one sync.
QUEUED_SECONDS_MAX = 0.2
QUEUED_BYTES_MAX = 32 * 2**20


class Sinks:
    def __init__(
        self,
        topology: Topology,
        writer: Writer,
        ledger: Ledger,
        show: Show,
        settle: Callable[[str, Failure, Step | None], None],
        stop: Callable[[str, Failure], FlowError],
    ) -> None:
        """`settle` records a failed delivery, or raises. `stop` gives the error with which a failure ends the run."""
        self._ledger, self._settle, self._stop = ledger, settle, stop
        delivers = (writer.manifest.get("replay") or writer.manifest.get("fork") or {}).get("deliver", False)
        self.deliverers = {
            name: BatchDeliverer(stage, writer, show, delivers, topology)
            if stage.destination
            else Deliverer(guarded(stage, topology.middleware.get(name, ())), writer, show, delivers)
            for name, stage in topology.stages.items()
            if isinstance(stage, Sink)
        }
        self.batched = [each for each in self.deliverers.values() if isinstance(each, BatchDeliverer)]
        self._flush_by = 0.0

    def deliver(self, name: str, events: Events, lineage: Refs, replayed: bool, step: Step | None = None) -> None:
        deliverer = self.deliverers[name]
        with Site(self._ledger, name, _first_seq) as site, contextlib.suppress(Halted):
            if not deliverer.sink.is_console and not deliverer.sink.destination:
                first, site.refs = deliverer.delivered, lineage.copy()
                site.refs[EDGE], site.refs[SEQ] = 0, np.arange(first, first + len(lineage[ORIGIN]))
                site.follow(lambda: deliverer.delivered - first)
            self._settle_all(name, deliverer.deliver(events, lineage, replayed), step)
        if (halt := self._ledger.halt) and halt.stage == name:
            raise self._stop(name, Failure(halt.origin, -1, -1, halt.error))

    def _settle_all(self, name: str, failures: Iterable[Failure], step: Step | None) -> None:
        for failure in failures:
            self._settle(name, failure, step)

    @property
    def may_queue_more(self) -> bool:
        queued_bytes = sum(deliverer.queued_bytes for deliverer in self.batched)
        return queued_bytes < QUEUED_BYTES_MAX and time.monotonic() < self._flush_by

    def flush(self, step: Step | None) -> None:
        for deliverer in self.batched:
            try:
                self._settle_all(deliverer.sink.name, deliverer.flush(), step)
            except Outage as outage:
                error = self._stop(deliverer.sink.name, outage.failure)
                raise error from error.__cause__
        self._flush_by = time.monotonic() + QUEUED_SECONDS_MAX

    def close(self, status: str) -> list[tuple[str, Failure]]:
        """Close every destination, and give those that failed to."""
        unclosed = []
        for deliverer in self.batched:
            name = deliverer.sink.name
            # Rows are queued only after an earlier error; a resume has the rest.
            with contextlib.suppress(Exception, Interrupted):
                self._settle_all(name, deliverer.flush(), None)
            try:
                deliverer.close(status)
            except Exception as error:
                unclosed.append((name, Failure(-1, -1, -1, error)))
        return unclosed


def _first_seq(stage: str, edge: int, origin: int) -> int:
    """A sink's effects are told apart by the seq of the delivery, whatever its origin."""
    return 0
