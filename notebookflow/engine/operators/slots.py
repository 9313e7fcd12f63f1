"""What every fold shares. Each key has a slot, numbered as keys are first seen; lineage names slots, not keys."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from notebookflow.engine.batches import EDGE, ORIGIN, OWN, SEQ, Failure, Inputs, Operator, Outcome, Refs
from notebookflow.engine.effects.sites import here
from notebookflow.engine.operators.emission import Emitter, Errors
from notebookflow.events.codec import Codec, Indices
from notebookflow.graph.stateful import Stateful
from notebookflow.graph.windows import Window

UNSEEN: Any = object()
_EDGES_MAX = 1 << 16  # An input is remembered as one number, its name: seq * _EDGES_MAX + edge.
NO_INPUT = -_EDGES_MAX

Undo = list[Callable[[], None]]
# The window that a fold is of, or several that it folds at once. Then each input comes with its window's place in
# the list where its origin would be, and each slot is that of a place and a key.
Within = Window | list[Window] | None


class Slots(dict[Any, int]):
    def __init__(self) -> None:
        self.keys_: list[Any] = []
        self.states: list[Any] = []

    def __missing__(self, key: Any) -> int:
        slot = self[key] = len(self.states)
        self.keys_.append(key)
        self.states.append(UNSEEN)
        return slot

    def fill(self, keys: list[Any], states: list[Any]) -> None:
        self.keys_, self.states = keys, states
        self.update(zip(keys, range(len(states)), strict=True))

    def forget_from(self, slot: int) -> None:
        for key in self.keys_[slot:]:
            del self[key]
        del self.keys_[slot:], self.states[slot:]


class Fold(Operator):
    def __init__(self, stage: Stateful, codec: Codec, within: Within) -> None:
        self._stage = stage
        self._within = within
        self._is_of_many = isinstance(within, list)
        self._emitter = Emitter(codec, stage.returns)
        self._slots = Slots()
        self._changed: dict[int, int] = {}  # Slots with something to emit, in first-changed order, to their last input.
        self._count = 0
        self._trail: Undo | None = None  # While it advances provisionally, how to undo each thing done so far.

    def save(self) -> dict[str, Any]:
        return {"changed": [list(self._changed), list(self._changed.values())], "count": self._count}

    def load(self, saved: Any) -> None:
        self._changed, self._count = dict(zip(*saved["changed"], strict=True)), saved["count"]

    def provisionally(self, inputs: Inputs) -> tuple[list[Outcome], Callable[[], None]]:
        """Advance past failures, and also give what takes that back. Windows that overlap need it."""
        trail = self._trail = Undo()
        changed, count = self._changed if self._stage.is_deferred else self._changed.copy(), self._count

        def take_back() -> None:
            for restore in reversed(trail):
                restore()
            self._changed, self._count = changed, count

        try:
            return self.advance(inputs), take_back
        finally:
            self._trail = None

    def _change(self, slots: list[int], names: list[int]) -> None:
        """These slots have something to emit later, and these are their last inputs."""
        changed = self._changed
        if self._trail is not None and self._stage.is_deferred:
            before = dict(zip(slots, map(changed.get, slots), strict=True))

            def restore() -> None:
                for slot, name in before.items():
                    if name is None:
                        del changed[slot]
                    else:
                        changed[slot] = name

            self._trail.append(restore)
        changed.update(zip(slots, names, strict=True))

    def _in_stretches(
        self, count: int, attempt: Callable[[int, int, Undo], tuple[Outcome, int | None]]
    ) -> list[Outcome]:
        """Fold `count` inputs so that one that fails leaves no trace in the state.

        `attempt` folds a stretch of them and says how to undo that. If it fails, it also says how many to try next,
        which is 0 if the first one failed.
        """
        outcomes, start, size = [], 0, count
        while start < count:
            stop, undo = min(count, start + size), Undo()
            outcome, failed = attempt(start, stop, undo)
            if failed is None:
                outcomes.append(outcome)
                if self._trail is not None:
                    self._trail += undo
                start, size = stop, size * 2
                continue
            for restore in undo:
                restore()
            if failed:
                size = failed
                continue
            outcomes.append(Outcome(failures=outcome.failures))
            start, size = start + 1 if self.keep_going else count, 1
        return outcomes

    def _snapshots(self, slots: list[int]) -> tuple[list[Any], Errors]:
        """What each of these slots emits now."""
        raise NotImplementedError

    def flush(self, origin: int) -> list[Outcome]:
        changed, self._changed = self._changed, {}
        if not changed:
            return []
        origins = [self._slots.keys_[slot][0] for slot in changed] if self._is_of_many else origin
        lineage, site = lineage_of(origins, np.array(list(changed.values())), list(changed)), here()
        site.refs, site.within, site.role = lineage, self._within, " output"
        results, errors = self._snapshots(list(changed))
        emitted, makers = self._emitter.pack(results, errors)
        failures = [Failure(int(lineage[ORIGIN, index]), OWN, OWN, errors[index]) for index in sorted(errors)]
        return [Outcome(emitted, lineage if makers is None else lineage.take(makers, axis=1), failures=failures)]


def names_of(refs: Refs) -> Indices:
    names: Indices = refs[SEQ] * _EDGES_MAX + refs[EDGE]
    return names


def lineage_of(origins: Any, names: Any, slots: Any) -> Refs:
    lineage = np.empty((4, len(names)), np.int64)
    lineage[ORIGIN], lineage[-1] = origins, slots
    lineage[SEQ], lineage[EDGE] = np.divmod(names, _EDGES_MAX)
    return lineage
