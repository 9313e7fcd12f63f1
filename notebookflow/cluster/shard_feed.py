"""A feed that keeps one shard's keys. It reads and validates every row, since a key is known only once it is valid.

It gives no positions, so a resume reads it from the start and compares it with the journal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from notebookflow.archive.merging import ROW
from notebookflow.archive.storage.filenames import FILE
from notebookflow.cluster.partition import key_hashes, shards_of
from notebookflow.engine.batches import OWN, Failure
from notebookflow.engine.inputs.feeding import End, Fault, Feeder
from notebookflow.errors import InvalidInput
from notebookflow.graph.feeds import Chunk, Feed, FeedContext, Reader, Rejected
from notebookflow.graph.iterables import Chunks
from notebookflow.graph.keys import Key

READ_ROWS = 16_384


class _Whole(Feeder):
    """Hands each invalid row on as it is, for the shard's own feeder to report."""

    @property
    def file(self) -> str | None:
        return self._file

    def _reject(self, rejected: Rejected) -> Iterator[Fault]:
        self._rejected += 1
        yield Fault(self.source, Failure(OWN, OWN, OWN, InvalidInput(rejected.place), rejected), is_row=True)


@dataclass
class ShardFeed(Feed):
    whole: Feed
    key: Key
    number: int
    count: int
    reports_invalid: bool
    on_end: Callable[[str, list[int]], None]  # Told the source, and the count and a checksum of all the keys read.

    def __post_init__(self) -> None:
        self.label, self.columns = self.whole.label, self.whole.columns

    def unavailable(self) -> str | None:
        return self.whole.unavailable()

    def open(self, context: FeedContext) -> Reader:
        return Chunks(self._chunks(context))

    def _chunks(self, context: FeedContext) -> Iterator[Chunk]:
        rows = checksum = 0
        with closing(_Whole(context.source, self.whole, context.validator, context.identity)) as feeder:
            while not isinstance(item := feeder.take(READ_ROWS), End):
                if isinstance(item, Fault):
                    if not item.is_row:
                        raise item.failure.error
                    if self.reports_invalid:
                        yield Chunk([], rejected=item.failure.event)
                elif len(item.events):
                    hashes = key_hashes(self.key, item.events)
                    mine = np.flatnonzero(shards_of(hashes, self.count) == self.number)
                    envelope = {name: it.take(mine) for name, it in (item.envelope or {}).items() if name != FILE}
                    envelope[ROW] = pa.array(rows + mine)
                    rows, checksum = rows + len(hashes), (checksum + int(hashes.sum())) % 2**64
                    yield Chunk(item.events.take(mine), envelope=envelope, file=feeder.file)
        self.on_end(context.source, [rows, checksum])
