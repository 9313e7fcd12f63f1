"""Stretches of a file that can be read apart. A cut is always between two rows, and knows how many lines precede it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

SCAN_BYTES_MAX = 1 << 20

# In these a byte below 128 is always that ASCII character, so line ends and quotes can be found without decoding.
_SCANNABLE = re.compile(r"utf-8-sig|ascii|cp125\d|iso8859-\d+")


class Cut(NamedTuple):
    line: int = 0  # The last line before it. In a Parquet file, the last row.
    offset: int = 0  # In a text file, the bytes before it.


class Span(NamedTuple):
    """By default, all of a file."""

    start: Cut = Cut()
    stop: Cut | None = None
    base: Path = Path()  # What a relative path is relative to, as a worker has a working directory of its own.


WHOLE = Span()


def is_scannable(stream: IO[bytes], encoding: str) -> bool:
    return stream.seekable() and bool(_SCANNABLE.fullmatch(encoding))


def count_lines(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def scan_bytes(size: int) -> int:
    """How much to scan at a time, for spans to come within a sixteenth of `size`."""
    return max(1, min(SCAN_BYTES_MAX, size // 16))


def spaced(cuts: Iterable[Cut], size: int) -> Iterator[Cut]:
    """The first cut at or after each multiple of `size` bytes."""
    last = 0
    for cut in cuts:
        if cut.offset // size > last:
            last = cut.offset // size
            yield cut
