"""Rows into a table, exactly once: the sink's cursor is in the same database, and commits with them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from notebookflow.archive.reading.fields import Field
from notebookflow.archive.storage.journal import payload
from notebookflow.connectors.file_sinks import fixed_columns
from notebookflow.connectors.sql_database import Database, DatabaseFailed
from notebookflow.connectors.sql_values import ColumnType, column_type, converter
from notebookflow.errors import FlowError, WiringError
from notebookflow.events.codec import Events, codec_for
from notebookflow.events.schema import INT64, alternatives
from notebookflow.graph.sinks import Destination, Outlet, RowFailed, SinkContext

CURSORS_TABLE = "notebookflow_cursors"
TRANSACTION_ROWS_MAX = 10_000

_UNCHANGED = ("bool", "int", "str", "bytes")  # What Arrow holds of these, every driver takes as it is.
_UPSERTS: dict[str, Any] = {"sqlite": sqlite.insert, "postgresql": postgresql.insert}

Row = dict[str, Any]


class SqlTable(Destination):
    def __init__(self, database: Database, table: str, schema: str | None, event: Any, key: list[str]) -> None:
        if not isinstance(table, str) or not table:
            raise WiringError(f"to_sql takes the name of a table, not a {type(table).__name__}.")
        if key and database.dialect not in _UPSERTS:
            raise WiringError(f"to_sql upserts into SQLite and PostgreSQL, not {database.dialect}.")
        self.database, self.table, self.schema, self.key, self._event = database, table, schema, key, event

    def describe(self) -> str:
        return f"table {self.table!r} of {self.database.label}"

    def columns(self, connection: sa.Connection) -> dict[str, ColumnType] | None:
        inspector = sa.inspect(connection)
        if not inspector.has_table(self.table, self.schema):
            return None
        return {column["name"]: column["type"] for column in inspector.get_columns(self.table, self.schema)}

    def check(self, context: SinkContext | None) -> None:
        names = list(fixed_columns(payload(context.codec if context else codec_for(*alternatives(self._event)), [])))
        if unknown := [name for name in self.key if name not in names]:
            raise WiringError(f"key= names {unknown[0]!r}, but the fields are: {', '.join(names)}.")
        try:
            with self.database.transaction() as connection:
                columns = self.columns(connection)
        finally:
            self.database.release()
        if columns is not None and (missing := [name for name in names if name not in columns]):
            raise WiringError(f"{self.describe()} has no column {missing[0]!r}. Add it, or use another table.")

    def open(self, context: SinkContext) -> Outlet:
        return _Rows(self, context)


class _Rows(Outlet):
    def __init__(self, target: SqlTable, context: SinkContext) -> None:
        self._target, self._context, self._database = target, context, target.database
        self._declared = fixed_columns(payload(context.codec, []))
        self._is_own = bool(context.note)  # This run made the table.
        self._cursors = cursors = sa.Table(
            CURSORS_TABLE,
            sa.MetaData(),
            *(sa.Column(name, sa.String(255), primary_key=True) for name in ("identity", "sink", "target")),
            sa.Column("next_seq", sa.BigInteger, nullable=False),
            schema=target.schema,
        )
        mine = {"identity": context.identity, "sink": context.sink, "target": target.table}
        self._mine = sa.and_(*(cursors.c[name] == value for name, value in mine.items()))
        with self._database.transaction() as connection:
            cursors.create(connection, checkfirst=True)
            self._columns = target.columns(connection)
            if self._columns is None:  # If it was dropped, the journal fills it again.
                connection.execute(cursors.delete().where(self._mine))
            # The lock waits for a transaction that a killed process left in flight.
            held = connection.scalar(sa.select(cursors.c.next_seq).where(self._mine).with_for_update())
            if held is None:
                connection.execute(cursors.insert().values(**mine, next_seq=context.first))
        self._held: int = context.first if held is None else held

    def held(self) -> int:
        return self._held

    def write(self, events: Events, first: int) -> None:
        for start in range(0, len(events), TRANSACTION_ROWS_MAX):
            fields = fixed_columns(events.slice(start, start + TRANSACTION_ROWS_MAX))
            rows, refusal = self._rows(fields)
            self._commit_or_blame(rows, first + start)
            if refusal:
                raise RowFailed(first + start + len(rows), refusal)

    def _create(self, fields: Mapping[str, Field]) -> dict[str, ColumnType]:
        """An annotation does not say whether a datetime has a zone, so the first rows do."""
        target, aware = self._target, dict[str, bool]()
        for name, field in fields.items():
            if field.schema["type"] == "datetime" and (value := next(filter(None, field.values()), None)):
                aware[name] = value.tzinfo is not None
        table = sa.Table(target.table, sa.MetaData(), schema=target.schema)
        for name, field in self._declared.items():
            kind = column_type(field.schema, aware.get(name, all(aware.values())))
            is_nullable = name not in target.key and (field.nullable or field.schema["type"] == "any")
            table.append_column(sa.Column(name, kind, nullable=is_nullable, autoincrement=False))
        if target.key:
            table.append_constraint(sa.PrimaryKeyConstraint(*target.key))
        with self._database.transaction() as connection:
            if target.columns(connection) is None:
                self._context.remember({"created": True})
                self._is_own = True
                table.create(connection)
            return target.columns(connection) or {}

    def _widen(self, name: str) -> None:
        with self._database.transaction() as connection:
            names = connection.dialect.identifier_preparer
            table = names.format_table(sa.table(self._target.table, schema=self._target.schema))
            connection.exec_driver_sql(f"ALTER TABLE {table} ALTER COLUMN {names.quote(name)} TYPE NUMERIC")
            self._columns = self._target.columns(connection)

    def _rows(self, fields: Mapping[str, Field]) -> tuple[list[Row], Exception | None]:
        """The rows before the first that cannot be stored exactly, and why that one cannot."""
        columns = self._columns = self._columns or self._create(fields)
        converted, refusal, count = dict[str, list[Any]](), None, None
        for name, field in fields.items():
            values, schema = field.values()[:count], self._declared[name].schema
            if field.array is not None and schema["type"] in _UNCHANGED and name not in self._target.key:
                converted[name] = values
                continue
            may_widen = self._is_own and self._database.dialect == "postgresql" and field.array is None
            if may_widen and isinstance(columns[name], sa.Integer) and any(v not in INT64 for v in values if v):
                self._widen(name)
            convert = converter(schema, columns[name], self._database.dialect)
            done = converted[name] = []
            try:
                for value in values:
                    if value is None and name in self._target.key:
                        raise ValueError("a key cannot be None")
                    done.append(None if value is None else convert(value))
            except ValueError as error:
                count, refusal = len(done), ValueError(f"{self._target.describe()}, column {name!r}: {error}.")
        return [dict(zip(converted, row, strict=True)) for row in zip(*converted.values(), strict=False)], refusal

    def _commit_or_blame(self, rows: list[Row], first: int) -> None:
        """A refused batch is halved until the row is found. That also finds one that is refused only at the commit."""
        try:
            if rows:
                self._commit(rows, first)
            return
        except DatabaseFailed as error:
            if not error.blames_rows:
                raise
            if len(rows) == 1:
                raise RowFailed(first, error) from None
        half = len(rows) // 2
        self._commit_or_blame(rows[:half], first)
        self._commit_or_blame(rows[half:], first + half)

    def _commit(self, rows: list[Row], first: int) -> None:
        target, names, cursors = self._target, list(self._declared), self._cursors
        table = sa.table(target.table, *map(sa.column, names), schema=target.schema)
        insert: Any = _UPSERTS[self._database.dialect](table) if target.key else table.insert()
        if target.key and (rest := {name: insert.excluded[name] for name in names if name not in target.key}):
            insert = insert.on_conflict_do_update(index_elements=list(map(table.c.get, target.key)), set_=rest)
        elif target.key:
            insert = insert.on_conflict_do_nothing(index_elements=list(map(table.c.get, target.key)))
        move = cursors.update().where(self._mine, cursors.c.next_seq <= first).values(next_seq=first + len(rows))
        with self._database.transaction() as connection:
            if connection.execute(move).rowcount != 1:
                raise FlowError(f"Something else changed this run's row in {CURSORS_TABLE}. Resume to go on.")
            for run in _distinct_runs(rows, target.key):
                connection.execute(insert, run)

    def close(self, status: str) -> None:
        try:
            if self._columns is None and status == "completed":
                self._create(self._declared)
        finally:
            self._database.release()


def _distinct_runs(rows: list[Row], key: list[str]) -> Iterator[list[Row]]:
    """One statement cannot upsert a key twice. Every row is still written, in order, so the last one wins."""
    start, seen = 0, set[tuple[Any, ...]]()
    for place, row in enumerate(rows if key else ()):
        if (value := tuple(row[name] for name in key)) in seen:
            yield rows[start:place]
            start, seen = place, set()
        seen.add(value)
    yield rows[start:]
