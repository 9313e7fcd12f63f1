"""Columns as pandas holds them. A column has a dtype wherever one is exact, and holds Python objects otherwise.

This is the module that imports pandas, so it is itself imported only when a frame is asked for.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_type_hints

import numpy as np
import pandas as pd

from notebookflow.archive.reading.fields import Field
from notebookflow.archive.reading.tables import SEQ, instants, zones_of
from notebookflow.archive.storage.layout import REASONS
from notebookflow.events.codec import Indices

_MASKED: dict[str, tuple[Any, Any]] = {
    "int": (pd.arrays.IntegerArray, 0),
    "float": (pd.arrays.FloatingArray, 0.0),
    "bool": (pd.arrays.BooleanArray, False),
}
_DTYPES: dict[Any, Any] = {
    bool: "bool",
    int: "int64",
    str: "str",
    int | None: "Int64",
    str | None: "string",
    dt.datetime | None: "datetime64[us, UTC]",
}


def stage_frame(seqs: Indices, fields: Mapping[str, Field]) -> pd.DataFrame:
    first, last = (int(seqs[0]), int(seqs[-1])) if len(seqs) else (0, -1)
    is_range = last - first + 1 == len(seqs) and (seqs[1:] > seqs[:-1]).all()
    index = pd.RangeIndex(first, last + 1, name=SEQ) if is_range else pd.Index(seqs, name=SEQ)
    return _frame({name: _column(field) for name, field in fields.items()}, index)


def batch_frame(
    index: pd.Index[int], fields: Mapping[str, Field], zones: Mapping[str, dt.tzinfo | None]
) -> pd.DataFrame:
    """Like a stage's frame, but the datetime fields named in `zones` are datetime64 in that zone whatever they hold."""
    columns = {name: _zoned(field, zones[name]) if name in zones else _column(field) for name, field in fields.items()}
    return _frame(columns, index)


def _zoned(field: Field, zone: dt.tzinfo | None) -> Any:
    moments = pd.DatetimeIndex(_writable(instants(field)))
    return (moments if zone is None else moments.tz_localize("UTC").tz_convert(zone)).array


def records_frame(kind: type, records: Sequence[Sequence[Any]]) -> pd.DataFrame:
    """Named tuples as a table. The annotations give the dtypes, so an empty table has them too."""
    columns = {}
    for place, (name, annotation) in enumerate(get_type_hints(kind).items()):
        values = [record[place] for record in records]
        columns[name] = pd.Series(values, dtype=_DTYPES[annotation]) if annotation in _DTYPES else _objects(values)
    return _frame(columns, pd.RangeIndex(len(records)))


def counts_frame(kind: type, records: Sequence[Any]) -> pd.DataFrame:
    """Counts as a table, with a column for each reason that occurs."""
    frame = records_frame(kind, records).drop(columns="reasons")
    for reason in REASONS:
        if any(counts := [record.reasons.get(reason, 0) for record in records]):
            frame["to_placeholder" if reason == "placeholder" else reason] = counts  # That name marks the stage.
    return frame


def _frame(columns: Mapping[str, Any], index: pd.Index[int]) -> pd.DataFrame:
    # With its dtype spelled out, a column of objects is not searched for strings or datetimes to convert.
    series = {name: pd.Series(column, index, column.dtype, copy=False) for name, column in columns.items()}
    return pd.DataFrame(series, index, copy=False)


def _objects(values: Iterable[Any]) -> Any:
    return np.fromiter(values, object)


def _column(field: Field) -> Any:
    kind, array = field.schema["type"], field.array
    if array is None:
        return _objects(field.values())
    if kind in _MASKED and field.nullable:
        # Built from values and a mask, because every conversion that pandas offers would turn nan into NA.
        masked, filler = _MASKED[kind]
        return masked(_writable(array.fill_null(filler)), _writable(array.is_null()))
    if kind in _MASKED or kind == "timedelta":
        return _writable(array)
    if kind == "str":
        dtype: Any = pd.StringDtype("pyarrow", pd.NA if field.nullable else np.nan)
        return dtype.__from_arrow__(array)
    if kind in ("date", "bytes"):
        return pd.arrays.ArrowExtensionArray(array)
    if kind == "datetime" and (moments := _moments(field)) is not None:
        return moments
    return _objects(field.values())


def _writable(array: Any) -> Any:
    return array.to_numpy(zero_copy_only=False, writable=True)


def _moments(field: Field) -> Any:
    """A datetime64 column, if one gives every row its own wall time and zone."""
    assert field.array is not None
    zones, moments = zones_of(field), pd.DatetimeIndex(_writable(instants(field)))
    if len(zones) > 1:
        return None
    if (zone := zones.pop()) is None:
        return None if field.array.field("fold").true_count else moments.array
    try:
        local = moments.tz_localize("UTC").tz_convert(zone)
        offsets = (local.tz_localize(None) - moments).to_numpy()
    except (OverflowError, ValueError):  # Too near year 1 or 9999 for pandas to convert.
        return None
    stored = field.array.field("offset").fill_null(0).to_numpy().astype("timedelta64[s]")
    # They differ for a wall time that the zone skips, which pandas would move by an hour.
    return local.array if ((offsets == stored) | moments.isna()).all() else None
