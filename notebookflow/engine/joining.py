"""The join operator: first match each event to the catalog as it then stood, then call the handler on the pairs."""

from __future__ import annotations

from itertools import compress, islice, pairwise, repeat
from typing import Any, NoReturn

import numpy as np
from pydantic import BaseModel

from notebookflow.engine.batches import EDGE, LINK, ORIGIN, SEQ, Inputs, Operator, Outcome, Refs, failure_at, with_link
from notebookflow.engine.emission import Emitter, Errors, extend
from notebookflow.events.codec import Codec
from notebookflow.events.records import copy_value, guard_model
from notebookflow.graph.stages import Join

# In place of a catalog seq:
MISSED, FAILED, STORED = -1, -2, -3


class ReadOnly(dict[str, Any]):
    """The fields of a model that is a reference. Guarding them costs nothing, where a copy for each event would."""

    def __setitem__(self, name: str, value: Any = None) -> NoReturn:
        raise TypeError(f"a join's reference is read-only, so {name!r} cannot be changed. Change a model_copy()")

    __delitem__ = __setitem__

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Joining(Operator):
    def __init__(self, stage: Join, codec: Codec, catalog: Codec, counts_duplicates: bool) -> None:
        self._stage = stage
        self._emitter = Emitter(codec, stage.returns)
        self._counts_duplicates = counts_duplicates
        self._seqs: dict[Any, int] = {}
        self._rows: dict[int, Any] = {}
        self._held: dict[Any, list[tuple[Any, int, int]]] = {}
        classes = [event.cls for event in catalog.events.values()]
        self._guards = catalog.mutable and not catalog.nested and all(map(_can_be_guarded, classes))
        handler = function = stage.handler.function
        if catalog.mutable and not self._guards:

            def function(event: Any, reference: Any) -> Any:
                return handler(event, copy_value(reference))

        self._function = self._emitter.listing(function)

    def state(self) -> dict[Any, Any]:
        return {key: copy_value(self._rows[seq]) for key, seq in self._seqs.items()}

    def peek(self, limit: int) -> tuple[int | None, list[tuple[Any, Any]]]:
        return len(self._seqs), [(key, self._rows[seq]) for key, seq in islice(self._seqs.items(), limit)]

    def advance(self, inputs: Inputs) -> list[Outcome]:
        events, refs, how = inputs.objects(), inputs.refs, self._stage.how
        matching = _Matching(events, refs)
        is_catalog = refs[EDGE] == 0
        turns = (np.flatnonzero(is_catalog[1:] != is_catalog[:-1]) + 1).tolist()
        for start, stop in pairwise([0, *turns, len(events)]):
            (self._store if is_catalog[start] else self._look_up)(matching, start, stop)

        matches = np.fromiter(matching.seqs, np.int64, len(events))
        paired = matches >= (MISSED if how == "left" else 0)
        pairs, seqs, lineage = events, matching.seqs, with_link(refs, matches)
        if not paired.all():
            kept = paired.tobytes()
            pairs, seqs, lineage = list(compress(events, kept)), list(compress(seqs, kept)), lineage.compress(paired, 1)
        if matching.released:
            places, late, late_refs = zip(*matching.released, strict=True)
            order = np.argsort(np.concatenate([np.flatnonzero(paired), places]), kind="stable")
            lineage = np.concatenate([lineage, np.array(late_refs, np.int64).T], axis=1).take(order, axis=1)
            pairs, seqs = list(map([*pairs, *late].__getitem__, order.tolist())), lineage[LINK].tolist()
        outcome = self._emitter.map(self._function, [pairs, list(map(self._rows.get, seqs))], lineage, self.keep_going)
        return [outcome, self._settle(matching, matches)]

    def _store(self, matching: _Matching, start: int, stop: int) -> None:
        origins, seqs = matching.refs[ORIGIN, start:stop].tolist(), matching.refs[SEQ, start:stop].tolist()
        for place, row, origin, seq in zip(range(start, stop), matching.events[start:stop], origins, seqs, strict=True):
            try:
                key = self._stage.catalog_key.of(row)
                earlier = self._seqs.get(key)
            except Exception as error:
                matching.errors[place] = error
                matching.seqs.append(FAILED)
                continue
            if self._guards:
                guard_model(row, ReadOnly(vars(row)))
            self._seqs[key], self._rows[seq] = seq, row
            matching.seqs.append(STORED)
            if earlier is not None:
                matching.replaced[place] = earlier
            for event, edge, parent in self._held.pop(key, ()):
                matching.released.append((place, event, (origin, edge, parent, seq)))

    def _look_up(self, matching: _Matching, start: int, stop: int) -> None:
        key, events = self._stage.key.of, matching.events
        found = map(self._seqs.get, map(key, events[start:stop]), repeat(MISSED))
        extend(matching.seqs, found, matching.errors, FAILED)
        if self._stage.how in ("inner", "left"):
            return
        for place in [place for place in range(start, stop) if matching.seqs[place] == MISSED]:
            event = events[place]
            if self._stage.how == "wait":
                _, edge, seq = matching.refs[:, place].tolist()
                self._held.setdefault(key(event), []).append((event, edge, seq))
            else:
                matching.errors[place] = LookupError(f"{self._stage.catalog.name!r} has no row for {key(event)!r}")

    def _settle(self, matching: _Matching, matches: Refs) -> Outcome:
        """Account for the inputs that did not go to the handler."""
        refs, errors, stored = matching.refs, matching.errors, matches == STORED
        outcome = Outcome(failures=[failure_at(refs, place, errors[place]) for place in sorted(errors)])
        if self._stage.how == "inner":
            outcome.dropped.append(("unmatched", refs.compress(matches == MISSED, axis=1)))
        if matching.replaced and self._counts_duplicates:
            # The row that lost is the one dropped. It was counted as processed, so the winner is not.
            places = list(matching.replaced)
            stored[places] = False
            losers = refs.take(places, axis=1)
            losers[SEQ] = list(matching.replaced.values())
            outcome.dropped.append(("duplicate", losers))
        for seq in matching.replaced.values():
            del self._rows[seq]
        outcome.processed = refs.compress(stored, axis=1)
        return outcome

    def end(self, origin: int) -> list[Outcome]:
        held, self._held = self._held, {}
        refs = sorted((origin, edge, seq) for waiting in held.values() for _, edge, seq in waiting)
        return [Outcome(dropped=[("unmatched", np.array(refs, np.int64).T)])] if refs else []


class _Matching:
    """One batch on its way through the catalog."""

    def __init__(self, events: list[Any], refs: Refs) -> None:
        self.events = events
        self.refs = refs
        self.seqs: list[int] = []
        self.errors: Errors = {}
        self.replaced: dict[int, int] = {}
        self.released: list[tuple[int, Any, tuple[int, int, int, int]]] = []


def _can_be_guarded(cls: type) -> bool:
    """Pydantic assigns through `__dict__`, unless it validates the assignment. A cached property writes there too."""
    if not issubclass(cls, BaseModel) or cls.model_config.get("validate_assignment"):
        return False
    return not any(
        type(part).__name__ == "cached_property" for base in cls.__mro__[:-2] for part in vars(base).values()
    )
