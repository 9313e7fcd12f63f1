"""`read_csv`: a CSV file as people save it gives the events of the clean one, or an error that names the cause."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from notebookflow.connectors import csv_records
from notebookflow.connectors.csv_cells import Cells, Conventions
from notebookflow.connectors.csv_header import HEAD_BYTES, Header, find_header, guess_titles
from notebookflow.connectors.csv_records import Block
from notebookflow.connectors.files import FileFeed, Parsed, open_bytes
from notebookflow.connectors.spans import WHOLE, Cut, Span, count_lines, is_scannable, scan_bytes, spaced
from notebookflow.errors import WiringError
from notebookflow.events.models import columns_named, make_model
from notebookflow.graph.feeds import Feed, FeedContext


class CsvFeed(FileFeed):
    def __init__(
        self,
        path: str | os.PathLike[str],
        encoding: str,
        delimiter: str | None,
        decimal: str | None,
        dayfirst: bool | None,
        header: bool,
        names: Sequence[str] | None,
    ) -> None:
        super().__init__(path, encoding)
        self._delimiter, self._header, self._names = delimiter, header, names
        self._decimal, self._dayfirst = decimal, dayfirst

    def parse(self, path: Path, stream: IO[bytes], context: FeedContext, span: Span = WHOLE) -> Iterator[Parsed]:
        header, blocks = self._read(path, stream, context.validator.cls, span)
        if header is None:
            return
        with closing(self._read_again(path, span.base, context.validator.cls)) as again:
            cells = Cells(header, Conventions(header, again), context.validator, self._decimal, self._dayfirst)
            yield from (cells.parsed(block) for block in blocks if block.last_line > context.position)

    def cuts(self, path: Path, stream: IO[bytes], cls: type, size: int) -> Iterator[Cut]:
        """Whether a line end is within quotes depends on all that precedes it, so records are found from the top."""
        if not is_scannable(stream, self.encoding):
            return
        header, text = self._head(path, self._decoder(path, stream), cls)
        if header is None:
            return
        stream.seek(0)
        head, offset, above = stream.read(HEAD_BYTES), 0, count_lines(text[: header.end])
        for end in islice(re.finditer(csv_records.LINE_END.encode(), head), above):
            offset = end.end()
        if not above and self.encoding == "utf-8-sig":  # The decoder drops one byte order mark, and `_head` another.
            offset = len(head) - len(head.removeprefix(codecs.BOM_UTF8).removeprefix(codecs.BOM_UTF8))
        stream.seek(offset)

        def read(_: int) -> str:
            return stream.read(scan_bytes(size)).decode("latin-1")  # A character for each byte.

        def starts(offset: int) -> Iterator[Cut]:
            for run, line, _ in csv_records.runs(str(path), "", read, above + 1, header.dialect):
                if line > above + 1 and not run.startswith("\xef\xbb\xbf"):  # It would pass for a byte order mark.
                    yield Cut(line - 1, offset)
                offset += len(run)

        yield from spaced(starts(offset), size)

    def text_columns(self) -> Iterator[dict[str, pa.Array]]:
        """The cells of every file by title, a block at a time, for when there is no model yet."""
        if not self._header and not self._names:
            raise WiringError(f"{self.path} has no header to name its fields. Pass names=[...].")
        titles = [name for name in self._names or () if name]
        for path in self.files().values():
            with open_bytes(path) as stream:
                head = self._decoder(path, stream)(HEAD_BYTES).removeprefix("\ufeff")
            titles = titles if self._names else guess_titles(head, self._delimiter, titles)
            yield dict.fromkeys(titles, pa.array([], pa.string()))
            with open_bytes(path) as stream:
                texts = make_model("Row", columns_named(dict.fromkeys(titles, str | None)))
                header, blocks = self._read(path, stream, texts)
                keys = {at: target.key for at, target in header.targets.items()} if header else {}
                for block in blocks:
                    cells = block.cells.filter(~csv_records.blank_rows(block.cells, len(block.cells)))
                    yield {key: cells.column(at).combine_chunks() for at, key in sorted(keys.items())}

    def _read_again(self, path: Path, base: Path, cls: Any) -> Generator[Block, None, None]:
        with open_bytes(base / path) as stream:
            yield from self._read(path, stream, cls)[1]

    def _head(self, path: Path, read: Callable[[int], str], cls: Any) -> tuple[Header | None, str]:
        text = read(HEAD_BYTES).removeprefix("\ufeff")
        return find_header(str(path), text, cls, self._delimiter, self._header, self._names), text

    def _read(
        self, path: Path, stream: IO[bytes], cls: Any, span: Span = WHOLE
    ) -> tuple[Header | None, Iterator[Block]]:
        header, text = self._head(path, read := self._decoder(path, stream), cls)
        if header is None:
            return None, iter(())
        if span.start.offset or span.stop:
            stream.seek(span.start.offset)
            read = self._decoder(path, stream, span)
            text = "" if span.start.offset else read(HEAD_BYTES).removeprefix("\ufeff")
        line = (span.start.line or count_lines(text[: header.end])) + 1
        return header, csv_records.blocks(str(path), text[header.end :], read, line, header.dialect, header.titles)

    def _decoder(self, path: Path, stream: IO[bytes], span: Span = WHOLE) -> Callable[[int], str]:
        """A function that gives the text of some more bytes, and the empty string at the end of the span."""
        decoder, line = codecs.getincrementaldecoder(self.encoding)(), span.start.line + 1

        def more(size: int) -> bytes:
            return stream.read(min(size, span.stop.offset - stream.tell()) if span.stop else size)

        def read(size: int) -> str:
            nonlocal line
            try:
                while not (text := decoder.decode(data := more(size), not data)) and data:
                    pass
            except UnicodeDecodeError as error:
                line += error.object.count(b"\n", 0, error.start)
                raise self.undecodable(f"{path}, line {line}", error.object[error.start]) from None
            line += text.count("\n")
            return text

        return read


def read_csv(
    path: str | os.PathLike[str],
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    header: bool | None = None,
    names: Sequence[str] | None = None,
    encoding: str = "utf-8",
) -> Feed:
    """A feed of the rows of a CSV file, or of all that match a glob. The source's model decides the types.

    The header, the `delimiter`, the `decimal` mark and the order of day and month are taken from the file, and an error
    names the option where the file leaves one open. For a file without a header, `names` lists its columns, or
    `header=False` takes them in the model's order. `names` with `header=True` replaces the first row.

    >>> feed = read_csv("sales/*.csv.gz", decimal=",", dayfirst=True)
    """
    if delimiter is not None and not (
        isinstance(delimiter, str) and len(delimiter) == 1 and delimiter.isascii() and delimiter not in '"\r\n\0'
    ):
        raise WiringError(f"delimiter= takes one ASCII character, such as ';' or '\\t', not {delimiter!r}.")
    if decimal not in (None, ".", ","):
        raise WiringError(f"decimal= takes '.' or ',', not {decimal!r}.")
    for option, value in (("header", header), ("dayfirst", dayfirst)):
        if value is not None and not isinstance(value, bool):
            raise WiringError(f"{option}= takes True or False, not {value!r}.")
    columns = None if names is None else list(names)
    if columns is not None and (
        isinstance(names, str) or not any(columns) or {type(each) for each in columns} != {str}
    ):
        raise WiringError(f"names= takes a list with a name for each column, not {names!r}.")
    return CsvFeed(path, encoding, delimiter, decimal, dayfirst, names is None if header is None else header, columns)
