"""DuckDB over an archive's stages. A query reads only the stages that it names, and no file or network."""

from __future__ import annotations

import datetime as dt
import re
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import duckdb
import pandas as pd
import pyarrow as pa

from notebookflow.archive.fields import ENVELOPE, Field, loose_field, object_field, stored_field
from notebookflow.archive.frames import stage_frame
from notebookflow.archive.history import History
from notebookflow.archive.reader import StageReader
from notebookflow.archive.tables import stage_table
from notebookflow.errors import ArchiveError
from notebookflow.events.scalars import TEXT

Parameters = Sequence[Any] | Mapping[str, Any] | None

_SETTINGS = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,  # Otherwise a table's name could mean one of this module's variables.
}
_NO_TABLE = re.compile(r"Table with name (.*?) does not exist!", re.DOTALL)
_WIDE_INTEGERS = ("HUGEINT", "UHUGEINT", "UBIGINT")


class QueryError(ArchiveError, ValueError):
    """DuckDB refused a query, or failed in running it."""


def query(history: History, text: str, parameters: Parameters, envelope: bool) -> pd.DataFrame:
    if not isinstance(text, str) or not text.strip():
        raise QueryError(f"sql() takes a query as text, such as 'select * from my_stage', not {text!r}.")
    words = set(re.findall(r"\w+", text.lower()))
    unwanted = [] if envelope else [name for name in ENVELOPE if name not in words]
    tables: dict[str, pa.Table] = {}
    # DuckDB's binder is the one thing that knows a table from a column, an alias or a comment, so it is asked:
    # each try stops, before any work is done, at the first stage that has not been loaded.
    while True:
        try:
            return _run(text, parameters, tables)
        except duckdb.Error as error:
            stage = _missing_stage(error, list(history.manifest["stages"]), tables)
        tables[stage] = _table(StageReader(history, stage), unwanted)


def _missing_stage(error: duckdb.Error, stages: list[str], loaded: Mapping[str, pa.Table]) -> str:
    """The stage whose absence caused the error. Any other error is raised."""
    missing = _NO_TABLE.search(str(error)) if isinstance(error, duckdb.CatalogException) else None
    if not missing:
        columns = [f"\n{_quoted(stage)} has {', '.join(table.column_names)}." for stage, table in loaded.items()]
        raise QueryError(f"{error}{''.join(columns) if isinstance(error, duckdb.BinderException) else ''}") from None
    found = [stage for stage in stages if missing[1].lower() in (stage.lower(), _quoted(stage).lower())]
    if len(found) > 1:
        raise QueryError(
            f"SQL ignores case, so it cannot tell {' from '.join(map(repr, found))}. Use frame()."
        ) from None
    if not found or found[0] in loaded:
        known = ", ".join(map(_quoted, stages))
        raise QueryError(f"This run has no stage {missing[1]}. In SQL its stages are {known}.") from None
    return found[0]


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _table(reader: StageReader, unwanted: list[str]) -> pa.Table:
    table = stage_table(reader, envelope=len(unwanted) < len(ENVELOPE))
    own = stage_table(reader, rows=slice(0)).column_names  # A stage of several types always has `_type`.
    return table.select([name for name in table.column_names if name in own or name not in unwanted])


def _run(text: str, parameters: Parameters, tables: Mapping[str, pa.Table]) -> pd.DataFrame:
    with (
        tempfile.TemporaryDirectory() as spill,
        duckdb.connect(config={**_SETTINGS, "temp_directory": spill}) as connection,
    ):
        connection.execute("set TimeZone = 'UTC'; set enable_progress_bar = false; set enable_external_access = false")
        for stage, table in tables.items():
            connection.register(stage, table)
        connection.execute(text, parameters)
        kinds = [str(column[1]) for column in connection.description or ()]
        result = pa.table(connection.arrow())
    fields: dict[str, Field] = {}
    for name, column, kind in zip(result.column_names, result.columns, kinds, strict=True):
        label, copies = name, 0
        while label in fields:
            label = f"{name}_{(copies := copies + 1)}"
        fields[label] = _field(column.combine_chunks(), kind)
    return stage_frame(pd.RangeIndex(len(result)).to_numpy(), fields).rename_axis(None)


def _field(array: pa.Array, sql_type: str) -> Field:
    """A column of a result, as a stage's frame would hold it: no integer or Decimal passes through a float."""
    if sql_type in _WIDE_INTEGERS:  # Every sum of integers is one.
        field = loose_field([None if value is None else int(value) for value in array.to_pylist()])
        return field._replace(nullable=array.null_count > 0)
    for is_kind, name, stored in (
        (pa.types.is_integer, "int", pa.int64()),
        (pa.types.is_floating, "float", pa.float64()),
        (pa.types.is_boolean, "bool", pa.bool_()),
        (pa.types.is_string, "str", TEXT),
        (pa.types.is_date, "date", pa.date32()),
    ):
        if is_kind(array.type):
            return stored_field({"type": name}, array.cast(stored), nullable=array.null_count > 0)
    values = array.to_pylist()
    if pa.types.is_interval(array.type) and not any(value.months for value in values if value):
        values = [value and dt.timedelta(value.days, microseconds=value.nanoseconds // 1000) for value in values]
    is_time = pa.types.is_timestamp(array.type) or pa.types.is_interval(array.type)
    return loose_field(values) if is_time else object_field(values)
