"""Whether a flow gives the same rows when it is sharded by a key, and which of its stages every shard repeats."""

from __future__ import annotations

from typing import NamedTuple

from notebookflow.errors import WiringError
from notebookflow.graph.keys import Key
from notebookflow.graph.paths import CATALOG
from notebookflow.graph.stages import Join, Sink, Source
from notebookflow.graph.stateful import Stateful
from notebookflow.graph.topology import Topology
from notebookflow.graph.triggers import Trigger, always, on_eof


class Plan(NamedTuple):
    shared: list[str]  # Catalogs and the stages that build them: whole, and the same, in every shard.
    guarded: list[str]  # Stages with state whose input has been through a handler, which could have changed the key.
    destinations: list[str]  # Sinks with one writer, which get their rows once every shard has completed.


def refusal(key: Key, reason: str) -> WiringError:
    return WiringError(f"The flow cannot be sharded by {key}: {reason}.")


def plan(topology: Topology, key: Key) -> Plan:
    catalogs = set(topology.catalog_sources)
    shared = [name for name in topology.stages if topology.sources_of[name] <= catalogs]
    guarded = []
    for name, stage in topology.stages.items():
        edges = topology.inputs[name]
        streams = [edge for edge in edges if edge.kind != CATALOG]
        reason, has_state = None, False
        if isinstance(stage, Source):
            reason = _of_source(stage, key, () if name in shared else topology.classes[name])
        elif name in shared or stage.is_placeholder:
            continue
        elif repeated := [edge.upstream for edge in streams if edge.upstream in shared]:
            reason = f"mixes sharded events with those of {repeated[0]!r}, which every shard would repeat"
        elif isinstance(stage, Stateful):
            reason, has_state = _of_fold(stage, key), True
        elif isinstance(stage, Join) and edges[0].upstream not in shared:
            reason, has_state = _of_join(stage, key), True
        if reason:
            raise refusal(key, f"{name!r} {reason}")
        if has_state and any(edge.upstream not in topology.sources for edge in edges):
            guarded.append(name)
    destinations = [name for name, stage in topology.stages.items() if isinstance(stage, Sink) and stage.destination]
    return Plan(shared, guarded, destinations)


def _of_source(source: Source, key: Key, classes: tuple[type, ...]) -> str | None:
    if source.live:
        return "is live, and the shards start only when their input has been read to its end"
    for cls in classes if source.feed else ():
        try:
            key.schemas(source.name, cls)
        except WiringError as error:
            return f"cannot be split by it. {str(error).rstrip('.')}"
    return None


def _of_fold(stage: Stateful, key: Key) -> str | None:
    if stage.key is None:
        return "has one state for all events, and each shard would fold only its own. Give it a key"
    if not _includes(stage.key, key):
        return f"keeps its state by {stage.key}, so the events of one of its keys could be in several shards"
    if isinstance(stage.emit, Trigger) and stage.emit not in (on_eof, always):
        return (
            f"has emit={stage.options['emit']}, which fires for all keys at once. "
            "Use nf.on_eof, nf.always or a predicate"
        )
    if stage.window and stage.window.lateness is not None:
        return "has lateness=, and each shard would have its own watermark, and so other late events. Leave it out"
    return None


def _of_join(stage: Join, key: Key) -> str | None:
    pairs = set(zip(stage.key.fields, stage.catalog_key.fields, strict=False))
    if _includes(stage.key, key) and _includes(stage.catalog_key, key) and all((it, it) in pairs for it in key.fields):
        return None
    return (
        f"joins on {stage.options['on']} to {stage.catalog.name!r}, which is sharded too, so a match could be in "
        "another shard. Give the catalog a source that feeds nothing else"
    )


def _includes(own: Key, key: Key) -> bool:
    if key.handler:
        return own.handler is not None and own.handler.function is key.handler.function
    return set(key.fields) <= set(own.fields)
