"""DuckDB over an archive's stages. A query reads only the stages that it names, and no file or network."""

from __future__ import annotations

import datetime as dt
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import duckdb
import pandas as pd
import pyarrow as pa

from notebookflow.archive.reading.fields import ENVELOPE, Field, loose_field, object_field, stored_field
from notebookflow.archive.reading.frames import stage_frame
from notebookflow.archive.reading.reader import StageReader
from notebookflow.archive.reading.tables import stage_table
from notebookflow.archive.storage.filenames import PLACE
from notebookflow.errors import ArchiveError
from notebookflow.events.scalars import TEXT

Parameters = Sequence[Any] | Mapping[str, Any] | None

_SETTINGS = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,  # Otherwise a table's name could mean one of this module's variables.
}
# DuckDB takes a name such as "prices.csv" for a file's, if there is no such table.
_NO_TABLE = re.compile(
    r"Catalog Error: Table with name (?P<table>.+?) does not exist!"
    r'|Permission Error: Cannot access file "(?P<file>.+?)" -'
)
_WIDE_INTEGERS = ("HUGEINT", "UHUGEINT", "UBIGINT")


class QueryError(ArchiveError, ValueError):
    """DuckDB refused a query, or failed in running it."""


def query(
    stages: list[str], read: Callable[[str], StageReader], text: str, parameters: Parameters, envelope: bool
) -> pd.DataFrame:
    if not isinstance(text, str) or not text.strip():
        raise QueryError(f"sql() takes a query as text, such as 'select * from my_stage', not {text!r}.")
    words = set(re.findall(r"\w+", text.lower()))
    unwanted = [] if envelope else [name for name in ENVELOPE + PLACE if name not in words]
    tables: dict[str, pa.Table] = {}
    # DuckDB's binder is the one thing that knows a table from a column, an alias or a comment, so it is asked:
    # each try stops, before any work is done, at the first stage that has not been loaded.
    while True:
        try:
            return _run(text, parameters, tables)
        except duckdb.Error as error:
            stage = _missing_stage(error, stages, tables)
        tables[stage] = _table(read(stage), unwanted)


def _missing_stage(error: duckdb.Error, stages: list[str], loaded: Mapping[str, pa.Table]) -> str:
    """The stage whose absence caused the error. Any other error is raised."""
    missing = _NO_TABLE.match(str(error))
    name = (missing["table"] or missing["file"]).lower() if missing else None
    for stage in stages:
        if stage not in loaded and name in (stage.lower(), _quoted(stage).lower()):
            return stage
    if missing and missing["table"]:
        message = f"This run has no stage {missing['table']}. In SQL its stages are {', '.join(map(_quoted, stages))}."
    else:
        columns = [f"\n{_quoted(stage)} has {', '.join(table.column_names)}." for stage, table in loaded.items()]
        message = f"{error}{''.join(columns) if isinstance(error, duckdb.BinderException) else ''}"
    raise QueryError(message) from None


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _table(reader: StageReader, unwanted: list[str]) -> pa.Table:
    table = stage_table(reader, envelope=len(unwanted) < len(ENVELOPE + PLACE))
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
        relation = connection.sql(text, params=parameters)
        if relation is None:
            raise QueryError("That statement gives no rows. sql() only reads, and keeps nothing between calls.")
        kinds, result = list(map(str, relation.types)), relation.to_arrow_table()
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
