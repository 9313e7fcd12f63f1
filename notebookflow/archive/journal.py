"""Reading one journal: an index of its committed blocks, each checked against its hash whenever it is read."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from notebookflow.archive.commitlog import damaged
from notebookflow.archive.layout import journal_file, plain_file, read_bytes
from notebookflow.events.codec import Codec, Events, Indices

Maps = dict[int, memoryview]  # By segment.


class Block(NamedTuple):
    """One Arrow IPC message. The first of each segment, with no rows, is the schema."""

    segment: int
    offset: int
    length: int
    checksum: str
    first: int
    rows: int
    origins: int  # How many the run had taken by the end of the block's commit.


def checksum(data: bytes | pa.Buffer) -> str:
    return sha256(data).hexdigest()


class Journal:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.name = name
        self.rows = 0
        self.blocks: list[Block] = []
        self.lengths: dict[int, int] = {}
        self._headers: dict[int, Block] = {}
        self._schemas: dict[int, pa.Schema] = {}

    def path(self, segment: int) -> Path:
        return self.folder / journal_file(self.name, segment)

    def add(self, segment: int, rows: int, length: int, checksum: str, origins: int = 0) -> None:
        block = Block(segment, self.lengths.get(segment, 0), length, checksum, self.rows, rows, origins)
        if block.offset:
            self.blocks.append(block)
        else:
            self._headers[segment] = block
        self.lengths[segment] = block.offset + length
        self.rows += rows

    def _bytes(self, block: Block, maps: Maps | None = None) -> pa.Buffer:
        if maps is None:
            data: Any = read_bytes(self.path(block.segment), block.offset, block.length)
        else:
            if block.segment not in maps:
                with pa.memory_map(str(plain_file(self.path(block.segment)))) as file:
                    maps[block.segment] = memoryview(file.read_buffer())
            data = maps[block.segment][block.offset : block.offset + block.length]
        if checksum(data) != block.checksum:
            cause = "it is cut short" if len(data) < block.length else "a block fails its checksum"
            raise damaged(self.path(block.segment), block.offset, cause)
        return pa.py_buffer(data)

    def read(self, block: Block, maps: Maps | None = None) -> pa.RecordBatch:
        try:
            if block.segment not in self._schemas:
                self._schemas[block.segment] = pa.ipc.read_schema(self._bytes(self._headers[block.segment]))
            batch = pa.ipc.read_record_batch(self._bytes(block, maps), self._schemas[block.segment])
            batch.validate(full=True)  # A stranger's archive can have good checksums over bad offsets.
        except (pa.ArrowException, OSError, EOFError) as error:
            raise damaged(self.path(block.segment), block.offset, str(error)) from None
        if batch.num_rows != block.rows:
            raise damaged(self.path(block.segment), block.offset, "a block has other rows than were committed")
        return batch

    def has_column(self, name: str) -> bool:
        return any(name in pa.ipc.read_schema(self._bytes(header)).names for header in self._headers.values())

    def block_at(self, row: int) -> int:
        return max(0, bisect_right(self.blocks, row, key=lambda block: block.first) - 1)

    def blocks_of(self, first_origin: int, last_origin: int) -> list[Block]:
        """The blocks that the ticks of these origins may have written, found without reading any."""
        start, last = (
            bisect_right(self.blocks, origin, key=lambda block: block.origins) for origin in (first_origin, last_origin)
        )
        return self.blocks[start : last + 1]

    def batches(self, start: int = 0, stop: int | None = None, maps: Maps | None = None) -> Iterator[pa.RecordBatch]:
        """Rows `start` to `stop`, a block at a time."""
        stop = self.rows if stop is None else min(stop, self.rows)
        index = self.block_at(start)
        while start < stop:
            block = self.blocks[index]
            yield self.read(block, maps)[start - block.first : stop - block.first]
            start, index = block.first + block.rows, index + 1

    def load(self, start: int, stop: int) -> list[pa.RecordBatch]:
        """Rows that are about to be joined into one array. Mapping the files saves holding them twice."""
        spans_blocks = self.block_at(min(stop, self.rows) - 1) > self.block_at(start)
        return list(self.batches(start, stop, {} if spans_blocks else None))

    def take(self, rows: Indices) -> Iterator[pa.RecordBatch]:
        """The given rows, which ascend, reading only the blocks that hold them."""
        while len(rows):
            block = self.blocks[self.block_at(int(rows[0]))]
            inside = max(1, int(np.searchsorted(rows, block.first + block.rows)))
            yield self.read(block).take(rows[:inside] - block.first)
            rows = rows[inside:]

    def check(self) -> None:
        for block in self.blocks:
            self.read(block)


class Cursor:
    """Reads a journal in order, in pieces of any size, reading each block once."""

    def __init__(self, journal: Journal, start: int = 0) -> None:
        self.position = start
        self._batches = journal.batches(start)
        self._rest: pa.RecordBatch | None = None

    def peek(self) -> pa.RecordBatch | None:
        """The rows from here to the end of their block, or None at the end."""
        if self._rest is None or not self._rest.num_rows:
            self._rest = next(self._batches, None)
        return self._rest

    def read(self, count: int) -> list[pa.RecordBatch]:
        pieces = []
        while count and (rest := self.peek()) is not None:
            pieces.append(rest[:count])
            self._rest = rest[pieces[-1].num_rows :]
            count -= pieces[-1].num_rows
            self.position += pieces[-1].num_rows
        return pieces


def payload(codec: Codec, batches: Sequence[pa.RecordBatch]) -> Events:
    """The events in rows of a stage's journal, without their envelopes."""
    count = codec.type.num_fields
    arrays = [
        pa.Array.from_buffers(codec.type, len(batch), [None], children=batch.columns[:count]) for batch in batches
    ]
    return Events(codec, arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays or [pa.nulls(0, codec.type)]))


def envelope(codec: Codec, batch: pa.RecordBatch) -> dict[str, pa.Array]:
    """The columns that follow the payload."""
    count = codec.type.num_fields
    return dict(zip(batch.schema.names[count:], batch.columns[count:], strict=True))


def to_batch(events: Events, columns: dict[str, pa.Array]) -> pa.RecordBatch:
    """Rows for a stage's journal: the payload, then the envelope."""
    names = [*events.codec.type.names, *columns]
    return pa.RecordBatch.from_arrays([*events.array.flatten(), *columns.values()], names=names)
