"""The join operator: first match each event to the catalog as it then stood, then call the handler on the pairs."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import compress, repeat
from typing import Any, NoReturn

from pydantic import BaseModel

from notebookflow.engine.batches import EDGE, LINK, Inputs, Outcome
from notebookflow.engine.operators.emission import Emitter, extend
from notebookflow.engine.operators.matching import FAILED, MISSED, Matcher, Matching
from notebookflow.events.buffers import to_indices
from notebookflow.events.codec import Codec
from notebookflow.events.records import copy_value, guard_model
from notebookflow.graph.stages import Join


class ReadOnly(dict[str, Any]):
    """The fields of a model that is a reference. Guarding them costs nothing, where a copy for each event would."""

    def __setitem__(self, name: str, value: Any = None) -> NoReturn:
        raise TypeError(f"a join's reference is read-only, so {name!r} cannot be changed. Change a model_copy()")

    __delitem__ = __setitem__

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Joining(Matcher):
    def __init__(self, stage: Join, codec: Codec, catalog: Codec, counts_duplicates: bool) -> None:
        super().__init__(stage, counts_duplicates)
        self._emitter = Emitter(codec, stage.returns)
        classes = [event.cls for event in catalog.events.values()]
        self._guards = catalog.mutable and not catalog.nested and all(map(_can_be_guarded, classes))
        handler = function = stage.handler.function
        if catalog.mutable and not self._guards:

            def function(event: Any, reference: Any) -> Any:
                return handler(event, copy_value(reference))

        self._function = self._emitter.listing(function)

    def load(self, saved: Any) -> None:
        super().load(saved)
        self._guard(self._rows.values())

    def _guard(self, rows: Iterable[Any]) -> None:
        for row in rows if self._guards else ():
            guard_model(row, ReadOnly(vars(row)))

    def advance(self, inputs: Inputs) -> list[Outcome]:
        events, matching, seqs = inputs.release(), Matching(inputs.refs), list[int]()
        for stores, start, stop in matching.stretches():
            if stores:
                seqs += self._store(matching, start, events[start:stop])
                self._guard(events[start:stop])
            else:
                self._look_up(matching, events, seqs, stop)

        matches = to_indices(seqs)
        paired, lineage, order = self._pair(matching, matches)
        if not paired.all():
            kept = paired.tobytes()
            events, seqs = list(compress(events, kept)), list(compress(seqs, kept))
        if order is not None:
            events = [*events, *(event for _, event, _ in matching.released)]
            events, seqs = list(map(events.__getitem__, order.tolist())), lineage[LINK].tolist()
        outcome = self._emitter.map(self._function, [events, list(map(self._rows.get, seqs))], lineage, self.keep_going)
        if outcome.failures and matching.released:  # They came in an earlier batch, where nobody else can find them.
            held = {ref[EDGE:LINK]: event for _, event, ref in matching.released}
            outcome.failures = [each._replace(event=held.get((each.edge, each.seq))) for each in outcome.failures]
        return [outcome, self._settle(matching, matches)]

    def _look_up(self, matching: Matching, events: list[Any], seqs: list[int], stop: int) -> None:
        key, start = self._stage.key.of, len(seqs)
        extend(seqs, map(self._seqs.get, map(key, events[start:stop]), repeat(MISSED)), matching.errors, FAILED)
        if self._minds_misses:
            for place in [place for place in range(start, stop) if seqs[place] == MISSED]:
                self._miss(matching, place, key(events[place]), events[place])


def _can_be_guarded(cls: type) -> bool:
    """Pydantic assigns through `__dict__`, unless it validates the assignment. A cached property writes there too."""
    if not issubclass(cls, BaseModel) or cls.model_config.get("validate_assignment"):
        return False
    return not any(
        type(part).__name__ == "cached_property" for base in cls.__mro__[:-2] for part in vars(base).values()
    )
