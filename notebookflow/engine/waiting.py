"""A run's waits for middleware. A stop ends one; a pause holds it, and the tick around it, until the run goes on."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from notebookflow.engine.effects.sites import here
from notebookflow.graph.middleware import WAITER, Interrupted, Middleware


class Waits:
    def __init__(self, changed: threading.Condition, is_stopping: Callable[[], bool], is_paused: Callable[[], bool]):
        self._changed = changed
        self._is_stopping = is_stopping
        self._is_paused = is_paused
        self.places: dict[str, tuple[Middleware, ...]] = {}  # The effects and routes whose middleware works for it.
        self.is_live = False
        self.is_playing = False  # The tick under way was begun by the playing thread.
        self._waiting = 0
        self._wanted = 0

    @property
    def is_held(self) -> bool:
        """The run was paused in mid-tick, during a wait."""
        return bool(self._waiting) and self._holds()

    def _holds(self) -> bool:
        return self.is_playing and self._is_paused() and not self._wanted

    @contextlib.contextmanager
    def wanted(self, is_wanted: bool) -> Iterator[None]:
        """Someone needs a held tick to finish, as a step does."""
        with self._changed:
            self._wanted += is_wanted
            if self._waiting:
                self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._wanted -= is_wanted

    def check_stop(self) -> None:
        if self._is_stopping():
            raise Interrupted

    def wait(self, seconds: float) -> None:
        until, in_tick = time.monotonic() + seconds, WAITER.get() is self  # A live feed is read outside any tick.
        # Handlers on other threads go on meanwhile: one of them may be the trial call that this wait is for.
        crew = here().crew
        with crew.away() if crew else contextlib.nullcontext(), self._changed:
            self._waiting += in_tick
            self._changed.notify_all()
            try:
                while not self._is_stopping():
                    left = until - time.monotonic()
                    if left <= 0 and not (in_tick and self._holds()):
                        return
                    self._changed.wait(left if left > 0 else None)
            finally:
                self._waiting -= in_tick
            raise Interrupted
