"""Flows whose types fit, but which could never work."""

from __future__ import annotations

from notebookflow.errors import WiringError
from notebookflow.events.schema import Schema, type_text
from notebookflow.graph.aggregates import kind_of
from notebookflow.graph.paths import CATALOG, FEEDBACK, STREAM
from notebookflow.graph.stages import Join, Source
from notebookflow.graph.stateful import Stateful
from notebookflow.graph.topology import Topology
from notebookflow.graph.triggers import on_eof
from notebookflow.graph.windows import Windows

_NUMBERS = ("bool", "int", "float", "Decimal")


def check(topology: Topology) -> Topology:
    if not topology.sources:
        raise WiringError("The flow has no source. Start a path with nf.source(...).")
    for name, stage in topology.stages.items():
        if not isinstance(stage, Source) and not any(edge.kind == STREAM for edge in topology.inputs[name]):
            raise WiringError(f"Nothing feeds {name!r}. Put it after a stage, as in `source >> {name}`.")
        if isinstance(stage, Stateful):
            _check_stateful(topology, stage)
            if stage.window:
                _check_window(topology, stage, stage.window)
        if isinstance(stage, Join):
            _check_keys(topology, stage)
            if stage.how != "wait":
                _check_catalog_fills(topology, stage)
        if isinstance(stage, Source) and (unique := getattr(stage.feed, "unique", None)):
            unique.schemas(name, topology.classes[name][0])
    return topology


def _check_stateful(topology: Topology, stage: Stateful) -> None:
    edges = topology.inputs[stage.name]
    for cls in (cls for edge in edges for cls in edge.classes if stage.key):
        stage.key.schemas(stage.name, cls)  # type: ignore[union-attr]
    in_cycle = topology.has_feedback and stage.name in topology.reach(*(edge.upstream for edge in edges))
    if in_cycle and stage.waits_for_end:
        raise WiringError(
            f"{stage.name!r} emits at the end of input, but its own output is fed back to it, so that end never comes. "
            "Give it emit=nf.always."
        )


def _check_window(topology: Topology, stage: Stateful, window: Windows) -> None:
    for cls in (cls for edge in topology.inputs[stage.name] for cls in edge.classes):
        window.check_time(stage.name, cls)
    live = sorted(name for name in topology.sources_of[stage.name] if topology.sources[name].live)
    if live and window.lateness is None:
        raise WiringError(
            f"The windows of {stage.name!r} would never close, because {live[0]!r} is live. Say how long to wait for "
            f'events that arrive out of order, as in nf.{window.kind}(..., lateness="10s").'
        )
    if window.kind == "session" and stage.emit != on_eof:
        raise WiringError(f"{stage.name!r} cannot take emit=: a session is folded, and emits, only when it closes.")


def _kind_of_key(schema: Schema | None) -> str | None:
    """Keys of different kinds are never equal. None stands for any kind."""
    if not schema or (kind := kind_of(schema)) in ("any", "enum", "union"):
        return None
    return "number" if kind in _NUMBERS else kind


def _check_keys(topology: Topology, join: Join) -> None:
    catalog, *streams = topology.inputs[join.name]
    theirs = [join.catalog_key.schemas(join.name, cls) for cls in catalog.classes]
    ours = [join.key.schemas(join.name, cls) for edge in streams for cls in edge.classes]
    if not (join.key.fields and join.catalog_key.fields):
        return
    if (join.key.is_tuple, len(join.key.fields)) != (join.catalog_key.is_tuple, len(join.catalog_key.fields)):
        raise WiringError(f"{join.name!r} could never match: key= and catalog_key= have different numbers of fields.")
    for left, right in ((left, right) for left in ours for right in theirs):
        for name, one, other in zip(join.key.fields, left, right, strict=True):
            if one and other and len({_kind_of_key(one), _kind_of_key(other)} - {None}) == 2:
                raise WiringError(
                    f"{join.name!r} could never match: {name!r} is {type_text(one)} in its events, but its catalog "
                    f"{catalog.upstream!r} has {type_text(other)}."
                )


def _check_catalog_fills(topology: Topology, join: Join) -> None:
    def fed(names: set[str]) -> set[str]:
        return {name for name in names if not topology.sources[name].is_placeholder}

    def ends_late(stage: str) -> set[str]:
        """The sources whose end must come before anything that `stage` emits."""
        found = topology.stages[stage]
        if isinstance(found, Stateful) and found.waits_for_end:
            return topology.sources_of[stage]
        waits = [ends_late(edge.upstream) for edge in topology.inputs[stage] if edge.kind == STREAM]
        return set.intersection(*waits) if waits else set()

    streams = [edge.upstream for edge in topology.inputs[join.name] if edge.kind not in (CATALOG, FEEDBACK)]
    # Only stream edges count: the catalog of an earlier join sends no event of its own down the stream.
    reached = list(streams)
    for name in reached:
        reached += {edge.upstream for edge in topology.inputs[name] if edge.kind == STREAM}.difference(reached)
    stream = fed(topology.sources.keys() & reached)
    catalog = fed(topology.sources_of[join.catalog.name])
    turn = {name: index for index, name in enumerate(topology.finite_sources)}
    last = len(turn)  # Live sources share the last turn.
    if not stream or not catalog:
        return
    held = set.intersection(*map(ends_late, streams))
    starts = max(turn.get(name, last) for name in held) if held else min(turn.get(name, last) for name in stream)
    first = min(stream, key=lambda name: (turn.get(name, last), name))
    if late := sorted(name for name in catalog - stream if last > turn.get(name, last) > starts):
        cause, cure = f"{late[0]!r} is read after {first!r}", f"Declare a path from {late[0]!r} first, or give"
    elif starts < last and not catalog & turn.keys():
        cause, cure = f"it is live, and the finite {first!r} is read before live sources", "Give"
    elif not held and any(turn.get(name, last) >= starts for name in fed(ends_late(join.catalog.name))):
        cause, cure = (
            f"it emits at the end of its input, after {first!r} has begun",
            "Use emit=nf.always there, or give",
        )
    else:
        return
    raise WiringError(
        f'The catalog {join.catalog.name!r} of {join.name!r} cannot fill in time: {cause}. {cure} the join how="wait".'
    )
