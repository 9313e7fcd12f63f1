"""A transform's work as a worker gets it. Events travel as Arrow; only code is pickled, and never onto disk."""

from __future__ import annotations

import functools
import io
import linecache
import marshal
import pickle
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple, NoReturn
from uuid import uuid4

import cloudpickle
import pyarrow as pa

from notebookflow.engine.batches import Outcome, Refs
from notebookflow.engine.effects.raising import error_record
from notebookflow.engine.failures import traceback_text
from notebookflow.engine.operators.emission import Emitter
from notebookflow.events.codec import Codec
from notebookflow.events.schema import describe
from notebookflow.graph.effects import CALLER, Effect
from notebookflow.graph.handlers import Returns
from notebookflow.graph.stages import Handled

UNPACKED_ERRANDS_MAX = 16  # A worker keeps these, so what a handler caches there lasts from batch to batch.


def to_wire(array: pa.Array) -> bytes:
    """Pickling a slice would send the whole of the array that it is cut from."""
    batch, sink = pa.record_batch({"events": array}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return bytes(sink.getvalue())


def from_wire(data: bytes) -> pa.Array:
    return pa.ipc.open_stream(data).read_next_batch().column(0)


class Report(NamedTuple):
    """What became of a batch. In `outcome`, events are left out, and each error is its record and its traceback."""

    outcome: Outcome
    events: bytes | None = None
    refused: str | None = None  # What the handler called that only the run's own process can answer.


class _Refused(BaseException):
    """It is no failure of one event, so neither `except Exception` nor on_error="record" passes over it."""


class _Unrecorded:
    """The caller of effects on a worker, where there is no journal to record them in."""

    refused: str | None = None  # It is kept, in case the handler catches everything.

    def _refuse(self, what: str) -> NoReturn:
        self.refused = self.refused or what
        raise _Refused

    @property
    def is_replaying(self) -> bool:
        self._refuse("is_replaying()")

    def call(self, effect: Effect[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._refuse(f"the effect {effect.name!r}")

    def bookmark(self) -> Callable[[], None]:
        return lambda: None


def _effect_named(name: str) -> Effect[..., Any]:
    def stayed_behind(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"The effect {name!r} cannot be called on a worker.")

    return Effect(stayed_behind, name)


def _same(value: Any) -> Any:
    return value


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class CodePacker(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends a notebook's functions by value, as they were written."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.cells: dict[str, Any] = {}  # Source that is in no file, for the lines of a traceback.

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, functools._lru_cache_wrapper) and value.__module__ == "__main__":
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, CodeType):  # cloudpickle would drop the file's name, which tracebacks need.
            entry: Any = linecache.cache.get(value.co_filename, ())
            if len(entry) > 1 and entry[1] is None:
                self.cells[value.co_filename] = entry
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type) and vars(value).get("__pydantic_complete__"):
            reduced[2][0]["__pydantic_parent_namespace__"] = None  # Every local of the function that defined the model.
        return reduced


class _Packer(CodePacker):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Effect):
            return _effect_named, (value.name,)
        if isinstance(value, Handled):  # A handler may call another stage, whose executor must stay here.
            return _same, (value.handler.function,)
        return super().reducer_override(value)


class Errand:
    """Calls a handler on batches. Any pickler can send it, and an executor of threads never has to."""

    def __init__(
        self, function: Callable[..., Any], returns: Returns, takes: Sequence[Any], emits: Sequence[Any]
    ) -> None:
        """`takes` and `emits` describe each class, as its annotations may not resolve in another process."""
        self._parts = function, returns, takes, emits
        self._takes, emitted = (Codec(*zip(*described, strict=True)) for described in (takes, emits))
        self._emitter = Emitter(emitted, returns)
        self._function = self._emitter.listing(function)

    @classmethod
    def between(cls, function: Callable[..., Any], returns: Returns, takes: Codec, emits: Codec) -> Errand:
        taken, emitted = ([describe(event.cls) for event in codec.events.values()] for codec in (takes, emits))
        return cls(function, returns, taken, emitted)

    def __call__(self, events: bytes, refs: Refs, keep_going: bool) -> Report:
        caller = _Unrecorded()
        token = CALLER.set(caller)
        try:
            outcome = self._emitter.map(self._function, [self._takes.decode(from_wire(events))], refs, keep_going)
        except _Refused:
            pass
        finally:
            CALLER.reset(token)
        if caller.refused:
            return Report(Outcome(), refused=caller.refused)
        emitted, outcome.events = outcome.events, None
        for place, failure in enumerate(outcome.failures):
            error: Any = failure.error
            told: Any = error_record(error), traceback_text(error)
            outcome.failures[place] = failure._replace(error=told, event=None)
        return Report(outcome, to_wire(emitted.array) if emitted else None)

    @functools.cached_property
    def packed(self) -> bytes:
        file = io.BytesIO()
        packer = _Packer(file)
        packer.dump(self._parts)
        # Each run has its own number, so that it does not meet what an earlier one left in a worker's globals.
        return pickle.dumps((file.getvalue(), packer.cells, uuid4()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Parcel, (self.packed,)


class _Parcel(NamedTuple):
    """An errand on its way. It is opened inside the task, where a missing module is an error and breaks no worker."""

    packed: bytes

    def __call__(self, events: bytes, refs: Refs, keep_going: bool) -> Report:
        return _unpacked(self.packed)(events, refs, keep_going)


@functools.lru_cache(UNPACKED_ERRANDS_MAX)
def _unpacked(packed: bytes) -> Errand:
    parts, cells, _ = pickle.loads(packed)
    linecache.cache.update(cells)
    return Errand(*pickle.loads(parts))
