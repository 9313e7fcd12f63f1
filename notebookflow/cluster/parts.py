"""A file feed as parts of about equal size which, read one after another, give the rows of the whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from notebookflow.connectors.files import READ_ERRORS, FileFeed, open_bytes
from notebookflow.connectors.spans import Cut, Span
from notebookflow.errors import InvalidInput
from notebookflow.graph.feeds import Chunk, Feed, FeedContext, Reader
from notebookflow.graph.iterables import Chunks


class File(NamedTuple):
    path: Path  # As the feed names it.
    base: Path
    size: int
    modified: int  # Only compared, by `check_unchanged`.

    @classmethod
    def at(cls, path: Path, base: Path) -> File:
        status = (base / path).stat()
        return cls(path, base, status.st_size, status.st_mtime_ns)


Part = list[tuple[File, Span]]
Survey = tuple[File, int]  # A file to cut, and the bytes wanted in each span.


def split(feed: Feed, count: int, cut: Callable[[list[Survey]], list[list[Cut]]]) -> Sequence[Part | None]:
    """About `count` parts. Only `cut` opens a file. Any other kind of feed is one part, None."""
    if not isinstance(feed, FileFeed):
        return [None]
    files = [File.at(path, Path.cwd()) for path in feed.files().values()]
    size = sum(file.size for file in files) // count + 1
    large = [file for file in files if file.size > size]
    cuts = dict(zip(large, cut([(file, size) for file in large]), strict=True))
    parts, done = dict[int, Part](), 0.0
    for file in files:
        starts = [Cut(), *cuts.get(file, ())]
        share = file.size / len(starts)
        for start, stop in (*pairwise(starts), (starts[-1], None)):
            parts.setdefault(int(done + share / 2) // size, []).append((file, Span(start, stop, file.base)))
            done += share
    return list(parts.values())


def cuts_of(feed: FileFeed, cls: type, file: File, size: int) -> list[Cut]:
    """Those before any fault in the file, which the reader of the last span then meets in its turn."""
    found: list[Cut] = []
    path = file.base / file.path
    with suppress(InvalidInput, *READ_ERRORS), open_bytes(path) as stream:
        found.extend(feed.cuts(path, stream, cls, size))
    return found


class PartFeed(Feed):
    def __init__(self, whole: FileFeed, part: Part) -> None:
        self._whole, self._part = whole, part
        self.label, self.columns = whole.label, whole.columns

    def open(self, context: FeedContext) -> Reader:
        return Chunks(self._chunks(context))

    def _chunks(self, context: FeedContext) -> Iterator[Chunk]:
        for file, span in self._part:
            yield from self._whole.span_chunks(file.path, span, context)


def check_unchanged(source: str, part: Part) -> None:
    """The cuts in a file that has changed may not be between rows, so nothing that was read of it can be used."""
    for file, span in part:
        if (span.stop or span.start.line) and File.at(file.path, file.base) != file:
            raise InvalidInput(
                f"{source!r}, {file.path}: it changed while workers were reading it. flow.resume() reads it again."
            )
