"""Watching a run. An observer is called on whichever thread is running it, so it should only take note."""

from __future__ import annotations

import math
import os
import sys
import time
from typing import Any

from notebookflow.engine.step import Step

PROGRESS_DELAY_SECONDS = 1.0


class Observer:
    shows_console = False  # If so, console sinks do not print as well.

    def on_step(self, step: Step) -> None:
        """A tick has been committed."""

    def on_tick(self, seconds: float) -> None:
        """A tick of source events has been delivered, this long after it began."""

    def on_status(self) -> None:
        """The run's status has changed."""

    def on_catch_up(self, origins: int) -> None:
        """A resume has rebuilt its state as far as this many origins."""

    def on_input(self) -> None:
        """Live input has been admitted."""

    def on_console(self, stage: str, text: str) -> None:
        """A console sink has something to show."""


class Quiet(Observer):
    """Keeps console sinks from printing."""

    shows_console = True


def _is_unwatched() -> bool:
    """nbval runs cells outside the kernel's history, and compares their outputs: a bar would fail it on a slow day."""
    kernel = getattr(getattr(sys.modules.get("IPython"), "get_ipython", bool)(), "kernel", None)
    request = kernel.get_parent().get("content", {}) if hasattr(kernel, "get_parent") else {}  # type: ignore[union-attr]
    return bool(os.environ.get("TQDM_DISABLE")) or request.get("store_history") is False


class Progress(Observer):
    """A bar for a run that takes a while, in a notebook or a terminal. In a pipe or under nbval it is silent."""

    def __init__(self, name: str, total: int | None, done: int) -> None:
        self._settings: dict[str, Any] = {"desc": name, "total": total, "unit": " events"}
        self._done = done
        self._due = math.inf if _is_unwatched() else time.monotonic() + PROGRESS_DELAY_SECONDS
        self._bar: Any = None

    def on_step(self, step: Step) -> None:
        self.reach(self._done + step.events)

    def reach(self, done: int) -> None:
        self._done = done
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif time.monotonic() > self._due:
            from tqdm.auto import tqdm

            in_thousands = max(self._done, self._settings["total"] or 0) >= 1000  # Scaled, 90 would show as 90.0.
            self._bar = tqdm(initial=self._done, disable=None, unit_scale=in_thousands, **self._settings)

    @property
    def is_seen(self) -> bool:
        """False once it is known to be silent, so that a count that is costly can be spared."""
        return self._due < math.inf and not (self._bar is not None and self._bar.disable)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
