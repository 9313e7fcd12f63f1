"""A flow as bytes for a worker: its stages and their code, without the rest of the notebook that defined them."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import io
import os
import pickle
import threading
from typing import Any, get_type_hints

from notebookflow.connectors.files import FileFeed
from notebookflow.engine.flow import Flow
from notebookflow.engine.operators.errands import CodePacker
from notebookflow.errors import WiringError
from notebookflow.graph.handlers import Handler
from notebookflow.graph.keys import Key
from notebookflow.graph.stages import Transform
from notebookflow.graph.topology import Topology

_FRESH = {type(make()): make for make in (threading.Lock, threading.RLock, threading.Condition, threading.local)}


class _Packer(CodePacker):
    classes: dict[str, type]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Handler):
            return object.__new__, (type(value),), vars(value) | {"globals": self.classes}
        if isinstance(value, Transform) and value.executor:  # A shard is on a worker already.
            return object.__new__, (type(value),), vars(value) | {"executor": None}
        if isinstance(value, FileFeed):  # A worker has a working directory of its own.
            return object.__new__, (type(value),), vars(value) | {"path": os.path.abspath(value.path)}
        if type(value) in _FRESH:
            return _FRESH[type(value)], ()
        if value is dataclasses.MISSING:  # A copy would pass for a field's default.
            return getattr, (dataclasses, "MISSING")
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type) and dataclasses.is_dataclass(value):
            with contextlib.suppress(NameError):
                reduced[2][0].update(_resolved(value))
        return reduced


def _resolved(cls: Any) -> dict[str, Any]:
    """A dataclass's annotations as types. As text they could name what only the client's notebook has."""
    hints = get_type_hints(cls, include_extras=True)
    fields = {name: copy.copy(field) for name, field in cls.__dataclass_fields__.items()}
    for name, field in fields.items():
        field.type = hints[name]
    return {"__annotations__": {name: hints[name] for name in cls.__annotations__}, "__dataclass_fields__": fields}


def pack(flow: Flow, topology: Topology, key: Key) -> bytes:
    packer = _Packer(packed := io.BytesIO())
    taken = [edge.classes for edges in topology.inputs.values() for edge in edges]
    packer.classes = {cls.__qualname__: cls for classes in (*topology.classes.values(), *taken) for cls in classes}
    try:
        packer.dump((flow.changed(topology=None), copy.copy(topology.declared), topology.links, key))
    except (TypeError, pickle.PicklingError) as error:
        raise WiringError(
            f"Flow {flow.name!r} cannot be sent to the workers: {error}. Give a source a file, a list or a generator "
            "function rather than a generator, and open connections inside the handler that uses them."
        ) from error
    return packed.getvalue()


def unpack(packed: bytes) -> tuple[Flow, Key]:
    flow, stages, links, key = pickle.loads(packed)
    return flow.changed(topology=Topology(stages, links)), key
