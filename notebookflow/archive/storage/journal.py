"""Reading one journal: an index of its committed blocks, each checked against its hash whenever it is read."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from notebookflow.archive.storage.commitlog import damaged
from notebookflow.archive.storage.compression import read_block
from notebookflow.archive.storage.layout import journal_file, plain_file, read_bytes
from notebookflow.errors import ArchiveError
from notebookflow.events.codec import Codec, Events, Indices

Maps = dict[str, memoryview]  # By file.


class Block(NamedTuple):
    """One Arrow IPC message. The first of each file, with no rows, is the schema."""

    file: str
    offset: int
    length: int
    checksum: str
    first: int
    rows: int
    origins: int  # How many the run had taken by the end of the block's commit.


def checksum(data: bytes | pa.Buffer) -> str:
    return sha256(data).hexdigest()


def schema_of(message: pa.Buffer) -> pa.Schema:
    if b"ARROW:extension:name" in message.to_pybytes():  # Arrow would call whatever is registered under that name.
        raise pa.ArrowInvalid("its schema has an extension type, which no journal has")
    return pa.ipc.read_schema(message)


class Part:
    """One file of a journal: a segment as it was written or, with a `serial`, some that were compacted."""

    def __init__(self, file: str, segment: int, serial: int, first: int) -> None:
        self.file, self.segment, self.serial, self.first = file, segment, serial, first
        self.rows = self.length = 0
        self.schema: pa.Schema | None = None
        self.load: Callable[[], list[Block]] | None = None  # Of a part in a summary, whose index is read on demand.
        self._index: list[Block] = []

    def add(self, rows: int, length: int, checksum: str, origins: int) -> Block:
        self._index.append(Block(self.file, self.length, length, checksum, self.first + self.rows, rows, origins))
        self.length += length
        self.rows += rows
        return self._index[-1]

    def _loaded(self) -> list[Block]:
        if load := self.load:
            self._index, self.load = load(), None
        return self._index

    @property
    def header(self) -> Block:
        return self._loaded()[0]

    @property
    def blocks(self) -> list[Block]:
        return self._loaded()[1:]

    def block_at(self, row: int) -> Block:
        index = self._loaded()
        return index[bisect_right(index, row, key=lambda block: block.first) - 1]

    def index(self) -> list[tuple[int, int, str, int]]:
        return [(block.rows, block.length, block.checksum, block.origins) for block in self._loaded()]


class Journal:
    """Rows never change, so those whose file has been compacted away are read from the journal that `reopen` gives."""

    def __init__(self, folder: Path, name: str, reopen: Callable[[], Journal] | None = None) -> None:
        self.folder = folder
        self.name = name
        self.rows = 0
        self.parts: list[Part] = []
        self._reopen = reopen
        self._newer: Journal | None = None
        self._unpacked: tuple[Block, pa.RecordBatch] | None = None  # Neighbouring reads decompress a block once.

    @property
    def blocks(self) -> list[Block]:
        return [block for part in self.parts for block in part.blocks]

    def path(self, segment: int) -> Path:
        return self.folder / journal_file(self.name, segment)

    def length(self, segment: int) -> int:
        """The committed bytes of the segment that is being written."""
        return self.parts[-1].length if self.parts and self.parts[-1].segment == segment else 0

    def add(self, segment: int, rows: int, length: int, checksum: str, origins: int = 0) -> None:
        if self.parts and self.parts[-1].segment == segment:
            self.parts[-1].add(rows, length, checksum, origins)
            self.rows += rows
        elif rows:
            raise ValueError("a file starts with rows, not with a schema")
        else:
            part = Part(journal_file(self.name, segment), segment, 0, self.rows)
            part.add(rows, length, checksum, origins)
            self.parts.append(part)

    def adopt(self, newer: Journal) -> None:
        """Go on with the files of a later reading of the same journal."""
        self.parts, self._newer = newer.parts, None
        self.rows = newer.rows

    def _bytes(self, block: Block, maps: Maps | None = None) -> pa.Buffer:
        if maps is None:
            data: Any = read_bytes(self.folder / block.file, block.offset, block.length)
        else:
            if block.file not in maps:
                with pa.memory_map(str(plain_file(self.folder / block.file))) as file:
                    maps[block.file] = memoryview(file.read_buffer())
            data = maps[block.file][block.offset : block.offset + block.length]
        if checksum(data) != block.checksum:
            cause = "it is cut short" if len(data) < block.length else "a block fails its checksum"
            raise damaged(self.folder / block.file, block.offset, cause)
        return pa.py_buffer(data)

    def stored_schema(self, part: Part) -> pa.Schema:
        if part.schema is None:
            try:
                part.schema = schema_of(self._bytes(part.header))
            except (pa.ArrowException, OSError, EOFError) as error:
                raise damaged(self.folder / part.file, 0, str(error)) from None
        return part.schema

    def stored(self, part: Part, block: Block, maps: Maps | None = None) -> pa.RecordBatch:
        """A block just as its file has it."""
        schema = self.stored_schema(part)
        try:
            data = self._bytes(block, maps)
            if (unpacked := self._unpacked) and unpacked[0] is block:
                return unpacked[1]
            batch = read_block(data, schema)
        except (pa.ArrowException, OSError, EOFError) as error:
            raise damaged(self.folder / block.file, block.offset, str(error)) from None
        if batch.num_rows != block.rows:
            raise damaged(self.folder / block.file, block.offset, "a block has other rows than were committed")
        if part.serial:
            self._unpacked = block, batch
        return batch

    def read(self, block: Block, maps: Maps | None = None) -> pa.RecordBatch:
        return self._found(block, maps)

    def _found(self, block: Block, maps: Maps | None) -> pa.RecordBatch:
        holder: Journal | None = self
        if part := self._part(block.file):
            try:
                return self.stored(part, block, maps)
            except ArchiveError:
                if not (holder := self._without(block.file)):
                    raise
        assert holder is not None
        # Compaction only ever merges blocks, so one of today's holds all of this one.
        merged = holder._block_at(block.first)
        return holder._found(merged, maps).slice(block.first - merged.first, block.rows)

    def _part(self, file: str) -> Part | None:
        return next((part for part in reversed(self.parts) if part.file == file), None)

    def _without(self, file: str) -> Journal | None:
        """This journal as it is now, if that file was compacted away."""
        if self._reopen is None or (self.folder / file).exists():
            return None
        newer = self._newer
        if newer is None or newer._part(file) or newer._newer or newer.rows < self.rows:
            newer = self._newer = self._reopen()
        return None if newer._part(file) or newer.rows < self.rows else newer

    def has_column(self, name: str) -> bool:
        for part in self.parts:
            try:
                if name in self.stored_schema(part).names:
                    return True
            except ArchiveError:
                if newer := self._without(part.file):
                    return newer.has_column(name)
                raise
        return False

    def _block_at(self, row: int) -> Block:
        parts = self.parts
        return parts[max(0, bisect_right(parts, row, key=lambda part: part.first) - 1)].block_at(row)

    def blocks_between(self, first: int, last: int) -> Iterator[Block]:
        """The blocks that hold these two rows and those between, found without reading any."""
        while first <= min(last, self.rows - 1):
            yield (block := self._block_at(first))
            first = block.first + block.rows

    def blocks_of(self, first_origin: int, last_origin: int) -> list[Block]:
        """The blocks that the ticks of these origins may have written, found without reading any."""
        blocks = self.blocks
        start, last = (
            bisect_right(blocks, origin, key=lambda block: block.origins) for origin in (first_origin, last_origin)
        )
        return blocks[start : last + 1]

    def batches(self, start: int = 0, stop: int | None = None, maps: Maps | None = None) -> Iterator[pa.RecordBatch]:
        """Rows `start` to `stop`, a block at a time."""
        stop = self.rows if stop is None else min(stop, self.rows)
        while start < stop:
            block = self._block_at(start)
            yield self.read(block, maps)[start - block.first : stop - block.first]
            start = block.first + block.rows

    def load(self, start: int, stop: int) -> list[pa.RecordBatch]:
        """Rows that are about to be joined into one array. Mapping the files saves holding them twice."""
        spans_blocks = start < (end := min(stop, self.rows)) and self._block_at(end - 1).first > start
        return list(self.batches(start, stop, {} if spans_blocks else None))

    def take(self, rows: Indices) -> Iterator[pa.RecordBatch]:
        """The given rows, which ascend, reading only the blocks that hold them."""
        while len(rows):
            block = self._block_at(int(rows[0]))
            inside = max(1, int(np.searchsorted(rows, block.first + block.rows)))
            yield self.read(block).take(rows[:inside] - block.first)
            rows = rows[inside:]

    def check(self) -> None:
        for block in self.blocks:
            self._found(block, None)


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
    return pa.RecordBatch.from_arrays([*events.columns(), *columns.values()], [*events.codec.names, *columns])
