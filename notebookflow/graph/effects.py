"""An effect is a function that touches the outside world. In a handler, the run decides whether it is really called."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from enum import Enum
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, get_args, overload

from notebookflow.errors import WiringError
from notebookflow.events.records import is_named_tuple, is_record
from notebookflow.events.schema import describe
from notebookflow.graph.durations import seconds
from notebookflow.graph.handlers import Handler
from notebookflow.graph.middleware import as_middleware
from notebookflow.graph.options import positive

P = ParamSpec("P")
R = TypeVar("R")

CONCURRENCY_MAX = 1024  # Each call in flight has a thread.


class Caller(Protocol):
    """What stands between running code and the effects that it calls."""

    @property
    def is_replaying(self) -> bool: ...

    def call(self, effect: Effect[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def bookmark(self) -> Callable[[], None]: ...


CALLER: ContextVar[Caller | None] = ContextVar("notebookflow caller", default=None)


def is_replaying() -> bool:
    """The running handler has had this input before, in the run that is being replayed or caught up with."""
    caller = CALLER.get()
    return caller is not None and caller.is_replaying


def bookmark() -> Callable[[], None]:
    """What to call before trying again from here: calls that returned are then reused, and those that raised made."""
    caller = CALLER.get()
    return caller.bookmark() if caller else lambda: None


class Effect(Generic[P, R]):
    is_tied_to_input = False  # Its record is of no use to a call with the same arguments elsewhere.

    def __init__(
        self,
        function: Callable[P, R],
        name: str | None = None,
        version: int | str = 1,
        concurrency: int = 1,
        timeout: Any = None,
        max_calls: int | None = None,
        middleware: Any = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.handler = Handler(function)
        self.name = self.handler.name if name is None else name
        if not isinstance(self.name, str) or self.name in ("", "<lambda>"):
            raise WiringError("An effect is recorded under its name. Use a def, or give name=.")
        if type(version) not in (int, str):
            raise WiringError(f"{self.name!r}: version= takes a whole number or a string, not {version!r}.")
        if inspect.isgeneratorfunction(self.handler.plain) or inspect.isasyncgenfunction(self.handler.plain):
            raise WiringError(f"{self.name!r} is a generator, but an effect's result is recorded whole. Return a list.")
        self.version = version
        self.concurrency = positive("concurrency=", concurrency)
        if self.concurrency > CONCURRENCY_MAX:
            raise WiringError(f"{self.name!r}: concurrency= is at most {CONCURRENCY_MAX}, not {concurrency}.")
        self.timeout = None if timeout is None else _seconds(timeout)
        self.max_calls = max_calls if max_calls in (None, 0) else positive("max_calls=", max_calls)
        self.middleware = as_middleware(middleware)
        self.is_async = inspect.iscoroutinefunction(self.handler.plain)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        caller = CALLER.get()
        return self.function(*args, **kwargs) if caller is None else caller.call(self, args, kwargs)

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """By name, however they were given. A default counts if it is a simple value, and not, say, a client."""
        signature = self.handler.signature
        given, named = signature.bind(*args, **kwargs).arguments, {}
        for name, parameter in signature.parameters.items():
            if name in given:
                is_rest = parameter.kind is parameter.VAR_KEYWORD
                named[name] = dict(sorted(given[name].items())) if is_rest else given[name]
            elif isinstance(parameter.default, str | int | float | Enum | None):
                named[name] = parameter.default
        return named

    def __repr__(self) -> str:
        return f"<effect {self.name!r}, version {self.version!r}>"


def _seconds(timeout: Any) -> float:
    if type(timeout) not in (int, float):
        return seconds("timeout=", timeout)
    if not 0 < timeout < float("inf"):
        raise WiringError(f"timeout= must be more than 0 seconds, not {timeout!r}.")
    return float(timeout)


def classes_in(hint: Any, current: Callable[[type], type]) -> Iterator[type]:
    """The records and enums that a value of this type may hold."""
    if isinstance(hint, type) and not get_args(hint):
        cls = current(hint)
        if is_record(cls) or is_named_tuple(cls) or issubclass(cls, Enum):
            yield cls
        if is_record(cls):
            yield from describe(cls)[1].values()
        elif issubclass(cls, tuple | dict):
            for inner in getattr(cls, "__annotations__", {}).values():
                yield from classes_in(inner, current)
    for inner in get_args(hint):
        yield from classes_in(type(inner) if isinstance(inner, Enum) else inner, current)


@overload
def effect(function: Callable[P, R], /, **options: Any) -> Effect[P, R]: ...
@overload
def effect(**options: Any) -> Callable[[Callable[P, R]], Effect[P, R]]: ...
def effect(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    version: int | str = 1,
    concurrency: int = 1,
    timeout: Any = None,
    max_calls: int | None = None,
    middleware: Any = None,
    **unknown: Any,
) -> Any:
    """Record a function's calls, so that a replay or a resume does not make them again.

    `concurrency` calls may be in flight at once, each attempt for at most `timeout`. The call after `max_calls` stops
    the run, resumably. A new `version` sets the recorded calls aside. Outside a flow it is the plain function.

    >>> @effect(timeout="5s")
    ... def quote(symbol: str) -> int:
    ...     return len(symbol)
    >>> quote("ACME")
    4
    """
    if unknown:
        raise WiringError(f"An effect has no option {next(iter(unknown))}=.")

    def declare(function: Callable[P, R]) -> Effect[P, R]:
        return Effect(function, name, version, concurrency, timeout, max_calls, middleware)

    return declare if function is None else declare(function)
