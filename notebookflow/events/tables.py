"""A DataFrame as events: by its columns where kernels can, and otherwise by its rows as exact Python values."""

from __future__ import annotations

import datetime as dt
import sys
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import pyarrow as pa

from notebookflow.errors import InvalidInput, Problem
from notebookflow.events.casts import DECIMALS, ZONE, Doubt, require
from notebookflow.events.codec import Events, concat
from notebookflow.events.columnar import OBJECT_ROWS_MAX, Run, plan_for, row_runs, runs, table_events
from notebookflow.events.records import IMMUTABLE, to_dicts
from notebookflow.events.schema import describe
from notebookflow.events.tagged import Unstorable, as_python, zone_label
from notebookflow.events.validation import Validator

if TYPE_CHECKING:
    import pandas as pd

_ARROW_KEEPS = (str, bool, int, float, bytes, dt.date)  # Exactly, in a column of objects that are all of one type.


def is_dataframe(value: object) -> TypeGuard[pd.DataFrame]:
    # Another thread may be halfway through importing pandas.
    return isinstance(value, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def with_named_index(frame: pd.DataFrame, cls: type) -> pd.DataFrame:
    """`frame`, with any index level that is named for a field of `cls` as a column."""
    if repeated := list(frame.columns[frame.columns.duplicated()]):
        raise InvalidInput(f"The DataFrame has more than one column named {repeated[0]!r}. Rename or drop one.")
    fields = getattr(cls, "__pydantic_fields__", {}).values()
    names = [*describe(cls)[0]["fields"], *(field.validation_alias for field in fields if field.validation_alias)]
    levels = [name for name in frame.index.names if name in names and name not in frame.columns]
    return frame.reset_index(levels) if levels else frame


def sent_events(validator: Validator, given: Sequence[Any]) -> tuple[Events, Sequence[Problem]]:
    """Events, dicts, lists of them and DataFrames as one batch, up to the first invalid row; and its problems."""
    if not any(map(is_dataframe, given)):
        return validator.prefix([item for each in given for item in _listed(each)])
    parts: list[Events] = []
    for each in given:
        if is_dataframe(each):
            found = frame_runs(validator, with_named_index(each, validator.cls))
        else:
            found = row_runs(validator, _listed(each), lambda: OBJECT_ROWS_MAX)
        for events, problems, _ in found:
            parts.append(events)
            if problems:
                valid = concat(parts)
                return valid, [problem._replace(row=len(valid)) for problem in problems]
    return concat(parts) if parts else validator.codec.encode([]), ()


def _listed(given: Any) -> Sequence[Any]:
    return given if type(given) in (list, tuple) else [given]


def frame_runs(
    validator: Validator, frame: pd.DataFrame, limit: Callable[[], int] = lambda: OBJECT_ROWS_MAX
) -> Iterator[Run]:
    """The frame as runs of valid events, each with the invalid row that ended it, if one did."""
    return runs(
        validator,
        len(frame),
        lambda start, stop: frame_events(
            validator.cls, frame if stop - start == len(frame) else frame.iloc[start:stop]
        ),
        lambda start, stop: rows_of(frame.iloc[start:stop]),
        limit,
    )


def frame_events(cls: type, frame: pd.DataFrame) -> Events | None:
    """Events that share no memory that `frame` can change, or None if the per-row validator must decide."""
    if (plan := plan_for(cls)) is None:
        return None
    names = [name for name in frame.columns if str(name) in plan.names or not plan.ignores_others]
    try:
        columns = [_arrow(frame[name]) for name in names]
    except (Doubt, Unstorable, pa.ArrowException, OverflowError, TypeError, ValueError):
        return None
    fields = [
        pa.field(str(name), array.type, metadata=notes) for name, (array, notes) in zip(names, columns, strict=True)
    ]
    return table_events(cls, pa.table([array for array, _ in columns], schema=pa.schema(fields)))


def _arrow(column: pd.Series[Any]) -> tuple[pa.Array, dict[bytes, str]]:
    """A copy of the column with nulls for missing values, and what its Arrow type leaves unsaid."""
    dtype = column.dtype
    if dtype.name == "object":
        missing = column.isna().to_numpy()
        values = column.to_numpy()
        kinds = set(map(type, values[~missing]))
        if kinds == {Decimal}:
            return pa.array(list(map(str, values)), mask=missing), {DECIMALS: ""}
        require(len(kinds) <= 1 and kinds.issubset(_ARROW_KEEPS))
        return pa.array(values, mask=missing), {}
    if (zone := getattr(dtype, "tz", None)) is not None:
        instants, offset = pa.array(column.dt.tz_convert(None).copy()), zone.utcoffset(None)
        name = "UTC" if offset is None else dt.datetime.min.replace(tzinfo=dt.timezone(offset)).strftime("%z")
        return instants.view(pa.timestamp(instants.type.unit, name)), {ZONE: zone_label(zone)}
    if dtype.name == "category":
        categories, notes = _arrow(column.cat.categories.to_series())
        codes = column.cat.codes.to_numpy()
        return categories.take(pa.array(codes, mask=codes < 0)), notes
    array = pa.array(column.copy())
    require(getattr(array.type, "tz", None) is None and not pa.types.is_dictionary(array.type))
    return array, {}


def rows_of(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """Missing values (NaN, NA, NaT) become None, which only an optional field accepts."""
    return to_dicts({str(name): values_of(frame[name]) for name in frame.columns}, len(frame))


def values_of(column: pd.Series[Any]) -> list[Any]:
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
