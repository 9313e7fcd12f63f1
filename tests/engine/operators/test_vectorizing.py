import datetime as dt
from decimal import Decimal
from typing import Annotated
from zoneinfo import ZoneInfo

import pandas as pd
import pytest
from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt

import notebookflow as nf
from notebookflow.events.records import RecordClass
from notebookflow.events.validation import Validator

BATCHES = [1, 7, None]


class Number(BaseModel):
    value: int


class Natural(BaseModel):
    value: NonNegativeInt


class Mixed(BaseModel):
    count: int | None
    at: dt.datetime | None
    price: Decimal = Decimal("1.10")
    tags: list[str] = []


def numbers(values, name="numbers"):
    return nf.source(name, Number, pd.DataFrame({"value": values}))


def staged(function, emits=Number):
    @nf.vectorized(name="stage", emits=emits)
    def handler(frame: nf.Frame[Number]):
        return function(frame)

    return handler


def with_parents(archive):
    frame = archive.frame("stage", envelope=True)
    return list(zip(frame["value"], frame["_parent"], strict=True))


@pytest.mark.parametrize("max_batch", BATCHES)
def test_dropped_repeated_and_reordered_rows_keep_their_lineage(max_batch):
    stage = staged(lambda frame: pd.concat([frame, -frame])[lambda both: both.value % 3 != 0].iloc[::-1])
    flow = nf.Flow("f", numbers(range(40)) >> stage, max_batch=max_batch)
    archive = flow.run()
    assert with_parents(archive) == [(sign * n, n) for n in range(40) if n % 3 for sign in (-1, 1)]
    assert archive.dropped("stage")["reason"].tolist() == ["filtered"] * 14
    assert archive.trace("stage", 3, to="numbers")["value"].tolist() == [2]
    assert flow.verify(archive).matches


def test_it_steps_resumes_and_stays_callable():
    stage = staged(lambda frame: frame * 2)
    assert stage(pd.DataFrame({"value": [4]})).value.tolist() == [8]
    flow = nf.Flow("f", numbers([1, 2, 3]) >> stage)
    run = flow.start()
    assert run.step()["stage"] == [Number(value=2)]
    assert with_parents(flow.resume(run.stop()).finish()) == [(2, 0), (4, 1), (6, 2)]


@pytest.mark.parametrize("max_batch", BATCHES)
def test_several_edges_and_edits_in_place_reach_nobody_else(max_batch):
    @nf.vectorized
    def spoil(frame: nf.Frame[Number]) -> nf.Frame[Number]:
        frame.loc[:, "value"] += 100
        return frame

    source, stage = numbers(range(30)), staged(lambda frame: frame[frame.value % 2 == 0])
    archive = nf.Flow("f", source >> spoil >> stage, source >> stage, max_batch=max_batch).run()
    assert archive.frame("numbers").value.tolist() == list(range(30))
    assert with_parents(archive) == [(n + more, n) for n in range(0, 30, 2) for more in (100, 0)]


@pytest.mark.parametrize(
    "function",
    [
        lambda frame: frame.reset_index(drop=True),
        lambda frame: frame.reset_index(),
        lambda frame: frame.set_index(frame.value),
        lambda frame: frame.set_index(frame.value.astype(str)),
        lambda frame: frame.set_index("value", append=True, drop=False),
        lambda frame: frame.merge(pd.DataFrame({"value": [0, 1]})),
    ],
)
def test_a_lost_index_is_an_error(function):
    with pytest.raises(nf.HandlerError, match="lost the index"):
        nf.Flow("f", numbers([0, 1]) >> staged(function)).run()


def raising(frame):
    if (frame.value < 0).any():
        raise ArithmeticError("negative")
    return pd.concat([frame.abs(), frame])


@pytest.mark.parametrize("max_batch", BATCHES)
@pytest.mark.parametrize(
    ("function", "message"), [(raising, "negative"), (lambda frame: pd.concat([frame.abs(), frame]), "field 'value'")]
)
def test_a_failure_is_narrowed_to_its_row(function, message, max_batch):
    values = [-n if n in (30, 31, 44) else n for n in range(50)]
    flow = nf.Flow("f", numbers(values) >> staged(function, Natural), max_batch=max_batch)
    run = flow.start()
    with pytest.raises(nf.HandlerError, match=message) as caught:
        run.finish()
    assert caught.value.event == Number(value=-30)
    assert with_parents(run.archive) == [(n, n) for n in range(30) for _ in "ab"]
    archive = flow.resume(run.archive, on_error="record").finish()
    assert with_parents(archive) == [(n, n) for n in values if n >= 0 for _ in "ab"]
    assert (len(archive.errors()), len(archive.dropped())) == (3, 0)


def test_validators_and_aliases_of_the_output_hold():
    class Cents(BaseModel):
        value: Annotated[int, AfterValidator(lambda dollars: dollars * 100), Field(alias="Value")]

    assert with_parents(nf.Flow("f", numbers([1, 2]) >> staged(lambda frame: frame, Cents)).run()) == [
        (100, 0),
        (200, 1),
    ]


@pytest.mark.parametrize("max_batch", BATCHES)
def test_a_row_has_the_same_dtypes_in_any_batch(max_batch):
    zones = [ZoneInfo("Europe/Paris"), dt.UTC, dt.timezone(dt.timedelta(hours=-3)), ZoneInfo("UTC")]
    rows = [Mixed(count=None, at=None)]
    rows += [Mixed(count=2**60 + n, at=dt.datetime(2026, 1, 1, 9, tzinfo=zones[n % 4]), tags=["a"]) for n in range(9)]
    rows *= 3

    @nf.vectorized
    def stage(frame: nf.Frame[Mixed]) -> nf.Frame[Mixed]:
        assert frame["count"].dtype == "Int64"
        assert frame["at"].dt.tz_convert("UTC").dtype == "datetime64[us, UTC]"
        return frame[frame["at"].isna() | (frame["at"].dt.hour == 9)]

    run = nf.Flow("f", nf.source("rows", Mixed, rows) >> stage, max_batch=max_batch).start()
    assert repr(run.step(len(rows))["stage"]) == repr(rows)
    run.stop()


def test_a_columnar_flow_builds_no_events_and_takes_large_ticks(monkeypatch):
    sizes = []
    stage = staged(lambda frame: sizes.append(len(frame)) or frame)
    monkeypatch.setattr("notebookflow.engine.pacing.TICK_SECONDS_MAX", 1000)
    with monkeypatch.context() as patch:
        patch.delattr(RecordClass, "build")
        patch.delattr(Validator, "prefix")
        nf.Flow("f", numbers(range(300_000)) >> stage).run()
    assert max(sizes) == 2**17

    @nf.transform
    def same(number: Number) -> Number:
        return number

    sizes.clear()
    nf.Flow("f", numbers(range(20_000)) >> stage >> same).run()
    assert max(sizes) == 4096


def test_annotations_must_be_frames():
    @nf.vectorized
    def plain(frame: pd.DataFrame) -> pd.DataFrame:
        return frame

    with pytest.raises(nf.WiringError, match=r"nf.Frame\[In\]"):
        nf.Flow("f", numbers([1]) >> plain)


def test_a_sent_frame_is_copied_and_an_error_counts_rows_across_arguments():
    frame = pd.DataFrame({"value": [1, 2]})
    run = nf.Flow("f", nf.source("in", Natural, nf.inbox())).start()
    run.send("in", frame)
    frame.loc[1, "value"] = -1
    with pytest.raises(nf.InvalidInput, match="row 2: field 'value'"):
        run.send("in", {"value": 5}, frame)
    assert run.step(5)["in"] == [Natural(value=1), Natural(value=2)]
    run.stop()
