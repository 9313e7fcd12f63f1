import datetime as dt
import math
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from events.exactness import admitted, assert_same, holder
from pydantic import Field, create_model

from notebookflow.errors import InvalidInput
from notebookflow.events.tables import is_dataframe, rows_of, with_named_index
from notebookflow.events.validation import validator_for

ODD = 2**60 + 1
DAY = dt.datetime(2026, 1, 1)
PARIS = ZoneInfo("Europe/Paris")


def values_of(annotation, column):
    # The float column would turn integers to floats if rows were read across the frame.
    return [event.value for event in admitted(holder(annotation), rows_of(pd.DataFrame({"value": column, "x": 0.5})))]


WITH_A_GAP = [
    (int, pd.array([ODD, None], "Int64"), ODD),
    (int, pd.array([2**64 - 1, None], "UInt64"), 2**64 - 1),
    (int, pd.array([ODD, None], "int64[pyarrow]"), ODD),
    (int, pd.Categorical.from_codes([0, -1], [ODD]), ODD),
    (int, [3.0, math.nan], 3),
    (int, pd.Series([np.int64(ODD), pd.NA], dtype=object), ODD),
    (int, pd.Series([2**70, None], dtype=object), 2**70),
    (float, [math.inf, math.nan], math.inf),
    (float, np.array([0.5, math.nan], np.float32), 0.5),
    (bool, pd.array([True, None], "boolean"), True),
    (str, ["NA", None], "NA"),
    (str, pd.Categorical(["007", None]), "007"),
    (Decimal, [Decimal("1.10"), None], Decimal("1.10")),
    (dt.date, pd.to_datetime([DAY, None]), DAY.date()),
    (dt.datetime, pd.to_datetime([DAY, None]).as_unit("ns"), DAY),
    (dt.datetime, pd.to_datetime([DAY, None]).as_unit("s"), DAY),
    (dt.datetime, pd.to_datetime([DAY, None], utc=True), DAY.replace(tzinfo=dt.UTC)),
    (dt.timedelta, pd.to_timedelta(["1us", None]), dt.timedelta(microseconds=1)),
    (list[int], [np.array([ODD]), None], [ODD]),
    (list[dt.datetime], [np.array([DAY], "M8[ns]"), None], [DAY]),
    (list[dict[str, list[int]]], pa.array([[{"a": [ODD]}], None]).to_pandas(), [{"a": [ODD]}]),
]


@pytest.mark.parametrize(("annotation", "column", "first"), WITH_A_GAP)
def test_a_missing_value_is_none_or_an_error_naming_row_and_column(annotation, column, first):
    assert_same(values_of(annotation | None, column), [first, None])
    batch, (problem,) = validator_for(holder(annotation)).prefix(rows_of(pd.DataFrame({"value": column})))
    assert (len(batch), problem.row, problem.field) == (1, 1, "value")


def test_numpy_columns_give_python_values():
    for column, wanted in [(np.array([ODD]), ODD), (np.array([True]), True), (np.array([0.1]), 0.1)]:
        assert_same(values_of(Any, column), [wanted])


@pytest.mark.parametrize("library", ["zoneinfo", "dateutil", "pytz"])
def test_a_zoned_column_keeps_wall_time_and_zone_through_the_repeated_hour(library):
    if library == "pytz":
        zone = pytest.importorskip("pytz").timezone("Europe/Paris")
    else:
        zone = PARIS if library == "zoneinfo" else "dateutil/Europe/Paris"
    instants = pd.date_range("2026-10-24 23:30", periods=4, freq="h", tz="UTC")
    wanted = [instant.to_pydatetime().astimezone(PARIS) for instant in instants]
    assert [moment.fold for moment in wanted] == [0, 0, 1, 0]
    assert_same(values_of(dt.datetime, instants.tz_convert(zone)), wanted)


def test_pytz_keeps_its_instant_where_zoneinfo_disagrees():
    pytz = pytest.importorskip("pytz")
    moments = [DAY.replace(tzinfo=zone) for zone in (pytz.timezone("Europe/Paris"), pytz.FixedOffset(90), pytz.utc)]
    found = values_of(dt.datetime, pd.Series(moments, dtype=object))
    assert [moment.isoformat() for moment in found] == [moment.isoformat() for moment in moments]


@pytest.mark.parametrize(
    ("annotation", "column"),
    [(dt.datetime, pd.to_datetime([1000, 1001])), (dt.timedelta, pd.to_timedelta([1000, 1001]))],
)
def test_nanoseconds_are_refused_not_rounded(annotation, column):
    _, (problem,) = validator_for(holder(annotation)).prefix(rows_of(pd.DataFrame({"value": column})))
    assert (problem.row, problem.field) == (1, "value")
    assert "nanoseconds" in problem.message


def test_an_index_named_for_a_field_or_its_alias_is_a_column():
    cls = create_model("Row", a=(int, ...), b=(int, Field(alias="B")))
    frame = pd.DataFrame({"a": [1], "B": [2], "other": [3]}).set_index(["a", "B", "other"])
    assert rows_of(with_named_index(frame, cls)) == [{"a": 1, "B": 2}]


def test_repeated_column_names_are_refused():
    with pytest.raises(InvalidInput, match="more than one column named 'value'"):
        with_named_index(pd.DataFrame([[1, 2]], columns=["value", "value"]), holder(int))


def test_only_a_dataframe_is_one():
    assert [is_dataframe(each) for each in (pd.DataFrame(), pd.Series([1]), [{}])] == [True, False, False]
