"""A table or a query, a page at a time in the order of its cursor column. No transaction outlasts a page.

A position is the last cursor value and which of its rows have been given. While those are few they are known by
digest, so that a row which joins them later is found wherever it sorts. Beyond that, reading goes on from the last key.

Without an index each query scans the table, so a long finite read fetches many pages at once.
"""

from __future__ import annotations

import hashlib
import re
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from notebookflow.connectors.file_sinks import EXTRA_COLUMN
from notebookflow.connectors.sql_database import Database
from notebookflow.connectors.sql_values import is_nested
from notebookflow.errors import InvalidInput, ResumeError, WiringError
from notebookflow.events.columns import column_for
from notebookflow.events.scalars import Notes
from notebookflow.graph.feeds import Chunk, Feed, FeedContext, Reader

PAGE_ROWS_MAX = 4096
AHEAD_BYTES_MAX = 32 << 20  # By the size of the rows that were given last.
SIZED_ROWS_MAX = 64
TIES_REMEMBERED_MAX = 256
WAIT_SECONDS_MAX = 0.05

_QUERY = re.compile(r"\s*(?:(?:select|with|values)[\s(*]|\(|--|/\*)", re.IGNORECASE)
_POSTGRESQL_JSON = (114, 3802)  # Type ids. Read as text, JSON can be sorted and its numbers keep every digit.
_EXACT = column_for({"type": "any"}, {})


class SqlFeed(Feed):
    def __init__(
        self,
        database: Database,
        what: Any,
        schema: str | None,
        params: Mapping[str, Any] | None,
        cursor: str,
        key: list[str],
        pause: float | None,
    ) -> None:
        self.database, self.cursor, self.key, self.pause = database, cursor, key, pause
        self.live = pause is not None
        self.table: sa.TableClause | None = None
        if isinstance(what, str) and _QUERY.match(what):
            query = what.rstrip("; \t\r\n") + "\n"  # It may end in a comment.
            what = sa.text(query).bindparams(**params) if params else sa.text(query.replace(":", r"\:"))
        if isinstance(what, sa.TextClause | sa.SelectBase):
            self.rows: Any = (what.columns() if isinstance(what, sa.TextClause) else what).subquery("source")
        elif isinstance(what, str | sa.TableClause):
            self.rows = self.table = sa.table(what, schema=schema) if isinstance(what, str) else what
        else:
            raise WiringError(f"read_sql takes a table's name or a SELECT, not a {type(what).__name__}.")
        self.label = f"{'a query' if self.table is None else f'table {self.table.name!r}'} of {database.label}"

    def unavailable(self) -> str | None:
        return (path := self.database.missing_file()) and f"there is no file {path}"

    def open(self, context: FeedContext) -> Reader:
        try:
            return _Pages(self, context)
        except Exception:
            self.database.release()
            raise


class _Pages(Reader):
    def __init__(self, feed: SqlFeed, context: FeedContext) -> None:
        self._feed, self._validator = feed, context.validator
        self._stopping, self._due = threading.Event(), 0.0
        with feed.database.transaction() as connection:
            probe = connection.execute(sa.select(sa.text("*")).select_from(feed.rows).limit(0))
            self._names, types = list(probe.keys()), [column[1] for column in probe.cursor.description]
            probe.close()
            self._key = feed.key
            if not feed.key and feed.table is not None:
                found = sa.inspect(connection).get_pk_constraint(feed.table.name, feed.table.schema)
                self._key = found["constrained_columns"]
            if missing := [name for name in (feed.cursor, *self._key) if name not in self._names]:
                raise InvalidInput(f"{feed.label} has no column {missing[0]!r}. It has: {', '.join(self._names)}.")
            self._refuse_nulls(connection)
        self._is_postgresql = feed.database.dialect == "postgresql"
        if self._is_postgresql:
            self._json = {name for name, kind in zip(self._names, types, strict=True) if kind in _POSTGRESQL_JSON}
        else:
            fields = context.validator.codec.schemas[0]["fields"]
            self._json = {name for name in self._names if name in fields and is_nested(fields[name])}
            self._json |= {EXTRA_COLUMN}.intersection(self._names)
        self._ordering = [feed.cursor, *(name for name in self._key or self._names if name != feed.cursor)]
        self._at: list[Any] = []  # The last row's cursor value, and then its key.
        self._seen: list[str] = []  # Digests of rows given at that value, and not behind `_passed`.
        self._passed = 0  # How many rows at that value are behind, once they are too many to remember.
        self._fetched: deque[Sequence[Any]] = deque()  # The start of what the query for this position would give.
        self._given = self._ahead = 0  # Rows given since opening, and how many to fetch beyond a page.
        if position := context.position:
            if position["by"] != [feed.cursor, *self._key]:
                raise ResumeError(f"{feed.label} was read by {position['by']}, and must go on by the same columns.")
            (self._at,) = _EXACT.decode(pa.array([position["at"]], _EXACT.type))
            self._seen, self._passed = position["seen"], position["passed"]

    def _refuse_nulls(self, connection: sa.Connection) -> None:
        for name in dict.fromkeys((self._feed.cursor, *self._key)):
            query = sa.select(sa.literal(1)).select_from(self._feed.rows).where(sa.column(name).is_(None))
            if connection.execute(query.limit(1)).first():
                raise InvalidInput(
                    f"{self._feed.label} has a NULL in {name!r}, so that row has no place in the order. "
                    "Fill it in, or leave such rows out with a query."
                )

    def _column(self, name: str) -> sa.ColumnElement[Any]:
        return sa.cast(sa.column(name), sa.Text) if self._is_postgresql and name in self._json else sa.column(name)

    def _query(self, count: int) -> sa.Select[Any]:
        order = list(map(self._column, self._ordering))
        if self._feed.database.dialect == "sqlite":  # Under NOCASE, values that differ here would be tied there.
            order[0] = order[0].collate("BINARY")
        query = sa.select(*(self._column(name).label(None) for name in self._names)).select_from(self._feed.rows)
        query = query.order_by(*order).limit(count)
        if not self._at:
            return query
        # Values go back as the driver gave them. A float goes as text, or a `real` would differ from itself.
        values = [repr(each) if self._is_postgresql and isinstance(each, float) else each for each in self._at]
        bounds = [sa.bindparam(None, value, sa.types.NullType()) for value in values]
        if self._passed and self._key:
            return query.where(sa.tuple_(*order) > sa.tuple_(*bounds))
        return query.where(order[0] >= bounds[0]).offset(self._passed or None)

    def read(self, limit: int) -> Chunk | None:
        if (wait := self._due - time.monotonic()) > 0:
            self._stopping.wait(min(wait, WAIT_SECONDS_MAX))
            return Chunk([])
        limit = min(limit, PAGE_ROWS_MAX)
        count = limit + len(self._seen)
        if len(self._fetched) < count:
            self._fetched.clear()
            self._fetched += self._fetch(count + self._ahead)
        page = [self._named(row) for row in islice(self._fetched, count)]
        if not self._key and self._seen:
            self._refuse_unsteady(page)
        if not (rows := self._fresh(page, limit)):
            self._fetched.clear()
            with self._feed.database.transaction() as connection:
                self._refuse_nulls(connection)
            self._due = time.monotonic() + (self._feed.pause or 0)
            return Chunk([]) if self._feed.live else None
        self._plan_ahead(rows)
        cursor, at = self._feed.cursor, _EXACT.encode([self._at], Notes())[0].as_py()
        position = {"by": [cursor, *self._key], "at": at, "seen": self._seen, "passed": self._passed}
        items = list(map(self._parsed, rows)) if self._json else rows
        return Chunk(items, position, place=lambda row: f"{self._feed.label}, where {cursor} is {rows[row][cursor]}")

    def _fetch(self, count: int) -> Sequence[Sequence[Any]]:
        with self._feed.database.transaction() as connection:
            return connection.execute(self._query(count)).all()

    def _named(self, row: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._names, row, strict=True))

    def _plan_ahead(self, rows: Sequence[dict[str, Any]]) -> None:
        """Never further than has been read, so that a few steps see the table as it is now."""
        self._given += len(rows)
        if self._feed.live or self._given < PAGE_ROWS_MAX:
            self._fetched.clear()
            return
        sample = rows[:: 1 + len(rows) // SIZED_ROWS_MAX]
        size = sum(sys.getsizeof(part) for row in sample for part in (row, *row.values()))
        self._ahead = min(self._given, AHEAD_BYTES_MAX * len(sample) // size)

    def _refuse_unsteady(self, page: Sequence[dict[str, Any]]) -> None:
        """Known only by all its values, a row with a column such as `now()` would be new at every reading."""
        cursor = self._feed.cursor
        tied = [self._digest(row) for row in page if row[cursor] == self._at[0]]
        if not tied or not set(tied).isdisjoint(self._seen):
            return
        if set(tied).isdisjoint(self._digest(self._named(row)) for row in self._fetch(len(tied))):
            raise InvalidInput(f"The rows of {self._feed.label} differ at each reading. Say which is which with key=.")

    def _fresh(self, page: Sequence[dict[str, Any]], limit: int) -> list[dict[str, Any]]:
        """Up to `limit` rows that have not been given. The position moves past them."""
        cursor, ahead, fresh, scanned = self._feed.cursor, Counter(self._seen), list[dict[str, Any]](), 0
        for row in page:
            if len(fresh) == limit:
                break
            scanned += 1
            if self._at and row[cursor] == self._at[0] and ahead[digest := self._digest(row)]:
                ahead[digest] -= 1
            elif row[cursor] is not None:
                fresh.append(row)
        if not fresh:
            return fresh
        last = page[scanned - 1] if page[scanned - 1][cursor] is not None else fresh[-1]
        tied = [row for row in page[:scanned] if row[cursor] == last[cursor]]
        if not tied:
            raise InvalidInput(f"{self._feed.label} has a NaN in {cursor!r}, so that row has no place in the order.")
        if not self._at or last[cursor] != self._at[0]:
            ahead, self._passed = Counter(), 0
        self._at = [last[name] for name in (self._ordering if self._key else [cursor])]
        self._seen = list(ahead.elements())
        if self._passed or len(tied) > TIES_REMEMBERED_MAX:
            self._passed += len(tied)
        else:
            self._seen += map(self._digest, tied)
        for _ in range(scanned if self._passed else scanned - len(tied)):
            self._fetched.popleft()
        return fresh

    def _digest(self, row: Mapping[str, Any]) -> str:
        identity = repr([row[name] for name in self._key or self._names])
        return hashlib.blake2b(identity.encode(), digest_size=8).hexdigest()

    def _parsed(self, row: dict[str, Any]) -> dict[str, Any]:
        for name in self._json:
            if isinstance(row[name], str):
                with suppress(ValueError):  # Validation then names the row and the field.
                    row[name] = self._validator.parse_json(row[name])
        if isinstance(row.get(EXTRA_COLUMN, ()), dict | None):
            return (row.pop(EXTRA_COLUMN) or {}) | row
        return row

    def stop(self) -> bool:
        self._stopping.set()
        return False

    def close(self) -> None:
        self._feed.database.release()
