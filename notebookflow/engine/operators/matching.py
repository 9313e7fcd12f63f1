"""What every join shares: matching each event to the catalog as it then stood, and accounting for the rest."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import islice, pairwise
from typing import Any

import numpy as np

from notebookflow.engine.batches import EDGE, ORIGIN, SEQ, Operator, Outcome, Refs, failure_at, with_link
from notebookflow.engine.operators.emission import Errors
from notebookflow.events.codec import Indices
from notebookflow.events.records import copy_value
from notebookflow.graph.stages import Join

# In place of a catalog seq:
MISSED, FAILED, STORED = -1, -2, -3


class Matching:
    """One batch on its way through the catalog."""

    def __init__(self, refs: Refs) -> None:
        self.refs = refs
        self.errors: Errors = {}
        self.replaced: dict[int, int] = {}
        self.released: list[tuple[int, Any, tuple[int, int, int, int]]] = []

    def stretches(self) -> Iterator[tuple[bool, int, int]]:
        """The inputs by turns: whether they are the catalog's, and where they start and stop."""
        is_catalog = self.refs[EDGE] == 0
        turns = (np.flatnonzero(is_catalog[1:] != is_catalog[:-1]) + 1).tolist()
        return ((is_catalog[start], start, stop) for start, stop in pairwise([0, *turns, len(is_catalog)]))


class Matcher(Operator):
    def __init__(self, stage: Join, counts_duplicates: bool) -> None:
        self._stage = stage
        self._counts_duplicates = counts_duplicates
        self._minds_misses = stage.how in ("strict", "wait")
        self._seqs: dict[Any, int] = {}
        self._rows: dict[int, Any] = {}
        self._held: dict[Any, list[tuple[Any, int, int]]] = {}

    def state(self) -> dict[Any, Any]:
        return {key: copy_value(self._rows[seq]) for key, seq in self._seqs.items()}

    def peek(self, limit: int) -> tuple[int | None, list[tuple[Any, Any]]]:
        return len(self._seqs), [(key, self._rows[seq]) for key, seq in islice(self._seqs.items(), limit)]

    def save(self) -> Any:
        return {"seqs": self._seqs, "rows": self._rows, "held": self._held}

    def load(self, saved: Any) -> None:
        self._seqs, self._rows, self._held = saved["seqs"], saved["rows"], saved["held"]

    def forget(self, failed: Collection[tuple[int, int]]) -> None:
        """In a refold, let go of the held events, by edge and seq, that are known to fail once they are released."""
        held = {key: [each for each in waiting if each[1:] not in failed] for key, waiting in self._held.items()}
        self._held = {key: waiting for key, waiting in held.items() if waiting}

    def _store(self, matching: Matching, start: int, rows: list[Any]) -> list[int]:
        """Take in catalog rows, which stand from `start` on among the inputs."""
        stop, results = start + len(rows), []
        origins, seqs = matching.refs[ORIGIN, start:stop].tolist(), matching.refs[SEQ, start:stop].tolist()
        for place, row, origin, seq in zip(range(start, stop), rows, origins, seqs, strict=True):
            try:
                key = self._stage.catalog_key.of(row)
                earlier = self._seqs.get(key)
            except Exception as error:
                matching.errors[place] = error
                results.append(FAILED)
                continue
            self._seqs[key], self._rows[seq] = seq, row
            results.append(STORED)
            if earlier is not None:
                matching.replaced[place] = earlier
            for event, edge, parent in self._held.pop(key, ()):
                matching.released.append((place, event, (origin, edge, parent, seq)))
        return results

    def _miss(self, matching: Matching, place: int, key: Any, event: Any) -> None:
        if self._stage.how == "wait":
            _, edge, seq = matching.refs[:, place].tolist()
            self._held.setdefault(key, []).append((event, edge, seq))
        else:
            matching.errors[place] = LookupError(f"{self._stage.catalog.name!r} has no row for {key!r}")

    def _pair(self, matching: Matching, matches: Indices) -> tuple[Any, Refs, Indices | None]:
        """Which inputs go on, the lineage of all that does, and its order if released events follow those inputs."""
        paired = matches >= (MISSED if self._stage.how == "left" else 0)
        lineage = with_link(matching.refs, matches)
        if not paired.all():
            lineage = lineage.compress(paired, 1)
        if not matching.released:
            return paired, lineage, None
        places, _, late = zip(*matching.released, strict=True)
        order = np.argsort(np.concatenate([np.flatnonzero(paired), places]), kind="stable")
        return paired, np.concatenate([lineage, np.array(late, np.int64).T], axis=1).take(order, axis=1), order

    def _settle(self, matching: Matching, matches: Refs) -> Outcome:
        """Account for the inputs that did not go on."""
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
