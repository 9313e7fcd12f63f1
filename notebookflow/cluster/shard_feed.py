"""A shard's rows of one source, from the exchange. They are valid already.

It gives no positions, so a resume reads it from the start and compares it with the journal.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from notebookflow.archive.merging import ROW
from notebookflow.cluster.exchange import EVENTS, Exchange, Receipt, lane_batches, rejections
from notebookflow.engine.effects.raising import recorded_error
from notebookflow.engine.failures import raised_elsewhere
from notebookflow.errors import InvalidInput
from notebookflow.events.codec import Codec, Events
from notebookflow.graph.feeds import Chunk, Feed, FeedContext, Reader, Rejected
from notebookflow.graph.iterables import Chunks


class Dealt(NamedTuple):
    """A source, as it lies in the exchange."""

    receipts: Sequence[Receipt]
    recorded: int  # How many of its invalid rows the first shard has recorded already.


@dataclass
class ShardFeed(Feed):
    exchange: Exchange
    dealt: Dealt
    shard: int
    records: bool  # This shard's journal gets the source's invalid rows.
    stops: bool  # An invalid row stops the run. It stops every shard, as any may own the row once it is mended.
    label: str = ""

    def open(self, context: FeedContext) -> Reader:
        return Chunks(self.chunks(context.validator.codec))

    def chunks(self, codec: Codec) -> Iterator[Chunk]:
        rows = rejected = 0
        for receipt in self.dealt.receipts:
            invalid = self._invalid(receipt, rows, rejected)
            due = next(invalid, None)
            for batch in lane_batches(self.exchange, receipt, self.shard):
                places, start = batch[ROW].to_numpy(), 0
                while due and (stop := int(np.searchsorted(places, due[0]))) < len(batch):
                    yield _chunk(codec, batch[start:stop], rows, due[1])
                    start, due = stop, next(invalid, None)
                yield _chunk(codec, batch[start:], rows)
            while due:
                yield Chunk([], rejected=due[1])
                due = next(invalid, None)
            if isinstance(error := receipt.error, InvalidInput):
                raise InvalidInput(str(error), error.problems)
            if error:
                raise raised_elsewhere(recorded_error(error[0], {}), error[1])
            rows, rejected = rows + receipt.rows, rejected + receipt.rejected

    def _invalid(self, receipt: Receipt, rows: int, rejected: int) -> Iterator[tuple[int, Rejected]]:
        """Those that concern this shard. `rows` and `rejected` count what the earlier parts had."""
        if self.records or self.stops:
            for number, (before, each) in enumerate(rejections(self.exchange, receipt), rejected):
                if self.records or number >= self.dealt.recorded:
                    yield before, each._replace(row=rows + before + number)


def _chunk(codec: Codec, batch: pa.RecordBatch, first: int, rejected: Rejected | None = None) -> Chunk:
    envelope = dict(zip(batch.schema.names, batch.columns, strict=True))
    events = Events(codec, envelope.pop(EVENTS))
    envelope[ROW] = pa.array(batch[ROW].to_numpy() + first)
    return Chunk(events, envelope=envelope, rejected=rejected)
