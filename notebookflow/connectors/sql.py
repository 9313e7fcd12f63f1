"""`read_sql` and `to_sql`. SQLAlchemy is an extra, so it is imported only when one of them is called."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

from notebookflow.errors import WiringError
from notebookflow.graph.declare import to_destination
from notebookflow.graph.durations import Duration, seconds
from notebookflow.graph.feeds import Feed
from notebookflow.graph.middleware import MiddlewareLike
from notebookflow.graph.stages import OnError, Sink

POLL_SECONDS = 1.0

Names = str | Sequence[str]


def _need_sqlalchemy(caller: str) -> None:
    if importlib.util.find_spec("sqlalchemy") is None:
        raise WiringError(f"{caller} needs SQLAlchemy. Install notebookflow with its `sql` extra.")


def _names(option: str, given: Names | None) -> list[str]:
    names = [given] if isinstance(given, str) else given
    if names is not None and not (isinstance(names, Sequence) and names and all(isinstance(n, str) for n in names)):
        raise WiringError(f"{option} takes the name of a column, or a list of them, not {given!r}.")
    return list(names or ())


def read_sql(
    table_or_query: Any,
    con: Any,
    *,
    cursor: str,
    key: Names | None = None,
    live: bool = False,
    poll: Duration | None = None,
    params: Mapping[str, Any] | None = None,
    schema: str | None = None,
) -> Feed:
    """A feed of a table or a SELECT, in the order of its `cursor` column. `con` is a URL or a SQLAlchemy engine.

    `key` tells apart rows with the same cursor value, and is a table's primary key by default. With `live=True` or
    `poll=`, the feed does not end, and looks for new rows that often.
    """
    _need_sqlalchemy("read_sql")
    from notebookflow.connectors.sql_database import Database
    from notebookflow.connectors.sql_feed import SqlFeed

    if not isinstance(cursor, str):
        raise WiringError(f"cursor= takes the name of one column, not {cursor!r}. Name those that break ties in key=.")
    pause = seconds("poll=", poll) if poll is not None else POLL_SECONDS if live else None
    return SqlFeed(Database(con), table_or_query, schema, params, cursor, _names("key=", key), pause)


def to_sql(
    name: str,
    event: Any,
    table: str,
    con: Any,
    key: Names | None = None,
    *,
    schema: str | None = None,
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
) -> Sink:
    """A sink that inserts each event exactly once, or with `key` upserts it. A missing table is created."""
    _need_sqlalchemy("to_sql")
    from notebookflow.connectors.sql_database import Database
    from notebookflow.connectors.sql_sink import SqlTable

    destination = SqlTable(Database(con), table, schema, event, _names("key=", key))
    return to_destination(name, event, destination, on_error=on_error, middleware=middleware)
