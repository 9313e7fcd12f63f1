"""The merge operator: a join that looks up each distinct key once, and copies columns where a handler would run."""

from __future__ import annotations

from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from notebookflow.engine.batches import EDGE, LINK, Inputs, Outcome
from notebookflow.engine.emission import extend
from notebookflow.engine.grouping import Groups, Rows, Values, assemble, distinct, group, stored, take
from notebookflow.engine.matching import FAILED, MISSED, Matcher, Matching
from notebookflow.events.codec import Codec, Events, Indices
from notebookflow.events.columns import EXTRA
from notebookflow.graph.merges import Merge


class Merging(Matcher):
    is_columnar = True

    def __init__(self, stage: Merge, codec: Codec, takes: Codec, reference: type, counts_duplicates: bool) -> None:
        super().__init__(stage, counts_duplicates)
        self._codec, self._takes = codec, takes
        self._copied = stage.copied(reference)

    def advance(self, inputs: Inputs) -> list[Outcome]:
        matching, is_catalog = Matching(inputs.refs), inputs.refs[EDGE] == 0
        references = inputs.take(np.flatnonzero(is_catalog)).fresh() if is_catalog.any() else []
        rows = Rows.of(inputs.take(np.flatnonzero(~is_catalog)) if references else inputs, self._takes)
        groups = group(rows, self._stage.key)

        matches, seen = np.empty(len(inputs), np.int64), 0  # `seen` counts the catalog's rows.
        for stores, start, stop in matching.stretches():
            if stores:
                matches[start:stop] = self._store(matching, start, references[seen : seen + stop - start])
                seen += stop - start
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
        keys = list(map(groups.keys.__getitem__, wanted.tolist()))
        errors = {place: groups.errors[code] for place, code in enumerate(wanted.tolist()) if code in groups.errors}
        found: list[int] = []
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
        record = self._codec.only
        assert record is not None
        columns: dict[str, Values] = {name: rows.column(name) for name in rows.record.fields}
        if record.schema.get("extra"):
            columns[EXTRA] = rows.array.field(EXTRA)
        codes, firsts = distinct([pa.array(seqs)])
        references: list[Any] = list(map(self._rows.get, seqs[firsts].tolist()))
        for field, name in self._copied.items():
            values = [None if each is None else getattr(each, field) for each in references]
            columns[name] = take(stored(record, name, values), codes)
        return assemble(self._codec, columns, len(rows))
