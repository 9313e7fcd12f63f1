"""From the event loop to the disk and back. Requests that arrive during one sync share the next, and one wake-up."""

from __future__ import annotations

import asyncio
import threading
from collections import defaultdict
from contextlib import suppress

from notebookflow.engine.inputs.admission import Admissions
from notebookflow.engine.inputs.requests import Request
from notebookflow.engine.runner import log
from notebookflow.service.answers import unavailable


class Admitter:
    def __init__(self, admissions: Admissions) -> None:
        self._admissions = admissions
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting: list[tuple[Request, asyncio.Future[None]]] = []
        self._is_closed = False
        threading.Thread(target=self._work, name="notebookflow-admit", daemon=True).start()

    def settle(self, request: Request) -> asyncio.Future[None]:
        """Done once the request is on disk, or has its error."""
        future = asyncio.get_running_loop().create_future()
        with self._lock:  # Entering the condition itself would cost two Python calls for each request.
            if self._is_closed:
                raise unavailable("closed", "The service is closing.")
            self._waiting.append((request, future))
            if len(self._waiting) == 1:
                self._changed.notify()
        return future

    def close(self) -> None:
        """Requests that are already waiting are still settled."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                group, self._waiting = self._waiting, []
            if not group:
                return
            try:
                self._admissions.admit_all([request for request, _ in group])
            except Exception:  # Each request has its error, and later ones must still be answered.
                log.exception("A group of requests could not be admitted.")
            by_loop = defaultdict(list)
            for _, future in group:
                by_loop[future.get_loop()].append(future)
            for loop, futures in by_loop.items():
                with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                    loop.call_soon_threadsafe(_wake, futures)


def _wake(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
