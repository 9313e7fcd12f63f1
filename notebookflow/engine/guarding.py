"""Middleware on stages. A stage that has none is left exactly as it is, and pays nothing."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from notebookflow.engine.batches import EDGE, Inputs, Operator, Outcome
from notebookflow.events.records import copy_value
from notebookflow.graph.aggregates import Aggregate
from notebookflow.graph.effects import bookmark
from notebookflow.graph.merges import Merge
from notebookflow.graph.middleware import WAITER, Call, Middleware, through
from notebookflow.graph.resilience import CircuitBreaker, Policy, RateLimit, Retry
from notebookflow.graph.stages import Handled, Sink, Source, Stage, Transform
from notebookflow.graph.stateful import Stateful
from notebookflow.graph.topology import Topology
from notebookflow.graph.vectorized import Vectorized

_Handled = TypeVar("_Handled", bound=Handled)
Chain = Sequence[Middleware]


class Standing(NamedTuple):
    """What one piece of middleware says of itself."""

    place: str
    name: str
    state: dict[str, Any]


def standings(place: str, chain: Chain) -> Iterator[Standing]:
    names: list[str] = []
    for each in chain:
        if callable(state := getattr(each, "state", None)):
            names.append(name := str(getattr(each, "name", None) or getattr(each, "__name__", type(each).__name__)))
            yield Standing(place, name if names.count(name) == 1 else f"{name} {names.count(name)}", dict(state()))


def with_middleware(topology: Topology, outer: Chain) -> Topology:
    """The topology for one run. A flow's middleware goes outside each stage's own, with counts for that stage alone."""

    def inherited(stage: Stage) -> list[Middleware]:
        if isinstance(stage, Source):
            return []
        if isinstance(stage, Transform):
            stage.check_middleware(outer)
        return [each.fresh() if isinstance(each, Policy) else each for each in outer]

    other = copy.copy(topology)
    chains = {name: (*inherited(stage), *stage.middleware) for name, stage in topology.stages.items()}
    other.middleware = {name: chain for name, chain in chains.items() if chain}
    return other


def call_at(place: str, arguments: tuple[Any, ...], events: int = 1, is_outside: bool = False) -> Call:
    """A delivery to the outside is real whenever it is made, so it never counts as replayed."""
    waiter = WAITER.get()
    return Call(place, arguments, {}, events, not (is_outside or (waiter and waiter.is_live)), waiter=waiter)


def guards_reading(middleware: Middleware) -> bool:
    """On a source these stand around the reading of the feed, which is what can fail. The rest see each event."""
    return isinstance(middleware, Retry | CircuitBreaker)


def guarded(stage: _Handled, chain: Chain) -> _Handled:
    """The stage with its handler inside the middleware. Each attempt starts from the same arguments."""
    if not chain:
        return stage
    function, name, is_framed = stage.handler.function, stage.name, isinstance(stage, Vectorized)
    lists = stage.returns.many and not is_framed and not isinstance(stage, Stateful)
    in_place = isinstance(stage, Stateful) and stage.results == [type(None)]
    is_outside = isinstance(stage, Sink) and not stage.is_console
    may_repeat = not all(isinstance(each, RateLimit | CircuitBreaker) for each in chain)
    copied = (2 if isinstance(stage, Stateful) else 1) * may_repeat

    def handler(*arguments: Any) -> Any:
        rewind = bookmark()

        def attempt() -> Any:
            rewind()
            own = [each.copy() if is_framed else copy_value(each, {}) for each in arguments[:copied]]
            own += arguments[copied:]
            result = function(*own)
            if in_place:
                if result is not None:
                    raise TypeError("it is annotated `-> None`, to change its state in place, but returned a value")
                return own[0]
            # A generator does its work, and fails, only as it is read.
            return [copy_value(item, {}) for item in result] if lists and isinstance(result, Iterator) else result

        result = through(chain, call_at(name, arguments, len(arguments[0]) if is_framed else 1, is_outside), attempt)
        return arguments[0] if in_place and result is None else result

    other, own_handler = copy.copy(stage), copy.copy(stage.handler)
    own_handler.function = handler
    vars(other).update({"handler": own_handler} | ({"results": [object]} if in_place else {}))
    return other


def gated(operator: Operator, stage: Stage, chain: Chain) -> Operator:
    """Aggregates and merges call no handler, so their batches pass the middleware on the way in."""
    if chain and isinstance(stage, Aggregate | Merge):
        advance: Callable[[Inputs], list[Outcome]] = operator.advance

        def gated_advance(inputs: Inputs) -> list[Outcome]:
            # A merge's first edge is its catalog.
            if count := int((inputs.refs[EDGE] > 0).sum()) if isinstance(stage, Merge) else len(inputs):
                through(chain, call_at(stage.name, (), count), lambda: None)
            return advance(inputs)

        vars(operator)["advance"] = gated_advance
    return operator
