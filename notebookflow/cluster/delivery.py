"""A destination has one writer. Shards only journal its rows, and one more run delivers them when all are done.

That run has two stages, the merged rows and the sink itself, so it has every guarantee of a sink in a local run.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from notebookflow.archive.sharded import ShardedArchive, delivery_folder
from notebookflow.archive.storage.journal import payload
from notebookflow.engine.flow import Flow
from notebookflow.engine.recovery.upgrading import as_today
from notebookflow.events.codec import Events
from notebookflow.graph.feeds import Chunk, Feed, FeedContext, Reader
from notebookflow.graph.handlers import Returns
from notebookflow.graph.iterables import Chunks
from notebookflow.graph.sinks import Destination, Outlet, SinkContext
from notebookflow.graph.stages import Source
from notebookflow.graph.topology import Topology

CHUNK_BYTES = 32 << 20
FIRST_CHUNK_ROWS = 256  # Enough to tell how wide the rows are.


@dataclass(frozen=True)
class Withheld(Destination, Outlet):
    """What a shard has in place of a destination."""

    description: str

    def describe(self) -> str:
        return self.description

    def open(self, context: SinkContext) -> Outlet:
        return self

    def write(self, events: Events, first: int) -> None:
        """The rows are in the sink's journal, which is all that a delivery needs."""


class MergedFeed(Feed):
    """A sink's rows from every shard, in order, from `start` on."""

    rereads = False  # Completed shards cannot change, so a resume need not compare.
    start = 0

    def __init__(self, run: Path, topology: Topology, sink: str) -> None:
        self._run, self._topology, self._sink = run, topology, sink

    def open(self, context: FeedContext) -> Reader:
        return Chunks(self._chunks())

    def origin_of(self, seq: int) -> int:
        return ShardedArchive(self._run).merged().reader(self._sink).lineage(seq)[2]

    def _chunks(self) -> Iterator[Chunk]:
        merged, codec = ShardedArchive(self._run).merged(), self._topology.codecs[self._sink]
        journals = [as_today(self._topology, history).journal(self._sink) for history in merged.histories]
        reader, total = merged.reader(self._sink), sum(journal.rows for journal in journals)
        seq, size = self.start, FIRST_CHUNK_ROWS
        while seq < total:
            own, order = reader.split(np.arange(seq, min(total, seq + size)))
            arrays = [payload(codec, list(it.take(seqs))).array for it, seqs in zip(journals, own, strict=True)]
            array = pa.concat_arrays(arrays).take(order)
            yield Chunk(Events(codec, array))
            seq, size = seq + len(array), max(1, min(4 * size, CHUNK_BYTES * len(array) // max(1, array.nbytes)))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Merged(Source):
    """Its events are valid already, and so may be of several types."""

    classes: tuple[type, ...]

    @property
    def returns(self) -> Returns:
        return Returns(self.classes)


def delivery_flow(whole: Flow, run: Path, sink: str, feed: MergedFeed) -> Flow:
    classes = whole.topology.classes[sink]
    rows = _Merged(name="rows" if sink == "shards" else "shards", event=classes[0], feed=feed, classes=classes)
    path = (rows >> whole.topology.stages[sink]).path()
    topology = Topology({stage.name: stage for stage in path.stages}, path.links)
    return whole.changed(topology=topology, journals=delivery_folder(run, sink))
