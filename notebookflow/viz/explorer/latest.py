"""Background work where only the newest request matters, such as a search or a slider's position."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

from notebookflow.viz.widgets import Panel


class Superseded(Exception):
    """The result is no longer wanted."""


class Latest:
    """One thread, however fast requests come. A job calls `check` as it goes and before it shows anything."""

    def __init__(self, panel: Panel) -> None:
        self._panel = panel
        self._lock = threading.Lock()
        self._pending: Callable[[], None] | None = None
        self._is_working = False
        self._is_stale = False

    def submit(self, job: Callable[[], None] | None) -> None:
        """None only cancels."""
        with self._lock:
            self._pending, self._is_stale = job, True
            if job and not self._is_working:
                self._is_working = True
                self._panel.in_background(self._work)

    def check(self) -> None:
        if self._is_stale or self._panel.is_closed:
            raise Superseded

    def _work(self) -> None:
        while True:
            with self._lock:
                job, self._pending, self._is_stale = self._pending, None, False
                if job is None:
                    self._is_working = False
                    return
            with self._panel.showing_errors(), contextlib.suppress(Superseded):
                job()
