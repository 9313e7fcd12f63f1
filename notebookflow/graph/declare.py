"""The functions and decorators that make stages."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, overload

from notebookflow.errors import WiringError
from notebookflow.graph.handlers import Handler
from notebookflow.graph.iterables import as_feed
from notebookflow.graph.keys import Key, KeyLike
from notebookflow.graph.middleware import MiddlewareLike, as_middleware
from notebookflow.graph.options import check_choice
from notebookflow.graph.sinks import Destination
from notebookflow.graph.stages import Handled, How, Join, OnError, Sink, Source, Stage, Transform
from notebookflow.graph.stateful import NO_INITIAL, Stateful
from notebookflow.graph.triggers import Emit, Trigger, on_eof
from notebookflow.graph.windows import Windows

Function = Callable[..., Any]


def _declared(
    function: Function, name: str | None, on_error: OnError | None, middleware: MiddlewareLike, emits: Any = None
) -> dict[str, Any]:
    handler = function.handler if isinstance(function, Handled) else Handler(function)
    return {
        "name": handler.name if name is None else name,
        "handler": handler,
        "on_error": on_error,
        "middleware": as_middleware(middleware),
        "declared_emits": emits,
    }


def source(
    name: str,
    event: type,
    feed: Any = None,
    live: bool = False,
    *,
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
) -> Source:
    """Where events enter: from an iterable, a DataFrame, a generator function, a connector or `nf.inbox()`.

    With `live=True` a generator function need not end, and may take `last`, its last journaled event.

    >>> from dataclasses import make_dataclass
    >>> source("readings", make_dataclass("Reading", [("value", int)]), [{"value": 1}])
    <source 'readings'>
    """
    return Source(
        name=name, event=event, feed=as_feed(name, feed, live), on_error=on_error, middleware=as_middleware(middleware)
    )


@overload
def transform(
    function: Function,
    /,
    *,
    name: str | None = None,
    emits: Any = None,
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
    executor: Any = None,
) -> Transform: ...
@overload
def transform(
    *,
    name: str | None = None,
    emits: Any = None,
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
    executor: Any = None,
) -> Callable[[Function], Transform]: ...
def transform(
    function: Function | None = None,
    /,
    *,
    name: str | None = None,
    emits: Any = None,
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
    executor: Any = None,
) -> Any:
    """A stage from `(In) -> Out`. `Out | None` filters, `list[Out]` or `Iterator[Out]` gives many, `A | B` routes.

    With `executor=`, a Dask client or a `concurrent.futures` executor, its batches are spread over the workers.
    """

    def declare(function: Function) -> Transform:
        return Transform(**_declared(function, name, on_error, middleware, emits), executor=executor)

    return declare if function is None else declare(function)


def stateful(
    function: None = None,
    /,
    *,
    initial: Any = NO_INITIAL,
    initial_from: Function | None = None,
    key: KeyLike | None = None,
    output: Function | None = None,
    emit: Emit = on_eof,
    window: Windows | None = None,
    name: str | None = None,
    emits: Any = None,
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
) -> Callable[[Function], Stateful]:
    """A stage that folds events into a state: `(state, event) -> state`, or `-> None` to update it in place.

    The state starts as a copy of `initial`, or as `initial_from(first_event)`, for each `key`. When `emit` says so,
    the stage emits `output(key, state)` (`output(state)` without a key), or else the state itself. With
    `window=`, each window has its own states, emits them as it closes, and is `output`'s last argument.
    """
    if function is not None:
        raise WiringError("@nf.stateful needs a state to start from: write @nf.stateful(initial=...).")

    def declare(function: Function) -> Stateful:
        return Stateful(
            **_declared(function, name, on_error, middleware, emits),
            initial=initial,
            initial_from=None if initial_from is None else Handler(initial_from),
            key=None if key is None else Key(key),
            output=None if output is None else Handler(output),
            emit=emit if isinstance(emit, Trigger) else Handler(emit),
            window=window,
        )

    return declare


def join(
    *,
    catalog: Stage,
    on: KeyLike | None = None,
    key: KeyLike | None = None,
    catalog_key: KeyLike | None = None,
    how: How = "inner",
    name: str | None = None,
    emits: Any = None,
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
) -> Callable[[Function], Join]:
    """A stage from `(event, reference) -> Out`, where `reference` is the catalog's latest event with the same key.

    With no match, `how="inner"` records a drop, `"left"` passes None, `"strict"` fails, and `"wait"` holds the event.
    """
    check_choice("how", how, "inner", "left", "strict", "wait")
    if not isinstance(catalog, Stage):
        raise WiringError(f"catalog= takes a stage, not a {type(catalog).__name__}. Make one with nf.source.")
    keys = [each for each in ((key, catalog_key) if on is None else (on, on, key, catalog_key)) if each is not None]
    if len(keys) != 2:
        raise WiringError("A join needs either on=, or both key= and catalog_key=.")

    def declare(function: Function) -> Join:
        declared = _declared(function, name, on_error, middleware, emits)
        return Join(**declared, catalog=catalog, key=Key(keys[0]), catalog_key=Key(keys[1]), how=how)

    return declare


@overload
def sink(
    function: Function,
    /,
    *,
    name: str | None = None,
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
) -> Sink: ...
@overload
def sink(
    *, name: str | None = None, on_error: OnError | None = None, middleware: MiddlewareLike = None
) -> Callable[[Function], Sink]: ...
def sink(
    function: Function | None = None,
    /,
    *,
    name: str | None = None,
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
) -> Any:
    """A stage from `(event) -> None` or `(event, delivery)`, called after the commit, and not in a replay."""

    def declare(function: Function) -> Sink:
        return Sink(**_declared(function, name, on_error, middleware))

    return declare if function is None else declare(function)


def to_destination(
    name: str,
    event: Any,
    destination: Destination,
    *,
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
) -> Sink:
    """A sink that gives its events to an `nf.Destination`, in batches."""
    if not isinstance(destination, Destination):
        raise WiringError(f"{name!r} needs an instance of a subclass of nf.Destination, not {destination!r}.")
    return Sink(
        **_declared(destination.open, name, on_error, middleware), declared_takes=event, destination=destination
    )


def console(
    name: str,
    event: Any,
    format: Callable[[Any], object] = repr,
    *,
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
) -> Sink:
    """A sink that shows `format(event)`. A replay or a resume shows recorded events again, marked as replayed."""
    return Sink(**_declared(format, name, on_error, middleware), declared_takes=event, is_console=True)
