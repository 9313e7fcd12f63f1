"""Really calling an effect: through its middleware, within its timeout, and on a loop of our own if it is async."""

from __future__ import annotations

import contextvars
import inspect
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

from notebookflow.graph.effects import CALLER, Effect
from notebookflow.graph.middleware import wrap

if TYPE_CHECKING:
    import asyncio

_starting = threading.Lock()


@dataclass(slots=True)
class Performance:
    """One real call, with all its attempts. Effects that it calls are part of it, and have no record of their own."""

    key: str
    attempts: int = 0
    details: dict[str, Any] = field(default_factory=dict)
    is_replaying: bool = False

    def call(self, effect: Effect[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (effect.function if effect.is_async else performer(effect, counts=False))(*args, **kwargs)

    def bookmark(self) -> Callable[[], None]:
        return lambda: None


def performer(effect: Effect[..., Any], counts: bool = True) -> Callable[..., Any]:
    def attempt(*args: Any, **kwargs: Any) -> Any:
        if counts and isinstance(performance := CALLER.get(), Performance):
            performance.attempts += 1
        if effect.timeout is None or effect.is_async:
            result = effect.function(*args, **kwargs)
        else:
            result = _within(effect, _on_a_thread(lambda: effect.function(*args, **kwargs)))
        return _within(effect, _on_the_loop(result)) if inspect.isawaitable(result) else result

    return wrap(attempt, effect.middleware, effect.name)


def _within(effect: Effect[..., Any], future: Future[Any]) -> Any:
    try:
        if not wait([future], effect.timeout).done:
            raise TimeoutError(f"{effect.name} did not return within its timeout of {effect.timeout:g} s")
        return future.result()
    finally:
        future.cancel()


def _on_a_thread(function: Callable[[], Any]) -> Future[Any]:
    """A thread cannot be stopped, so one that overruns is left behind. It does not hold up the process's exit."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], name="notebookflow effect", daemon=True).start()
    return future


def _on_the_loop(awaitable: Awaitable[Any]) -> Future[Any]:
    import asyncio

    async def awaited() -> Any:
        return await awaitable

    with _starting:
        loop = _loop(os.getpid())
    return asyncio.run_coroutine_threadsafe(awaited(), loop)


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """One for the whole process, since an async client is bound to the loop on which it was first used."""
    import asyncio

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="notebookflow effects loop", daemon=True).start()
    return loop
