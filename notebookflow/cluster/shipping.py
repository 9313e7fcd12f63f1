"""Work for a cluster's workers: stages and their code, without the rest of the notebook that defined them."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import io
import linecache
import math
import pickle
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any, get_type_hints

from notebookflow import secrecy
from notebookflow.cluster.mishaps import Mishap
from notebookflow.engine.operators.errands import CodePacker
from notebookflow.errors import FlowError, HandlerError, WiringError
from notebookflow.graph.handlers import Handler
from notebookflow.graph.stages import Transform
from notebookflow.graph.topology import Topology

WAIT_SECONDS = 0.5
_FRESH = {type(make()): make for make in (threading.Lock, threading.RLock, threading.Condition, threading.local)}


class _Packer(CodePacker):
    classes: dict[str, type]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Handler):
            return object.__new__, (type(value),), vars(value) | {"globals": self.classes}
        if isinstance(value, Transform) and value.executor:  # A shard is on a worker already.
            return object.__new__, (type(value),), vars(value) | {"executor": None}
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


def pack(cargo: Any, flow: str, topology: Topology) -> bytes:
    packer = _Packer(packed := io.BytesIO())
    taken = [edge.classes for edges in topology.inputs.values() for edge in edges]
    packer.classes = {cls.__qualname__: cls for classes in (*topology.classes.values(), *taken) for cls in classes}
    try:
        packer.dump(cargo)
    except (TypeError, pickle.PicklingError) as error:
        raise WiringError(
            f"Flow {flow!r} cannot be sent to the workers: {error}. Give a source a file, a list or a generator "
            "function rather than a generator, name a database by its URL, and open connections inside the handler "
            "that uses them."
        ) from error
    data = packed.getvalue()
    # A worker must mask the credentials that the cargo holds. It is told of no others.
    secrets = [each for each in secrecy.known() if each.encode(errors="surrogatepass") in data]
    return pickle.dumps((data, packer.cells, secrets))


def _call(packed: bytes, method: str, job: Any) -> Any:
    """The cargo is unpacked inside the task, where a missing module is an error and breaks no worker."""
    cargo, cells, secrets = pickle.loads(packed)
    for secret in secrets:
        secrecy.remember(secret)
    linecache.cache.update(cells)
    try:
        return getattr(pickle.loads(cargo), method)(job)
    except FlowError as error:
        return Mishap.of(error)


class Remote:
    """An object whose methods are called on a cluster's workers or, without a cluster, here."""

    def __init__(self, cargo: Any, cluster: Any, flow: str, topology: Topology) -> None:
        self._cargo, self._cluster, self._topology = cargo, cluster, topology
        self._packed = b"" if cluster is None else pack(cargo, flow, topology)

    def each(
        self, method: str, jobs: Iterable[Any], waiting: Callable[[], object] = bool
    ) -> Generator[Any, None, None]:
        """The results in order, and for a job that failed its error. Closing cancels the rest.

        `waiting` is called now and then.
        """
        if self._cluster is None:
            for job in jobs:
                try:
                    yield getattr(self._cargo, method)(job)
                except FlowError as error:
                    yield error
                waiting()
            return
        futures = [self._cluster.submit(_call, self._packed, method, job, pure=False) for job in jobs]
        try:
            for future in futures:
                yield self._outcome(future, waiting)
        finally:
            self._cluster.cancel(futures)  # While they are held, Dask would run a dead worker's finished ones again.

    def _outcome(self, future: Any, waiting: Callable[[], object]) -> Any:
        while not future.done():
            with contextlib.suppress(TimeoutError):
                future.exception(WAIT_SECONDS)
            waiting()
        try:
            result = future.result()
        except Exception as cause:  # Such as a task that has killed every worker it was given to.
            error = FlowError(
                secrecy.scrub(f"The cluster failed: {type(cause).__name__}: {cause}\nflow.resume() tries again.")
            )
            error.__cause__ = cause
            return error
        return result.error(self._topology) if isinstance(result, Mishap) else result

    def all(self, method: str, jobs: Iterable[Any], waiting: Callable[[], object] = bool) -> list[Any]:
        """Every job is done, and then the failure that one process would have met first is raised."""
        results = list(self.each(method, jobs, waiting))
        if errors := [each for each in results if isinstance(each, FlowError)]:
            raise min(errors, key=_origin_of)
        return results


def _origin_of(error: FlowError) -> float:
    """A shard that met an invalid row got through all that came before it, so any handler's failure is earlier."""
    return error.origin if isinstance(error, HandlerError) and error.origin is not None else math.inf
