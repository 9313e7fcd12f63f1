"""JSON Lines as a feed: one JSON object on each line. Blank lines are passed over."""

from __future__ import annotations

import io
import json
import os
import re
import reprlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from notebookflow.connectors.files import FileFeed, Malformed, Parsed
from notebookflow.connectors.spans import WHOLE, Cut, Span, count_lines, is_scannable, scan_bytes, spaced
from notebookflow.errors import InvalidInput
from notebookflow.events.validation import Validator
from notebookflow.graph.feeds import Feed, FeedContext

CHUNK_CHARACTERS = 1 << 20
LINE_CHARACTERS_MAX = 64 << 20
EXCERPT_CHARACTERS = 40

_UNDECODED = re.compile("[\udc80-\udcff]")


def read_jsonl(path: str | os.PathLike[str], encoding: str = "utf-8") -> Feed:
    """A feed of a JSON Lines file, or of every file that a glob matches, in order of name. It may be compressed.

    >>> read_jsonl("orders/*.jsonl.gz").label
    'orders/*.jsonl.gz'
    """
    return JsonLinesFeed(path, encoding)


class JsonLinesFeed(FileFeed):
    def parse(self, path: Path, stream: IO[bytes], context: FeedContext, span: Span = WHOLE) -> Iterator[Parsed]:
        before, offset = span.start
        if offset:
            stream.seek(offset)
        # Bad bytes are carried to their line, so that the error can name it and the lines before it still count.
        with io.TextIOWrapper(stream, self.encoding, errors="surrogateescape") as text:
            lines = enumerate(iter(lambda: text.readline(LINE_CHARACTERS_MAX + 1), ""), before + 1)
            rows, size = _Rows(context.validator), 0
            for number, line in islice(
                lines, context.position - before, span.stop.line - before if span.stop else None
            ):
                if error := self._unreadable(line, number, path, context.source):
                    yield rows.parsed()
                    raise error
                rows.add(number, line)
                if (size := size + len(line)) >= CHUNK_CHARACTERS:
                    yield rows.parsed()
                    rows, size = _Rows(context.validator), 0
            yield rows.parsed()

    def cuts(self, path: Path, stream: IO[bytes], cls: type, size: int) -> Iterator[Cut]:
        return spaced(_line_ends(stream, scan_bytes(size)) if is_scannable(stream, self.encoding) else (), size)

    def _unreadable(self, line: str, number: int, path: Path, source: str) -> InvalidInput | None:
        """What is wrong with the file as a whole, if this line shows it."""
        if not line.isascii() and (found := _UNDECODED.search(line)):
            return self.undecodable(f"{source!r}, {path}, line {number}", ord(found[0]) - 0xDC00)
        if len(line) > LINE_CHARACTERS_MAX:
            return InvalidInput(
                f"{source!r}, {path}, line {number}: it is longer than the limit of {LINE_CHARACTERS_MAX:,} "
                "characters. JSON Lines has one object on each line."
            )
        if number == 1 and "\0" in line:
            return self.undecodable(f"{source!r}, {path}, line 1", 0)
        return None


def _line_ends(stream: IO[bytes], stride: int) -> Iterator[Cut]:
    """One for about every `stride` bytes."""
    line = 0
    while (block := stream.read(stride) + stream.readline(LINE_CHARACTERS_MAX)).endswith(b"\n"):
        line += count_lines(block.decode("latin-1"))
        yield Cut(line, stream.tell())


class _Rows:
    def __init__(self, validator: Validator) -> None:
        self._parse = validator.parse_json
        self._items: list[dict[str, Any]] = []
        self._lines: list[int] = []
        self._faults: list[Malformed] = []

    def add(self, number: int, line: str) -> None:
        # Files that were joined end to end have a byte order mark at the start of each.
        line = line.removeprefix("\ufeff").rstrip()
        if not line:
            return
        try:
            item = self._parse(line)
        except json.JSONDecodeError as error:
            excerpt = line[max(0, error.pos - EXCERPT_CHARACTERS) : error.pos + EXCERPT_CHARACTERS]
            cause = f"it is not JSON: {error.msg.removesuffix(' at')} at column {error.pos + 1}, in {excerpt!r}"
            cause += ". JSON Lines has one whole object on each line" if line.strip() in ("[", "{") else ""
        except (ValueError, RecursionError) as error:
            cause = f"its JSON cannot be read: {error}"
        else:
            if type(item) is dict:
                self._items.append(item)
                self._lines.append(number)
                return
            cause = f"JSON Lines has one object on each line, got {reprlib.repr(item)}"
        self._faults.append(Malformed(number, "", cause, line))

    def parsed(self) -> Parsed:
        return Parsed(self._items, np.array(self._lines, np.int64), self._faults)
