import datetime as dt
from dataclasses import dataclass, make_dataclass
from decimal import Decimal
from math import nan

import pandas as pd
import pytest
from written import written

import notebookflow as nf
from notebookflow.archive.storage.journal import Journal

BIG = 2**60 + 1


@dataclass
class Sale:
    shop: str
    units: int | None
    price: Decimal


@nf.transform
def shop(sale: Sale) -> Sale | None:
    return sale if sale.units else None


@pytest.fixture
def archive(tmp_path):
    with nf.Flow("sales", nf.source("sales", Sale, nf.inbox()) >> shop, journals=tmp_path).start() as run:
        run.send("sales", Sale("a", BIG, Decimal("0.10")), Sale("a", None, Decimal("0.20")), actor="till-1")
        run.send("sales", Sale("b's", 2, Decimal("12345678901234567890.01")), actor="till-2")
        return run.finish()


def test_integers_and_decimals_never_pass_through_floats(archive):
    rows = archive.sql("select * from sales")
    assert list(rows) == ["seq", "shop", "units", "price"]
    assert rows["units"].tolist() == [BIG, pd.NA, 2]
    totals = archive.sql("select sum(units) as units, sum(units) * 1024 as wide, sum(price) as price from sales")
    assert repr(totals.to_dict("records")) == repr(
        [{"units": BIG + 2, "wide": (BIG + 2) * 1024, "price": Decimal("12345678901234567890.31")}]
    )


@pytest.mark.parametrize(
    ("annotation", "values"),
    [
        (float | None, [nan, None, 0.1]),
        (bool | None, [True, None]),
        (str | None, ["", None]),
        (list[int | None], [[BIG, None], []]),
        (dt.date, [dt.date(2026, 3, 4)]),
        (dt.timedelta, [dt.timedelta(days=40, microseconds=1), dt.timedelta(0), dt.timedelta(microseconds=-1)]),
        (dt.datetime, [dt.datetime(2026, 3, 4, 5, 6, 7, 8)]),
    ],
)
def test_a_result_holds_what_the_frame_holds(tmp_path, annotation, values):
    row = make_dataclass("Row", [("value", annotation)])
    archive = written(tmp_path, [row(value) for value in values])
    assert repr(archive.sql("select value from rows")["value"].tolist()) == repr(
        archive.frame("rows")["value"].tolist()
    )


def test_envelope_columns_join_a_stage_to_its_parent(archive):
    rows = archive.sql(
        "select shop._actor, sales.seq, shop.seq from shop join sales on shop._parent = sales.seq order by 2"
    )
    assert rows.to_dict("list") == {"_actor": ["till-1", "till-2"], "seq": [0, 2], "seq_1": [0, 1]}
    assert str(archive.sql("from shop", envelope=True)["_time"].dtype) == "datetime64[us, UTC]"


def test_parameters_stay_values_and_an_empty_result_keeps_its_columns(archive):
    assert archive.sql("select units from sales where shop = ?", ["b's"])["units"].tolist() == [2]
    assert archive.sql("select units, shop from sales where false").dtypes.astype(str).tolist() == ["int64", "str"]


def test_only_the_stages_used_as_tables_are_read(archive, monkeypatch):
    read, load = set(), Journal.load
    monkeypatch.setattr(Journal, "load", lambda self, *span: read.add(self) or load(self, *span))
    assert len(archive.sql("with s as (select shop from SALES) select * from s -- from shop")) == 3
    assert read == {archive.history().journal("sales")}


@pytest.mark.parametrize("name", ["order", "two words", 'say "hi"', "a.csv", "größe", "tables"])
def test_any_stage_name_can_be_quoted(tmp_path, name):
    archive = written(tmp_path, [Sale("a", 1, Decimal(1))], stage=name)
    assert archive.sql('select shop from "{}"'.format(name.replace('"', '""')))["shop"].tolist() == ["a"]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("select * from sale", 'no stage sale. In SQL its stages are "sales", "shop"'),
        ("select cost from sales", '"sales" has seq, shop, units, price'),
        ("selec 1", "syntax error"),
        ("-- x", "only reads"),
        (" ", "takes a query"),
    ],
)
def test_a_bad_query_says_what_there_is(archive, query, message):
    with pytest.raises(nf.ArchiveError, match=message):
        archive.sql(query)


def test_extensions_and_files_are_off(archive, tmp_path):
    for setting in ("autoinstall_known_extensions", "autoload_known_extensions"):
        assert archive.sql("select current_setting(?) as value", [setting])["value"].tolist() == [False]
    with pytest.raises(nf.ArchiveError, match="disabled"):
        archive.sql(f"copy sales to '{tmp_path / 'sales.csv'}'")
