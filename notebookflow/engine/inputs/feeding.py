"""One feed, read as validated batches, and put back where a recorded run left it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, cast

import pyarrow as pa

from notebookflow.archive.storage.filenames import FILE, first_marked
from notebookflow.archive.storage.history import History, Position
from notebookflow.archive.storage.journal import Cursor, Journal, payload
from notebookflow.archive.storage.versions import lacking
from notebookflow.engine.batches import OWN, Failure
from notebookflow.engine.recovery.comparing import first_mismatch, refusal
from notebookflow.errors import InvalidInput, Problem, ResumeError
from notebookflow.events.codec import Events
from notebookflow.events.columnar import OBJECT_ROWS_MAX, Run, row_runs, table_runs
from notebookflow.events.tables import frame_runs, is_dataframe
from notebookflow.events.validation import Validator, invalid_input
from notebookflow.graph.feeds import Chunk, Feed, FeedContext, Reader, Rejected
from notebookflow.graph.middleware import Call, Middleware, Waiter, through

SKIP_ROWS = 4096


class Piece(NamedTuple):
    """Consecutive events of one source."""

    source: str
    events: Events
    envelope: Mapping[str, pa.Array] | None = None  # None once they are in the source's journal.
    position: Position | None = None  # The feed's, after the last of them.

    def split(self, count: int) -> tuple[Piece, Piece | None]:
        size = len(self.events)
        if count >= size:
            return self, None
        return self._part(0, count)._replace(position=None), self._part(count, size)

    def _part(self, start: int, stop: int) -> Piece:
        envelope = self.envelope and {name: column[start:stop] for name, column in self.envelope.items()}
        return Piece(self.source, self.events.slice(start, stop), envelope, self.position)


class Fault(NamedTuple):
    """An invalid row, which may be recorded and passed over; or the feed's own failure, which ends the reading."""

    source: str
    failure: Failure
    is_row: bool


class End(NamedTuple):
    source: str


class Feeder:
    def __init__(self, source: str, feed: Feed, validator: Validator, identity: str) -> None:
        self.source = source
        self.feed = feed
        self._validator = validator
        self.processed = 0
        self._context = FeedContext(source, identity, validator, processed=lambda: self.processed)
        self.reader: Reader | None = None
        self.in_chunk = False
        self.recorded: Position | None = None  # The last position that is in the journal.
        self._limit = 1
        self._file: str | None = None
        self._rows = 0
        self._rejected = 0
        self._already_rejected = 0
        self._rest: Piece | None = None
        self._items = self._read()
        self.middleware: Sequence[Middleware] = ()
        self.waiter: Waiter | None = None
        self._start = Position()  # Where a feed that has failed is opened again.
        self._last: Events | None = None
        self._is_broken = False
        self._due = 0  # The rows before this one were given before the feed was opened again.

    def take(self, limit: int) -> Piece | Fault | End:
        """What comes next: at most `limit` events, and perhaps none."""
        if not self.middleware:
            return self._take(limit)
        try:
            call = Call(self.source, waiter=self.waiter)
            return cast(Piece | Fault | End, through(self.middleware, call, lambda: self._attempt(limit)))
        except Exception as error:
            return Fault(self.source, Failure(OWN, OWN, OWN, error), is_row=False)

    def _attempt(self, limit: int) -> Piece | Fault | End:
        if self._is_broken:
            self._reopen()
        while True:
            behind = self._due - self._rows + (len(self._rest.events) if self._rest else 0)
            item = self._take(min(behind, SKIP_ROWS) if behind > 0 else limit)
            if isinstance(item, Fault) and not item.is_row:
                self._is_broken = True
                raise item.failure.error
            if isinstance(item, Piece):
                self._start = item.position or self._start
                self._last = item.events if len(item.events) else self._last
            if behind <= 0:
                return item
            if isinstance(item, End):
                self._is_broken = True
                raise InvalidInput(f"{self.source!r} was read again, and ended before the {self._due} events it had.")

    def _reopen(self) -> None:
        """A reader that has raised cannot be trusted to go on: a generator would seem to have ended."""
        self.close()
        last = self._last.decode()[-1] if self._last and self.feed.live else self._context.last
        self._context = replace(self._context, position=self._start.token, last=last)
        if self.feed.rereads:
            self._due, self._already_rejected = max(self._due, self._rows), max(self._already_rejected, self._rejected)
            self._rows, self._rejected = self._start.rows, self._start.rejected
        self._items, self._is_broken = self._read(), False

    def _take(self, limit: int) -> Piece | Fault | End:
        self._limit = limit
        item = self._rest or next(self._items, None) or End(self.source)
        if isinstance(item, Piece):
            item, self._rest = item.split(limit)
            if self._file and (count := len(item.events)):
                item = item._replace(envelope={**(item.envelope or {}), FILE: first_marked(self._file, count)})
        return item

    def close(self) -> None:
        if self.reader:
            reader, self.reader = self.reader, None
            reader.close()

    def reposition(self, journal: Journal, rows: int, history: History, rejected: int, trusted: int) -> list[Fault]:
        """Pass over the first `rows` events. Those from `trusted` on must be what `journal` has.

        It gives a live feed's invalid rows among them that have no record.
        """
        codec, context = self._validator.codec, self._context
        last = payload(codec, list(journal.batches(rows - 1, rows))).decode() if rows and self.feed.live else [None]
        start = history.last_positions.get(self.source, Position())

        def earlier() -> list[Any]:
            return [each.token for each in history.positions.get(self.source, [])[:-1]]

        self._context = replace(context, position=start.token, last=last[0], earlier=earlier)
        self._start = start
        if not self.feed.rereads:
            self._rows = rows
            return []
        self._rows, self._rejected, self._already_rejected = start.rows, start.rejected, rejected
        if start.token is not None and not self.feed.live:
            self._open_or_refuse()
        label = f" ({self.feed.label})" if self.feed.label else ""
        seq, recorded, unrecorded = start.rows, Cursor(journal, max(start.rows, trusted)), []
        while seq < rows:
            item = self.take(min(SKIP_ROWS, (trusted if seq < trusted else rows) - seq))
            if isinstance(item, End):
                if trusted < rows:
                    raise refusal(f"{self.source!r}{label} now ends after {seq} events, but {rows} were recorded")
                break
            if isinstance(item, Fault):
                if not item.is_row or (seq >= trusted and not self.feed.live):
                    raise refusal(f"{self.source!r} cannot be read again: {item.failure.error}") from item.failure.error
                if seq >= trusted:
                    unrecorded.append(item)
                continue
            if seq >= trusted:
                before = payload(codec, recorded.read(len(item.events)))
                if found := first_mismatch(before, item.events, seq, ignore_generated=True, lacking=lacking(journal)):
                    label = f" ({self._file})" if self._file else label
                    raise refusal(f"the input of {self.source!r}{label} has changed: {found}")
            seq += len(item.events)
        return unrecorded

    def _open_or_refuse(self) -> None:
        """A feed checks its position as it opens, and that must come before anything is delivered."""
        try:
            self.reader = self.feed.open(self._context)
        except ResumeError:
            raise
        except Exception as error:
            raise refusal(f"{self.source!r} cannot be read again: {error}") from error

    def _read(self) -> Iterator[Piece | Fault]:
        try:
            self.reader = reader = self.reader or self.feed.open(self._context)
            while (chunk := reader.read(self._limit)) is not None:
                self.in_chunk, self._file = True, chunk.file
                yield from self._validated(chunk)
                if chunk.rejected:
                    yield from self._reject(chunk.rejected)
                self.in_chunk = False
                yield Piece(self.source, self._nothing(), {}, self._position(chunk))
        except Exception as error:
            self.in_chunk = False
            while True:  # A feed that raises never counts as ended.
                yield Fault(self.source, Failure(OWN, OWN, OWN, error), is_row=False)

    def _nothing(self) -> Events:
        return Events(self._validator.codec, pa.nulls(0, self._validator.codec.type), [])

    def _position(self, chunk: Chunk) -> Position | None:
        return None if chunk.position is None else Position(chunk.position, self._rows, self._rejected)

    def _validated(self, chunk: Chunk) -> Iterator[Piece | Fault]:
        is_sized = isinstance(chunk.items, Events | pa.Table | list | tuple) or is_dataframe(chunk.items)
        size = len(cast(Sized, chunk.items)) if is_sized else None
        offset = 0
        for events, problems, item in self._batches(chunk):
            if count := len(events):
                envelope = {name: column[offset : offset + count] for name, column in chunk.envelope.items()}
                offset, self._rows = offset + count, self._rows + count
                yield Piece(self.source, events, envelope, self._position(chunk) if offset == size else None)
            if problems:
                place = chunk.place(offset) if chunk.place else f"row {self._rows + self._rejected}"
                offset += 1
                yield from self._reject(Rejected(place, problems, item))

    def _reject(self, rejected: Rejected) -> Iterator[Fault]:
        row = self._rows + self._rejected if rejected.row is None else rejected.row
        problems = [each._replace(row=row) for each in rejected.problems]
        self._rejected += 1
        if self._rejected > self._already_rejected:
            error = invalid_input(f"{self.source!r}, {rejected.place}", problems)
            yield Fault(self.source, Failure(OWN, OWN, OWN, error, rejected.item), is_row=True)

    def _batches(self, chunk: Chunk) -> Iterator[Run]:
        """Runs of valid events, each with the invalid item that ended it, if one did."""
        items: Any = chunk.items
        if isinstance(items, Events):
            yield items, (), None
        elif isinstance(items, pa.Table):
            yield from table_runs(self._validator, items, chunk.null_is_unset, lambda: self._limit)
        elif is_dataframe(items):
            yield from frame_runs(self._validator, items, lambda: self._limit)
        elif isinstance(items, list | tuple):
            yield from row_runs(self._validator, items, lambda: self._limit)
        else:
            yield from self._pulled(iter(items))

    def _pulled(self, items: Iterator[Any]) -> Iterator[Run]:
        while True:
            objects: list[Any] = []
            wanted, problems, error = min(self._limit, OBJECT_ROWS_MAX), list[Problem](), None
            invalid: list[Any] = []
            try:
                problems = self._validator.fill(objects, islice(items, wanted), invalid)
            except Exception as raised:  # What it yielded before it raised still counts.
                error = raised
            is_last = len(objects) < wanted and not problems
            while objects:
                events, unstorable = self._validator.store(objects)
                objects, refused = objects[len(events) + 1 :], objects[len(events) : len(events) + 1]
                yield events, unstorable, refused[0] if refused else None
            if error:
                raise error
            if problems:
                yield self._nothing(), problems, invalid[0]
            if is_last:
                return
