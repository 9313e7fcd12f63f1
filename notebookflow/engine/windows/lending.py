"""Events that a window's fold must leave as they are. It gets copies, unless its stage only reads their values."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from notebookflow.engine.batches import ORIGIN, Inputs, Refs
from notebookflow.events.codec import Codec, Events
from notebookflow.graph.reading import fold_only_reads
from notebookflow.graph.stateful import Stateful

Lend = Callable[[Codec, list[Any]], list[Any]]


def lender(stage: Stateful) -> Lend:
    return lambda codec, events: events if fold_only_reads(stage, codec) else codec.copy(events)


class SharedInputs(Inputs):
    """Inputs that other windows take too. They are built once, if at all."""

    def __init__(self, share: Inputs, originals: Callable[[], list[Any]], lend: Lend) -> None:
        super().__init__([Events(part.codec, part.array) for part in share.parts], share.refs, share.order)
        self._originals, self._lend = originals, lend

    def objects(self) -> list[Any]:
        if len(self.parts) > 1:
            return self.fresh()
        return self._lend(self.parts[0].codec, list(map(self._originals().__getitem__, self.refs[ORIGIN].tolist())))


class HeldInputs(Inputs):
    """Inputs that were held as objects. They become columns only for an aggregate, or after a failure."""

    def __init__(self, codec: Codec, originals: list[Any], refs: Refs, lend: Lend) -> None:
        self.refs, self.order = refs, None
        self._codec, self._originals, self._lend = codec, originals, lend

    @cached_property
    def parts(self) -> list[Events]:  # type: ignore[override]
        return [Events(self._codec, self._codec.encode(self._originals.copy()).array)]

    def objects(self) -> list[Any]:
        return self._lend(self._codec, self._originals.copy())

    release = objects
