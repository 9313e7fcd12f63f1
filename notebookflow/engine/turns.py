"""One thread at a time has the use of a run."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from notebookflow.engine.effects.sites import Keeper, here
from notebookflow.engine.waiting import Waits
from notebookflow.errors import FlowError
from notebookflow.graph.middleware import WAITER


class Turns:
    def __init__(self, changed: threading.Condition, waits: Waits, keeper: Keeper) -> None:
        self._changed, self._waits, self._keeper = changed, waits, keeper
        self._turn = threading.Lock()
        self._next_in_line = threading.Lock()  # Queuing on it keeps a playing thread from taking every turn.
        self._holder: int | None = None

    @property
    def is_taken(self) -> bool:
        return self._holder is not None

    @property
    def is_inside(self) -> bool:
        """The caller is a handler or a sink of this run."""
        return self._holder is not None and (self._holder == threading.get_ident() or here().keeper is self._keeper)

    @contextlib.contextmanager
    def take(self, only_looks: bool = False) -> Iterator[None]:
        """A tick that is held in a pause goes on, unless the caller only looks."""
        if self.is_inside:
            raise FlowError("A handler or sink can send to its own run or pause it, but not step, stop or inspect it.")
        with self._waits.wanted(not only_looks), self._next_in_line:
            self._turn.acquire()
        token = WAITER.set(self._waits)
        try:
            self._holder = threading.get_ident()
            yield
        finally:
            WAITER.reset(token)
            self._waits.is_live = self._waits.is_playing = False
            self._holder = None
            self._turn.release()
            with self._changed:
                self._changed.notify_all()
