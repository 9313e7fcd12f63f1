"""A flow's settings. They pass the same checks whether the flow is being built or changed."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from notebookflow.errors import WiringError
from notebookflow.events.records import is_record
from notebookflow.events.schema import event_type
from notebookflow.events.upgrades import Upgrade
from notebookflow.graph.middleware import as_middleware
from notebookflow.graph.options import check_choice, check_name, positive
from notebookflow.graph.stages import OnError
from notebookflow.graph.topology import Topology


def _name(name: str) -> str:
    check_name("flow", name)
    return name


def _on_error(on_error: OnError) -> OnError:
    check_choice("on_error", on_error, "stop", "record")
    return on_error


def _journals(folder: str | os.PathLike[str]) -> Path:
    return Path(folder).expanduser().absolute()


def _max_batch(events: int | None) -> int | None:
    return None if events is None else positive("max_batch=", events)


def _max_rounds(rounds: int) -> int:
    return positive("max_rounds=", rounds)


def _topology(topology: Topology | None) -> Topology | None:
    """None is for a flow on its way to a worker, whose stages travel apart from it."""
    if not isinstance(topology, Topology | None):
        raise WiringError("A flow's stages are swapped with flow.replace(stage).")
    return topology


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "name": _name,
    "journals": _journals,
    "on_error": _on_error,
    "middleware": as_middleware,
    "max_batch": _max_batch,
    "max_rounds": _max_rounds,
    "topology": _topology,
}


def checked(**settings: Any) -> dict[str, Any]:
    """The settings as a flow keeps them."""
    if unknown := sorted(settings.keys() - _CHECKS.keys()):
        raise WiringError(f"A flow has no setting {unknown[0]!r}. It has {', '.join(_CHECKS)}.")
    return {name: _CHECKS[name](value) for name, value in settings.items()}


def upgrades_by_type(topology: Topology, upgrade: Mapping[type, Upgrade] | None) -> dict[str, Upgrade]:
    if upgrade is None:
        return {}
    if not isinstance(upgrade, Mapping) or not all(is_record(cls) and callable(each) for cls, each in upgrade.items()):
        raise WiringError(f"upgrade= maps event classes to functions, as in {{Order: from_old_row}}, not {upgrade!r}.")
    emitted = {name for codec in topology.codecs.values() for name in codec.events}
    for cls in upgrade:
        if event_type(cls) not in emitted:
            raise WiringError(f"upgrade= names {cls.__name__}, which no stage emits. Name the event that holds it.")
    return {event_type(cls): function for cls, function in upgrade.items()}
