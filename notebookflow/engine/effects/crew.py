"""The rest of a batch on several threads. They pass one baton, and put it down only while inside an effect.

So handlers still run one at a time and start in input order, while their calls overlap.
"""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from notebookflow.engine.effects.sites import Site


class Crew:
    def __init__(self, site: Site, work: Callable[[int], Any], rest: range, size: int, keep_going: bool) -> None:
        """The calling thread is in the handler of the input before `rest`, and so has the baton."""
        self.results: dict[int, Any] = {}
        self.errors: dict[int, BaseException] = {}
        self.is_stopping = False
        self.first = rest.start
        self._site, self._work, self._rest, self._keep_going = site, work, iter(rest), keep_going
        self._baton = threading.Lock()
        self._baton.acquire()
        self._holder: int | None = threading.get_ident()
        self._threads: list[threading.Thread] = []
        self._size = min(size - 1, len(rest))

    def start(self) -> None:
        for _ in range(self._size):
            run = contextvars.copy_context().run
            thread = threading.Thread(target=run, args=[self._help], name="notebookflow effects", daemon=True)
            thread.start()
            self._threads.append(thread)

    def _take(self) -> None:
        self._baton.acquire()
        self._holder = threading.get_ident()

    def _put_down(self) -> None:
        if self._holder == threading.get_ident():  # An interrupt may have come while it waited.
            self._holder = None
            self._baton.release()

    @contextmanager
    def away(self) -> Iterator[None]:
        self._put_down()
        try:
            yield
        except BaseException:
            self.is_stopping = True
            raise
        finally:
            self._take()

    def _help(self) -> None:
        self._take()
        try:
            self.work()
        finally:
            self._put_down()

    def work(self) -> None:
        """Take inputs until none is left. The caller has the baton."""
        with self._site.twin() as site:
            site.crew = self
            while not self.is_stopping and (index := next(self._rest, None)) is not None:
                site.follow(partial(int, index))
                try:
                    self.results[index] = self._work(index)
                except BaseException as error:
                    self.errors[index] = error
                    self.is_stopping |= not (self._keep_going and isinstance(error, Exception))
                    if not self._keep_going and site.keeper and (invocation := site.invocation):
                        site.keeper.retry_later(site.stage, invocation.origin)

    def disband(self) -> None:
        """Wait for the calls in flight, so that each is recorded."""
        self.is_stopping = True
        self._put_down()
        for thread in self._threads:
            thread.join()
        for error in self.errors.values():
            if not isinstance(error, Exception):
                raise error
