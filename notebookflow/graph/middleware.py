"""The Middleware protocol: code that stands around a call, and decides when and how often it is made.

Middleware is written once, as plain synchronous code. Around an async function it runs on a thread of its own, so a
wait never holds up the event loop.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from notebookflow.errors import WiringError

Proceed = Callable[[], Any]


class Interrupted(BaseException):
    """The run was stopped during a wait. It is no failure of the call, so `except Exception` lets it by."""


class Waiter(Protocol):
    is_live: bool  # Handlers are being called on new input, not on recorded input.
    places: dict[str, tuple[Middleware, ...]]

    def wait(self, seconds: float) -> None: ...


# The run whose work this is. A thread that works for a run needs a copy of the context.
WAITER = contextvars.ContextVar[Waiter | None]("notebookflow_waiter", default=None)


@dataclass(frozen=True, slots=True)
class Call:
    """One call, as middleware sees it. `place` names the stage, effect, route or function."""

    place: str
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    events: int = 1  # More than one for a batch.
    replaying: bool = False
    may_wait: bool = True  # False on an HTTP route, where the client is told to come back.
    waiter: Waiter | None = None

    def wait(self, seconds: float) -> None:
        """Use this in place of `time.sleep`: a replay skips it, and a stop or a pause does not have to sit it out."""
        if seconds > 0 and not self.replaying:
            (self.waiter.wait if self.waiter else time.sleep)(seconds)


class Middleware(Protocol):
    """Any callable of this shape. `proceed()` makes the call, and may be used again, or not at all.

    It may also have `state()`, giving a dict of numbers and words for the dashboard and `/metrics`.

    >>> def doubled(call, proceed):
    ...     return 2 * proceed()
    >>> wrap(abs, doubled, "abs")(-4)
    8
    """

    def __call__(self, call: Call, proceed: Proceed, /) -> Any: ...


MiddlewareLike = Middleware | Sequence[Middleware] | None


def as_middleware(value: MiddlewareLike) -> tuple[Middleware, ...]:
    """One, a list or None, as a tuple. The first is the outermost."""
    found: tuple[Any, ...] = () if value is None else tuple(value) if isinstance(value, Sequence) else (value,)
    for each in found:
        try:
            inspect.signature(each).bind(None, None)
            is_uncalled = inspect.isfunction(each) and each.__module__ == "notebookflow.graph.resilience"
            fits = not (is_uncalled or isinstance(each, type) or _is_async(each))
        except (TypeError, ValueError):
            fits = False
        if not fits:
            raise WiringError(
                f"middleware= takes nf.retry(...), nf.circuit_breaker(...), nf.rate_limit(...), a plain function of "
                f"(call, proceed), or a list of those, not {each!r}."
            )
    return found


def _is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def through(middleware: Sequence[Middleware], call: Call, proceed: Proceed) -> Any:
    for each in reversed(middleware):
        proceed = functools.partial(each, call, proceed)
    return proceed()


async def through_async(middleware: Sequence[Middleware], call: Call, proceed: Proceed) -> Any:
    """As `through`, where `proceed` gives a coroutine, which runs on the caller's loop."""
    import asyncio  # Loaded already by whoever awaits this, and by nobody else.

    loop, outcome, cancelled = asyncio.get_running_loop(), Future[Any](), threading.Event()
    attempts: list[Future[Any]] = []

    def attempt() -> Any:
        if cancelled.is_set():
            raise Interrupted
        attempts[:] = [asyncio.run_coroutine_threadsafe(proceed(), loop)]
        try:
            return attempts[0].result()
        except Exception:
            if cancelled.is_set():
                raise Interrupted from None
            raise

    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(through(middleware, call, attempt))
            except BaseException as error:
                outcome.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(work,), name="notebookflow-middleware", daemon=True).start()
    try:
        return await asyncio.wrap_future(outcome)
    finally:
        cancelled.set()
        for each in attempts:
            with contextlib.suppress(RuntimeError):  # The loop is closing.
                each.cancel()


def wrap(
    function: Callable[..., Any], middleware: MiddlewareLike, place: str, is_replaying: Callable[[], bool] = bool
) -> Callable[..., Any]:
    """`function`, sync or async, inside its middleware. With none, it is the function itself."""
    chain = as_middleware(middleware)
    if not chain:
        return function

    def parts(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Call, Proceed]:
        if waiter := WAITER.get():
            waiter.places[place] = chain
        return Call(place, arguments, keywords, replaying=is_replaying(), waiter=waiter), lambda: function(
            *arguments, **keywords
        )

    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return through(chain, *parts(arguments, keywords))

    async def wrapped_async(*arguments: Any, **keywords: Any) -> Any:
        return await through_async(chain, *parts(arguments, keywords))

    return functools.wraps(function)(wrapped_async if _is_async(function) else wrapped)
