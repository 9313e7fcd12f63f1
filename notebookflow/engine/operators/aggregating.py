"""The aggregate operator: a fold whose states are columns, so that a batch is taken in at once."""

from __future__ import annotations

from collections.abc import Callable
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from notebookflow.engine.batches import ORIGIN, Inputs, Outcome, Refs, failure_at, with_link
from notebookflow.engine.operators.emission import Errors
from notebookflow.engine.operators.grouping import (
    Groups,
    Rows,
    Values,
    assemble,
    build,
    distinct,
    group,
    last_rows,
    stored,
    take,
    with_one_nan,
)
from notebookflow.engine.operators.measures import Batch, measure_for, or_nan
from notebookflow.engine.operators.slots import NO_INPUT, UNSEEN, Fold, Undo, Within, lineage_of, names_of
from notebookflow.events.codec import Codec, Events, Indices
from notebookflow.events.records import copy_value
from notebookflow.graph.aggregates import Aggregate
from notebookflow.graph.handlers import Handler
from notebookflow.graph.triggers import always


class Aggregating(Fold):
    is_columnar = True
    _stage: Aggregate

    def __init__(self, stage: Aggregate, codec: Codec, takes: Codec, within: Within = None) -> None:
        super().__init__(stage, codec, within)
        assert takes.only is not None and codec.only is not None
        self._codec, self._record, self._takes = codec, codec.only, takes
        self._measures = {name: measure_for(takes.only, *column) for name, column in stage.columns.items()}

    def state(self) -> Any:
        """The rows that the stage would emit now."""
        keys, rows = self.peek(len(self._slots))
        return copy_value(dict(rows).get(None) if keys is None else dict(rows), {})

    def peek(self, limit: int) -> tuple[int | None, list[tuple[Any, Any]]]:
        keys = self._slots.keys_[:limit]
        rows = list(zip(keys, self._rows(list(range(len(keys)))), strict=True))
        return len(self._slots) if self._stage.key else None, rows

    def save(self) -> dict[str, Any]:
        measures = [measure.cells(len(self._slots)) for measure in self._measures.values()]
        return super().save() | {"keys": self._slots.keys_, "measures": measures}

    def load(self, saved: Any) -> None:
        super().load(saved)
        self._slots.fill(list(map(with_one_nan, saved["keys"])), [UNSEEN] * len(saved["keys"]))
        for measure, cells in zip(self._measures.values(), saved["measures"], strict=True):
            measure.fill(cells)

    def advance(self, inputs: Inputs) -> list[Outcome]:
        rows = Rows.of(inputs, self._takes)

        def attempt(start: int, stop: int, undo: Undo) -> tuple[Outcome, int | None]:
            refs = inputs.refs[:, start:stop]
            try:
                return self._fold(Rows(rows.codec, rows.array[start:stop]), refs, undo), None
            except Exception as error:  # Which row failed is not known, so the first half is tried next.
                return Outcome(failures=[failure_at(refs, 0, error)]), (stop - start) // 2

        return self._in_stretches(len(rows), attempt)

    def _fold(self, rows: Rows, refs: Refs, undo: Undo) -> Outcome:
        known, emit = len(self._slots), self._stage.emit
        undo.append(lambda: self._slots.forget_from(known))
        batch = self._batch(rows, refs)
        folded = with_link(refs, batch.slots[batch.codes])
        for measure in self._measures.values():
            undo.append(measure.save(batch.slots, known))
            measure.grow(len(self._slots))
        if emit == always:
            return Outcome(self._running(batch, np.arange(len(rows))), folded, folded, folded=folded)
        if isinstance(emit, Handler):
            events, lineage = self._when(emit.function, batch, folded)
        elif emit.count and self._count % emit.count + len(rows) >= emit.count:
            events, lineage = self._every(emit.count, batch, folded)
        else:
            for measure in self._measures.values():
                measure.fold(batch, None)
            lasts = last_rows(batch.codes, len(batch.slots))
            self._change(batch.slots.tolist(), names_of(refs.take(lasts, axis=1)).tolist())
            events, lineage = None, folded[:, :0]
        self._count += len(rows)
        return Outcome(events, lineage, folded, folded=folded)

    def _batch(self, rows: Rows, refs: Refs) -> Batch:
        key = self._stage.key
        if not key and not self._is_of_many:
            return Batch(rows, np.zeros(len(rows), np.int64), np.array([self._slots[None]]))
        codes, keys, errors = group(rows, key) if key else Groups(np.zeros(len(rows), np.int64), [None], {})
        if errors:
            raise errors[min(errors)]
        if self._is_of_many:
            pairs, firsts = distinct([pa.array(refs[ORIGIN] * len(keys) + codes)])
            codes, keys = pairs, list(zip(refs[ORIGIN, firsts].tolist(), take(keys, codes[firsts]), strict=True))
        slots = np.fromiter(map(self._slots.get, keys, repeat(-1)), np.int64, len(keys))
        for place in np.flatnonzero(slots < 0).tolist():
            slots[place] = self._slots[with_one_nan(keys[place])]
        merged, firsts = distinct([pa.array(slots)])
        return Batch(rows, codes if len(firsts) == len(slots) else merged[codes], slots[firsts])

    def _every(self, n: int, batch: Batch, folded: Refs) -> tuple[Events, Refs]:
        """Each slot once for each n inputs in which it changed, as it stood after the last of those."""
        # A slot that changed in an earlier batch takes part as a row of Nones, which changes nothing.
        earlier, taken = len(self._changed), self._count % n
        slots = np.concatenate([np.fromiter(self._changed, np.int64, earlier), folded[-1]])
        names = np.concatenate([np.fromiter(self._changed.values(), np.int64, earlier), names_of(folded)])
        turns = np.concatenate([np.zeros(earlier, np.int64), np.arange(taken, taken + len(batch.rows)) // n])
        rows = batch.rows.take(pa.concat_arrays([pa.nulls(earlier, pa.int64()), pa.array(np.arange(len(batch.rows)))]))
        codes, firsts = distinct([pa.array(slots)])
        pairs, starts = distinct([pa.array(turns * len(firsts) + codes)])
        lasts = last_rows(pairs, len(starts))
        is_due = turns[lasts] < (taken + len(batch.rows)) // n
        due, left = lasts[is_due], lasts[~is_due]
        events = self._running(Batch(rows, codes, slots[firsts]), due)
        self._changed = dict(zip(slots[left].tolist(), names[left].tolist(), strict=True))
        return events, lineage_of(folded[ORIGIN, (turns[due] + 1) * n - taken - 1], names[due], slots[due])

    def _when(self, is_due: Callable[[Any, Any], Any], batch: Batch, folded: Refs) -> tuple[Events | None, Refs]:
        """A predicate is the user's function, so it is given objects."""
        states = self._running(batch, np.arange(len(batch.rows)))
        flags = [bool(is_due(*pair)) for pair in zip(states.decode(), batch.rows.objects(), strict=True)]
        for slot, name, flag in zip(folded[-1].tolist(), names_of(folded).tolist(), flags, strict=True):
            self._changed[slot] = name
            if flag:
                del self._changed[slot]
        due = np.flatnonzero(flags)
        return states.take(due) if len(due) else None, folded.take(due, axis=1)

    def _running(self, batch: Batch, shown: Indices) -> Events:
        """Take in a batch, and give the output as it stood after each of the rows `shown`."""
        labels = self._labels(batch.slots.tolist()).items()
        columns = {name: take(stored(self._record, name, values), batch.codes[shown]) for name, values in labels}
        columns |= {name: self._filled(name, measure.fold(batch, shown)) for name, measure in self._measures.items()}
        return assemble(self._codec, columns, len(shown))

    def _labels(self, slots: list[int]) -> dict[str, Values]:
        """The columns of the key and the window."""
        key, keys = self._stage.key, list(map(self._slots.keys_.__getitem__, slots))
        if isinstance(self._within, list):
            windows, keys = [self._within[place] for place, _ in keys], [own for _, own in keys]
        else:
            windows = [self._within] * len(keys) if self._within else []
        labels: dict[str, Values] = {
            name: [each[place] for each in keys] if key and key.is_tuple else keys
            for place, name in enumerate(self._stage.key_names)
        }
        if self._within:
            labels |= {"window_start": [each.start for each in windows], "window_end": [each.end for each in windows]}
        return labels

    def _filled(self, name: str, values: Values) -> Values:
        return or_nan(values) if self._record.schema["fields"][name]["type"] == "float" else values

    def _rows(self, slots: list[int]) -> list[Any]:
        places = np.array(slots, np.int64)
        columns = {name: self._filled(name, measure.values(places)) for name, measure in self._measures.items()}
        return build(self._codec, self._labels(slots) | columns, len(slots))

    def _snapshots(self, slots: list[int]) -> tuple[list[Any], Errors]:
        return self._rows(slots), {}

    def end(self, origin: int) -> list[Outcome]:
        if not self._slots and not self._stage.key and self._within is None:
            self._changed[self._slots[None]] = NO_INPUT
            for measure in self._measures.values():
                measure.grow(1)
        return self.flush(origin)
