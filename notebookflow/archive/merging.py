"""The shards of a run, read as one. Rows are in order of origin, as one process would have numbered the inputs.

Only an end of input gives rows of one origin in several shards. They follow the inputs that led to them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from notebookflow.archive.reading.envelope import causes, origins_of
from notebookflow.archive.reading.fields import Field, stored_field
from notebookflow.archive.reading.reader import Rows, Selection, StageReader, stored_numbers
from notebookflow.archive.storage.history import END, History
from notebookflow.archive.storage.layout import ERRORS, FOLDED, NONE, count_key, side
from notebookflow.archive.storage.manifest import Manifest, input_edges
from notebookflow.events.codec import Events, Indices

ROW = "_row"  # In a shard's source journal: the event's place in the whole source.


def _column(history: History, stage: str, name: str) -> Indices:
    """`_edge` is not stored where it could only be 0."""
    journal = history.journal(stage)
    if not journal.has_column(name):
        return np.zeros(journal.rows, np.int64)
    parts = [batch[name].to_numpy() for batch in journal.batches()]
    return np.concatenate([np.empty(0, np.int64), *parts])


def _holding(field: Field, array: pa.Array) -> Field:
    return stored_field(field.schema, array, field.nullable)._replace(schema=field.schema)


class Merged:
    """A part is a place in `histories`: a shard that has started."""

    def __init__(self, manifest: Manifest, histories: Sequence[History], deliveries: Mapping[str, History]) -> None:
        self.manifest = manifest
        self.histories = histories
        self.deliveries = deliveries  # By sink, the run that writes to its destination, if that has started.
        self.shared: set[str] = set(manifest["shards"]["shared"])
        self._readers: dict[str, MergedReader] = {}

    def reader(self, stage: str) -> MergedReader:
        if not isinstance(stage, str) or stage not in self._readers:
            self._readers[stage] = MergedReader(self, stage)
        return self._readers[stage]

    def seq(self, stage: str | None, part: int, seq: int | None) -> Any:
        """A shard's seq, as the whole has it."""
        return None if stage is None or seq is None else int(self.reader(stage).seqs_of(part)[seq])

    def origin(self, part: int, origin: int | None) -> Any:
        """Likewise an origin. One that was never committed has no number."""
        is_known = origin is not None and 0 <= origin < self.histories[part].origins
        return int(self.origins[part][origin]) if is_known else None

    @cached_property
    def origins(self) -> list[Indices]:
        """For each part, the whole run's number for each of its origins."""
        stages, first = list(self.manifest["stages"]), 0
        found = [causes(history, np.arange(history.origins)) for history in self.histories]
        origins = [np.zeros(history.origins, np.int64) for history in self.histories]
        for source in self.manifest["shards"]["sources"]:
            rows = [self._places(history, source) for history in self.histories]
            size = max(int(each.max(initial=-1)) for each in rows) + 1
            for whole, cause, places in zip(origins, found, rows, strict=True):
                mine = cause.sources == stages.index(source)
                whole[mine] = first + np.append(places, size)[cause.seqs[mine]]  # The end's seq is -1.
            first += size + 1
        return origins

    @cached_property
    def ends(self) -> Indices:
        """The origins at which a source ended."""
        parts = zip(self.origins, self.histories, strict=True)
        ends = [whole[span.origin] for whole, history in parts for span in history.spans if span.kind == END]
        return np.unique(np.array(ends, np.int64))

    def _places(self, history: History, source: str) -> Indices:
        journal = history.journal(source)
        return _column(history, source, ROW) if journal.has_column(ROW) else np.arange(journal.rows)

    def counts(self) -> Counter[str]:
        """The counters of all shards. What happens to a catalog happens in each, and counts once."""
        total, inputs = self.histories[0].counts.copy(), input_edges(self.manifest)
        for history in self.histories[1:]:
            for name, count in history.counts.items():
                stage, edge, _ = name.split("/")
                owner = stage if int(edge) < 0 else inputs[stage][int(edge)]["from"]
                total[name] += 0 if owner in self.shared else count
        for sink in self.deliveries:
            for seq in self.passed_over(sink).tolist():
                came_by, _, _ = self.reader(sink).lineage(seq)
                total.update({count_key(sink, came_by, "failed"): 1, count_key(sink, came_by, "processed"): -1})
        return total

    def delivered(self, sink: str) -> int:
        writers = self.having(sink)
        if sink in self.manifest["shards"]["destinations"]:
            writers = [self.deliveries[sink]] if sink in self.deliveries else []
        return sum(history.delivered.get(sink, 0) for history in writers)

    def passed_over(self, sink: str) -> Indices:
        """The seqs of the rows that a destination failed on."""
        if sink not in self.deliveries:
            return np.empty(0, np.int64)
        return _column(self.deliveries[sink], side(sink, ERRORS), "_parent")

    def total(self, count: Callable[[History, str], int]) -> Counter[str]:
        """By stage, the sum of some number over the shards."""
        return Counter({name: sum(count(it, name) for it in self.having(name)) for name in self.manifest["stages"]})

    def having(self, stage: str) -> Sequence[History]:
        return self.histories[:1] if stage in self.shared else self.histories


class MergedReader(StageReader):
    def __init__(self, merged: Merged, name: str) -> None:
        super().__init__(max(merged.histories, key=lambda history: len(history.spans)), name)
        self.merged = merged
        self.parts = [StageReader(history, name) for history in merged.having(name)]
        origins = [merged.origins[part][self._origins(reader)] for part, reader in enumerate(self.parts)]
        waiting = [np.arange(len(each)) >= reader.visible for each, reader in zip(origins, self.parts, strict=True)]
        self.origins = np.concatenate(origins)  # Of the parts' rows, end to end.
        self._starts = np.cumsum([0, *map(len, origins)])
        keys = np.concatenate(waiting), self.origins  # Undelivered rows come last.
        self._order = np.lexsort(keys[::-1])
        if len(tied := self._tied()):
            leads = np.hstack([self._leads(part, seqs) for part, seqs in enumerate(self._by_part(tied))])
            self._order[np.isin(self._order, tied)] = tied[np.lexsort([*leads[::-1], keys[1][tied], keys[0][tied]])]
        self._seqs = np.empty_like(self._order)
        self._seqs[self._order] = np.arange(len(self._order))

    def _tied(self) -> Indices:
        """The places of rows that came of an end of input, where the journals say how one process would order them.

        They do not say which window a row is of, or which round of feedback.
        """
        stages = self.merged.manifest["stages"]
        is_fed_back = not set(self.upstream) <= set(list(stages)[: list(stages).index(self.name)])
        if len(self.parts) == 1 or is_fed_back or "window" in stages[self.name]["options"]:
            return np.empty(0, np.int64)
        return np.flatnonzero(np.isin(self.origins, self.merged.ends))

    def _by_part(self, places: Indices) -> list[Indices]:
        parts = np.searchsorted(self._starts, places, side="right") - 1
        return [places[parts == part] - self._starts[part] for part in range(len(self.parts))]

    def _leads(self, part: int, seqs: Indices) -> Indices:
        """For some rows of a part, the origin, the edge and the whole's seq of the input that gave each its place."""
        leads = np.zeros((3, len(seqs)), np.int64)
        if len(seqs):
            edges, parents = self._first_inputs(self.parts[part], seqs)
            for edge in np.unique(edges):
                upstream, mine = self.merged.reader(self.upstream[edge]), edges == edge
                whole = upstream.seqs_of(part)[parents[mine]]
                leads[0, mine], leads[1, mine], leads[2, mine] = upstream.origins[upstream._order[whole]], edge, whole
        return leads

    def _first_inputs(self, reader: StageReader, seqs: Indices) -> tuple[Indices, Indices]:
        """The edge and seq of each row's parent or, for a fold's, of the first input since its key last emitted."""
        edges, parents = (_column(reader.history, self.name, name) for name in ("_edge", "_parent"))
        if self.merged.manifest["stages"][self.name]["options"].get("emit", "always") == "always":
            return edges[seqs], parents[seqs]
        emitted = parents * len(self.upstream) + edges
        folded = side(self.name, FOLDED)
        edges, parents, slots = (_column(reader.history, folded, name) for name in ("_edge", "_parent", "_slot"))
        by_slot = np.argsort(slots, kind="stable")
        inputs = (parents * len(self.upstream) + edges)[by_slot]
        is_last = np.isin(inputs, emitted)
        # Within a slot, each emission ends a stretch of inputs.
        starts = np.flatnonzero(np.append(True, is_last[:-1]) | (np.diff(slots[by_slot], prepend=-1) != 0))
        lasts = np.flatnonzero(is_last)
        lasts = lasts[np.argsort(inputs[lasts])]
        ends = lasts[np.searchsorted(inputs[lasts], emitted[seqs])]
        firsts = by_slot[starts[np.searchsorted(starts, ends, side="right") - 1]]
        return edges[firsts], parents[firsts]

    def _origins(self, reader: StageReader) -> Indices:
        if self.kind != "source":
            return _column(reader.history, self.name, "_origin")
        return origins_of(reader, reader.read(0, 0)._replace(seqs=np.arange(reader.journal.rows)))

    @property
    def visible(self) -> int:
        return self.merged.delivered(self.name) if self.kind == "sink" else len(self._order)

    def lineage(self, seq: int) -> tuple[int, int, int]:
        """The edge that a row came by, its parent's seq and its origin."""
        own, _ = self.split(np.array([seq]))
        part = next(part for part, mine in enumerate(own) if len(mine))
        rows = self.parts[part].take(own[part])
        edge, parent, origin = (int(stored_numbers(rows, name, 0)[0]) for name in ("_edge", "_parent", "_origin"))
        return edge, self.merged.seq(self.upstream[edge], part, parent), self.merged.origin(part, origin)

    def seqs_of(self, part: int) -> Indices:
        """The whole's seq for each of a part's."""
        part = 0 if self.name in self.merged.shared else part
        return self._seqs[self._starts[part] : self._starts[part + 1]]

    def split(self, seqs: Indices) -> tuple[list[Indices], Indices]:
        """These rows as each part's own seqs, and the order that makes those, end to end, into these rows again."""
        places = self._order[seqs]
        parts = np.searchsorted(self._starts, places, side="right") - 1
        return self._by_part(places), np.argsort(np.argsort(parts, kind="stable"))

    def select(self, rows: Selection) -> Rows:
        selected = self._select(rows)
        if self.kind != "sink":
            return selected
        own, _ = self.split(selected.seqs)
        kept = [self.seqs_of(part)[reader.select(own[part]).seqs] for part, reader in enumerate(self.parts)]
        delivered = np.setdiff1d(np.concatenate(kept), self.merged.passed_over(self.name))
        return self.take(selected.seqs[np.isin(selected.seqs, delivered)])

    def read(self, start: int, stop: int) -> Rows:
        return self.take(np.arange(start, stop, dtype=np.int64))

    def take(self, seqs: Indices) -> Rows:
        own, order = self.split(seqs)
        arrays = [reader.take(mine).events.array for reader, mine in zip(self.parts, own, strict=True)]
        return Rows(seqs, Events(self.codec, pa.concat_arrays(arrays).take(order)), {})

    def cuts(self, seqs: Indices) -> list[int]:
        return list(range(self.batch_rows, len(seqs), self.batch_rows))

    def _take_each(self, parts: Iterable[Indices]) -> Iterator[Rows]:
        return map(self.take, parts)

    def derive(self, fields: Callable[[StageReader, Rows], dict[str, Any]], rows: Rows) -> dict[str, Any]:
        own, order = self.split(rows.seqs)
        found = [self._derived(fields, part, mine) for part, mine in enumerate(own)]
        arrays = {name: pa.concat_arrays([each[name].array for each in found]).take(order) for name in found[0]}
        return {name: _holding(field, arrays[name]) for name, field in found[0].items()}

    def _derived(self, derive: Callable[[StageReader, Rows], Any], part: int, seqs: Indices) -> dict[str, Field]:
        reader = self.parts[part]
        fields: dict[str, Field] = derive(reader, rows := reader.take(seqs))
        if "_origin" in fields:
            parents, edges = stored_numbers(rows, "_parent", NONE).copy(), stored_numbers(rows, "_edge", 0)
            for edge, upstream in enumerate(self.upstream):
                mine = (edges == edge) & (parents != NONE)
                parents[mine] = self.merged.reader(upstream).seqs_of(part)[parents[mine]]
            origins = self.merged.origins[part][origins_of(reader, rows)]
            fields["_origin"] = fields["_origin"]._replace(array=pa.array(origins))
            fields["_parent"] = fields["_parent"]._replace(array=pa.array(parents, mask=parents == NONE))
        return fields
