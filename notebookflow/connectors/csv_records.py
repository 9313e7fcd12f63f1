"""CSV text as tables of strings, a block at a time, with the line on which each row starts.

Blocks are cut here, between records, and Arrow splits the cells. An empty cell is null, and `""` is the empty string.
"""

from __future__ import annotations

import csv
import re
import reprlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from notebookflow.connectors.files import Malformed
from notebookflow.connectors.spans import count_lines
from notebookflow.errors import InvalidInput

BLOCK_BYTES = 1 << 20
RECORD_CHARACTERS_MAX = 16 << 20

LINE_END = r"\r\n|\r|\n"
QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'
_LINE = re.compile(rf"[^\r\n]*+(?:{LINE_END})?")


class Block(NamedTuple):
    cells: pa.Table  # A column for each title, named by its position.
    lines: Any  # A numpy array, a line to a row.
    bad: list[Malformed]
    last_line: int


class Dialect:
    """How cells are separated. With `padded`, spaces after a delimiter belong to it."""

    def __init__(self, delimiter: str, padded: bool = False) -> None:
        self.delimiter, self.padded = delimiter, padded
        mark, pad = re.escape(delimiter), " *+" if padded else ""
        cell = rf'{pad}(?:{QUOTED}{"" if delimiter == " " else " *+"}|(?!")[^{mark}\r\n]*+)'
        record = rf"{cell}(?:{mark}{cell})*+(?:{LINE_END})"
        self.record, self.records = re.compile(record), re.compile(f"(?:{record})*+")
        self.unfinished = re.compile(rf'(?:{cell}{mark})*+{pad}"[^"]*+(?:""[^"]*+)*+\Z')
        self._padding = re.compile(rf"(?<![^{mark}\r\n]) *+({QUOTED}|[^{mark}\r\n]*+)")

    def first(self, text: str, start: int = 0) -> str:
        """The record at `start`, or just its line if its quotes do not pair up."""
        found = self.record.match(text, start) or _LINE.match(text, start)
        return found[0] if found else ""

    def split(self, record: str) -> list[str]:
        try:
            return next(csv.reader([record], delimiter=self.delimiter, skipinitialspace=self.padded), [])
        except csv.Error:
            return [record]

    def unpadded(self, text: str) -> str:
        return self._padding.sub(r"\1", text) if self.padded else text


def blocks(
    file: str, text: str, read: Callable[[int], str], line: int, dialect: Dialect, titles: list[str]
) -> Iterator[Block]:
    """The rows of `text`, which starts on `line`, and of all that `read` gives after it."""
    for run, first, is_paired in runs(file, text, read, line, dialect):
        if is_paired:
            yield _block(dialect.unpadded(run), first, dialect, titles)
        else:
            message = f"a quote is not closed at the end of its cell, in {reprlib.repr(run.rstrip())}"
            bad = Malformed(first, "", f'{message}. Within quotes, write " as ""', run.rstrip("\r\n"))
            yield Block(_parse("", dialect, len(titles))[0], np.zeros(0, np.int64), [bad], first)


def runs(
    file: str, text: str, read: Callable[[int], str], line: int, dialect: Dialect
) -> Iterator[tuple[str, int, bool]]:
    """The same text in runs of whole records, each with its first line and whether its quotes pair up."""
    ended = False
    while not ended:
        more = read(BLOCK_BYTES)
        text, ended = text + more, not more
        if ended and text and not text.endswith("\n"):
            text += "\n"
        # A final CR waits for the next block, which may start with its LF.
        start, stop = 0, max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1
        while start < stop:
            paired = dialect.records.match(text, start, stop) if '"' in text else None
            end = paired.end() if paired else stop
            if end > start:
                yield text[start:end], line, True
            elif not ended and dialect.unfinished.match(text, start, stop):
                break
            else:
                record = dialect.first(text, start)
                end = start + len(record)
                yield record, line, False
            start, line = end, line + count_lines(text[start:end])
        text = text[start:]
        if len(text) > RECORD_CHARACTERS_MAX:
            raise InvalidInput(
                f"{file}, line {line}: the row is longer than RECORD_CHARACTERS_MAX ({RECORD_CHARACTERS_MAX:,}). "
                "Is a quote left open?"
            )


def _parse(text: str, dialect: Dialect, width: int) -> tuple[pa.Table, list[Any]]:
    """The records that have `width` cells, and the others."""
    schema = pa.schema({str(place): pa.string() for place in range(width)})
    ragged: list[Any] = []

    def set_aside(row: Any) -> str:
        ragged.append(row)
        return "skip"

    if not text:
        return schema.empty_table(), ragged
    data = text.encode()
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=schema.names),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=schema,
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    return table, ragged


def _block(text: str, line: int, dialect: Dialect, titles: list[str]) -> Block:
    table, ragged = _parse(text, dialect, len(titles))
    heights = np.ones(len(table) + len(ragged), np.int64)
    regular = np.ones(len(heights), bool)
    for row in ragged:
        regular[row.number - 1] = False
        heights[row.number - 1] += count_lines(row.text)
    if heights.sum() != count_lines(text):
        for column in table.columns:
            heights[regular] += pc.count_substring_regex(column, LINE_END).fill_null(0).to_numpy()
    starts = line + np.cumsum(heights) - heights
    lines, bad = starts[regular], []
    mended: dict[int, str] = {}
    needed = max(place + 1 for place, title in enumerate(titles) if title)
    for row in ragged:
        cells, at = dialect.split(row.text), int(starts[row.number - 1])
        if not "".join(cells).strip():
            continue
        if len(cells) < needed or "".join(cells[len(titles) :]).strip():
            bad.append(_ragged(at, row.text, cells, titles))
        elif (surplus := len(cells) - len(titles)) > 0:
            mended[at] = row.text.rsplit(dialect.delimiter, surplus)[0]
        else:
            mended[at] = row.text + dialect.delimiter * -surplus
    if mended:
        table = pa.concat_tables([table, _parse("\n".join(mended.values()) + "\n", dialect, len(titles))[0]])
        lines = np.concatenate([lines, list(mended)])
        order = np.argsort(lines)
        table, lines = table.take(order), lines[order]
    # A value beyond the last title is as ragged in a file whose every row ends in delimiters.
    stray = ~blank_rows(table.select(range(needed, len(titles))), len(table))
    for place in np.flatnonzero(stray):
        cells = [cell or "" for cell in table.slice(place, 1).to_pylist()[0].values()]
        bad.append(_ragged(int(lines[place]), dialect.delimiter.join(cells), cells, titles[:needed]))
    if stray.any():
        table, lines = table.filter(~stray), lines[~stray]
    return Block(table, lines, bad, line + int(heights.sum()) - 1)


def _ragged(line: int, text: str, cells: list[str], titles: list[str]) -> Malformed:
    counts = f"the row has {len(cells)} cells for {len(titles)} columns"
    if len(cells) < len(titles):
        title = next(filter(None, titles[len(cells) :]))
        return Malformed(line, title, f"{counts}, and ends before this one: {reprlib.repr(text)}", text)
    value = reprlib.repr(next(cell for cell in cells[len(titles) :] if cell.strip()))
    advice = "A cell that holds the delimiter needs quotes"
    return Malformed(line, "", f"{counts}, with {value} after column {titles[-1]!r}. {advice}", text)


def blank_rows(cells: pa.Table, count: int) -> Any:
    """A numpy mask of the rows that hold nothing but spaces."""
    blank = np.ones(count, bool)
    for column in cells.columns:
        if not blank.any():
            break
        blank &= pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True).to_numpy()
    return blank
