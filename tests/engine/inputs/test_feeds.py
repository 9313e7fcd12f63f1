"""Every kind of feed gives the same events, and none fails silently."""

import asyncio
import itertools
import threading

import numpy as np
import pandas as pd
import pytest
from counting import PATIENCE_S, Number, collector, counting_flow, numbers, totals, values
from pydantic import BaseModel

import notebookflow as nf


def generate():
    yield from numbers(5)


async def generate_async():
    for row in numbers(5):
        await asyncio.sleep(0)
        yield row


FEEDS = {
    "dicts": numbers(5),
    "events": tuple(Number(value=value) for value in range(5)),
    "mixed": [Number(value=0), *numbers(4, 1)],
    "frame": pd.DataFrame(numbers(5), index=list("edcba")),
    "generator": generate,
    "async generator": generate_async,
}


@pytest.mark.parametrize("kind", FEEDS)
def test_a_feed_can_be_run_twice_and_resumed(kind):
    flow = counting_flow(FEEDS[kind])
    assert values(flow.run(), "total") == totals(5)
    with flow.start() as run:
        run.step(2)
    assert values(flow.resume(run.archive).finish(), "total") == totals(5)


@pytest.mark.parametrize("kind", ["dicts", "async generator"])
def test_everything_works_under_a_running_event_loop(kind):
    async def cell():
        flow = counting_flow(FEEDS[kind])
        assert flow.verify(flow.run()).matches
        with flow.start() as run:
            run.step()
        resumed = flow.resume(run.archive)
        resumed.play()
        resumed.wait_idle(timeout=PATIENCE_S)
        return resumed.finish()

    assert values(asyncio.run(cell()), "total") == totals(5)


@pytest.mark.parametrize("one_shot", [generate, lambda: iter(numbers(5)), lambda: map(dict, numbers(5))])
def test_a_one_shot_iterator_refuses_a_second_run(one_shot):
    feed = one_shot()
    flow = counting_flow(feed)
    archive = flow.run()
    assert values(archive, "total") == totals(5)
    assert flow.verify(archive).matches
    with pytest.raises(nf.FlowError, match="numbers"):
        flow.run()


def test_a_spent_generator_is_refused_by_a_new_flow_too():
    feed = generate()
    counting_flow(feed).run()
    with pytest.raises(nf.FlowError, match="numbers"):
        counting_flow(feed).run()


def test_an_endless_generator_can_be_stepped():
    with counting_flow(lambda: ({"value": value} for value in itertools.count())).start() as run:
        assert [event.value for event in run.step(3)["total"]] == totals(3)


def test_an_invalid_row_names_source_row_and_field_and_keeps_the_rows_before_it():
    run = counting_flow([*numbers(12), {"value": "many"}, {"value": 1}]).start()
    with pytest.raises(nf.InvalidInput, match=r"'numbers'.*\b12\b.*'value'|\b12\b.*'numbers'.*'value'"):
        run.finish()
    assert values(run.archive, "total") == totals(12)
    assert values(counting_flow(numbers(14)).resume(run.archive).finish(), "total") == totals(14)


def test_invalid_rows_can_be_recorded_and_resumed_past():
    flow = counting_flow([{"value": 0}, {"value": "many"}, {}, *numbers(3, 1)], on_error="record")
    with flow.start() as run:
        run.step(2)
    archive = flow.resume(run.archive).finish()
    assert values(archive, "total") == totals(4)
    assert archive.errors()["stage"].tolist() == ["numbers", "numbers"]


class Sparse(BaseModel):
    value: int
    big: int | None
    note: str | None


def test_a_frame_gives_exact_python_values():
    seen = []

    @nf.sink
    def out(row: Sparse) -> None:
        seen.append(repr((row.value, row.big, row.note)))

    frame = pd.DataFrame({"value": np.int32([1, 2]), "big": pd.array([2**60 + 1, None], "Int64"), "note": ["NA", None]})
    nf.Flow("f", nf.source("rows", Sparse, frame) >> out).run()
    assert seen == [repr((1, 2**60 + 1, "NA")), repr((2, None, None))]


def test_a_missing_value_in_a_frame_names_row_and_column():
    with pytest.raises(nf.InvalidInput, match=r"\b2\b.*'value'"):
        counting_flow(pd.DataFrame({"value": [0, 1, None]})).run()


@pytest.mark.parametrize("is_async", [False, True])
def test_a_live_generator_continues_from_its_last_journaled_event(is_async):
    lasts, delivered, arrived, over = [], [], threading.Semaphore(0), threading.Event()

    def three_more(last):
        lasts.append(last)
        return numbers(3, 0 if last is None else last.value + 1)

    def ticks(last):
        yield from three_more(last)
        over.wait(PATIENCE_S)

    async def async_ticks(last):
        for row in three_more(last):
            yield row
        await asyncio.Event().wait()

    @nf.sink
    def announce(number: Number) -> None:
        arrived.release()

    source = nf.source("ticks", Number, async_ticks if is_async else ticks, live=True)
    flow = nf.Flow("f", source >> [collector(delivered), announce])
    try:
        for begin in (flow.start, flow.resume):
            with begin() as run:  # Stopping does not wait for a feed that has gone quiet.
                run.play()
                assert all(arrived.acquire(timeout=PATIENCE_S) for _ in range(3))
            assert run.status == "cancelled"
    finally:
        over.set()
    assert lasts == [None, Number(value=2)]
    assert delivered == values(run.archive, "ticks") == list(range(6))
    assert flow.verify(run.archive).matches
    assert len(lasts) == 2
