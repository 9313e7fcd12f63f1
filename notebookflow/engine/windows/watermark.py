"""How far event time has come: the newest time that is believed, less the lateness. It moves input by input.

A time that leaps far ahead of the rest, like the very first, is believed only if the next input is not far behind it.
"""

from __future__ import annotations

import warnings

import numpy as np

from notebookflow.engine.windows.event_time import DAY, EARLIEST, MICROSECOND, Times
from notebookflow.errors import FlowWarning
from notebookflow.graph.windows import EPOCH, Windows

# A leap is longer than a day, and than this many times the window's size and lateness together.
LEAP_WINDOWS_MIN = 10
LATE_STREAK_MAX = 100  # With this many inputs in a row a whole window behind it, the watermark is likely wrong.


class Watermark:
    def __init__(self, stage: str, windows: Windows) -> None:
        self._stage = stage
        self._is_still = windows.lateness is None
        self._lateness = windows.lateness or 0
        self._leap = max(DAY, LEAP_WINDOWS_MIN * (windows.size + self._lateness))
        self._newest = EARLIEST
        self._doubted: int | None = None
        self._size = windows.size
        self._streak = 0
        self._warned: set[str] = set()

    def save(self) -> tuple[int, int | None, int]:
        return self._newest, self._doubted, self._streak

    def load(self, saved: tuple[int, int | None, int]) -> None:
        self._newest, self._doubted, self._streak = saved

    @property
    def now(self) -> int:
        return self._newest - self._lateness

    def preview(self, times: Times) -> Times:
        """Where it would be after each of these inputs."""
        return self._walk(times)[0] - self._lateness

    def highest(self, times: Times) -> Times:
        """What it could not pass after each of these inputs, whichever of them were left out."""
        if self._is_still:
            return self.preview(times)
        believed = self._newest if self._doubted is None else self._doubted
        return np.maximum(np.maximum.accumulate(times), believed) - self._lateness

    def advance(self, times: Times) -> Times:
        """Move, and give where it is after each of these inputs."""
        newest, self._doubted, strays = self._walk(times)
        self._newest = int(newest.max(initial=self._newest))
        marks = newest - self._lateness
        if strays:
            self._warn(strays[0], "far ahead of the events around it. That event closes no windows")
        if self._streak or (times + self._size <= marks).any():
            timely = np.concatenate([[-1 - self._streak], np.flatnonzero(times + self._size > marks), [len(times)]])
            streaks = np.diff(timely) - 1
            self._streak = int(streaks[-1])
            if streaks.max() >= LATE_STREAK_MAX:
                time = int(newest[timely[1 + streaks.argmax()] - 1])
                advice = "Check that time or, if the input is out of order, give a longer lateness="
                self._warn(time, f"and has since dropped {LATE_STREAK_MAX} events in a row as late. {advice}")
        return marks

    def _warn(self, time: int, what: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            message = f"{self._stage!r} met the time {EPOCH + time * MICROSECOND}, {what}."
            warnings.warn(message, FlowWarning, stacklevel=1)

    def _walk(self, times: Times) -> tuple[Times, int | None, list[int]]:
        """The newest believed time after each input, the time left in doubt, and those that were not believed."""
        newest, doubted, leap = self._newest, self._doubted, self._leap
        if self._is_still:
            return np.full(len(times), newest), None, []
        running = np.maximum.accumulate(np.concatenate([[newest], times]))
        if doubted is None and not (running[1:] - running[:-1] > leap).any():
            return running[1:], None, []
        believed, strays = [], []
        for time in times.tolist():
            if doubted is not None:
                if time >= doubted - leap:
                    newest = doubted
                else:
                    strays.append(doubted)
                doubted = None
            if time > newest + leap:
                doubted = time
            elif time > newest:
                newest = time
            believed.append(newest)
        return np.array(believed, np.int64), doubted, strays
