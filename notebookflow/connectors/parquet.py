"""Parquet as a feed. Only the model's columns are read, and a row's `_line` is its number in the file, from 1."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import AliasChoices, AliasPath

from notebookflow.connectors.files import BLOCK_BYTES, FileFeed, Fingerprint, Parsed, open_bytes
from notebookflow.connectors.spans import WHOLE, Cut, Span
from notebookflow.events.schema import describe
from notebookflow.graph.feeds import Feed, FeedContext

CHUNK_ROWS_MAX = 1 << 17
CHUNK_BYTES = 32 << 20  # Wide rows come fewer at a time.


def read_parquet(path: str | os.PathLike[str]) -> Feed:
    """A feed of a Parquet file, or of every file that a glob matches, in order of name.

    >>> read_parquet("trips/*.parquet").label
    'trips/*.parquet'
    """
    return ParquetFeed(path)


class ParquetFeed(FileFeed):
    unit = "row"

    def parse(self, path: Path, stream: IO[bytes], context: FeedContext, span: Span = WHOLE) -> Iterator[Parsed]:
        for first, table in _tables(stream, context.validator.cls, context.position):
            rows = table[: span.stop.line - first] if span.stop else table
            yield Parsed(rows, np.arange(first + 1, first + 1 + len(rows)))
            if span.stop and first + len(table) >= span.stop.line:
                return

    def cuts(self, path: Path, stream: IO[bytes], cls: type, size: int) -> Iterator[Cut]:
        """Between row groups where one ends near enough. A cut within one has its earlier rows decoded twice."""
        if not stream.seekable():
            return
        footer = pq.read_metadata(stream)
        ends = np.cumsum([footer.row_group(index).num_rows for index in range(footer.num_row_groups)])
        stride = max(1, -(-footer.num_rows * size // path.stat().st_size))
        for row in range(stride, footer.num_rows, stride):
            nearest = int(ends[np.abs(ends - row).argmin()])
            yield Cut(nearest if 2 * abs(nearest - row) < stride else row)

    def fingerprint(self, path: Path, context: FeedContext) -> Fingerprint:
        return _ValuesFingerprint(path, context.validator.cls)

    def size(self) -> int | None:
        try:
            return sum(pq.read_metadata(path).num_rows for path in self.files().values())
        except (OSError, pa.ArrowException):
            return None  # Reading the file will say what is wrong with it.


def _wanted(cls: Any) -> set[object] | None:
    """The columns that a model can take its fields from, or None if it may look at any."""
    schema = describe(cls)[0]
    config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
    checks = getattr(getattr(cls, "__pydantic_decorators__", None), "model_validators", {}).values()
    if config.get("extra") in ("allow", "forbid") or any(check.info.mode != "after" for check in checks):
        return None
    names: set[object] = set(schema["fields"])
    for field in getattr(cls, "__pydantic_fields__", {}).values():
        alias = field.validation_alias
        for choice in alias.choices if isinstance(alias, AliasChoices) else [alias]:
            names.add(choice.path[0] if isinstance(choice, AliasPath) else choice)
    return names


@contextmanager
def open_parquet(stream: IO[bytes]) -> Iterator[pq.ParquetFile]:
    with ExitStack() as stack:
        if not stream.seekable():  # Parquet is read from its end.
            stream, packed = stack.enter_context(tempfile.TemporaryFile()), stream
            shutil.copyfileobj(packed, stream)
        yield stack.enter_context(pq.ParquetFile(stream, buffer_size=BLOCK_BYTES, pre_buffer=False))


def _tables(stream: IO[bytes], cls: type, done: int) -> Generator[tuple[int, pa.Table], None, None]:
    """The rows, from the row group that holds row `done`, each table with the number of rows before it."""
    with open_parquet(stream) as file:
        wanted, first = _wanted(cls), 0
        columns = [name for name in file.schema_arrow.names if wanted is None or name in wanted]
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            if not group.num_rows or first + group.num_rows <= done:
                first += group.num_rows
                continue
            rows = max(1, min(CHUNK_ROWS_MAX, CHUNK_BYTES * group.num_rows // max(1, group.total_byte_size)))
            for batch in file.iter_batches(rows, [index], columns or None, use_threads=False):
                yield first, pa.Table.from_batches([batch])
                first += len(batch)


class _ValuesFingerprint(Fingerprint):
    """Of the values and not the bytes, because a Parquet file is mended or added to by writing it anew."""

    def __init__(self, path: Path, cls: type) -> None:
        self._path = path
        self._cls = cls
        self._sums: defaultdict[str, int] = defaultdict(int)

    def upto(self, line: int, items: Any = None) -> str:
        if items is not None:
            self._add(items)
        else:
            with open_bytes(self._path) as stream, closing(_tables(stream, self._cls, 0)) as tables:
                for first, table in tables:
                    self._add(table[: line - first])
                    if first + len(table) >= line:
                        break
        return hashlib.sha256(ascii(sorted(self._sums.items())).encode()).hexdigest()

    def _add(self, table: pa.Table) -> None:
        for name, column in zip(table.column_names, table.columns, strict=True):
            for array in column.chunks:
                for part, data in _contents(name, array):
                    self._sums[part] = zlib.crc32(data, self._sums[part])


def _contents(name: str, array: pa.Array) -> Iterator[tuple[str, Any]]:
    """An array as named runs of bytes. Those of two arrays, end to end, are those of the two as one array."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if isinstance(array, pa.DictionaryArray):
        array = array.dictionary_decode()
    if pa.types.is_string_view(array.type) or pa.types.is_binary_view(array.type):
        array = array.cast(pa.large_binary())
    if not len(array):
        return
    yield f"{name} nulls", array.is_null().to_numpy(zero_copy_only=False)
    if array.null_count == len(array):
        return
    array = array.drop_null()
    if isinstance(array, pa.MapArray):
        array = array.cast(pa.list_(array.type.field(0)))
    if isinstance(array, pa.StructArray):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from _contents(f"{name}.{field.name}", child)
    elif pa.types.is_nested(array.type):
        yield f"{name} lengths", pc.list_value_length(array).cast(pa.uint32()).to_numpy()
        yield from _contents(f"{name}[]", array.flatten())
    elif array.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        _, offsets, data = array.buffers()
        width = np.int32 if array.type in (pa.string(), pa.binary()) else np.int64
        ends = np.frombuffer(offsets, width, array.offset + len(array) + 1)[array.offset :]
        yield f"{name} lengths", np.diff(ends).astype(np.uint32)
        yield name, data[int(ends[0]) : int(ends[-1])] if data else b""
    elif pa.types.is_boolean(array.type):
        yield name, array.to_numpy(zero_copy_only=False)
    else:
        size = array.type.byte_width
        yield f"{name} {array.type}", array.buffers()[1][array.offset * size : (array.offset + len(array)) * size]
