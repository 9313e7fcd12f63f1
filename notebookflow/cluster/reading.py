"""The task that reads one part of a source: it validates each row, and deals it to its shard through the exchange."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from notebookflow.archive.storage import layout
from notebookflow.cluster.exchange import Exchange, PartWriter, Receipt
from notebookflow.cluster.partition import key_hashes, shards_of
from notebookflow.cluster.parts import Part, PartFeed, Survey, check_unchanged, cuts_of
from notebookflow.connectors.files import FileFeed
from notebookflow.connectors.spans import Cut
from notebookflow.engine import failures
from notebookflow.engine.batches import OWN, Failure
from notebookflow.engine.effects.raising import error_record
from notebookflow.engine.guarding import guards_reading
from notebookflow.engine.inputs.feeding import End, Fault, Feeder, Piece
from notebookflow.errors import ArchiveError, FlowError, InvalidInput
from notebookflow.events.codec import Events, Indices
from notebookflow.events.collector import collector_paused
from notebookflow.events.validation import validator_for
from notebookflow.graph.feeds import Feed, Rejected
from notebookflow.graph.keys import Key
from notebookflow.graph.stages import Source

READ_ROWS = 16_384


class Job(NamedTuple):
    exchange: Exchange
    part: Part | None
    recorded: int  # How many of the source's invalid rows the run has gone past already.


class _Feeder(Feeder):
    """Hands each invalid row on as it is, for a shard's feeder to report."""

    @property
    def file(self) -> str | None:
        return self._file

    def _reject(self, rejected: Rejected) -> Iterator[Fault]:
        return (fault._replace(failure=fault.failure._replace(event=rejected)) for fault in super()._reject(rejected))


@dataclass(frozen=True)
class PartReader:
    source: Source
    cls: type
    key: Key | None  # None for a catalog, whose rows go to every shard.
    stops: bool  # An invalid row stops the run.

    def cuts(self, survey: Survey) -> list[Cut]:
        assert isinstance(self.source.feed, FileFeed)
        return cuts_of(self.source.feed, self.cls, *survey)

    def read(self, job: Job) -> Receipt:
        exchange, feed = job.exchange, self.source.feed
        if not (exchange.run / layout.MANIFEST).exists():
            raise ArchiveError(f"A worker cannot see {exchange.run}. Give journals= a folder that all machines share.")
        assert isinstance(feed, Feed)
        if job.part is not None and isinstance(feed, FileFeed):
            feed = PartFeed(feed, job.part)
        feeder = _Feeder(self.source.name, feed, validator_for(self.cls), exchange.run.name)
        feeder.middleware = list(filter(guards_reading, self.source.middleware))
        with closing(feeder), closing(PartWriter(exchange, exchange.shards if self.key else 1, feed.columns)) as writer:
            ending = self._deal(feeder, writer, job)
            receipt = writer.receipt()
        check_unchanged(self.source.name, job.part or [])
        if isinstance(ending, End):
            return receipt
        return receipt._replace(is_last=True, error=None if ending.is_row else self._told(ending.failure))

    def _deal(self, feeder: _Feeder, writer: PartWriter, job: Job) -> End | Fault:
        """Up to the end of the part, or to what will stop the run."""
        while job.exchange.is_open:
            with collector_paused(True):
                item = feeder.take(READ_ROWS)
            if isinstance(item, Piece):
                if len(item.events):
                    try:
                        lanes = self._lanes(item.events, job.exchange.shards)
                    except Exception as error:  # A key function's.
                        return Fault(item.source, Failure(OWN, OWN, OWN, error), is_row=False)
                    writer.add(item, lanes, feeder.file)
            elif isinstance(item, End) or not item.is_row:
                return item
            else:
                writer.reject(item.failure.event)
                if self.stops and writer.rejected > job.recorded:
                    return item
        raise FlowError("The run was stopped.")

    def _lanes(self, events: Events, shards: int) -> Indices:
        lanes = shards_of(key_hashes(self.key, events), shards) if self.key else np.zeros(len(events))
        return lanes.astype(np.int64)

    def _told(self, failure: Failure) -> InvalidInput | tuple[Any, str]:
        """A feed's error, for the shards to raise in their turn. The user's own goes as a record and a traceback."""
        error: Any = failure.error
        own = failures.as_error(self.source.name, failure, "")
        return own if isinstance(own, InvalidInput) else (error_record(error), failures.traceback_text(error))
