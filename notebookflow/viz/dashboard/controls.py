"""The buttons that drive a run. A click only queues its work, so the kernel stays free and Pause is always heard."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import ipywidgets as w

from notebookflow.engine.pacing import Pace
from notebookflow.engine.run import Run
from notebookflow.errors import FlowError
from notebookflow.viz.widgets import row, styled

if TYPE_CHECKING:
    from notebookflow.viz.dashboard.board import Dashboard

SPEEDS = {"1/s": 1, "2/s": 2, "5/s": 5, "10/s": 10, "100/s": 100, "1,000/s": 1000, "10,000/s": 10_000, "full": None}
STEP_EVENTS_MAX = 10_000  # Between two looks at whether the user has paused.
NO_INPUT = "No input is waiting."


class Controls:
    def __init__(self, board: Dashboard, stages: list[str]) -> None:
        self._board = board
        self._queue: deque[Callable[[], None]] = deque()
        self._in_order = threading.Lock()
        self._interruptions = 0
        self.is_stepping = False
        self.remark = ""

        button = board.button
        self.play = styled(button("Play", self._play, "play", "Run in the background"), "nf-primary")
        self.pause = button("Pause", self._pause, "pause")
        self.step = button("Step", lambda: self._step(1), "step-forward", "Take one source event through the flow")
        self.step_n = button("Step n", lambda: self._step(self.n.value), "forward", "Take this many source events")
        self.n = styled(w.BoundedIntText(10, min=1, max=10**12, tooltip="How many source events"), "nf-count")
        self.until = button("Run until", self._until, "bullseye", "Step until this stage emits")
        self.target = styled(w.Dropdown(options=stages, value=stages[-1], tooltip="The stage to wait for"), "nf-target")
        self.speed = w.SelectionSlider(options=list(SPEEDS), value="10/s", tooltip="Source events a second")
        self.finish = button("Finish", self._finish, "flag-checkered", "End the input and drain it")
        self.stop = button("Stop", self._stop, "stop", "Stop here. The run can be resumed")
        board.watch(self.speed, self._change_speed)
        groups = (
            row(self.play, self.pause, styled(self.speed, "nf-speed")),
            row(self.step, self.step_n, self.n),
            row(self.until, self.target),
        )
        self.widget = styled(row(*groups), "nf-toolbar")
        self.endings = row(self.finish, self.stop)

    def draw(self, run: Run) -> None:
        for control in (self.step, self.step_n, self.n, self.until, self.target, self.speed, self.finish, self.stop):
            control.disabled = not run.is_open
        self.play.disabled = not run.is_open or run.status == "playing"
        self.pause.disabled = not run.is_open or (run.status == "paused" and not self.is_stepping)

    def interrupt(self) -> None:
        """End the stepping that is under way or queued."""
        self._interruptions += 1

    def _submit(self, action: Callable[[Run], object], at_once: bool = False) -> None:
        run = self._board.run

        def act() -> None:
            self.remark = ""
            try:
                if run.is_open:
                    action(run)
            except Exception as error:
                # The run's own failure has its place on the board, and being overtaken by Stop is no error.
                if error is not run.failure and not (isinstance(error, FlowError) and run.status == "cancelled"):
                    raise

        def act_in_order() -> None:
            with self._in_order:
                self._queue.popleft()()

        if not at_once:
            self._queue.append(act)
        self._board.in_background(act if at_once else act_in_order, self._board.hurry)

    def _stepping(self, advance: Callable[[Run], bool]) -> None:
        """Call `advance` for as long as it returns true, and nothing interrupts."""
        interruptions = self._interruptions

        def keep_stepping(run: Run) -> None:
            self.is_stepping = True
            self._board.wake()
            try:
                while interruptions == self._interruptions and run.is_open and advance(run):
                    pass
            finally:
                self.is_stepping = False

        self._submit(keep_stepping)

    def _step(self, left: int) -> None:
        pace = Pace(STEP_EVENTS_MAX)

        def advance(run: Run) -> bool:
            nonlocal left
            started = time.perf_counter()
            step = run.step(min(left, pace.size))
            pace.observe(step.events, time.perf_counter() - started)
            left -= step.events
            self.remark = "" if step else NO_INPUT
            return bool(left and step)

        self._stepping(advance)

    def _until(self) -> None:
        stage = self.target.value

        def advance(run: Run) -> bool:
            step = run.step()
            self.remark = "" if step else f"The input ran out before {stage} emitted."
            return bool(step and not step.count(stage))

        self._stepping(advance)

    def _play(self) -> None:
        self.interrupt()
        self._submit(lambda run: run.play(SPEEDS[self.speed.value]))

    def _change_speed(self) -> None:
        self._submit(lambda run: run.status == "playing" and run.play(SPEEDS[self.speed.value]))

    def _pause(self) -> None:
        self.interrupt()
        self._submit(Run.pause)

    def _finish(self) -> None:
        def finish(run: Run) -> None:
            run.end_input()
            run.play()  # Unlike `run.finish()`, this can be paused.

        self.interrupt()
        self._submit(finish)

    def _stop(self) -> None:
        self.interrupt()
        self._submit(Run.stop, at_once=True)  # It can cut short a catch-up that the queue is waiting for.
