"""The run only takes note that something changed. Drawing is done elsewhere, and seldom enough to cost it little."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping

from notebookflow.engine.observers import Observer
from notebookflow.engine.step import Step

REDRAW_SECONDS_MIN = 0.25
PROCESSOR_SHARE_MAX = 0.02  # Drawing holds the interpreter's lock, so a costly picture is redrawn less often.
REDRAW_SECONDS_MAX = 2.0
RATE_SECONDS = 1.0  # A rate is the mean over about this long.
SAMPLES_MAX = 120


class Refresher:
    """Calls `draw` soon after `wake`, and again for as long as it returns true. When idle it has no thread."""

    def __init__(self, draw: Callable[[], object]) -> None:
        self._draw = draw
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_due = False
        self._is_closed = False
        self._hurry = threading.Event()

    def wake(self, at_once: bool = False) -> None:
        if not self._is_due:
            with self._lock:
                self._is_due = True
                if self._thread is None and not self._is_closed:
                    self._thread = threading.Thread(target=self._loop, name="notebookflow-refresh", daemon=True)
                    self._thread.start()
        if at_once:
            self._hurry.set()

    def _loop(self) -> None:
        again = False
        while True:
            with self._lock:
                if self._is_closed or not (self._is_due or again):
                    self._thread = None
                    return
                self._is_due = False
                self._hurry.clear()
            started = time.thread_time()
            again = bool(self._draw())
            rest = (time.thread_time() - started) / PROCESSOR_SHARE_MAX
            self._hurry.wait(min(max(REDRAW_SECONDS_MIN, rest), REDRAW_SECONDS_MAX))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._hurry.set()


class Watcher(Observer):
    shows_console = True

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self.last_step: Step | None = None

    def on_step(self, step: Step) -> None:
        self.last_step = step
        self._wake()

    def on_status(self) -> None:
        self._wake()

    def on_input(self) -> None:
        self._wake()

    def on_console(self, stage: str, text: str) -> None:
        self._wake()

    def path(self) -> set[str]:
        """The stages that the last step reached."""
        if (step := self.last_step) is None:
            return set()
        reached = {key.split("/")[0] for key, count in step.counts.copy().items() if count}
        return reached | {stage for stage in step.stages if step.count(stage)}


class Rates:
    """Events a second out of each stage, lately."""

    def __init__(self) -> None:
        self._totals: deque[tuple[float, Mapping[str, int]]] = deque()
        self.samples: deque[dict[str, float]] = deque(maxlen=SAMPLES_MAX)

    def note(self, now: float, totals: Mapping[str, int]) -> dict[str, float]:
        past = self._totals
        if self.samples and not any(self.samples[-1].values()):
            # Nothing was noted while idle, and that time is no part of the rate.
            past = self._totals = deque([(max(past[-1][0], now - RATE_SECONDS), past[-1][1])])
        past.append((now, totals))
        while len(past) > 2 and past[1][0] <= now - RATE_SECONDS:
            past.popleft()
        then, before = past[0]
        seconds = max(now - then, REDRAW_SECONDS_MIN)
        self.samples.append({stage: (total - before[stage]) / seconds for stage, total in totals.items()})
        return self.samples[-1]
