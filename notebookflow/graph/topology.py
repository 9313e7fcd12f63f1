"""A flow's stages in order, and the event types on each edge. Making one checks the wiring."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from notebookflow.errors import WiringError
from notebookflow.events.codec import Codec, codec_for
from notebookflow.events.schema import describe, event_type, first_difference, shape
from notebookflow.events.tagged import Unstorable
from notebookflow.events.upgrades import Upgrade
from notebookflow.graph.definitions import Definitions
from notebookflow.graph.middleware import Middleware
from notebookflow.graph.paths import CATALOG, FEEDBACK, Link
from notebookflow.graph.stages import Join, Sink, Source, Stage


@dataclass(frozen=True)
class Edge:
    upstream: str
    stage: str
    kind: str
    index: int  # Among the inputs of `stage`: the catalog first, then as declared.
    codec: Codec  # The types that it carries, as the classes that `stage` is given.
    classes: tuple[type, ...]


def gather(stages: Iterable[Stage]) -> dict[str, Stage]:
    """The stages by name, in declared order. A catalog that no path names is added after its join."""
    named: dict[str, Stage] = {}
    for stage in stages:
        if named.setdefault(stage.name, stage) is not stage:
            raise WiringError(f"Two stages are named {stage.name!r}. Give one another name=, or build its path again.")
    pending = list(named.values())
    for stage in pending:
        if isinstance(stage, Join) and stage.catalog.name not in named:
            named[stage.catalog.name] = stage.catalog
            pending.append(stage.catalog)
    folded: dict[str, str] = {}
    for name in named:
        if folded.setdefault(name.casefold(), name) != name:
            raise WiringError(f"Stages {folded[name.casefold()]!r} and {name!r} would share a file on some systems.")
    return named


class Topology:
    def __init__(self, stages: dict[str, Stage], links: Sequence[Link]) -> None:
        self.declared = stages
        self.links = links
        self.middleware: dict[str, tuple[Middleware, ...]] = {}  # Of the stages that have any, once a run is made.
        self.upgrades: dict[str, Upgrade] = {}  # By event type, likewise.
        self.definitions = Definitions(stages.values())
        implied = [Link(each.catalog.name, each.name, CATALOG) for each in stages.values() if isinstance(each, Join)]
        # `catalog >> join` only says again what the join's own declaration does.
        written = [link for link in dict.fromkeys(links) if not _restates(link, implied, links)]
        self.stages = {name: stages[name] for name in _in_order(list(stages), [*implied, *written])}
        self.sources = {name: stage for name, stage in stages.items() if isinstance(stage, Source)}
        current = self.definitions.current
        self.classes = {name: self._bind(name, stage.emitted(current)) for name, stage in self.stages.items()}
        self.inputs: dict[str, list[Edge]] = {name: [] for name in self.stages}
        self.outputs: dict[str, list[Edge]] = {name: [] for name in self.stages}
        for link in (*implied, *written):
            edge = self._edge(link)
            self.inputs[edge.stage].append(edge)
            self.outputs[edge.upstream].append(edge)
        for name, stage in self.stages.items():
            if isinstance(stage, Sink):
                self.classes[name] = _one_of_each(name, [cls for edge in self.inputs[name] for cls in edge.classes])
        self.codecs = {name: codec_for(*classes) for name, classes in self.classes.items()}
        self.has_feedback = any(link.kind == FEEDBACK for link in links)

    def _bind(self, stage: str, classes: Sequence[type]) -> tuple[type, ...]:
        current = [self.definitions.current(cls) for cls in classes]
        for cls in current:
            try:
                self.definitions.check_enums(cls)
            except Unstorable as error:
                raise WiringError(f"{stage!r} emits {cls.__name__}, which cannot be journaled: {error}.") from None
        return _one_of_each(stage, current)

    def _edge(self, link: Link) -> Edge:
        upstream, stage = self.stages[link.upstream], self.stages[link.stage]
        if isinstance(stage, Source):
            raise WiringError(f"{stage.name!r} is a source, so {upstream.name!r} cannot feed it.")
        if isinstance(upstream, Sink):
            raise WiringError(f"{upstream.name!r} is a sink and emits nothing, so it cannot feed {stage.name!r}.")
        wanted = stage.references if isinstance(stage, Join) and link.kind == CATALOG else stage.takes
        wanted = tuple(map(self.definitions.current, wanted))
        offered = self.classes[link.upstream]
        classes = tuple(found for cls in offered if (found := _accepted(link, cls, wanted)))
        if not classes:
            role = " as its reference" if link.kind == CATALOG else ""
            raise WiringError(
                f"{stage.name!r} takes {_names(wanted)}{role}, but {upstream.name!r} emits {_names(offered)}. "
                "Put a stage between them."
            )
        return Edge(*link, len(self.inputs[link.stage]), codec_for(*classes), classes)

    def reach(self, *stages: str, upstream: bool = True) -> set[str]:
        """These stages, and all that their events come from (or go to)."""
        found, pending = set(stages), list(stages)
        for name in pending:
            for edge in (self.inputs if upstream else self.outputs)[name]:
                if (other := edge.upstream if upstream else edge.stage) not in found:
                    found.add(other)
                    pending.append(other)
        return found

    @cached_property
    def sources_of(self) -> dict[str, set[str]]:
        reached = {source: self.reach(source, upstream=False) for source in self.sources}
        return {name: {source for source in reached if name in reached[source]} for name in self.stages}

    @cached_property
    def catalog_sources(self) -> list[str]:
        """The finite sources that reach only catalogs."""
        feeds_only_catalogs: dict[str, bool] = {}
        for name in reversed(self.stages):
            edges = [edge for edge in self.outputs[name] if edge.kind != FEEDBACK]
            feeds_only_catalogs[name] = bool(edges) and all(
                edge.kind == CATALOG or feeds_only_catalogs[edge.stage] for edge in edges
            )
        return [name for name, source in self.sources.items() if not source.live and feeds_only_catalogs[name]]

    @cached_property
    def finite_sources(self) -> list[str]:
        """In the order in which they are read. Among catalogs, one that another's rows are joined to comes first."""
        depth = dict.fromkeys(self.sources, 0)
        for name, stage in reversed(self.stages.items()):
            if isinstance(stage, Join):
                catalog = self.sources_of[stage.catalog.name]
                deepest = max((depth[each] for each in self.sources_of[name] - catalog), default=0)
                depth |= {each: max(depth[each], deepest + 1) for each in catalog}
        first = sorted(self.catalog_sources, key=lambda name: -depth[name])
        return first + [name for name, source in self.sources.items() if not source.live and name not in first]

    def describe(self) -> dict[str, Any]:
        """The stages and edges, as the manifest has them."""
        stages = {
            name: {
                "kind": stage.kind,
                "schemas": self.codecs[name].schemas,
                "placeholder": stage.is_placeholder,
                "live": isinstance(stage, Source) and stage.live,
                "options": stage.options,
                "code": {role: handler.shown_source for role, handler in stage.handlers.items()},
                "fingerprint": " ".join(handler.fingerprint for handler in stage.handlers.values()),
            }
            for name, stage in self.stages.items()
        }
        edges = [
            {"from": edge.upstream, "to": edge.stage, "kind": edge.kind, "types": list(edge.codec.events)}
            for edges in self.inputs.values()
            for edge in edges
        ]
        return {"stages": stages, "edges": edges}


def _restates(link: Link, implied: Sequence[Link], links: Sequence[Link]) -> bool:
    """A stage that is joined to itself has no other input; otherwise an edge from the catalog is the implied one."""
    has_other_input = any(other.stage == link.stage and other.upstream != link.upstream for other in links)
    return link.kind != FEEDBACK and Link(link.upstream, link.stage, CATALOG) in implied and has_other_input


def _names(classes: Sequence[type]) -> str:
    return " | ".join(cls.__name__ for cls in classes)


def _accepted(link: Link, cls: type, wanted: Sequence[type]) -> type | None:
    """The class as which a stage that takes `wanted` is given events of `cls`, if it takes them."""
    for option in wanted:
        if option is not object and event_type(option) == event_type(cls) and not issubclass(cls, option):
            ours, theirs = describe(cls)[0], describe(option)[0]
            if shape(ours) != shape(theirs):
                raise WiringError(
                    f"{link.stage!r} takes {option.__name__} and {link.upstream!r} emits {cls.__name__}, but they are "
                    f"different definitions: {first_difference(ours, theirs)}."
                )
            return option
    return cls if issubclass(cls, tuple(wanted)) else None


def _one_of_each(stage: str, classes: Sequence[type]) -> tuple[type, ...]:
    named: dict[str, type] = {}
    for cls in classes:
        known = named.setdefault(event_type(cls), cls)
        if known.__name__ != cls.__name__ or shape(describe(known)[0]) != shape(describe(cls)[0]):
            raise WiringError(
                f"At {stage!r}, {known.__name__} and {cls.__name__} both have the event type {event_type(cls)!r}. "
                "Give each its own event_type."
            )
    return tuple(named.values())


def _in_order(names: list[str], links: Sequence[Link]) -> list[str]:
    """Topological order, and declared order where that leaves a choice."""
    waits_for: dict[str, set[str]] = {name: set() for name in names}
    feeds: dict[str, set[int]] = {name: set() for name in names}
    place = {name: index for index, name in enumerate(names)}
    for upstream, stage, kind in links:
        if kind != FEEDBACK:
            waits_for[stage].add(upstream)
            feeds[upstream].add(place[stage])
    ready, order = [place[name] for name in names if not waits_for[name]], []
    while ready:
        order.append(name := names[heapq.heappop(ready)])
        for index in feeds[name]:
            waits_for[names[index]].discard(name)
            if not waits_for[names[index]]:
                heapq.heappush(ready, index)
    if stuck := [name for name in names if waits_for[name]]:
        raise WiringError(f"There is a cycle among {', '.join(map(repr, stuck))}. Write its way back as `a << b`.")
    return order
