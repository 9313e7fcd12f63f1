"""The stateful operator: a fold that calls a handler for each event."""

from __future__ import annotations

from collections.abc import Callable
from itertools import repeat
from sys import getrefcount
from typing import Any

import numpy as np

from notebookflow.engine.batches import (
    ORIGIN,
    Inputs,
    Outcome,
    Refs,
    failure_at,
    with_link,
)
from notebookflow.engine.effects.sites import here
from notebookflow.engine.operators.emission import Errors
from notebookflow.engine.operators.slots import NO_INPUT, UNSEEN, Fold, Undo, Within, lineage_of, names_of
from notebookflow.events.buffers import to_indices
from notebookflow.events.codec import Codec
from notebookflow.events.records import Current, copy_value
from notebookflow.graph.handlers import Handler
from notebookflow.graph.reading import fold_only_reads
from notebookflow.graph.stateful import NO_INITIAL, Stateful
from notebookflow.graph.triggers import always


class Folding(Fold):
    def __init__(self, stage: Stateful, codec: Codec, current: Current, within: Within = None) -> None:
        super().__init__(stage, codec, within)
        self._initial = stage.initial if stage.initial is NO_INITIAL else copy_value(stage.initial, {}, current)
        self._output = self._emitter.listing(_output_of(stage, within))

    def state(self) -> Any:
        slots = self._slots
        if self._stage.key:
            return copy_value(dict(zip(slots.keys_, slots.states, strict=True)), {})
        return copy_value(slots.states[0] if slots else None if self._initial is NO_INITIAL else self._initial, {})

    def peek(self, limit: int) -> tuple[int | None, list[tuple[Any, Any]]]:
        first = list(zip(self._slots.keys_[:limit], self._slots.states[:limit], strict=True))
        if self._stage.key:
            return len(self._slots), first
        return None, first or ([] if self._initial is NO_INITIAL else [(None, self._initial)])

    def save(self) -> dict[str, Any]:
        return super().save() | {"states": dict(zip(self._slots.keys_, self._slots.states, strict=True))}

    def load(self, saved: Any) -> None:
        super().load(saved)
        self._slots.fill(list(saved["states"]), list(saved["states"].values()))

    def only_reads(self, codec: Codec) -> bool:
        return fold_only_reads(self._stage, codec)

    def _seed(self, event: Any) -> Any:
        if self._stage.initial_from:
            # Copied both ways: the event is about to be folded, and the result may be shared with other keys.
            return copy_value(self._stage.initial_from.function(copy_value(event)), {})
        return copy_value(self._initial, {})

    def advance(self, inputs: Inputs) -> list[Outcome]:
        if not self.keep_going:
            return [self._fold(inputs.release(), inputs.refs, None)[0]]
        events = inputs.objects()

        def attempt(start: int, stop: int, undo: Undo) -> tuple[Outcome, int | None]:
            outcome, failed = self._fold(events[start:stop], inputs.refs[:, start:stop], undo)
            if failed is not None:  # The handler may have changed the events that are to be folded again.
                events[start:stop] = inputs.take(np.arange(start, stop)).fresh()
            return outcome, failed

        return self._in_stretches(len(inputs), attempt)

    def _save(self, slots: list[int], known: int) -> Callable[[], None]:
        states, count = self._slots.states, self._count
        saved = {slot: copy_value(states[slot], {}) for slot in set(slots) if slot < known}
        changed = self._changed if self._stage.is_deferred else self._changed.copy()

        def restore() -> None:
            self._slots.forget_from(known)
            self._changed, self._count = changed, count
            for slot, state in saved.items():
                states[slot] = state

        return restore

    def _fold(self, events: list[Any], refs: Refs, undo: Undo | None) -> tuple[Outcome, int | None]:
        """Fold up to the first failure, and give its position too."""
        stage, known = self._stage, len(self._slots)
        errors: Errors = {}
        slots: list[int] = []
        keys = map(stage.key.of, events) if stage.key else repeat(None, len(events))
        try:
            placed = zip(refs[ORIGIN].tolist(), keys, strict=False) if self._is_of_many else keys
            slots += map(self._slots.__getitem__, placed)
        except Exception as error:
            errors[len(slots)] = error
        if undo is not None:
            undo.append(self._save(slots, known))
        folded = with_link(refs[:, : len(slots)], to_indices(slots))
        names = [] if stage.emit == always else names_of(refs).tolist()
        results: list[Any] = []
        due: list[
            tuple[int, int, int]
        ] = []  # For each result of a trigger: the input's position, a slot, its last input.
        site = here()
        site.refs, site.within, site.role = refs, self._within, ""
        self._loop(events, slots, names, results, due, errors)

        lineage = folded
        if due:
            places, due_slots, parents = np.array(due[: len(results)], np.int64).reshape(-1, 3).T
            lineage = lineage_of(refs[ORIGIN, places], parents, due_slots)
        refused: Errors = {}
        emitted, makers = self._emitter.pack(results, refused)
        errors |= {due[index][0] if due else index: error for index, error in refused.items()}
        lineage = lineage[:, : len(results)] if makers is None else lineage.take(makers, axis=1)
        failed = min(errors, default=None)
        if failed is None and stage.is_deferred:
            self._change(slots, names)
        failures = [] if failed is None else [failure_at(refs, failed, errors[failed])]
        return Outcome(emitted, lineage, folded, [], failures, folded), failed

    def _loop(
        self, events: list[Any], slots: list[int], names: list[int], results: list[Any], due: list[Any], errors: Errors
    ) -> None:
        """It uses `events` up, so that each result can take the memory of an input just freed."""
        stage, states, keys = self._stage, self._slots.states, self._slots.keys_
        handler, output = stage.handler.function, self._output
        alone, copy, detach = self._emitter.alone, self._emitter.copy, self._emitter.detach
        in_place, may_be_none = stage.results == [type(None)], type(None) in stage.results
        each, triggered = stage.emit == always, not stage.is_deferred
        last = len(events) - 1
        events.reverse()
        here().follow(lambda: last - len(events))
        try:
            for slot in slots:
                event, state = events.pop(), states[slot]
                if state is UNSEEN:
                    state = states[slot] = self._seed(event)
                if in_place:
                    if handler(state, event) is not None:
                        raise TypeError("it is annotated `-> None`, to change its state in place, but returned a value")
                else:
                    state = states[slot] = handler(state, event)
                    if state is None and not may_be_none:
                        raise TypeError(
                            "it returned None. Return the state, or annotate `-> None` to change it in place"
                        )
                if each:  # This is `Emitter.value_of`, without the cost of calling it.
                    result = output(keys[slot], state)
                    results.append(
                        copy(result) if getrefcount(result) > alone else detach(result) if detach else result
                    )
                elif triggered:
                    place = last - len(events)
                    self._changed[slot] = names[place]
                    for ready in self._ready(slot, event):
                        due.append((place, ready, self._changed.pop(ready)))
                        results.append(self._emitter.value_of(self._snapshot, ready))
        except Exception as error:
            errors[last - len(events)] = error
        here().follow(None)

    def _ready(self, slot: int, event: Any) -> list[int]:
        emit = self._stage.emit
        if isinstance(emit, Handler):
            return [slot] if emit.function(self._slots.states[slot], event) else []
        self._count += 1
        return [] if self._count % emit.count else list(self._changed)

    def _snapshot(self, slot: int) -> Any:
        return self._output(self._slots.keys_[slot], self._slots.states[slot])

    def end(self, origin: int) -> list[Outcome]:
        if not self._slots and not self._stage.key and self._initial is not NO_INITIAL:
            self._slots.states[self._slots[None]] = self._seed(None)
            self._changed[0] = NO_INPUT
        return self.flush(origin)

    def _snapshots(self, slots: list[int]) -> tuple[list[Any], Errors]:
        return self._emitter.call(self._snapshot, [slots], keep_going=True)


def _output_of(stage: Stateful, within: Within) -> Callable[[Any, Any], Any]:
    """The stage's output as a function of key and state, whichever of them it takes."""
    if stage.output is None:
        return lambda key, state: state
    function = stage.output.function
    if isinstance(within, list):
        if stage.key:
            return lambda placed, state: function(placed[1], state, within[placed[0]])
        return lambda placed, state: function(state, within[placed[0]])
    if within:
        return lambda key, state: function(key, state, within) if stage.key else function(state, within)
    return function if stage.key else lambda key, state: function(state)
