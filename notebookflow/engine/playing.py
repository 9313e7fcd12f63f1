"""A run in the background: one thread takes ticks for as long as the run is playing."""

from __future__ import annotations

import sys
import threading
import time

from notebookflow.engine.lifecycle import Signal, Status
from notebookflow.engine.pacing import GATHER_SECONDS, GATHERED_EVENTS
from notebookflow.engine.runner import Runner, log

ALL = sys.maxsize
SLOW_TICKS_PER_SECOND = 20


class Player:
    def __init__(self, runner: Runner, flow: str) -> None:
        self._runner, self._flow = runner, flow
        self._thread: threading.Thread | None = None
        self.rate: float | None = None

    def play(self, rate: float | None, keeping: object) -> None:
        """The thread holds `keeping`, since a run that nothing refers to is stopped."""
        runner, self.rate = self._runner, rate
        runner.signal(Signal.PLAY)
        with runner.changed:
            if self._thread is None and runner.is_open:
                self._thread = threading.Thread(target=self._run, args=[keeping], name="notebookflow-play", daemon=True)
                self._thread.start()

    def _run(self, kept: object) -> None:
        runner = self._runner
        try:
            while True:
                with runner.changed:
                    runner.changed.wait_for(
                        lambda: runner.status != Status.PLAYING or runner.has_work, runner.timers.seconds_left()
                    )
                    if runner.status != Status.PLAYING:
                        self._thread = None
                        return
                self._tick(self.rate)
        except Exception as error:
            log.error("Flow %r stopped: %s", self._flow, error)

    def _tick(self, rate: float | None) -> None:
        runner = self._runner
        with runner.turn():
            limit = max(1, int(rate / SLOW_TICKS_PER_SECOND)) if rate else ALL
            step = runner.advance(limit, by_clock=True) if runner.status == Status.PLAYING else None
        runner.wait_for_followers()
        if rate and step:
            with runner.changed:
                seconds = step.events / rate
                runner.changed.wait_for(lambda: runner.status != Status.PLAYING or self.rate != rate, seconds)
        elif step and step.events in GATHERED_EVENTS and runner.schedule.is_trickling:
            time.sleep(GATHER_SECONDS)
