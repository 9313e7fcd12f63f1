"""A DataFrame's rows as exact Python values, ready to validate."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from notebookflow.errors import InvalidInput
from notebookflow.events.records import IMMUTABLE, to_dicts
from notebookflow.events.schema import describe
from notebookflow.events.tagged import as_python

if TYPE_CHECKING:
    import pandas as pd


def is_dataframe(value: object) -> TypeGuard[pd.DataFrame]:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame)


def with_named_index(frame: pd.DataFrame, cls: type) -> pd.DataFrame:
    """`frame`, with any index level that is named for a field of `cls` as a column."""
    if repeated := list(frame.columns[frame.columns.duplicated()]):
        raise InvalidInput(f"The DataFrame has more than one column named {repeated[0]!r}. Rename or drop one.")
    fields = getattr(cls, "__pydantic_fields__", {}).values()
    names = [*describe(cls)[0]["fields"], *(field.validation_alias for field in fields if field.validation_alias)]
    levels = [name for name in frame.index.names if name in names and name not in frame.columns]
    return frame.reset_index(levels) if levels else frame


def rows_of(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """Missing values (NaN, NA, NaT) become None, which only an optional field accepts."""
    return to_dicts({str(name): _values(frame[name]) for name in frame.columns}, len(frame))


def _values(column: pd.Series[Any]) -> list[Any]:
    values = column.tolist()
    if not IMMUTABLE.issuperset(map(type, values)):
        values = [_cell(value) for value in values]
    for place in np.flatnonzero(column.isna().to_numpy()):
        values[place] = None
    return values


def _cell(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return as_python(value)
    # `tolist` would give integers for times in nanoseconds.
    return list(map(_cell, value)) if value.dtype.kind in "OMm" else value.tolist()
