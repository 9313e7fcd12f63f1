"""A flow as plain data, with its handlers, so that the engine and the naive interpreter can both run it.

Every handler is sensitive to order, and many spoil their inputs: a wrong order or a shared object changes a result.
"""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from pydantic import BaseModel

import notebookflow as nf

MODULUS = 10_007
HOPS_MAX = 2


class Flat(BaseModel):
    key: int
    value: int
    hops: int = 0


@dataclass
class Plain:
    key: int
    value: int
    hops: int = 0


class Nested(BaseModel):
    key: int
    value: int
    hops: int = 0
    trail: list[int] = []


TYPES = (Flat, Plain, Nested)


@dataclass
class Node:
    name: str
    kind: str  # source, transform, stateful, join or sink
    takes: tuple = ()
    emits: tuple = ()
    style: str = ""  # A source's feed, a transform's shape, a stateful's output, or a join's `how`.
    salt: int = 0
    fails: bool = False
    mutates: bool = False
    rows: list = field(default_factory=list)  # A finite source's events, as dicts.
    keyed: bool = False
    seeded: bool = False  # `initial_from`, not `initial`.
    in_place: bool = False
    emit: str | int = "on_eof"  # Or "always", "predicate", or the n of `every`.


@dataclass(frozen=True)
class Edge:
    start: str
    end: str
    kind: str = "stream"  # Or catalog, or feedback.


@dataclass
class Plan:
    nodes: dict[str, Node]
    edges: list[Edge]
    sends: list[tuple[str, list[dict]]]  # What arrives at the inboxes, in order.
    on_error: str = "stop"

    def fixed(self):
        """The same plan with handlers that no longer raise."""
        return replace(self, nodes={name: replace(node, fails=False) for name, node in self.nodes.items()})

    def inputs(self, name):
        return sorted((edge for edge in self.edges if edge.end == name), key=lambda edge: edge.kind != "catalog")

    def outputs(self, name):
        return [edge for edge in self.edges if edge.start == name]

    def upstream(self, name, kinds=("stream", "catalog", "feedback")):
        """The stage itself, and all that reach it over edges of these kinds."""
        found = {name}
        while more := {edge.start for edge in self.edges if edge.end in found and edge.kind in kinds} - found:
            found |= more
        return found

    def sources(self, name, kinds=("stream", "catalog", "feedback")):
        return {each for each in self.upstream(name, kinds) if self.nodes[each].kind == "source"}

    @property
    def event_count(self):
        return sum(len(node.rows) for node in self.nodes.values()) + sum(len(rows) for _, rows in self.sends)


def plain(event):
    """An event as a value that can be kept and compared."""
    return type(event).__name__, event.key, event.value, event.hops, tuple(getattr(event, "trail", ()))


def _make(cls, key, value, hops):
    extra = {"trail": [value % 10]} if cls is Nested else {}
    return cls(key=key, value=value % MODULUS, hops=hops, **extra)


def _read(node, event):
    number = event.value * 31 + sum(getattr(event, "trail", ())) + node.salt
    if node.mutates:
        event.value += 1
        if isinstance(event, Nested):
            event.trail.append(node.salt)
    return number


def _maybe_fail(node, number):
    if node.fails and number % 6 == 0:
        raise ValueError(f"{node.name} cannot take {number}")


def _annotate(function, returns, **parameters):
    function.__annotations__ = {**parameters, "return": returns}
    return function


def _union(types):
    return functools.reduce(operator.or_, types)


def transform_handler(node):
    def one(event):
        number = _read(node, event)
        _maybe_fail(node, number)
        if node.style == "same":
            return event
        if node.style == "loop":
            return _make(node.emits[0], event.key, number, event.hops + 1) if event.hops < HOPS_MAX else None
        if number % 4 == 0:
            return None
        return _make(node.emits[number % len(node.emits)], (event.key + number % 2) % 4, number, event.hops)

    def lazy(event):
        number = _read(node, event)
        reused = _make(node.emits[0], event.key, number, event.hops)
        for _ in range(number % 3):
            reused.value += 1
            yield reused
        _maybe_fail(node, number)

    def listed(event):
        number = _read(node, event)
        _maybe_fail(node, number)
        return [_make(node.emits[-1], event.key, number, event.hops)] * (number % 3) + [
            _make(node.emits[0], event.key, number + 1, event.hops)
        ] * (number % 2)

    out, takes = _union(node.emits), _union(node.takes)
    if node.style == "lazy":
        return _annotate(lazy, Iterator[out], event=takes)
    if node.style == "listed":
        return _annotate(listed, list[out], event=takes)
    return _annotate(one, out | None, event=takes)


def initial_state(node):
    return _make(Nested, 0, node.salt, 0)


def state_from(node):
    def seed(event):
        return _make(Nested, event.key, event.value + node.salt, 0)

    return _annotate(seed, Nested, event=_union(node.takes))


def fold_handler(node):
    def fold(state, event):
        number = _read(node, event)
        if not node.in_place:
            state = Nested(key=state.key, value=state.value, trail=list(state.trail))
        state.key, state.value, state.hops = event.key, (state.value * 7 + number) % MODULUS, event.hops
        state.trail.append(number % 10)
        del state.trail[:-3]
        _maybe_fail(node, number)  # After the damage, which must be undone.
        return None if node.in_place else state

    return _annotate(fold, None if node.in_place else Nested, state=Nested, event=_union(node.takes))


def output_handler(node):
    def unkeyed(state):
        return None if state.value % 5 == 0 else _make(node.emits[0], state.key, state.value, state.hops)

    def keyed(key, state):
        return [_make(node.emits[0], key, state.value + extra, state.hops) for extra in range(state.value % 3)]

    if node.style == "state":
        return None
    if node.keyed:
        return _annotate(keyed, list[node.emits[0]], key=int, state=Nested)
    return _annotate(unkeyed, node.emits[0] | None, state=Nested)


def is_due(state, event):
    return state.value % 3 == 0


def join_handler(node, references):
    def combine(event, reference):
        number = _read(node, event) + (0 if reference is None else reference.value)
        _maybe_fail(node, number)
        return None if number % 7 == 0 else _make(node.emits[0], event.key, number, event.hops)

    reference = _union(references) | None if node.style == "left" else _union(references)
    return _annotate(combine, node.emits[0] | None, event=_union(node.takes), reference=reference)


def _sink_handler(node, deliver):
    def hand_over(event, delivery):
        deliver(node.name, delivery.id, plain(event))
        _read(node, event)

    hand_over.__annotations__ = {"event": _union(node.takes), "return": None}
    return hand_over


def _feed(node):
    def generate():
        yield from node.rows

    if node.style == "inbox":
        return nf.inbox()
    if node.style == "objects":
        return [node.emits[0](**row) for row in node.rows]
    return generate if node.style == "generator" else node.rows


def _stage(plan, node, stages, deliver):
    if node.kind == "source":
        return nf.source(node.name, node.emits[0], _feed(node))
    if node.kind == "transform":
        return nf.transform(name=node.name)(transform_handler(node))
    if node.kind == "sink":
        return nf.sink(name=node.name)(_sink_handler(node, deliver))
    if node.kind == "join":
        catalog = plan.inputs(node.name)[0].start
        declare = nf.join(name=node.name, catalog=stages[catalog], on="key", how=node.style)
        return declare(join_handler(node, plan.nodes[catalog].emits))
    emit = {"on_eof": nf.on_eof, "always": nf.always, "predicate": is_due}.get(node.emit) or nf.every(node.emit)
    start = {"initial_from": state_from(node)} if node.seeded else {"initial": initial_state(node)}
    key = "key" if node.keyed else None
    return nf.stateful(name=node.name, key=key, output=output_handler(node), emit=emit, **start)(fold_handler(node))


def wire(plan, deliver):
    """The plan's stages by name, and the paths between them. Every sink calls `deliver`."""
    stages = {}
    for node in plan.nodes.values():
        stages[node.name] = _stage(plan, node, stages, deliver)
    paths = [stages[name] for name, node in plan.nodes.items() if node.kind == "source"]
    for edge in plan.edges:
        if edge.kind == "stream":
            paths.append(stages[edge.start] >> stages[edge.end])
        elif edge.kind == "feedback":
            paths.append(stages[edge.end] << stages[edge.start])
    return stages, paths


def build(plan, deliver=lambda sink, delivery_id, event: None, **options):
    """The plan as a real flow."""
    _, paths = wire(plan, deliver)
    return nf.Flow("planned", *paths, **({"on_error": plan.on_error} | options))
