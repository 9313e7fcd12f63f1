import datetime as dt
from decimal import Decimal
from fractions import Fraction
from math import nan
from typing import Any
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, create_model
from written import written

from notebookflow.archive.diffs import sides
from notebookflow.archive.reading import reader
from notebookflow.archive.reading.reader import StageReader
from notebookflow.events.codec import Codec

NOON = dt.datetime(2026, 1, 1, 12, tzinfo=dt.UTC)


class Left(BaseModel):
    x: float = 0.0


class Right(BaseModel):
    x: float = 0.0


def differences(tmp_path, annotation, before, after, **options):
    model = create_model("Holder", value=(annotation, ...))
    old, new = (written(tmp_path, [model(value=value)]) for value in (before, after))
    return len(old.diff(new, **options).frame())


@pytest.mark.parametrize(
    ("annotation", "before", "after", "count"),
    [
        (Decimal, Decimal("1.10"), Decimal("1.1"), 1),
        (float, nan, -nan, 0),
        (float, 0.0, -0.0, 1),
        (float | None, nan, None, 1),
        (int, 2**70, 2**70 + 1, 1),
        (Any, 1, True, 1),
        (Any, [1], [1.0], 1),
        (dict[str, int], {"a": 1, "b": 2}, {"b": 2, "a": 1}, 0),
        (dt.datetime, NOON, NOON.astimezone(ZoneInfo("Asia/Tokyo")), 1),
        (Left | Right, Left(), Right(), 1),
        (Left, Left(), Left(x=0.0), 0),
    ],
)
def test_what_counts_as_a_difference(tmp_path, annotation, before, after, count):
    assert differences(tmp_path, annotation, before, after) == count


def test_the_same_stored_text_is_another_value_in_another_class(tmp_path):
    old, new = (written(tmp_path, [create_model("Holder", x=(kind, ...))(x=kind(1))]) for kind in (Decimal, Fraction))
    assert old.diff(new).frame().values.tolist() == [["rows", 0, "x", Decimal(1), Fraction(1)]]


@pytest.mark.parametrize(
    ("annotation", "pair", "rtol"),
    [(float, [0.3, 0.1 + 0.2], 1e-9), (dict[str, int], [{"a": 1, "b": 2}, {"b": 2, "a": 1}], 0)],
)
@pytest.mark.parametrize("key", [None, "key"])
def test_rows_that_are_the_same_in_order_are_not_shifted_to_match_as_stored(tmp_path, annotation, pair, rtol, key):
    model = create_model("Holder", key=(int, 0), value=(annotation, ...))
    old, new = (written(tmp_path, [model(value=value) for value in each * 5]) for each in (pair, pair[::-1]))
    assert old.diff(new, rtol=rtol, **({"key": key} if key else {})).matches


def test_rtol_reaches_nested_floats(tmp_path):
    counts = [differences(tmp_path, list[Left], [Left(x=1)], [Left(x=1.001)], rtol=rtol) for rtol in (0, 1e-4, 1e-2)]
    assert counts == [1, 1, 0]


@pytest.mark.parametrize("several_types", [False, True])
def test_equal_journals_are_compared_without_building_events(tmp_path, monkeypatch, several_types):
    model = create_model("Holder", x=(float | None, None), items=(list[Left], ...))
    events = [model(x=x, items=[Left(x=nan)] * count) for count in range(9) for x in (nan, None, count)]
    events += [Right(x=nan)] * several_types
    old, new = written(tmp_path, events, block=4), written(tmp_path, events, block=7)
    events[17] = model(items=[])
    changed = written(tmp_path, events, block=7)
    assert set(old.diff(changed).frame()["seq"]) == {17}
    monkeypatch.setattr(Codec, "decode", None)
    assert old.diff(new).matches


@pytest.mark.parametrize("shift", [0, 1])
def test_a_change_inside_a_list_is_found_in_its_row_across_batches(tmp_path, monkeypatch, shift):
    monkeypatch.setattr(StageReader, "batch_rows", 8)
    monkeypatch.setattr(reader, "BATCH_ROWS_MIN", 8)
    model = create_model("Holder", key=(int, ...), items=(list[Left] | None, ...))
    events = [model(key=key, items=[Left(x=nan)] * (key % 4) if key % 5 else None) for key in range(50)]
    changes = {3: [Left(x=nan), Left(x=1), Left(x=nan)], 8: None, 21: [], 45: []}
    changed = [model(key=key, items=changes.get(key, event.items)) for key, event in enumerate(events)]
    old, new = written(tmp_path, events, block=6), written(tmp_path, changed[shift:], block=11)
    expected = [(0, "(event)")] * shift + [(key, "items") for key in changes]
    assert [(each.seq, each.field) for each in old.diff(new).differences] == expected
    backwards = written(tmp_path, changed[shift:][::-1], block=11)
    assert [(each.seq, each.field) for each in old.diff(backwards, key="key").differences] == expected


def test_a_collision_of_hashes_hides_no_difference(tmp_path, monkeypatch):
    monkeypatch.setattr(sides, "hash", lambda text: 0, raising=False)
    old, new = (written(tmp_path, [Left(x=x) for x in values]) for values in ([1, 2, 3], [1, 5, 3]))
    assert old.diff(new).frame().values.tolist() == [["rows", 1, "x", 2.0, 5.0]]
