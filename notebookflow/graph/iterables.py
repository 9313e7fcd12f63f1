"""Feeds over plain Python things: collections, iterators, DataFrames and generator functions."""

from __future__ import annotations

import inspect
import os
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping, Sized
from typing import TYPE_CHECKING, Any

from notebookflow.errors import WiringError
from notebookflow.events.columnar import COLUMNAR_ROWS_MAX
from notebookflow.events.records import is_record
from notebookflow.events.tables import is_dataframe, with_named_index
from notebookflow.graph.feeds import Chunk, Feed, FeedContext, Inbox, Reader, inbox
from notebookflow.graph.relay import Relay

if TYPE_CHECKING:
    import pandas as pd

_spent: weakref.WeakSet[Any] = weakref.WeakSet()  # Generators that have fed a run, whichever source held them.


def as_feed(source: str, feed: Any, live: bool) -> Feed | Inbox | None:
    if isinstance(feed, Feed) and live and not feed.live:
        raise WiringError(f"{source!r} is declared live, but its connector reads to an end. Ask the connector to poll.")
    if feed is None or isinstance(feed, Feed | Inbox):
        return feed
    if feed is inbox:
        raise WiringError(f"{source!r} is fed by the function nf.inbox. Call it: nf.inbox().")
    if isinstance(feed, str | os.PathLike):
        raise WiringError(
            f"{source!r} cannot be fed by a {type(feed).__name__}. Give a list of events or dicts, "
            "or for a file nf.read_csv(path), nf.read_jsonl(path) or nf.read_parquet(path)."
        )
    if isinstance(feed, bytes | Mapping) or is_record(type(feed)) or isinstance(feed, type):
        raise WiringError(f"{source!r} cannot be fed by a {type(feed).__name__}. Give a list of events or dicts.")
    if is_dataframe(feed) and not live:
        return FrameFeed(feed)
    if isinstance(feed, Iterator | AsyncIterator) or (callable(feed) and not isinstance(feed, Iterable)):
        return IterableFeed(feed, live)
    if isinstance(feed, Iterable | AsyncIterable) and not (live and isinstance(feed, Sized)):
        return IterableFeed(feed, live)
    wanted = "a generator function, because it is live" if live else "an iterable, a DataFrame or a generator function"
    raise WiringError(f"{source!r} cannot be fed by {feed!r:.80}. It needs {wanted}.")


class Chunks(Reader):
    """A reader over chunks that are made on demand."""

    def __init__(self, chunks: Iterable[Chunk], on_close: Callable[[], None] | None = None) -> None:
        self._chunks = iter(chunks)
        self._on_close = on_close or getattr(chunks, "close", None)

    def read(self, limit: int) -> Chunk | None:
        return next(self._chunks, None)

    def close(self) -> None:
        if self._on_close:
            self._on_close()


class IterableFeed(Feed):
    def __init__(self, items: Any, live: bool) -> None:
        self._items = items
        self._used = False
        self.live = live
        self.rereads = not live

    def size(self) -> int | None:
        return len(self._items) if isinstance(self._items, Sized) else None

    def unavailable(self) -> str | None:
        items = self._items
        finished = inspect.isgenerator(items) and inspect.getgeneratorstate(items) == inspect.GEN_CLOSED
        if isinstance(items, Iterator | AsyncIterator) and (self._used or finished or items in _spent):
            return "its iterator has been read already, and can be read only once. Give a list or a generator function"
        return None

    def open(self, context: FeedContext) -> Reader:
        items, follows_last, on_close = self._items, False, None
        self._used = True
        if inspect.isgenerator(items) or inspect.isasyncgen(items):
            _spent.add(items)
        if not isinstance(items, Iterable | AsyncIterable):
            parameters = inspect.signature(items).parameters
            follows_last = self.live and "last" in parameters
            by_position = self.live and any(each.default is each.empty for each in parameters.values())
            items = items(last=context.last) if follows_last else items(context.last) if by_position else items()
            follows_last |= by_position
            on_close = getattr(items, "close", None)
        if self.live or isinstance(items, AsyncIterable):
            keep_as = (context.identity, context.source) if self.live and not follows_last else None
            return Relay(items, keep_as)
        return Chunks([Chunk(items)], on_close)


class FrameFeed(Feed):
    def __init__(self, frame: pd.DataFrame) -> None:
        self._frame = frame

    def size(self) -> int:
        return len(self._frame)

    def open(self, context: FeedContext) -> Reader:
        frame = with_named_index(self._frame.copy(deep=False), context.validator.cls)
        starts = range(0, len(frame), COLUMNAR_ROWS_MAX)
        return Chunks(_frame_chunk(frame.iloc[start : start + COLUMNAR_ROWS_MAX], start) for start in starts)


def _frame_chunk(rows: pd.DataFrame, start: int) -> Chunk:
    def place(row: int) -> str:
        label = rows.index[row]
        return f"row {start + row}" + ("" if label == start + row else f" (index {label})")

    return Chunk(rows, place=place)
