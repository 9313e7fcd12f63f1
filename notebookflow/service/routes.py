"""What a base path leads to: an inbox that takes enveloped events, or a provider's webhook."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from notebookflow.engine.run import Run
from notebookflow.errors import WiringError
from notebookflow.graph.middleware import Middleware, MiddlewareLike, as_middleware
from notebookflow.graph.stages import Stage

Verify = Callable[[bytes, Mapping[str, str]], bool]
Decode = Callable[[Any], Any]


@dataclass(frozen=True)
class Route:
    source: str
    is_webhook: bool = False
    verify: Verify | None = None
    decode: Decode | None = None
    middleware: tuple[Middleware, ...] = ()


Routes = Mapping[str, str | Stage | Route]


def route(source: str | Stage, *, middleware: MiddlewareLike = None) -> Route:
    """A route to an inbox, with middleware around each admission. A rate limit answers 429."""
    return Route(source.name if isinstance(source, Stage) else source, middleware=as_middleware(middleware))


def webhook(
    source: str | Stage,
    verify: Verify | None = None,
    decode: Decode | None = None,
    *,
    middleware: MiddlewareLike = None,
) -> Route:
    """A route that takes a provider's own JSON, posted to the path itself.

    `verify(body, headers)` sees the raw bytes before anything parses them, and must return True. It stands in for the
    server's token. `decode(payload)` gives an event or a dict, a list of them, or None to acknowledge and ignore.

    >>> webhook("payments", decode=lambda payload: payload["data"]).source
    'payments'
    """
    for name, function in (("verify", verify), ("decode", decode)):
        if function is not None and (not callable(function) or inspect.iscoroutinefunction(function)):
            raise WiringError(f"A webhook's {name}= takes a plain function, not a {type(function).__name__}.")
    return Route(source.name if isinstance(source, Stage) else source, True, verify, decode, as_middleware(middleware))


def resolve(run: Run, routes: Routes) -> dict[str, Route]:
    """Each route under its base path, which has no final slash."""
    if not isinstance(run, Run):
        raise WiringError(f"Only a run can be served, not a {type(run).__name__}. Begin one with flow.start().")
    if not isinstance(routes, Mapping):
        raise WiringError(f'Routes are a dict such as {{"/api/orders": "orders"}}, not a {type(routes).__name__}.')
    found: dict[str, Route] = {}
    for path, target in routes.items():
        if not isinstance(path, str) or not re.fullmatch(r"/[^?#{}\s]*", path):
            raise WiringError(f"A route's path is literal text that starts with a slash, unlike {path!r}.")
        if path.rstrip("/") in found:
            raise WiringError(f"The path {path!r} has two routes.")
        name = run.inbox_named(target.source if isinstance(target, Route) else target)
        found[path.rstrip("/")] = target if isinstance(target, Route) else Route(name)
    run.runner.waits.places |= {path or "/": each.middleware for path, each in found.items() if each.middleware}
    return found
