import datetime as dt
import gzip
import json
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, create_model

import notebookflow as nf
from notebookflow.connectors import csv_feed, csv_records

DATA = Path(__file__).parents[3] / "shared" / "data"


class Sale(BaseModel):
    shop_name: str
    amount: float
    day: dt.date


CLEAN = "shop_name,amount,day\nNA,1234.5,2026-04-03\n007,-2,2026-04-25\n"
SALES = [
    Sale(shop_name="NA", amount=1234.5, day=dt.date(2026, 4, 3)),
    Sale(shop_name="007", amount=-2, day=dt.date(2026, 4, 25)),
]


@pytest.fixture
def flow_of(tmp_path):
    def build(model, content, on_error="stop", name="in.csv", **options):
        path = content if isinstance(content, Path) else tmp_path / name
        if path is not content:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        seen = []

        def keep(event):
            seen.append(event)

        keep.__annotations__ = {"event": model, "return": None}
        path = nf.source("rows", model, nf.read_csv(path, **options)) >> nf.sink(keep)
        policy = {"on_error": "record"} if on_error == "record" else {}
        return nf.Flow("csv", path, journals=tmp_path / "journals", **policy), seen

    return build


@pytest.fixture
def read(flow_of):
    def events(model, content, **options):
        flow, seen = flow_of(model, content, **options)
        flow.run()
        return seen

    return events


@pytest.fixture
def column(read):
    def values(kind, *cells, **options):
        text = "k;v\n" + "".join(f"a;{cell}\n" for cell in cells)
        return [row.v for row in read(create_model("Row", k=str, v=kind), text, **options)]

    return values


@pytest.fixture(params=[3, 1 << 20], ids=["tiny blocks", "one block"])
def any_blocks(request, monkeypatch):
    monkeypatch.setattr(csv_records, "BLOCK_BYTES", request.param)
    monkeypatch.setattr(csv_feed, "HEAD_BYTES", max(request.param, 24))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        "sep=^\n" + CLEAN.replace(",", "^"),
        'Sales, by "day\n\namount\n' + CLEAN,
        CLEAN.replace("\n", "\n\n,,\n  \n,,,,\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("03\n", "03,\n"),
        CLEAN.replace("day\n", "day,\n"),
        'shop_name, amount, day\nNA, "1,234.50", 2026-04-03\n007, (2), 2026-04-25\n',
        " Shop Name ;AMOUNT;Day\nNA;1.234,5;03.04.2026\n007;\u22122;25.04.2026\n",
        "day;note;amount;shopName\n4/3/2026;x;1\u00a0234,50;NA\n4/25/2026;y;2-;007\n",
        'shop_name,amount,day\nNA,"1234,5","April 3, 2026"\n007,-2,25-Apr-26\n',
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_events(read, text):
    assert read(Sale, text) == SALES


def test_compressed_and_encoded_files(read):
    assert read(Sale, gzip.compress(CLEAN.encode("utf-16")), name="in.csv.gz", encoding="utf-16") == SALES
    with pytest.raises(nf.FlowError, match=r"line 3.*encoding="):
        read(Sale, CLEAN.replace("007", "café").encode("cp1252"))


@pytest.mark.parametrize("text", ["", "\n", "shop_name,amount,day"])
def test_a_file_without_rows_gives_no_events(read, text):
    assert read(Sale, text) == []


def test_an_empty_cell_follows_its_field(read):
    @dataclass
    class Row:
        key: int
        text: str
        maybe: str | None
        number: int | None
        size: int = 7

    text = 'key,text,maybe,number,size\n1,,,,\n2,null,"", ,3\n'
    assert read(Row, text) == [Row(1, "", None, None, 7), Row(2, "null", "", None, 3)]
    all_quoted = '"key","text","maybe","number","size"\n"1","","","",""\n'
    assert read(Row, all_quoted) == [Row(1, "", None, None, 7)]


def test_aliases_and_extra_columns(read):
    class Row(BaseModel):
        model_config = ConfigDict(extra="allow")
        price: int = Field(alias="Unit price")

    assert read(Row, "UNIT_PRICE,note\n3,x\n")[0].model_dump() == {"price": 3, "note": "x"}
    assert read(Row, "price\n3\n")[0].price == 3


@pytest.mark.parametrize(
    ("kind", "cells", "options", "expected"),
    [
        (bool, ["Yes", "NO", " TRUE", "0"], {}, [True, False, True, False]),
        (int, ["1.234.567", "1.000", "2,00", "+3"], {}, [1234567, 1000, 2, 3]),
        (float, ["1,234"], {"decimal": ","}, [1.234]),
        (float, ["1,234", "1e3"], {"decimal": "."}, [1234, 1000]),
        (Decimal, ["1'234.10"], {}, [Decimal("1234.10")]),
        (Literal["a", " b"], [" a ", " b"], {}, ["a", " b"]),
        (Literal[1, 2], ["2"], {}, [2]),
        (dt.date, ["03/04/26", "2026/4/3", "20260403"], {"dayfirst": True}, [dt.date(2026, 4, 3)] * 3),
        (dt.datetime, ["4/13/2026 1:05 PM", "4/13/2026 13:05"], {}, [dt.datetime(2026, 4, 13, 13, 5)] * 2),
        (dt.datetime, ["2026-04-13 12:05:00 am +0000"], {}, [dt.datetime(2026, 4, 13, 0, 5, tzinfo=dt.UTC)]),
    ],
)
def test_spellings(column, kind, cells, options, expected):
    assert column(kind, *cells, **options) == expected


@pytest.mark.parametrize(
    ("kind", "cells", "message"),
    [
        (dt.date, ["04/04/2026", "03/04/2026"], "line 3.*'v'.*'03/04/2026'.*dayfirst="),
        (dt.date, ["13/04/2026", "04/13/2026"], "line 3.*'v'.*'04/13/2026'.*dayfirst="),
        (dt.date, ["26/04/03"], "line 2.*two-digit year"),
        (dt.datetime, ["46115"], "line 2.*'46115' is a number"),
        (float, ["1.234"], "line 2.*'v'.*'1.234'.*decimal="),
        (int, ["5", "1,000"], "line 3.*'v'.*'1,000'.*decimal="),
        (float, ["1,5", "2.5"], "line 3.*'v'.*'2.5'.*decimal="),
        (float, ["1", "1,2,3"], "line 3.*'v'.*'1,2,3'"),
        (int, ["1", "NA"], "line 3.*'v'.*'NA'"),
        (int, ["1;2"], "line 2.*'2' after column 'v'"),
    ],
)
def test_a_doubtful_or_bad_cell_is_refused_with_its_place(column, kind, cells, message):
    with pytest.raises(nf.FlowError, match=rf"in\.csv, {message}"):
        column(kind, *cells)


def test_between_commas_a_point_is_a_decimal_point(read):
    row = create_model("Row", k=str, v=float)
    assert read(row, "k,v\na,1.234\n")[0].v == 1.234
    with pytest.raises(nf.FlowError, match=r"line 2.*decimal="):
        read(row, 'k,v\na,1.234\nb,"1,5"\n')


@pytest.mark.parametrize("stop_after", [0, 1, 3])
def test_a_column_is_settled_by_the_whole_file_wherever_a_run_stops(flow_of, any_blocks, stop_after):
    doubtful = "a;1.234;03/04/2026\n" * 2
    flow, seen = flow_of(Sale, f"shop_name;amount;day\n{doubtful}b;0,5;13/04/2026\n{doubtful}")
    run = flow.start()
    for _ in range(stop_after):
        run.step()
    flow.resume(run.stop()).finish()
    assert [(sale.amount, sale.day.day) for sale in seen] == [(1234, 3)] * 2 + [(0.5, 13)] + [(1234, 3)] * 2


def test_lines_stay_right_past_quoted_newlines_and_bad_rows(flow_of, any_blocks):
    text = 'Title\r\nk,v\r\n"a\r\n""b""\nc",1\r\n\r\n"short\nrow"\r\n"x" y,2\r\n5" nail,3\r\nd,four\r\n"open,5\r\ne,6'
    flow, seen = flow_of(create_model("Row", k=str, v=int), text, on_error="record")
    archive = flow.run()
    assert [row.k for row in seen] == ['a\r\n"b"\nc', '5" nail', "e"]
    assert list(archive.frame("rows", envelope=True)["_line"]) == [3, 10, 13]
    errors = [str(row) for row in archive.errors().to_dict("records")]
    assert all(f"line {line}:" in error for line, error in zip([7, 9, 11, 12], errors, strict=True))


def test_files_without_a_header(read):
    rows = CLEAN.partition("\n")[2]
    assert read(Sale, rows, header=False) == read(Sale, rows, names=list(Sale.model_fields)) == SALES
    assert read(Sale, "a,b,c\n" + rows, names=list(Sale.model_fields), header=True) == SALES
    with pytest.raises(nf.FlowError, match=r"line 1.*header=False or names="):
        read(Sale, rows)
    with pytest.raises(nf.FlowError, match="delimiter="):
        read(create_model("Row", k=str, v=float), "a;1,5\n", header=False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("shop_name,amount\n", "no column for 'day'"),
        ("shop_name,amount,Day,DAY\n", "both stand for 'day'"),
        ("Sales in March\n\nLaden;Betrag\n007;1\n", "line 3: .* among 'Laden', 'Betrag'"),
    ],
)
def test_a_header_that_does_not_fit(read, text, message):
    with pytest.raises(nf.FlowError, match=message):
        read(Sale, text)


@pytest.mark.parametrize("options", [{"header": 0}, {"delimiter": ";;"}, {"decimal": ";"}, {"names": "abc"}])
def test_bad_options(options):
    with pytest.raises(nf.WiringError, match=f"{next(iter(options))}="):
        nf.read_csv("in.csv", **options)


def test_an_export_reads_back_the_same(read, tmp_path):
    class Row(BaseModel):
        text: str | None = None
        ratio: float | None = None
        price: Decimal | None = None
        at: dt.datetime | None = None
        took: dt.timedelta | None = None
        tags: list[str] | None = None
        sale: Sale | None = None
        raw: bytes | None = None

    rows = [Row(text=text) for text in ("=1+1", "'=1", "'a", "", None, " a\n", "-")]
    rows += [Row(ratio=1.234, price=Decimal("-1.500"), at=dt.datetime(2026, 4, 3, tzinfo=dt.UTC), raw=b"\xfb\xff")]
    rows += [Row(ratio=float("-inf"), took=dt.timedelta(seconds=-1.5), tags=["a,b"], sale=SALES[0])]

    @nf.sink
    def drop(row: Row) -> None:
        return None

    drop_all = nf.Flow("out", nf.source("rows", Row, rows) >> drop, journals=tmp_path / "journals")
    drop_all.run().export(tmp_path / "out", format="csv")
    assert read(Row, tmp_path / "out" / "rows.csv") == rows


@pytest.mark.skipif(not DATA.is_dir(), reason="the public sample files are not here")
def test_public_samples(read):
    samples = sorted((DATA / "csv-spectrum").glob("*.csv"))
    assert samples
    for path in samples:
        expected = json.loads(path.with_suffix(".json").read_bytes())
        model = create_model("Row", **dict.fromkeys(expected[0], str))
        assert [row.model_dump() for row in read(model, path)] == expected, path.name
    path = DATA / "1brc" / "measurements-complex-utf8.txt"
    expected = [line.split(";") for line in path.read_text("utf-8").splitlines()]
    rows = read(create_model("Row", station=str, degrees=float), path, header=False)
    assert [(row.station, row.degrees) for row in rows] == [(name, float(value)) for name, value in expected]
