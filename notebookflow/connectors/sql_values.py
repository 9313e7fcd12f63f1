"""Fields as SQL columns. A value goes in exactly, or its row is refused."""

from __future__ import annotations

import datetime as dt
import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

import sqlalchemy as sa

from notebookflow.archive.exports.writers import json_text
from notebookflow.archive.reading.fields import required
from notebookflow.events.schema import INT64, SCALARS, Schema

ColumnType = sa.types.TypeEngine[Any]

_TYPES: dict[str, ColumnType] = {
    "bool": sa.Boolean(),
    "int": sa.BigInteger(),
    "float": sa.Double(),
    "bytes": sa.LargeBinary(),
    "date": sa.Date(),
    "timedelta": sa.Interval().with_variant(sa.Text(), "sqlite"),
    "Decimal": sa.Numeric().with_variant(sa.Text(), "sqlite"),  # SQLite's NUMERIC is a float.
    "UUID": sa.Uuid().with_variant(sa.Text(), "sqlite"),
}


def _kind(schema: Schema) -> str:
    schema = required(schema)
    return str(schema["class"] if schema["type"] == "text" else schema["type"])


def is_nested(schema: Schema) -> bool:
    return required(schema)["type"] not in (*SCALARS, "text")


def column_type(schema: Schema, is_aware: bool) -> ColumnType:
    if is_nested(schema):  # In SQLite, a column declared as JSON would turn the text of a number into a float.
        return sa.JSON().with_variant(sa.Text(), "sqlite")
    return sa.DateTime(timezone=is_aware) if _kind(schema) == "datetime" else _TYPES.get(_kind(schema), sa.Text())


def converter(schema: Schema, column: ColumnType, dialect: str) -> Callable[[Any], Any]:
    """From a value that is not None to what the driver takes. It raises ValueError if the column would change it."""
    if is_nested(schema):
        if isinstance(column, sa.ARRAY):
            return list
        is_loose = required(schema)["type"] == "any" and isinstance(column, sa.Time)
        return str if is_loose else json_text
    if dialect == "sqlite":
        return lambda value: _for_sqlite(value, column)
    return lambda value: _for_server(value, column)


def _for_sqlite(value: Any, column: ColumnType) -> Any:
    match value:
        case str():
            value.encode()
            return value
        case int() if value not in INT64:  # A column of numbers would make a float of the digits, were they text.
            return str(value) if isinstance(column, sa.String) else str(value).encode()
        case float() if math.isnan(value):  # It would become NULL.
            return "NaN"
        case int() | float() | bytes():
            return value
        case Decimal() if isinstance(column, sa.Numeric | sa.Float | sa.Integer) and value.is_finite():
            if Decimal(repr(float(value))) != value:
                raise ValueError(f"SQLite would round {value} in a {column} column. Declare it as TEXT")
        case dt.timedelta():
            return json_text(value).strip('"')
    return str(value)


def _for_server(value: Any, column: ColumnType) -> Any:
    match value:
        case str():
            value.encode()
        case dt.datetime() if isinstance(column, sa.DateTime):
            if column.timezone != (value.tzinfo is not None):
                raise ValueError(f"{value} has {'no' if column.timezone else 'a'} time zone, unlike its column")
        case Decimal() | float() if math.isfinite(value):
            scale = 0 if isinstance(column, sa.Integer) else getattr(column, "scale", None)
            if scale is not None and (Fraction(str(value)) * Fraction(10) ** scale).denominator != 1:
                raise ValueError(f"a {column} column would round {value}")
        case int() | float() | Decimal() | bytes() | dt.date() | dt.timedelta():
            pass
        case _:
            return str(value)
    return value
