"""Nothing vanishes: a failure stops the run at its origin, or is journaled."""

from collections.abc import Iterator
from dataclasses import dataclass

import pytest
from counting import PATIENCE_S, Number, Total, collector, counting_flow, numbers, raise_at, totals, values

import notebookflow as nf


@pytest.mark.parametrize("options", [{}, {"max_batch": 64}, {"max_batch": 699}], ids=str)
def test_a_handler_that_raises_at_event_700_is_fixed_and_resumed(options):
    delivered = []
    flow = counting_flow(numbers(1000), delivered, raise_at(699), **options)
    with pytest.raises(nf.HandlerError, match="doubled") as caught:
        flow.run()
    error = caught.value
    assert (error.stage, error.event, error.origin) == ("doubled", Number(value=699), 699)
    assert isinstance(error.__cause__, ValueError)
    assert "before_doubling(number.value)" in error.traceback
    assert delivered == totals(699)

    @nf.transform
    def doubled(number: Number) -> Number:
        return Number(value=number.value * 2)

    with pytest.warns(nf.FlowWarning, match="doubled"):
        archive = flow.replace(doubled).resume().finish()
    assert delivered == values(archive, "total") == totals(1000)
    assert archive.manifest["resume"]["changed_handlers"] == ["doubled"]


def test_the_failing_origin_is_committed_on_no_branch():
    early = []

    @nf.transform
    def picky(number: Number) -> Number:
        raise_at(3)(number.value)
        return number

    run = nf.Flow("f", nf.source("numbers", Number, numbers(9)) >> [collector(early), picky]).start()
    with pytest.raises(nf.HandlerError):
        run.finish()
    assert (run.status, run.archive.status) == ("failed", "failed")
    assert early == values(run.archive, "out") == values(run.archive, "picky") == [0, 1, 2]


def test_the_error_shows_the_event_as_it_arrived():
    @nf.transform
    def spoil(number: Number) -> Number:
        number.value = -1
        raise ValueError

    with pytest.raises(nf.HandlerError) as caught:
        nf.Flow("f", nf.source("numbers", Number, numbers(1, 7)) >> spoil).run()
    assert caught.value.event == Number(value=7)


def test_a_recorded_failure_leaves_state_as_it_was():
    @nf.stateful(initial=Total(), on_error="record")
    def total(state: Total, number: Number) -> None:
        state.value += number.value
        raise_at(3)(number.value)

    archive = nf.Flow("f", nf.source("numbers", Number, numbers(5)) >> total).run()
    assert values(archive, "total") == [0 + 1 + 2 + 4]
    assert archive.errors()[["stage", "error", "message"]].values.tolist() == [["total", "ValueError", "cannot take 3"]]


def test_a_failure_in_the_background_reaches_wait_idle():
    run = counting_flow(numbers(5), before_doubling=raise_at(2)).start()
    run.play()
    with pytest.raises(nf.HandlerError, match="doubled"):
        run.wait_idle(timeout=PATIENCE_S)
    assert run.status == "failed"


def test_a_failure_at_the_end_of_input_is_resumed():
    def flow(check):
        def report(state: Total) -> Total:
            check(state.value)
            return state

        @nf.stateful(initial=Total(), output=report)
        def total(state: Total, number: Number) -> None:
            state.value += number.value

        return nf.Flow("f", nf.source("numbers", Number, numbers(4)) >> total)

    with pytest.raises(nf.HandlerError, match="total"):
        flow(raise_at(6)).run()
    assert values(flow(raise_at(None)).resume().finish(), "total") == [6]


def test_a_feed_that_raises_has_not_ended():
    def feed_with(check):
        def generate():
            for row in numbers(6):
                check(row["value"])
                yield row

        return generate

    run = counting_flow(feed_with(raise_at(4, OSError)), emit=nf.on_eof, on_error="record").start()
    with pytest.raises(nf.FlowError, match="numbers"):
        run.finish()
    assert run.status == "failed"
    assert (values(run.archive, "doubled"), values(run.archive, "total")) == ([0, 2, 4, 6], [])
    resumed = counting_flow(feed_with(raise_at(None)), emit=nf.on_eof).resume(run.archive).finish()
    assert values(resumed, "total") == [30]


def failing_sink_flow(delivered, bad, **options):
    @nf.sink
    def out(number: Number) -> None:
        raise_at(bad)(number.value)
        delivered.append(number.value)

    return nf.Flow("f", nf.source("numbers", Number, numbers(6)) >> out, **options)


def test_a_failed_delivery_is_the_first_to_be_made_on_resume():
    delivered = []
    with pytest.raises(nf.HandlerError) as caught:
        failing_sink_flow(delivered, 3).run()
    assert (caught.value.stage, caught.value.event, delivered) == ("out", Number(value=3), [0, 1, 2])
    failing_sink_flow(delivered, None).resume().finish()
    assert delivered == list(range(6))


def test_a_failed_delivery_can_be_recorded():
    delivered = []
    archive = failing_sink_flow(delivered, 3, on_error="record").run()
    assert delivered == [0, 1, 2, 4, 5]
    assert archive.errors()["stage"].tolist() == ["out"]


@dataclass
class Unchecked:
    value: int


@pytest.mark.parametrize("result", [Unchecked(1.5), Total(), {"value": 1}, None, [Unchecked(1)]], ids=repr)
def test_a_result_that_breaks_the_annotation_is_the_stages_failure(result):
    @nf.transform
    def liar(number: Number) -> Unchecked:
        return result if number.value == 2 else Unchecked(number.value)

    run = nf.Flow("f", nf.source("numbers", Number, numbers(4)) >> liar).start()
    with pytest.raises(nf.HandlerError, match="liar") as caught:
        run.finish()
    assert caught.value.event == Number(value=2)
    assert values(run.archive, "liar") == [0, 1]


def test_a_failed_input_emits_nothing_even_if_it_had_yielded():
    @nf.transform(on_error="record")
    def twice(number: Number) -> Iterator[Unchecked]:
        yield Unchecked(number.value)
        raise_at(1)(number.value)
        yield Unchecked("two" if number.value == 2 else number.value)

    archive = nf.Flow("f", nf.source("numbers", Number, numbers(4)) >> twice).run()
    assert values(archive, "twice") == [0, 0, 3, 3]
    assert len(archive.errors()) == 2


def test_stop_iteration_from_a_handler_is_a_failure_and_not_an_end():
    with pytest.raises(nf.HandlerError, match="doubled"):
        counting_flow(numbers(5), before_doubling=raise_at(2, StopIteration)).run()


def test_endless_feedback_fails_at_max_rounds():
    @nf.transform
    def ping(number: Number) -> Number:
        return number

    @nf.transform
    def pong(number: Number) -> Number | None:
        return number if number.value == 2 else None

    run = nf.Flow("f", nf.source("numbers", Number, numbers(4)) >> ping >> pong, ping << pong, max_rounds=5).start()
    with pytest.raises(nf.FlowError, match="max_rounds"):
        run.finish()
    assert values(run.archive, "ping") == [0, 1]


@pytest.mark.parametrize("place", ["feed", "transform", "fold", "sink"])
def test_an_interrupt_leaves_a_resumable_run(place):
    delivered, interrupts = [], [place]

    def hazard(here, value):
        if value == 25 and here in interrupts:
            interrupts.clear()
            raise KeyboardInterrupt

    def generate():
        for row in numbers(40):
            hazard("feed", row["value"])
            yield row

    @nf.transform
    def same(number: Number) -> Number:
        hazard("transform", number.value)
        return number

    @nf.stateful(initial=Total())
    def total(state: Total, number: Number) -> None:
        state.value += number.value
        hazard("fold", number.value)

    @nf.sink
    def out(number: Number) -> None:
        hazard("sink", number.value)
        delivered.append(number.value)

    flow = nf.Flow("f", nf.source("numbers", Number, generate) >> same >> [total, out], max_batch=10, on_error="record")
    with pytest.raises(KeyboardInterrupt):
        flow.run()
    archive = flow.resume().finish()
    assert delivered == list(range(40))
    assert values(archive, "total") == [sum(range(40))]
    assert archive.errors().empty
