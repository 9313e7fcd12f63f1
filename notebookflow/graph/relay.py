"""A generator that blocks or awaits runs on a thread of its own, and hands its items over through a bounded queue."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import AsyncIterable, Callable, Hashable, Iterable, Iterator
from typing import Any

from notebookflow.events.records import copy_value
from notebookflow.graph.feeds import Chunk, Reader

AHEAD_ITEMS_MAX = 1024
POLL_SECONDS = 0.1

# A generator that is blocked when its run stops cannot be interrupted. What it yields next has been taken from
# wherever it reads, so it is kept here for the run's continuation.
_left_over: dict[Hashable, deque[Any]] = {}


class Relay(Reader):
    def __init__(self, items: Iterable[Any] | AsyncIterable[Any], keep_as: Hashable | None) -> None:
        self._keep_as = keep_as
        self._queue: deque[Any] = _left_over.pop(keep_as, deque())
        self._changed = threading.Condition()
        self._stopped = False
        self._ended = False
        self._error: BaseException | None = None
        self._cancel: Callable[[], object] | None = None
        threading.Thread(target=self._pull, args=(items,), name="notebookflow-generator", daemon=True).start()

    def _pull(self, items: Iterable[Any] | AsyncIterable[Any]) -> None:
        try:
            if isinstance(items, AsyncIterable):
                import asyncio

                with contextlib.suppress(asyncio.CancelledError):
                    asyncio.run(self._pull_async(items))
            else:
                all(map(self._put, items))
                getattr(items, "close", bool)()
        except BaseException as error:
            self._error = error
        with self._changed:
            self._ended = not self._stopped
            self._changed.notify_all()

    async def _pull_async(self, items: AsyncIterable[Any]) -> None:
        import asyncio

        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task is not None
        self._cancel = lambda: loop.call_soon_threadsafe(task.cancel)
        if not self._stopped:
            async for item in items:
                if not self._put(item):
                    break

    def _put(self, item: Any) -> bool:
        item = copy_value(item)  # The generator may change it before it is read.
        with self._changed:
            self._queue.append(item)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._stopped or len(self._queue) < AHEAD_ITEMS_MAX)
            return not self._stopped

    def read(self, limit: int) -> Chunk | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._ended or self._stopped, POLL_SECONDS)
            if self._queue or not self._ended:
                return Chunk(self._hand_over(min(limit, len(self._queue))))
        if self._error:
            raise self._error if isinstance(self._error, Exception) else RuntimeError(repr(self._error))
        return None

    def _hand_over(self, count: int) -> Iterator[Any]:
        """Items leave the queue only as they are validated, so those after an invalid one stay in it."""
        for left in range(count, 0, -1):
            with self._changed:
                item = self._queue.popleft()
                if left == 1:
                    self._changed.notify_all()
            yield item

    def stop(self) -> bool:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        if self._cancel:
            with contextlib.suppress(RuntimeError):  # Its loop has already closed.
                self._cancel()
        return bool(self._queue)

    def close(self) -> None:
        if (self.stop() or not self._ended) and self._keep_as:
            _left_over[self._keep_as] = self._queue
