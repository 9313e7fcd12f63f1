import datetime as dt
import enum
from decimal import Decimal
from math import inf, nan
from typing import Any, Literal
from uuid import UUID
from zoneinfo import ZoneInfo

import pandas as pd
import pyarrow as pa
import pytest
from pydantic import BaseModel, create_model
from written import written

from notebookflow.archive.reading.reader import StageReader
from notebookflow.archive.reading.tables import stage_table
from notebookflow.archive.storage.journal import Journal
from notebookflow.errors import ArchiveError
from notebookflow.events.scalars import Moment, Native

PARIS, INDIA = ZoneInfo("Europe/Paris"), dt.timezone(dt.timedelta(hours=5, minutes=30))
NOON = dt.datetime(2026, 7, 1, 12)


class Side(enum.Enum):
    BUY = "buy"


class Cat(BaseModel):
    name: str
    lives: int = 9


class Dog(BaseModel):
    name: str
    lives: float | None = None
    tricks: int = 0


class Open(BaseModel, extra="allow"):
    id: int


def holding(tmp_path, annotation, values):
    model = create_model("Holder", value=(annotation, ...))
    return written(tmp_path, [model.model_construct(value=value) for value in values], [model], block=2)


def plain(column):
    values = [None if value is pd.NA or value is pd.NaT else value for value in column.tolist()]
    values = [value.to_pydatetime() if isinstance(value, pd.Timestamp) else value for value in values]
    return [value.to_pytimedelta() if isinstance(value, pd.Timedelta) else value for value in values]


EXACT = [
    (int, [1, -(2**63), 2**63 - 1], "int64"),
    (int | None, [2**60 + 1, None, 0], "Int64"),
    (int | None, [2**70, None, 1], "object"),
    (float, [nan, inf, -0.0], "float64"),
    (float | None, [nan, None, 1.5], "Float64"),
    (bool, [True, False], "bool"),
    (bool | None, [True, None], "boolean"),
    (str, ["NA", "", "007"], "str"),
    (str | None, ["null", None], "string"),
    (Literal["a", "b"], ["b", "a"], "str"),
    (bytes | None, [b"\xff\x00", None], "large_binary[pyarrow]"),
    (Decimal | None, [Decimal("1.10"), None, Decimal("0.1234567890123456789012")], "object"),
    (Decimal, [Decimal("NaN"), Decimal("1E+50")], "object"),
    (UUID, [UUID(int=5)], "object"),
    (dt.date | None, [dt.date.min, None, dt.date.max], "date32[day][pyarrow]"),
    (dt.timedelta | None, [dt.timedelta(microseconds=1), None], "timedelta64[us]"),
    (dt.datetime | None, [dt.datetime.min, None, dt.datetime.max], "datetime64[us]"),
    (dt.datetime | None, [None, None], "datetime64[us]"),
    (dt.datetime | None, [NOON.replace(tzinfo=PARIS), None], "datetime64[us, Europe/Paris]"),
    (dt.datetime, [dt.datetime(2026, 10, 25, 2, 30, tzinfo=PARIS, fold=1)], "datetime64[us, Europe/Paris]"),
    (dt.datetime, [dt.datetime(2026, 3, 29, 2, 30, tzinfo=PARIS)], "object"),  # A wall time that Paris skips.
    (dt.datetime, [NOON.replace(tzinfo=INDIA)], "datetime64[us, UTC+05:30]"),
    (dt.datetime, [NOON.replace(tzinfo=PARIS), NOON.replace(tzinfo=INDIA)], "object"),
    (dt.datetime, [NOON.replace(tzinfo=PARIS), NOON], "object"),
    (list[int] | None, [[1, 2], None, [3, 2**70]], "object"),
    (list[Decimal | None] | None, [[Decimal("1.0"), None], None, []], "object"),
    (tuple[int, ...], [(1, 2), (3, 4)], "object"),
    (dict[str, dt.datetime] | None, [{"a": NOON}, None, {}], "object"),
    (Any, ["text", "more"], "object"),
    (Any, [1, 1.0, {1, 2}, None], "object"),
]


@pytest.mark.parametrize(("annotation", "values", "dtype"), EXACT, ids=str)
def test_values_are_exact_in_a_frame(tmp_path, annotation, values, dtype):
    archive = holding(tmp_path, annotation, values)
    frame = archive.frame("rows")
    assert (list(frame.columns), frame.index.name, str(frame["value"].dtype)) == (["value"], "seq", dtype)
    assert repr(plain(frame["value"])) == repr(values)
    assert repr(plain(archive.frame("rows", rows=slice(1, None))["value"])) == repr(values[1:])
    assert archive.frame("rows", rows=[]).shape == (0, 1)
    table = stage_table(StageReader(archive.history(), "rows"))
    table.validate(full=True)
    assert table["value"].is_null().to_pylist() == [value is None for value in values]


def test_records_read_as_dicts_and_enums_as_their_values(tmp_path):
    assert holding(tmp_path, Side, [Side.BUY]).frame("rows")["value"].tolist() == ["buy"]
    pets = holding(tmp_path, Cat | Dog | None, [None, Cat(name="a")]).frame("rows")["value"].tolist()
    assert pets == [None, {"_type": "Cat", "name": "a", "lives": 9}]


@pytest.mark.parametrize(
    ("annotation", "values", "kind", "expected"),
    [
        (Decimal, [Decimal("1.10"), Decimal(200)], pa.decimal128(38, 2), None),
        (int, [2**70], pa.decimal128(38, 0), None),
        (int, [2**200], pa.large_string(), [str(2**200)]),
        (dt.datetime, [NOON.replace(tzinfo=PARIS)], pa.timestamp("us", "Europe/Paris"), None),
        (dt.datetime, [NOON.replace(tzinfo=PARIS), NOON.replace(tzinfo=INDIA)], pa.timestamp("us", "UTC"), None),
        (list[dt.datetime], [[NOON], [], [NOON, NOON]], pa.list_(pa.timestamp("us")), None),
        (
            Cat | None,
            [Cat(name="a"), None],
            pa.struct({"name": pa.large_string(), "lives": pa.int64()}),
            [{"name": "a", "lives": 9}, None],
        ),
    ],
)
def test_a_table_has_ordinary_arrow_types(tmp_path, annotation, values, kind, expected):
    table = stage_table(StageReader(holding(tmp_path, annotation, values).history(), "rows"))
    assert table.schema == pa.schema({"seq": pa.int64(), "value": kind})
    assert table["value"].to_pylist() == (expected or values)


def test_several_types_are_flattened(tmp_path):
    frame = written(tmp_path, [Dog(name="d", tricks=2**60 + 1), Cat(name="c"), Dog(name="e", lives=1)]).frame("rows")
    assert frame.dtypes.astype(str).to_dict() == {"_type": "str", "name": "str", "lives": "object", "tricks": "Int64"}
    assert repr([plain(frame[name]) for name in frame]) == repr(
        [["Dog", "Cat", "Dog"], ["d", "c", "e"], [None, 9, 1.0], [2**60 + 1, None, 0]]
    )


def test_extra_fields_are_columns(tmp_path):
    archive = written(tmp_path, [Open(id=1), Open(id=2, n=2**60 + 1, mixed=1, _time="mine"), Open(id=3, mixed="1")])
    frame = archive.frame("rows")
    assert list(frame.columns) == ["id", "n", "mixed", "extra._time"]
    assert (plain(frame["n"]), plain(frame["mixed"])) == ([None, 2**60 + 1, None], [None, 1, "1"])
    assert plain(archive.frame("rows", columns=["n"], rows=[0])["n"]) == [None]


@pytest.fixture
def cats(tmp_path):
    return written(tmp_path, [Cat(name=str(lives), lives=lives) for lives in range(50)], block=10)


@pytest.mark.parametrize(
    ("rows", "seqs", "blocks"),
    [
        (slice(-3, None), [47, 48, 49], 1),
        (slice(None, None, -25), [49, 24], 2),
        (slice(30, 20), [], 0),
        (range(8, 12), [8, 9, 10, 11], 2),
        (range(48, 500), [48, 49], 1),
        (range(70, 80), [], 0),
        ([41, 3, 41], [41, 3, 41], 2),
    ],
)
def test_rows_reads_only_the_blocks_it_needs(cats, monkeypatch, rows, seqs, blocks):
    read, seen = Journal.read, []
    monkeypatch.setattr(Journal, "read", lambda self, block, *maps: seen.append(block) or read(self, block, *maps))
    frame = cats.frame("rows", rows=rows)
    assert (frame.index.tolist(), frame["lives"].tolist(), len(seen)) == (seqs, seqs, blocks)


def test_flat_types_build_no_object_for_each_row(tmp_path, monkeypatch):
    kinds = {"a": int | None, "b": str, "c": float | None, "d": dt.datetime, "e": dt.date, "f": Literal["x"]}
    model = create_model("Flat", **{name: (kind, ...) for name, kind in kinds.items()})
    archive = written(tmp_path, [model(a=1, b="b", c=None, d=NOON.replace(tzinfo=PARIS), e=NOON.date(), f="x")])
    for column in (Native, Moment):
        monkeypatch.setattr(column, "decode", None)
    assert "object" not in archive.frame("rows").dtypes.astype(str).tolist()


def test_a_frame_is_the_users_to_change(cats):
    frame = cats.frame("rows", columns=["lives", "_origin", "name"])
    assert list(frame.columns) == ["lives", "_origin", "name"]
    frame.loc[0, ["lives", "_origin"]] = 7
    assert (frame.loc[0, "lives"], cats.frame("rows").loc[0, "lives"]) == (7, 0)


def test_an_unknown_name_is_refused_with_the_real_ones(cats):
    with pytest.raises(ArchiveError, match=r"no stage 'row'\. Its stages are 'rows'"):
        cats.frame("row")
    with pytest.raises(KeyError, match=r"no column '_unset'\. Its columns are 'name', 'lives'"):
        cats.frame("rows", columns=["_unset"])
    with pytest.raises(ArchiveError, match=r"no seq 50\. Its seqs are 0 to 49"):
        cats.frame("rows", rows=[50])
    for rows in (5, [1.5], [True]):
        with pytest.raises(TypeError, match="rows= takes"):
            cats.frame("rows", rows=rows)
