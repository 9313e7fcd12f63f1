"""A database that the user named. Its password is in nothing that leaves here."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from notebookflow.errors import FlowError, WiringError
from notebookflow.secrecy import is_secret_name, remember, scrub

_ROW_SQLSTATES = ("22", "23", "P0001")  # Bad data, a violated constraint, and a trigger's RAISE.


class DatabaseFailed(FlowError):
    """What the driver said, less the statement and its values. `blames_rows` is False for an outage."""

    blames_rows = False


class Database:
    def __init__(self, con: Any) -> None:
        self._is_own = not isinstance(con, sa.Engine)
        self._engine: sa.Engine = _engine_for(con) if self._is_own else con
        url, self.dialect = self._engine.url, self._engine.dialect.name
        for secret in (url.password, *(value for name, value in url.query.items() if is_secret_name(name))):
            remember(secret)
        if self.dialect == "sqlite" and isinstance(self._engine.pool, sa.SingletonThreadPool):
            raise WiringError("Each thread of a run would get its own in-memory SQLite database. Use a file.")
        is_file = self.dialect == "sqlite" and url.database not in (None, "", ":memory:") and "uri" not in url.query
        self._file = Path(url.database or "").absolute() if is_file else None  # As the engine has fixed it.
        self.label = f"{self.dialect} database {Path(url.database or '').name!r}"

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker of a sharded run makes its own connections, and has its own working directory."""
        if not self._is_own:
            raise TypeError("an SQLAlchemy Engine cannot leave its process")
        url = self._engine.url
        return Database, (url.set(database=str(self._file)) if self._file else url,)

    def missing_file(self) -> str | None:
        """SQLite would create it, only to find nothing in it."""
        return self._engine.url.database if self._file and self._is_own and not self._file.exists() else None

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.connect() as connection:
                if self.dialect in ("sqlite", "postgresql"):  # The user's engine may commit each statement alone.
                    level = "SERIALIZABLE" if self.dialect == "sqlite" else "READ COMMITTED"
                    connection.execution_options(isolation_level=level)
                with connection.begin():
                    yield connection
        except sa.exc.SQLAlchemyError as error:
            cause = getattr(error, "orig", None) or error
            failure = DatabaseFailed(scrub(f"{self.label}: {type(cause).__name__}: {cause}"))
            state = str(getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", ""))
            is_data = isinstance(error, sa.exc.IntegrityError | sa.exc.DataError)
            failure.blames_rows = is_data or state.startswith(_ROW_SQLSTATES)
            raise failure from None

    def release(self) -> None:
        if self._is_own:
            self._engine.dispose()


def _engine_for(con: Any) -> sa.Engine:
    if not isinstance(con, str | sa.URL):
        raise WiringError(f"con takes a database URL or a SQLAlchemy engine, not a {type(con).__name__}.")
    try:
        url = sa.make_url(con)
    except (sa.exc.ArgumentError, ValueError):
        raise WiringError('con is not a database URL, such as "sqlite:///shop.db".') from None
    if "@" in (url.host or ""):  # The rest of the password would be shown as a host that cannot be found.
        raise WiringError("con has more than one '@'. In a password, write it as %40.")
    try:
        return sa.create_engine(url, pool_pre_ping=True)
    except (ImportError, sa.exc.ArgumentError) as error:
        raise WiringError(scrub(f"No driver can open this {url.drivername} URL: {error}")) from None
