"""What each control does in each status."""

import threading
from contextlib import suppress

import pytest
from counting import PATIENCE_S, Number, Total, counting_flow, numbers, raise_at, totals, values

import notebookflow as nf

REFUSED = nf.FlowError
CONTROLS = ("step", "play", "pause", "send", "finish", "stop")
AFTER = {
    "paused": ("paused", "playing", "paused", "paused", "completed", "cancelled"),
    "playing": ("paused", "playing", "paused", "playing", "completed", "cancelled"),
    "completed": ("completed", "completed", "completed", REFUSED, "completed", "completed"),
    "cancelled": (REFUSED, REFUSED, "cancelled", REFUSED, REFUSED, "cancelled"),
    "failed": (REFUSED, REFUSED, "failed", REFUSED, REFUSED, "failed"),
}


def run_that_is(status):
    run = counting_flow(nf.inbox(), before_doubling=raise_at(13)).start()
    run.send("numbers", {"value": 13 if status == "failed" else 1})
    with suppress(nf.HandlerError):
        run.step()
    {"playing": run.play, "completed": run.finish, "cancelled": run.stop}.get(status, lambda: None)()
    assert run.status == status
    return run


@pytest.mark.parametrize("control", CONTROLS)
@pytest.mark.parametrize("status", AFTER)
def test_every_control_in_every_status(status, control):
    expected = AFTER[status][CONTROLS.index(control)]
    arguments = ("numbers", {"value": 2}) if control == "send" else ()
    with run_that_is(status) as run:
        if expected is REFUSED:
            with pytest.raises(REFUSED):
                getattr(run, control)(*arguments)
        else:
            getattr(run, control)(*arguments)
        assert run.status == (status if expected is REFUSED else expected)


def test_a_step_takes_n_source_events_through_the_whole_flow():
    delivered = []
    with counting_flow(numbers(9), delivered).start() as run:
        assert delivered == []
        step = run.step(3)
        assert step["doubled"] == [Number(value=value) for value in (0, 2, 4)]
        assert delivered == values(run.archive, "out") == totals(3)
        assert run.state("total") == Total(value=6)
        assert all(text in repr(step) for text in ("doubled", "total", "6"))
    assert (run.status, run.archive.status) == ("cancelled", "cancelled")


def test_a_run_whose_sources_have_ended_completes_by_itself():
    run = counting_flow(numbers(2), emit=nf.on_eof).start()
    step = run.step(10)
    assert (step["total"], step.done, run.status) == ([Total(value=2)], True, "completed")
    assert (run.step()["total"], run.step().done) == ([], True)


def test_a_step_does_not_wait_for_input():
    with counting_flow(nf.inbox()).start() as run:
        step = run.step()
        assert (step["numbers"], step.done) == ([], False)


def test_until_stops_at_the_matching_step():
    with counting_flow(numbers(50), emit=nf.every(4)).start() as run:
        assert run.until("total")["numbers"] == [Number(value=3)]
        assert run.until("total", lambda total: total.value > 100)["total"] == [Total(value=132)]
        assert len(run.archive.frame("numbers")) == 12


def test_stopping_flushes_nothing():
    run = counting_flow(numbers(5), emit=nf.on_eof).start()
    run.step(3)
    assert values(run.stop(), "total") == []


def test_a_paused_run_takes_nothing_until_it_plays_again():
    delivered = []
    with counting_flow(nf.inbox(), delivered).start() as run:
        run.play()
        run.send("numbers", *numbers(2))
        run.wait_idle(timeout=PATIENCE_S)
        run.pause()
        run.send("numbers", *numbers(2, 2))
        assert run.step()["numbers"] == [Number(value=2)]
        run.play()
        run.wait_idle(timeout=PATIENCE_S)
        assert delivered == totals(4)


def test_readers_see_only_commits_and_wait_idle_times_out_while_a_handler_is_busy():
    entered, release = threading.Event(), threading.Event()

    def block(value):
        if value == 3:
            entered.set()
            release.wait(PATIENCE_S)

    with counting_flow(numbers(6), before_doubling=block, max_batch=2).start() as run:
        try:
            run.play()
            assert entered.wait(PATIENCE_S)
            with pytest.raises(TimeoutError):
                run.wait_idle(timeout=0.01)
            reader = nf.Archive(run.archive.path)
            assert reader.status == "running"
            (committed,) = {len(reader.frame(stage)) for stage in ("numbers", "doubled", "total")}
            assert 0 < committed <= 3
        finally:
            release.set()
        run.wait_idle(timeout=PATIENCE_S)
        assert values(reader, "total") == totals(6)


def test_a_sink_may_send_to_its_own_run():
    @nf.sink
    def again(number: Number) -> None:
        if number.value < 3:
            run.send("numbers", {"value": number.value + 1})

    with nf.Flow("f", nf.source("numbers", Number, nf.inbox()) >> again).start() as run:
        run.play()
        run.send("numbers", {"value": 0})
        run.wait_idle(timeout=PATIENCE_S)
        assert values(run.archive, "again") == [0, 1, 2, 3]


def test_a_sink_is_called_only_once_its_event_is_committed():
    committed = []

    @nf.sink
    def out(number: Number) -> None:
        committed.append(number.value in values(nf.Archive(run.archive.path), "numbers"))

    run = nf.Flow("f", nf.source("numbers", Number, numbers(3)) >> out, max_batch=2).start()
    run.finish()
    assert committed == [True] * 3


def test_a_misspelt_stage_is_named_beside_the_real_ones():
    with counting_flow(numbers(3)).start() as run:
        for look_up in (run.state, run.until, run.step().__getitem__):
            with pytest.raises((nf.FlowError, KeyError), match=r"totl.*total"):
                look_up("totl")
