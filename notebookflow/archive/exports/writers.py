"""Columns written to an open binary file as CSV, JSON Lines or Parquet, one batch at a time.

A batch is what `fields_of` makes of some events. Nothing here opens, names or syncs a file.
"""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa
import pydantic_core

from notebookflow.archive.exports import texts
from notebookflow.archive.reading.fields import Field
from notebookflow.archive.reading.tables import DECIMAL_DIGITS_MAX, plain_array
from notebookflow.events.scalars import TEXT
from notebookflow.events.schema import Schema

Batch = Mapping[str, Field]

# Apostrophes count too, so that taking one off a match always gives the original text back.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_json: Callable[[Any], bytes] = partial(pydantic_core.to_json, inf_nan_mode="strings", bytes_mode="base64")


def _values(field: Field) -> list[Any]:
    return list(map(_with_times_as_text, field.values())) if _may_hold_times(field.schema) else field.values()


def _may_hold_times(schema: Schema) -> bool:
    parts = [*schema.get("fields", {}).values(), *schema.get("options", ()), *filter(None, [schema.get("of")])]
    is_open = schema["type"] == "any" or schema.get("extra")
    return bool(is_open or schema["type"] in ("datetime", "timedelta") or any(map(_may_hold_times, parts)))


def _with_times_as_text(value: Any) -> Any:
    """pydantic would round an offset to minutes, and write a long duration in years, which have no one length."""
    match value:
        case dt.datetime() | dt.time():
            return value.isoformat()
        case dt.timedelta():
            size = abs(value)
            seconds = f"{size.seconds}.{size.microseconds:06}".rstrip("0").rstrip(".")
            return f"{'-' if value.days < 0 else ''}P{size.days}DT{seconds}S"
        case dict():
            return {key: _with_times_as_text(item) for key, item in value.items()}
        case list() | tuple() | set() | frozenset():
            return list(map(_with_times_as_text, value))
    return value


def json_text(value: Any) -> str:
    """One value, as `write_jsonl` writes it."""
    return _json(_with_times_as_text(value)).decode()


def write_jsonl(file: BinaryIO, batch: Batch) -> None:
    """An object for each row. What JSON has no exact form for is a string: a Decimal, `nan`, a time, bytes."""
    parts: list[Any] = []
    for name, field in batch.items():
        column = texts.as_json(field)
        if column is None:
            column = pa.array(map(_json, _values(field)), TEXT)
        parts += [("," if parts else "{") + _json(name).decode() + ":", column]
    if parts:
        file.write(texts.end_to_end(texts.joined(*parts, "}\n")))


def write_csv(file: BinaryIO, batch: Batch, names: Sequence[str], header: bool) -> None:
    """The columns `names`. Text is always quoted, so that None, an empty cell, differs from the empty string."""
    import pyarrow.csv

    columns = {name: _csv_column(field) for name, field in batch.items()}
    table = _filled(pa.table(columns), names).rename_columns(list(map(spreadsheet_text, names)))
    pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=header))


def spreadsheet_text(text: str) -> str:
    """Text with an apostrophe in front if a spreadsheet would otherwise run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def _csv_column(field: Field) -> pa.Array:
    if field.array is not None and field.schema["type"] in ("int", "float", "bool"):
        return field.array
    if (text := texts.as_text(field)) is not None:
        import pyarrow.compute as pc

        is_words = field.schema["type"] == "str"
        return pc.replace_substring_regex(text, f"^({_FORMULA.pattern})", r"'\1") if is_words else text
    return pa.array(map(_csv_cell, _values(field)), TEXT)


def _csv_cell(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value and spreadsheet_text(value)
    if type(value) in (int, float, Decimal):
        return str(value)
    text = _json(value).decode()
    return spreadsheet_text(pydantic_core.from_json(text) if text.startswith('"') else text)


def write_parquet(file: BinaryIO, batches: Callable[[], Iterable[Batch]]) -> None:
    """A whole file, with a row group for each batch, of which there is at least one.

    Types depend on all the values. Those of the first batch are tried, and the file is begun again if they fall short.
    """
    start, tables = file.tell(), map(_table, batches())
    first = next(tables)
    schema = _common_schema([first])
    with _parquet_writer(file, schema) as write:
        write(first)
        for table in tables:
            if _common_schema([first, table]) != schema:
                break
            write(table)
        else:
            return
    file.seek(start)
    file.truncate()
    with _parquet_writer(file, _common_schema(map(_table, batches()))) as write:
        for table in map(_table, batches()):
            write(table)


@contextmanager
def _parquet_writer(file: BinaryIO, schema: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        yield lambda table: writer.write_table(_filled(table, schema.names).cast(schema))


def _table(batch: Batch) -> pa.Table:
    return pa.table({name: plain_array(field) for name, field in batch.items()})


def _filled(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """The columns `names`. One that the table lacks, or has no value in, is of the null type, which casts to any."""
    filled = {name for name in table.column_names if table[name].null_count < len(table)}
    return pa.table({name: table[name] if name in filled else pa.nulls(len(table)) for name in names})


def _common_schema(tables: Iterable[pa.Table]) -> pa.Schema:
    """Types that hold every table exactly: tables differ in their decimals' scale, their zones and extra fields."""
    shapes: dict[str, pa.DataType] = {}
    seen: dict[tuple[str, ...], set[pa.DataType]] = {}
    for table in tables:
        for name in table.column_names:
            shapes.setdefault(name, table[name].type)
            for path, kind in _leaf_types(table[name].combine_chunks(), (name,)):
                seen.setdefault(path, set()).add(kind)

    def common(shape: pa.DataType, path: tuple[str, ...]) -> pa.DataType:
        if pa.types.is_struct(shape):
            return pa.struct({child.name: common(child.type, (*path, child.name)) for child in shape})
        if pa.types.is_list(shape):
            return pa.list_(common(shape.value_type, path))
        return _common_type(seen.get(path, {shape}))

    return pa.schema({name: common(shape, (name,)) for name, shape in shapes.items()})


def _leaf_types(array: pa.Array, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], pa.DataType]]:
    """The type of each innermost column that has a value. A decimal's has only the digits that are in use."""
    import pyarrow.compute as pc

    if pa.types.is_struct(array.type):
        for name, child in zip(array.type.names, array.flatten(), strict=True):
            yield from _leaf_types(child, (*path, name))
    elif pa.types.is_list(array.type):
        yield from _leaf_types(array.flatten(), path)
    elif array.null_count < len(array):
        if pa.types.is_decimal(array.type):
            whole = max(0, pc.max(pc.abs(array)).as_py().adjusted() + 1)
            yield path, pa.decimal128(max(1, whole + array.type.scale), array.type.scale)
        else:
            yield path, array.type


def _common_type(kinds: set[pa.DataType]) -> pa.DataType:
    if any(map(pa.types.is_decimal, kinds)):
        kinds = {pa.decimal128(19, 0) if kind == pa.int64() else kind for kind in kinds}
    if all(map(pa.types.is_decimal, kinds)):
        scale, whole = max(kind.scale for kind in kinds), max(kind.precision - kind.scale for kind in kinds)
        return pa.decimal128(DECIMAL_DIGITS_MAX, scale) if whole + scale <= DECIMAL_DIGITS_MAX else TEXT
    if len(kinds) == 1:
        return next(iter(kinds))
    return pa.timestamp("us", "UTC") if all(pa.types.is_timestamp(kind) and kind.tz for kind in kinds) else TEXT
