import datetime as dt
import math
import random
from dataclasses import dataclass, make_dataclass
from decimal import Decimal
from enum import Enum
from functools import reduce
from operator import add
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel

import notebookflow as nf
from notebookflow.events.columns import Record


class Sale(BaseModel):
    shop: str | None
    till: int
    units: int | None
    price: float | None
    cost: Decimal | None
    note: str | None
    at: dt.datetime
    took: dt.timedelta | None = None


def sales(count, wide=False):
    rng = random.Random(count)

    def maybe(value):
        return None if rng.random() < 0.3 else value

    start = dt.datetime(2024, 3, 1, tzinfo=dt.UTC)
    return [
        Sale(
            shop=rng.choice(["a", "a", "a", "b", "c", None]),
            till=rng.choice([1, 2, 2**70 if wide else 3]),
            units=maybe(rng.choice([2**62, -(2**63), 2**80, 7]) if wide else rng.randint(-5, 5)),
            price=maybe(rng.random() * 10 ** rng.randint(-8, 8)),
            cost=maybe(Decimal(rng.randint(-999, 999)).scaleb(-rng.randint(0, 3))),
            note=maybe(rng.choice(["x", "é", "Z", ""])),
            at=(start + dt.timedelta(minutes=rng.randint(0, 200))).astimezone(ZoneInfo(rng.choice(["UTC", "CET"]))),
            took=maybe(dt.timedelta(seconds=rng.randint(0, 9))),
        )
        for _ in range(count)
    ]


PLAIN = {
    "count": len,
    "sum": lambda values: reduce(add, values),
    "mean": lambda values: reduce(add, values) / len(values),
    "min": min,
    "max": max,
    "first": lambda values: values[0],
    "last": lambda values: values[-1],
}
PAIRS = [(field, function) for field in ("units", "price", "cost", "took") for function in PLAIN]
PAIRS += [(field, function) for field in ("note", "at") for function in PLAIN if function not in ("sum", "mean")]
COLUMNS = {f"{field}_{function}": (field, function) for field, function in PAIRS}


def by_hand(stage, keys, **options):
    """The same aggregate, as a stateful stage that keeps every event."""

    def row(events, window=None):
        values = {name: getattr(events[0], name) for name in keys}
        values |= {"window_start": window.start, "window_end": window.end} if window else {}
        for name, (field, function) in COLUMNS.items():
            present = [getattr(each, field) for each in events if getattr(each, field) is not None]
            values[name] = PLAIN[function](present) if present or function == "count" else None
        return stage.emits.model_construct(**values)

    def keep(events: list, sale: Sale) -> None:
        events.append(sale)

    output = (lambda key, *rest: row(*rest)) if keys else row
    return nf.stateful(name=stage.name, initial=[], key=keys or None, output=output, emits=stage.emits, **options)(keep)


def stepped(tmp_path, events, stage, size, **options):
    with nf.Flow("f", nf.source("in", type(events[0]), events) >> stage, journals=tmp_path, **options).start() as run:
        rows = [row for _ in range(len(events) // size + 2) for row in run.step(size)[stage.name]]
        return rows, run.finish()


def story(tmp_path, events, stage, size):
    rows, archive = stepped(tmp_path, events, stage, size)
    lineage = archive.frame(stage.name, envelope=True)[["_origin", "_parent"]].to_dict("list")
    return list(map(repr, rows)), repr(lineage), archive.trace(stage.name, len(rows) - 1)["seq"].tolist()


@pytest.mark.parametrize("emit", [nf.on_eof, nf.always, nf.every(7), lambda state, sale: sale.till == 2])
@pytest.mark.parametrize(("keys", "wide"), [([], False), (["shop"], False), (["shop", "till"], True)])
def test_equals_a_fold_written_by_hand_however_it_is_batched(tmp_path, emit, keys, wide):
    events = sales(40, wide)
    stage = nf.aggregate("totals", Sale, key=keys or None, emit=emit, **COLUMNS)
    expected = story(tmp_path, events, by_hand(stage, keys, emit=emit), 100)
    for size in (3, 100):
        assert story(tmp_path, events, stage, size) == expected


@pytest.mark.parametrize(
    "window", [nf.tumbling("1h", "at"), nf.sliding("1h", "30min", "at"), nf.session("20min", "at")]
)
def test_windows_add_their_bounds(tmp_path, window):
    stage, events = nf.aggregate("totals", Sale, key="shop", window=window, **COLUMNS), sales(25)
    assert list(stage.emits.model_fields)[:3] == ["shop", "window_start", "window_end"]
    assert story(tmp_path, events, stage, 9) == story(tmp_path, events, by_hand(stage, ["shop"], window=window), 100)


@dataclass
class Reading:
    key: float
    value: float


def test_nan_is_skipped_as_a_value_and_is_one_key(tmp_path):
    events = [Reading(float("nan"), 1.0), Reading(1.0, math.nan), Reading(float("nan"), math.nan)] * 2
    stage = nf.aggregate("t", Reading, key="key", n=("value", "count"), low=("value", "min"), s=("value", "sum"))
    for size in (1, 9):
        rows = stepped(tmp_path, events, stage, size)[0]
        assert list(map(repr, rows)) == ["T(key=nan, n=2, low=1.0, s=2.0)", "T(key=1.0, n=0, low=nan, s=nan)"]


def test_no_input_and_no_key_gives_one_row(tmp_path):
    stage = nf.aggregate("t", Reading, n=("value", "count"), low=("value", "min"), mean=("value", "mean"))
    frame = nf.Flow("f", nf.source("in", Reading, []) >> stage, journals=tmp_path).run().frame("t")
    assert frame["n"].tolist() == [0]
    assert frame[["low", "mean"]].isna().all(axis=None)


def test_a_failing_input_leaves_no_trace(tmp_path):
    def inverse(reading: Reading) -> float:
        return 1 / reading.key

    def is_due(state, reading):
        return 1 / reading.value > 0

    events = [Reading(1.0, 1.0), Reading(0.0, 5.0), Reading(2.0, 0.0), Reading(1.0, 0.0), Reading(1.0, 2.0)]
    stage = nf.aggregate("t", Reading, key=inverse, emit=is_due, n=("value", "count"), low=("value", "min"))
    rows, archive = stepped(tmp_path, events, stage, 9, on_error="record")
    assert list(map(repr, rows)) == ["T(key=1.0, n=1, low=1.0)", "T(key=1.0, n=2, low=1.0)"]
    assert len(archive.errors()) == 3
    with pytest.raises(nf.HandlerError) as caught:
        stepped(tmp_path, events, stage, 9)
    assert caught.value.event == events[1]


def test_naive_and_aware_datetimes_are_not_compared(tmp_path):
    events = sales(3)
    events[1].at = dt.datetime(2000, 1, 1)
    rows, archive = stepped(tmp_path, events, nf.aggregate("t", Sale, start=("at", "min")), 9, on_error="record")
    assert rows[0].start == min(events[0].at, events[2].at)
    assert len(archive.errors()) == 1


def test_an_input_that_fails_in_one_window_is_in_none(tmp_path):
    window = nf.sliding("2s", "1s", time="key")
    stage = nf.aggregate("t", Reading, window=window, emit=lambda row, _: 1 / row.total < 0, total=("value", "sum"))
    events = [Reading(0.5, 1.0), Reading(1.5, -1.0), Reading(1.5, 4.0)]
    rows, archive = stepped(tmp_path, events, stage, 9, on_error="record")
    assert [row.total for row in rows] == [1.0, 5.0, 4.0]
    assert len(archive.errors()) == 1


def test_state_and_resume(tmp_path):
    stage = nf.aggregate("t", Reading, key="key", total=("value", "sum"))
    flow = nf.Flow("f", nf.source("in", Reading, [Reading(n % 2, n) for n in range(6)]) >> stage, journals=tmp_path)
    with flow.start() as run:
        run.step(4)
        assert run.state("t") == {0: stage.emits(key=0, total=2), 1: stage.emits(key=1, total=4)}
    assert flow.resume().finish().frame("t")["total"].tolist() == [6, 9]


def test_no_input_becomes_an_object(tmp_path, monkeypatch):
    decoded, decode = [], Record.decode
    monkeypatch.setattr(Record, "decode", lambda self, array: decoded.append(len(array)) or decode(self, array))
    shops = nf.source("shops", make_dataclass("Shop", [("shop", str), ("city", str)]), [{"shop": "a", "city": "x"}])
    located = nf.merge("located", Sale, catalog=shops, on="shop", how="left")
    totals = nf.aggregate("totals", located.emits, key="city", emit=nf.always, **COLUMNS)
    archive = nf.Flow("f", nf.source("in", Sale, sales(200)) >> located >> totals, journals=tmp_path).run()
    assert sum(decoded) == 1
    assert len(archive.frame("totals")) == 200


def test_running_the_cell_with_the_classes_again_changes_nothing(tmp_path):
    cell = "class Side(Enum):\n    BUY = 'buy'\nclass Order(BaseModel):\n    side: Side\n"
    names = {"Enum": Enum, "BaseModel": BaseModel, "__name__": "cells"}
    exec(cell + "def never(state, order): return False", names)
    stage = nf.aggregate("t", names["Order"], key="side", emit=names["never"], n=("side", "count"))
    flow = nf.Flow("f", nf.source("in", names["Order"], [{"side": "buy"}]) >> stage, journals=tmp_path)
    exec(cell, names)
    with flow.start() as run:
        run.step()
        assert run.state("t")[names["Side"].BUY].n == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no columns"),
        ({"n": "units"}, "takes a field and a function"),
        ({"n": ("units", "median")}, "is one of 'count'"),
        ({"n": ("unit", "sum")}, "no such field"),
        ({"n": ("note", "sum")}, "cannot take the sum of 'note'"),
        ({"key": "shop", "shop": ("units", "sum")}, "two columns named 'shop'"),
        ({"key": "shops", "n": ("units", "sum")}, "keyed by 'shops'"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(nf.WiringError, match=message):
        nf.aggregate("t", Sale, **options)
