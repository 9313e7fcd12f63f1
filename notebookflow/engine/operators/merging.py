"""The merge operator: a join that looks up each distinct key once, and copies columns where a handler would run."""

from __future__ import annotations

from itertools import repeat

import numpy as np
import pyarrow as pa

from notebookflow.engine.batches import EDGE, LINK, Inputs, Outcome
from notebookflow.engine.operators.emission import extend
from notebookflow.engine.operators.grouping import Groups, Rows, Values, assemble, distinct, group, stored, take
from notebookflow.engine.operators.matching import FAILED, MISSED, Matcher, Matching
from notebookflow.events.codec import Codec, Events, Indices
from notebookflow.events.columns import EXTRA
from notebookflow.graph.merges import Merge


class Merging(Matcher):
    is_columnar = True

    def __init__(self, stage: Merge, codec: Codec, takes: Codec, reference: type, counts_duplicates: bool) -> None:
        super().__init__(stage, counts_duplicates)
        self._codec, self._takes = codec, takes
        self._copied = stage.copied(reference)
        self._table: tuple[Indices, dict[str, Values]] | None = None  # The catalog's seqs, and its copied columns.
        self._spent = 0  # How many catalog rows have been made into columns since it last changed.

    def advance(self, inputs: Inputs) -> list[Outcome]:
        matching, is_catalog = Matching(inputs.refs), inputs.refs[EDGE] == 0
        references = inputs.take(np.flatnonzero(is_catalog)).fresh() if is_catalog.any() else []
        rows = Rows.of(inputs.take(np.flatnonzero(~is_catalog)) if references else inputs, self._takes)
        groups = group(rows, self._stage.key)

        matches, seen = np.empty(len(inputs), np.int64), 0  # `seen` counts the catalog's rows.
        for stores, start, stop in matching.stretches():
            if stores:
                matches[start:stop] = self._store(matching, start, references[seen : seen + stop - start])
                seen, self._table, self._spent = seen + stop - start, None, 0
            else:
                matches[start:stop] = self._look_up(matching, start, rows, groups, np.arange(start, stop) - seen)

        paired, lineage, order = self._pair(matching, matches)
        if not (kept := paired[~is_catalog]).all():
            rows = rows.take(np.flatnonzero(kept))
        if order is not None:
            late = Rows.from_objects([event for _, event, _ in matching.released], self._takes)
            rows = Rows(self._takes, pa.concat_arrays([rows.array, late.array])).take(order)
        outcome = Outcome(self._copy(rows, lineage[LINK]) if len(rows) else None, lineage, lineage)
        return [outcome, self._settle(matching, matches)]

    def _look_up(self, matching: Matching, start: int, rows: Rows, groups: Groups, places: Indices) -> Indices:
        """The catalog seq for each of these rows, which stand from `start` on among the inputs."""
        codes, wanted = groups.codes[places], np.arange(len(groups.keys))
        if len(places) < len(rows):
            wanted, codes = np.unique(codes, return_inverse=True)
        keys, errors = groups.keys, groups.errors
        if len(wanted) < len(keys):
            keys = list(map(keys.__getitem__, wanted.tolist()))
            errors = {place: errors[code] for place, code in enumerate(wanted.tolist()) if code in errors}
        found, errors = list[int](), errors.copy()
        extend(found, map(self._seqs.get, keys, repeat(MISSED)), errors, FAILED)
        by_code = np.array(found, np.int64)
        by_code[list(errors)] = FAILED
        seqs: Indices = by_code[codes]
        for row in np.flatnonzero(seqs == FAILED).tolist() if errors else ():
            matching.errors[start + row] = errors[int(codes[row])]
        if self._minds_misses and len(missed := np.flatnonzero(seqs == MISSED)):
            for row, event in zip(missed.tolist(), rows.take(places[missed]).objects(), strict=True):
                self._miss(matching, start + row, keys[codes[row]], event)
        return seqs

    def _copy(self, rows: Rows, seqs: Indices) -> Events:
        columns: dict[str, Values] = {name: rows.column(name) for name in rows.record.fields}
        if rows.record.schema.get("extra"):
            columns[EXTRA] = rows.array.field(EXTRA)
        # The whole catalog becomes columns once that costs no more than has been spent on parts of it.
        if self._table is None and self._spent >= len(self._rows):
            known = np.array([MISSED] * (self._stage.how == "left") + sorted(self._rows), np.int64)
            self._table = known, self._columns(known)
        if self._table is None:
            places, firsts = distinct([pa.array(seqs)])
            copied, self._spent = self._columns(seqs[firsts]), self._spent + len(firsts)
        else:
            known, copied = self._table
            has_gaps = known[-1] - known[0] >= len(known)
            places = np.searchsorted(known, seqs) if has_gaps else seqs - known[0]
        return assemble(self._codec, columns | {name: take(each, places) for name, each in copied.items()}, len(rows))

    def _columns(self, seqs: Indices) -> dict[str, Values]:
        """The copied fields of these catalog rows; None for a miss."""
        record, references = self._codec.only, list(map(self._rows.get, seqs.tolist()))
        assert record is not None
        return {
            name: stored(record, name, [None if each is None else getattr(each, field) for each in references])
            for field, name in self._copied.items()
        }
