import csv
import datetime as dt
import json
from dataclasses import dataclass, make_dataclass
from decimal import Decimal
from math import inf, nan
from zoneinfo import ZoneInfo

import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel
from written import written

import notebookflow as nf
from notebookflow.archive.exports import writers
from notebookflow.archive.reading.reader import StageReader
from notebookflow.archive.storage.journal import Journal

OSLO = dt.datetime(2026, 3, 4, 5, 6, 7, 8, ZoneInfo("Europe/Oslo"))


@dataclass
class Price:
    amount: Decimal | None


@dataclass
class Mark:
    pass


class Loose(BaseModel, extra="allow"):
    n: int


@pytest.fixture(autouse=True)
def tiny_batches(monkeypatch):
    monkeypatch.setattr(StageReader, "batch_rows", 1)


def exported(tmp_path, annotation, values, format):
    row = make_dataclass("Row", [("value", annotation)])
    return written(tmp_path, [row(value) for value in values], [row]).export(tmp_path / "out", format)["rows"]


def read(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


@pytest.mark.parametrize(
    ("annotation", "values", "expected"),
    [
        (int | None, [None, 2**60 + 1], None),
        (int, [1, 2**70], None),
        (int, [1, 10**50], ["1", str(10**50)]),
        (Decimal | None, [None, Decimal("1.10"), Decimal("-0.1234567890123456789012")], None),
        (Decimal, [Decimal("1" * 30), Decimal("0." + "1" * 30)], ["1" * 30, "0." + "1" * 30]),
        (dt.datetime | None, [None, OSLO, OSLO.astimezone(ZoneInfo("Asia/Tokyo"))], None),
        (list[Decimal], [[], [Decimal("1.5")], [Decimal("2.25")]], None),
        (Price | None, [None, Price(None), Price(Decimal("1.5"))], [None, {"amount": None}, {"amount": 1.5}]),
        (bytes, [b"\xff"], None),
        (Mark | None, [Mark(), None], ["{}", None]),
    ],
)
def test_parquet_has_one_type_that_holds_every_batch(tmp_path, annotation, values, expected):
    assert [row["value"] for row in read(exported(tmp_path, annotation, values, "parquet"))] == (expected or values)


@pytest.mark.parametrize(
    ("annotation", "values", "in_jsonl", "in_csv"),
    [
        (int | None, [-(2**70), None, -1], [-(2**70), None, -1], [str(-(2**70)), "", "-1"]),
        (float, [0.1 + 0.2, nan, -inf], [0.1 + 0.2, "NaN", "-Infinity"], ["0.30000000000000004", "nan", "-inf"]),
        (Decimal, [Decimal("-1.10")], ["-1.10"], ["-1.10"]),
        (dt.datetime, [OSLO], [OSLO.isoformat()], [OSLO.isoformat()]),
        (list[dt.timedelta], [[-dt.timedelta(400, 10)]], [["-P400DT10S"]], ['["-P400DT10S"]']),
        (bytes, [b"\xff"], ["_w=="], ["_w=="]),
        (Price, [Price(Decimal("1.10"))], [{"amount": "1.10"}], ['{"amount":"1.10"}']),
        (str, ['é,"\r\n'], ['é,"\r\n'], ['é,"\r\n']),
    ],
)
def test_text_formats_keep_every_digit(tmp_path, annotation, values, in_jsonl, in_csv):
    for format, expected in (("jsonl", in_jsonl), ("csv", in_csv)):
        assert [row["value"] for row in read(exported(tmp_path, annotation, values, format))] == expected


def test_csv_text_is_never_a_formula_and_can_be_told_from_none(tmp_path):
    path = exported(tmp_path, str | None, ["=1+1", "+1", "-1", "@a", "'=1", "'tis", "", None], "csv")
    cells = [line.partition(",")[2] for line in path.read_text().splitlines()[1:]]
    assert cells == ['"\'=1+1"', '"\'+1"', '"\'-1"', '"\'@a"', "\"''=1\"", '"\'tis"', '""', ""]


@pytest.mark.parametrize(("format", "name", "expected"), [("parquet", "=x", [None, 7]), ("csv", "'=x", ["", "7"])])
def test_an_extra_field_of_a_late_row_is_a_column(tmp_path, format, name, expected):
    archive = written(tmp_path, [Loose(n=0), Loose(n=1, **{"=x": 7})])
    assert [row[name] for row in read(archive.export(tmp_path / "out", format)["rows"])] == expected


def test_an_empty_stage_has_its_columns(tmp_path):
    assert pq.read_schema(exported(tmp_path, int, [], "parquet")).names == ["seq", "value"]
    assert exported(tmp_path, int, [], "csv").read_text() == '"seq","value"\n'


@pytest.mark.parametrize("format", ["parquet", "jsonl", "csv"])
def test_it_reads_a_batch_at_a_time_and_stays_in_its_folder(tmp_path, monkeypatch, format):
    archive, sizes, load = written(tmp_path, [Loose(n=n) for n in range(5)], stage="../up"), [], Journal.load
    monkeypatch.setattr(
        Journal, "load", lambda self, start, stop: sizes.append(stop - start) or load(self, start, stop)
    )
    (path,) = archive.export(tmp_path / "out", format).values()
    assert (path.parent, len(read(path)), max(sizes)) == (tmp_path / "out", 5, 1)


@pytest.fixture
def two_stages(tmp_path):
    path = nf.source("first", Loose, [Loose(n=1)]) >> nf.console("second", Loose)
    return nf.Flow("two", path, journals=tmp_path / "journals").run()


def test_nothing_is_overwritten(two_stages, tmp_path):
    (tmp_path / "second.csv").write_text("mine")
    with pytest.raises(FileExistsError, match=r"second\.csv"):
        two_stages.export(tmp_path, "csv")
    assert {path.name: path.read_text() for path in tmp_path.glob("*.csv")} == {"second.csv": "mine"}


def test_a_failed_export_leaves_no_file(two_stages, tmp_path, monkeypatch):
    def fill_the_disk(file, batch):
        if "second" in file.name:
            raise OSError("No space left on device")

    monkeypatch.setattr(writers, "write_jsonl", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        two_stages.export(tmp_path / "out", "jsonl")
    with pytest.raises(ValueError, match="'parquet', 'jsonl', 'csv'"):
        two_stages.export(tmp_path / "out", "xlsx")
    assert list((tmp_path / "out").iterdir()) == []
