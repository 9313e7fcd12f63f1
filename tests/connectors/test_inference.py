import datetime as dt
import gzip
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel, NonNegativeInt, ValidationError

import notebookflow as nf
from notebookflow.events.schema import describe


def annotations(cls):
    return {name: field.annotation for name, field in cls.model_fields.items()}


def read(cls, feed):
    return nf.Flow("f", nf.source("rows", cls, feed)).run().frame("rows")


def reprinted(cls):
    namespace = {"__name__": "__main__", "Base": Base, "Point": Point}
    exec(str(cls).replace(f"from {__name__} import", "#"), namespace)
    assert describe(namespace[cls.__name__])[0] == describe(cls)[0]
    return namespace[cls.__name__]


class Base(BaseModel):
    cents: NonNegativeInt


@dataclass(frozen=True)
class Point:
    x: int = 0


COLUMNS = {
    "small": (np.array([1, 2], "uint8"), int),
    "counts": (pd.array([2**60 + 1, None], "Int64"), int | None),
    "full": (pd.array([True, False], "boolean"), bool | None),
    "ratio": ([0.5, np.nan], float | None),
    "code": (["007", "NA"], str),
    "size": (pd.Categorical(["s", None]), str | None),
    "grade": (pd.Categorical([1, 2]), int),
    "datetime": (pd.to_datetime(["2026-03-29 12:00", None]).tz_localize("Europe/Paris"), dt.datetime | None),
    "took": (pd.to_timedelta([1, 2], unit="s"), dt.timedelta),
    "date": ([dt.date(2026, 1, 1), None], dt.date | None),
    "price": ([Decimal("1.10"), Decimal(2)], Decimal),
    "tags": ([["a"], []], list[str]),
    "mixed": ([1, "one"], int | str),
    "details": ([{"a": 1}, {"b": "c"}], dict[str, int | str]),
    "nothing": ([None, None], Any | None),
}


def test_a_frames_dtypes_and_values_give_the_types():
    frame = pd.DataFrame({name: values for name, (values, _) in COLUMNS.items()})
    Row = nf.model("Row", frame)
    assert annotations(Row) == {name: kind for name, (_, kind) in COLUMNS.items()}
    for cls in (Row, reprinted(Row)):
        first = read(cls, frame).iloc[0]
        assert (first["counts"], first["code"], first["mixed"], str(first["price"])) == (2**60 + 1, "007", 1, "1.10")
    assert annotations(nf.model("Row", frame[["small", "code", "took"]][:0])) == {
        "small": int,
        "code": str,
        "took": dt.timedelta,
    }


def test_any_label_gives_a_field_and_keeps_its_values():
    names = {"Unit Price": "unit_price_2", "unit_price": "unit_price", "class": "class_", "json": "json_"}
    names |= {"model_config": "model_config_", "_id": "id", 7: "column_7", "%": "column", "int": "int_"}
    names |= {"Größe": "Größe", "a'\n\"b": "a_b", "Field": "Field_", "model_dump_x": "column_model_dump_x"}
    frame = pd.DataFrame([range(len(names))], columns=list(names), index=pd.Index(["k"], name="Row Key"))
    Row = nf.model("Row", frame)
    for cls in (Row, reprinted(Row)):
        assert read(cls, frame).iloc[0].to_dict() == {"row_key": "k"} | {it: at for at, it in enumerate(names.values())}


def test_the_same_call_gives_the_same_class():
    assert nf.model("Row", pd.DataFrame({"a": [1]})) is nf.model("Row", pd.DataFrame({"a": [2]}))
    assert nf.model("Row", Base, extra=str) is nf.model("Row", Base, extra=str)
    assert nf.model("Row", Base, extra=str) is not nf.model("Row", Base, extra=int)


def test_an_extended_class_keeps_its_bases_rules_and_kind():
    Noted = nf.model("Noted", Base, name=str | None, kind=Literal["a", "b"], count=NonNegativeInt)
    for cls in (Noted, reprinted(Noted)):
        assert cls(cents=1, kind="a", count=0).name is None
        with pytest.raises(ValidationError, match="3 validation errors"):
            cls(cents=-1, kind="c", count=-1)
    Point3 = nf.model("Point3", Point, z=int)
    assert vars(Point3(1, z=2)) == vars(reprinted(Point3)(1, z=2)) == {"x": 1, "z": 2}


SALES = "Zip Code,Day,Amount,Units,Paid\n007,2026-01-31,1234.5,3,true\n12345,2026-02-01,2,,false\n"


@pytest.mark.parametrize(
    "text",
    [
        SALES,
        "\ufeffSales, January\r\n\r\nZip Code;Day;Amount;Units;Paid\r\n007;31.01.2026;1.234,5;3;TRUE\r\n;;;;\r\n"
        "12345;01.02.2026;2;;FALSE\r\n",
        'Sales,,,,\nZip Code,Day,Amount,Units,Paid\n007,1/31/2026,"1,234.50",3,true\n12345,2/1/2026,2,,false',
        SALES.replace(",", "\t"),
    ],
)
def test_a_csv_file_gives_the_same_class_and_events_however_it_was_saved(text):
    Path("sales.csv").write_text(text, newline="")
    Sale = nf.model("Sale", "sales.csv")
    assert annotations(Sale) == {"zip_code": str, "Day": dt.date, "Amount": float, "Units": int | None, "Paid": bool}
    assert read(Sale, nf.read_csv("sales.csv")).iloc[0].tolist() == ["007", dt.date(2026, 1, 31), 1234.5, 3, True]


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["+4930123", "+33123"], str),
        (["NA", "DE"], str),
        (["1.2.3", "1.10.12"], str),
        (["20260101", "20260102"], int),
        (["0", "-1"], int),
        (["1,234,567", "12"], int),
        (["0.5", "1e3"], float),
        (["0.1234567890123456789012"], Decimal),
        (["2026-01-01", "2026-01-01 10:30"], dt.datetime),
        (["2026-02-30"], str),
        ([""], str | None),
    ],
)
def test_text_is_typed_only_where_nothing_is_lost(cells, kind):
    Path("f.csv").write_text("id,value\n" + "".join(f'1,"{cell}"\n' for cell in cells))
    Row = nf.model("Row", "f.csv")
    assert annotations(Row)["value"] == kind
    assert len(read(Row, nf.read_csv("f.csv"))) == len(cells)


@pytest.mark.parametrize("text", ["name,age\nAl,1,x\nBo,2,y\n", "a,b\nx,y,z\nu,v,w\n", "size\n1,5\n2,5\n"])
def test_a_row_that_is_wider_than_the_header_is_reported_and_not_taken_for_it(text):
    Path("f.csv").write_text(text)
    with pytest.raises(nf.InvalidInput, match="line 2: the row has"):
        read(nf.model("Row", "f.csv"), nf.read_csv("f.csv"))


def test_every_row_of_every_file_counts():
    Path("a.csv.gz").write_bytes(gzip.compress(b"code,n\n" + b"123456,1\n" * 300_000 + b"007,1\n"))
    Path("b.csv.gz").write_bytes(gzip.compress(b"n,code,note\n1.5,1,x\n"))
    assert annotations(nf.model("Row", "*.csv.gz")) == {"code": str, "n": float, "note": str | None}


def test_a_feeds_options_apply():
    Path("f.csv").write_bytes("é:1,5\n".encode("cp1252"))
    feed = nf.read_csv("f.csv", encoding="cp1252", delimiter=":", names=["letter", "size"])
    assert read(nf.model("Row", feed), feed).values.tolist() == [["é", 1.5]]
    with pytest.raises(nf.InvalidInput, match="encoding="):
        nf.model("Row", "f.csv")


def test_json_lines_and_parquet_have_types_of_their_own():
    Path("f.jsonl").write_text('{"code": "007", "n": 1}\n\n{"code": "1", "n": 1.5, "Extra Tags": ["a"]}\n')
    Row = nf.model("Row", "f.jsonl")
    assert annotations(Row) == {"code": str, "n": float, "extra_tags": list[str] | None}
    frame = read(Row, nf.read_jsonl("f.jsonl"))
    frame.to_parquet("f.parquet", index=False)
    assert nf.model("Row", "f.parquet").model_fields.keys() == Row.model_fields.keys()
    assert annotations(nf.model("Row", "f.parquet")) == annotations(Row)


def test_a_column_can_be_given_its_type():
    Path("f.csv").write_text("Zip Code,price\n12345,1.10\n")
    Row = nf.model("Row", "f.csv", zip_code=str, price=Decimal)
    assert list(map(str, read(Row, nf.read_csv("f.csv")).iloc[0])) == ["12345", "1.10"]


@pytest.mark.parametrize(
    ("arguments", "fields", "message"),
    [
        (["My Row", Base], {}, "cannot name an event class"),
        (["Row", 3], {}, "not a int"),
        (["Row", Base], {"json": str}, "'json_'"),
        (["Row", Base], {"note": "text"}, "takes a type"),
        (["Row", "missing.csv"], {}, "no file missing.csv"),
        (["Row", pd.DataFrame([[1, 2]], columns=["a", "a"])], {}, "more than one column named 'a'"),
        (["Row", pd.DataFrame({"a": [1]})], {"b": str}, "no column 'b'"),
        (["Row", pd.DataFrame({"month": pd.period_range("2026-01", periods=1, freq="M")})], {}, "month.*Period"),
    ],
)
def test_what_cannot_be_a_class_is_refused(arguments, fields, message):
    with pytest.raises(nf.FlowError, match=message):
        nf.model(*arguments, **fields)
