"""One step of lineage: the inputs behind some rows of a stage, or the rows that some of its inputs led to.

A fold's output comes of the rows of its `folded` journal that have its slot, up to the one that names its parent.
Nothing else is assumed of that journal: an input may be in several slots, and in any order.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from notebookflow.archive.reading.reader import Rows, StageReader, stored_numbers
from notebookflow.archive.storage import journal
from notebookflow.archive.storage.layout import FOLDED, NONE, side
from notebookflow.events.codec import Indices

CATALOG_EDGE = 0


class Inputs(NamedTuple):
    """Inputs of a stage: the edge that each came by and its seq upstream. `is_partial` if a limit left some out."""

    edges: Indices
    seqs: Indices
    is_partial: bool = False


def joined(parts: list[Indices]) -> Indices:
    return np.concatenate(parts) if parts else np.empty(0, np.int64)


def among(values: Indices, wanted: Indices) -> npt.NDArray[np.bool_]:
    """`np.isin` for `wanted` that ascend, which spares sorting them again for each block."""
    if len(wanted) < 2:
        return np.asarray(values == wanted[0]) if len(wanted) else np.zeros(len(values), np.bool_)
    return np.asarray(wanted.take(np.searchsorted(wanted, values), mode="clip") == values)


class Links:
    def __init__(self, reader: StageReader) -> None:
        self._reader = reader
        self._folded = reader.history.journal(side(reader.name, FOLDED))
        self._edges = reader.history.input_edges[reader.name]
        self._inputs_max = len(self._edges) * max([0, *(reader.history.journal(up).rows for up in reader.upstream)])

    def behind(self, rows: Rows, limit: int | None) -> Inputs:
        """The inputs that made these rows. Of a fold's, only the latest `limit`."""
        edges, parents = stored_numbers(rows, "_edge", 0), stored_numbers(rows, "_parent", NONE)
        has_parent = parents != NONE
        edges, parents = edges[has_parent], parents[has_parent]
        if self._reader.kind == "stateful" and len(parents):
            last_origin = int(stored_numbers(rows, "_origin", NONE).max())
            slots = stored_numbers(rows, "_slot", 0)[has_parent]
            return self._folded_into(slots, parents * len(self._edges) + edges, last_origin, limit)
        matched = stored_numbers(rows, "_catalog", NONE)
        matched = matched[matched != NONE]
        return Inputs(joined([edges, np.full(len(matched), CATALOG_EDGE)]), joined([parents, matched]))

    def _folded_into(self, slots: Indices, lasts: Indices, last_origin: int, limit: int | None) -> Inputs:
        """Read backwards from the last output's commit: a slot's rows count from its last input on."""
        wanted, places = np.unique(slots, return_inverse=True)
        ends = np.unique(places * self._inputs_max + lasts)
        last = np.full(len(wanted), NONE)
        found, count = [], 0
        for block, columns in self._scan(self._folded, self._folded.blocks_of(0, last_origin)[::-1]):
            if not len(rows := np.flatnonzero(among(columns["_slot"].to_numpy(), wanted))):
                continue
            places, inputs = self._slotted(columns, rows, wanted)
            is_end = among(places * self._inputs_max + inputs, ends)
            np.maximum.at(last, places[is_end], block.first + rows[is_end])
            found.append(inputs[block.first + rows <= last[places]][::-1])
            if (count := count + len(found[-1])) > (limit or count):
                break
        seqs, edges = np.divmod(joined(found)[:limit], len(self._edges))
        return Inputs(edges, seqs, count > len(seqs))

    def may_hold(self, edge: int) -> bool:
        """Whether an input on this edge can have consequences at later origins than its own."""
        options = self._reader.history.manifest["stages"][self._reader.name]["options"]
        if self._reader.kind == "join":
            return edge == CATALOG_EDGE or "wait" in options["how"]
        return self._reader.kind == "stateful"

    def why_held(self, edge: int) -> str | None:
        """Why an input on this edge would be neither used nor lost yet, if it can be."""
        if self._reader.kind == "join":
            return "no match yet" if edge != CATALOG_EDGE and self.may_hold(edge) else None
        options = self._reader.history.manifest["stages"][self._reader.name]["options"]
        return "its session is open" if options.get("window", "").startswith("session") else None

    def ahead(self, edge: int, seqs: Indices, first_origin: int, last_origin: int) -> tuple[Indices, Indices]:
        """The rows that these inputs, which ascend, led to; and the inputs that were used."""
        reader, inputs = self._reader, seqs * len(self._edges) + edge
        if reader.kind == "stateful":
            return self._emitted_after(inputs, first_origin)
        is_catalog = self._edges[edge]["kind"] == "catalog"
        found, used = [], []
        for block, columns in self._scan(reader.journal, reader.journal.blocks_of(first_origin, last_origin)):
            causes = columns["_catalog"].to_numpy() * len(self._edges) if is_catalog else self._inputs(columns)
            rows = np.flatnonzero(among(causes, inputs))
            found.append(block.first + rows)
            used.append(causes[rows] // len(self._edges))
        return joined(found), joined(used)

    def _emitted_after(self, inputs: Indices, first_origin: int) -> tuple[Indices, Indices]:
        """The outputs whose last input was folded into the same slot as one of these, and no earlier."""
        own, end = self._reader.journal, self._reader.history.origins
        open_slots, later_slots, later_inputs, used = joined([]), [], [], []
        for _, columns in self._scan(self._folded, self._folded.blocks_of(first_origin, end)):
            slots, folded = columns["_slot"].to_numpy(), self._inputs(columns)
            is_later = among(slots, open_slots)
            if len(hits := np.flatnonzero(among(folded, inputs))):
                opened, firsts = np.unique(slots[hits], return_index=True)
                rows = np.flatnonzero(among(slots, opened))
                is_later[rows] |= rows >= hits[firsts][np.searchsorted(opened, slots[rows])]
                open_slots = np.union1d(open_slots, opened)
                used.append(folded[hits] // len(self._edges))
            later_slots.append(slots[is_later])
            later_inputs.append(folded[is_later])
        ends = np.sort(np.searchsorted(open_slots, joined(later_slots)) * self._inputs_max + joined(later_inputs))
        found = []
        for block, columns in self._scan(own, own.blocks_of(first_origin, end) if len(ends) else []):
            rows = np.flatnonzero(among(columns["_slot"].to_numpy(), open_slots))
            places, lasts = self._slotted(columns, rows, open_slots)
            found.append(block.first + rows[(lasts >= 0) & among(places * self._inputs_max + lasts, ends)])
        return joined(found), joined(used)

    def _inputs(self, columns: dict[str, pa.Array]) -> Indices:
        """One number for each row's input, whichever edge it came by. It is negative where there is none."""
        parents: Indices = columns["_parent"].to_numpy()
        return parents * len(self._edges) + columns["_edge"].to_numpy() if "_edge" in columns else parents

    def _slotted(self, columns: dict[str, pa.Array], rows: Indices, slots: Indices) -> tuple[Indices, Indices]:
        """For some rows, the place of each one's slot among `slots`, and its input."""
        return np.searchsorted(slots, columns["_slot"].to_numpy()[rows]), self._inputs(columns)[rows]

    def _scan(
        self, source: journal.Journal, blocks: list[journal.Block]
    ) -> Iterator[tuple[journal.Block, dict[str, pa.Array]]]:
        maps: journal.Maps = {}
        for block in blocks:
            batch = source.read(block, maps)
            if source is self._folded:
                yield block, dict(zip(batch.schema.names, batch.columns, strict=True))
            else:
                yield block, journal.envelope(self._reader.codec, batch)
