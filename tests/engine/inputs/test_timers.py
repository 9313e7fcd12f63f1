"""nf.within: timers fire only while playing, and replay from the journal. The clock is the test's."""

import threading

import pytest
from counting import PATIENCE_S, counting_flow, numbers, values

import notebookflow as nf
from notebookflow.engine.inputs import timers


class Clock:
    now = 0

    def let_fire(self, run):
        """Pass the next boundary, with the stream quiet, and wait for the firing."""
        fired = threading.Event()

        class Watch(nf.Observer):
            def on_step(self, step):
                if step.fired:
                    fired.set()

        with run.observed(Watch()):
            self.now += 10_000
            assert fired.wait(PATIENCE_S)
        run.wait_idle(PATIENCE_S)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timers, "now_microseconds", lambda: clock.now)
    return clock


def send(run, *rows):
    run.send("numbers", *rows)
    run.wait_idle(PATIENCE_S)


def test_a_quiet_stream_still_emits_and_a_replay_and_a_resume_agree(clock):
    delivered = []
    flow = counting_flow(nf.inbox(), delivered, emit=nf.within("10ms"))
    with flow.start().play() as run:
        send(run, *numbers(3))
        assert delivered == []
        clock.let_fire(run)
        send(run, {"value": 10})
    assert delivered == [6]
    run = flow.resume().play()
    run.wait_idle(PATIENCE_S)
    clock.let_fire(run)
    send(run, {"value": 1})
    archive = run.finish()
    assert delivered == values(archive, "total") == [6, 26, 28]
    assert archive.frame("total", envelope=True)["_origin"].tolist() == [3, 5, 7]
    assert archive.trace("total", 0, to="numbers")["value"].tolist() == [0, 1, 2]
    assert flow.verify(archive).matches
    assert values(counting_flow(nf.inbox(), emit=nf.on_eof).replay(archive).finish(), "total") == [28]


def test_stepping_fires_no_timer(clock):
    with counting_flow(numbers(3), emit=nf.within("10ms")).start() as run:
        run.step()
        clock.now += 1_000_000
        assert run.step()["total"] == []
        assert values(run.finish(), "total") == [6]


def test_a_timer_fires_once_for_what_changed(clock):
    with counting_flow(nf.inbox(), emit=nf.within("10ms")).start().play() as run:
        send(run, {"value": 1})
        clock.let_fire(run)
        assert run.runner.timers.seconds_left() is None
