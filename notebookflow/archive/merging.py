"""The shards of a run, read as one. Rows are in order of origin, as one process would have numbered the inputs.

Rows of the same origin from several shards, which only an end of input gives, come shard by shard.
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
from notebookflow.archive.reading.reader import Rows, Selection, StageReader, input_edges, stored_numbers
from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.layout import ERRORS, NONE, count_key, side
from notebookflow.archive.storage.manifest import Manifest
from notebookflow.events.codec import Events, Indices

ROW = "_row"  # In a shard's source journal: the event's place in the whole source.


def _column(history: History, stage: str, name: str) -> Indices:
    parts = [batch[name].to_numpy() for batch in history.journal(stage).batches()]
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

    def _places(self, history: History, source: str) -> Indices:
        journal = history.journal(source)
        return _column(history, source, ROW) if journal.has_column(ROW) else np.arange(journal.rows)

    def counts(self) -> Counter[str]:
        """The counters of all shards. What happens to a catalog happens in each, and counts once."""
        total = self.histories[0].counts.copy()
        for history in self.histories[1:]:
            for name, count in history.counts.items():
                stage, edge, _ = name.split("/")
                owner = stage if int(edge) < 0 else input_edges(self.manifest, stage)[int(edge)]["from"]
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
        self._order = np.lexsort((np.concatenate(origins), np.concatenate(waiting)))  # Undelivered rows come last.
        self._starts = np.cumsum([0, *map(len, origins)])
        self._seqs = np.argsort(self._order)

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
        own = [places[parts == part] - self._starts[part] for part in range(len(self.parts))]
        return own, np.argsort(np.argsort(parts, kind="stable"))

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
