"""One stage of an archive, read by seq with the schemas in the manifest. Only the blocks that are needed are read."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from notebookflow.archive.reading.guard import BadArgument
from notebookflow.archive.storage import journal
from notebookflow.archive.storage.history import EVENTS, History
from notebookflow.archive.storage.layout import ERRORS, side
from notebookflow.archive.storage.versions import every_version
from notebookflow.errors import ArchiveError
from notebookflow.events.codec import Events, Indices

BATCH_ROWS_MIN, BATCH_ROWS_MAX = 1_024, 32_768
BATCH_BYTES = 16 * 2**20
JOINED_BYTES_MAX = 2**20
SAMPLE_ROWS = 16

Selection = slice | Iterable[int] | None


class NotInArchive(ArchiveError, KeyError):
    """The archive has no such stage, column or row."""

    __str__ = Exception.__str__  # KeyError's would put the message in quotes.


def unknown(owner: str, what: str, name: object, known: Iterable[str]) -> NotInArchive:
    names = ", ".join(map(repr, known))
    advice = "" if isinstance(name, str) else f" Give the {what}'s name, as text."
    return NotInArchive(
        f"{owner} has no {what} {name!r}.{advice} " + (f"Its {what}s are {names}." if names else "It has none.")
    )


class Rows(NamedTuple):
    """Rows of a journal: their seqs, their payloads, and the envelope columns that are stored."""

    seqs: Indices
    events: Events
    stored: dict[str, pa.Array]

    def take(self, places: Indices) -> Rows:
        stored = {name: column.take(places) for name, column in self.stored.items()}
        return Rows(self.seqs[places], self.events.take(places), stored)


def stored_numbers(rows: Rows, name: str, default: int) -> Indices:
    numbers: Indices = rows.stored[name].to_numpy() if name in rows.stored else np.full(len(rows.seqs), default)
    return numbers


def _ascend(seqs: Indices) -> bool:
    return bool((seqs[1:] > seqs[:-1]).all())


def are_consecutive(seqs: Indices) -> bool:
    return len(seqs) > 0 and seqs[-1] - seqs[0] == len(seqs) - 1 and _ascend(seqs)


def _alike(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """A source that was resumed with another kind of feed has envelope columns in some segments only."""
    if all(batch.schema.equals(batches[0].schema) for batch in batches[1:]):
        return batches
    tables = pa.concat_tables([pa.Table.from_batches([batch]) for batch in batches], promote_options="default")
    return list(tables.to_batches())


class StageReader:
    def __init__(self, history: History, name: str) -> None:
        stages = history.manifest["stages"]
        if not isinstance(name, str) or name not in stages:
            raise unknown("This run", "stage", name, stages)
        self.history = history
        self.name = name
        self.kind: str = stages[name]["kind"]
        self.codec, self.journal = every_version(history, name)
        self.upstream: list[str] = [edge["from"] for edge in history.input_edges[name]]
        self._last_scanned: Rows | None = None

    @property
    def visible(self) -> int:
        """How many rows a frame shows: of a sink's, only those that were delivered."""
        return self.history.delivered.get(self.name, 0) if self.kind == "sink" else self.journal.rows

    @property
    def has_extra(self) -> bool:
        """Whether a row can have fields that no schema declares."""
        return any(schema.get("extra") for schema in self.codec.schemas)

    @cached_property
    def batch_rows(self) -> int:
        """How many rows to read at once in going through the stage, judged by the size of its first ones."""
        if self.visible <= BATCH_ROWS_MIN:
            return BATCH_ROWS_MIN
        fitting: int = BATCH_BYTES * SAMPLE_ROWS // (self.read(0, SAMPLE_ROWS).events.array.nbytes + 1)
        return max(BATCH_ROWS_MIN, min(fitting, BATCH_ROWS_MAX))

    def derive(self, fields: Callable[[StageReader, Rows], dict[str, Any]], rows: Rows) -> dict[str, Any]:
        """Columns that are worked out from the history that holds these rows."""
        return fields(self, rows)

    def rows_before(self, origin: int) -> int:
        """How many rows come of earlier origins. An admitted event that no tick has taken comes of none."""
        if self.kind == "source":
            spans = [span for span in self.history.spans if (span.kind, span.stage) == (EVENTS, self.name)]
            return sum(min(span.count, max(0, origin - span.origin)) for span in spans)
        if origin >= self.history.origins:
            return self.journal.rows
        return bisect_left(range(self.journal.rows), origin, key=self._origin_of)

    def _origin_of(self, seq: int) -> int:
        return int(self.take(np.array([seq])).stored["_origin"][0].as_py())

    def select(self, rows: Selection) -> Rows:
        """The rows that a user asks for, less any that a sink failed on and went past: `errors()` has those."""
        selected = self._select(rows)
        if self.kind != "sink" or not (errors := self.history.journal(side(self.name, ERRORS))).rows:
            return selected
        inputs = [self._inputs(batch["_parent"], batch["_edge"]) for batch in errors.batches()]
        mine = self._inputs(stored_numbers(selected, "_parent", 0), stored_numbers(selected, "_edge", 0))
        return selected.take(np.flatnonzero(~np.isin(mine, np.concatenate(inputs))))

    def _inputs(self, parents: Any, edges: Any) -> Any:
        """One number for each input, whichever edge it came by."""
        return np.asarray(parents) * len(self.upstream) + np.asarray(edges)

    def _select(self, rows: Selection) -> Rows:
        """A slice or a range stops at the end; a listed seq must exist."""
        count = self.visible
        if rows is None or isinstance(rows, slice):
            rows = range(count)[rows or slice(None)]
        if isinstance(rows, range):
            inside = rows if rows.step > 0 else rows[::-1]
            inside = inside[bisect_left(inside, 0) : bisect_left(inside, count)]
            if rows.step == 1:
                return self.read(inside.start, inside.stop)
            rows = inside if rows.step > 0 else inside[::-1]
        seqs = np.array(list(rows) if isinstance(rows, Iterable) else rows)
        if seqs.ndim != 1 or (len(seqs) and seqs.dtype.kind not in "iu"):
            raise BadArgument(
                "rows= takes a slice, a range or a list of seqs, such as rows=slice(0, 10) or rows=[3, 5]."
            )
        self.check_seqs(seqs)
        return self.take(seqs.astype(np.int64))

    def check_seqs(self, seqs: Indices) -> None:
        count = self.visible
        if len(absent := seqs[(seqs < 0) | (seqs >= count)]):
            extent = f"Its seqs are 0 to {count - 1}." if count else "It has no rows."
            raise NotInArchive(f"Stage {self.name!r} has no seq {absent[0]}. {extent}")

    def read(self, start: int, stop: int) -> Rows:
        batches = self.journal.load(start, stop)  # First: it refuses a count of rows that are not there.
        return self._rows(np.arange(start, stop, dtype=np.int64), batches)

    def take(self, seqs: Indices) -> Rows:
        """Rows in any order, repeats included."""
        if not _ascend(seqs):
            distinct, places = np.unique(seqs, return_inverse=True)
            return self.take(distinct).take(places)
        return self._rows(seqs, list(self.journal.take(seqs)))

    def scan(self, seqs: Indices, cuts: list[int] | None = None) -> Iterator[Rows]:
        """These rows in batches, split at the places `cuts`. If none are given, the seqs must ascend."""
        bounds = [0, *(self.cuts(seqs) if cuts is None else cuts), len(seqs)]
        return self._take_each(seqs[start:stop] for start, stop in pairwise(bounds) if start < stop)

    def cuts(self, seqs: Indices) -> list[int]:
        """Where to split ascending seqs so that a large block is read as it lies, and small ones are joined."""
        if len(seqs) < 2:
            return []
        starts, rows, size = [], 0, 0
        for block in self.journal.blocks_between(int(seqs[0]), int(seqs[-1])):
            if rows >= BATCH_ROWS_MIN or size >= JOINED_BYTES_MAX:
                starts.append(block.first)
                rows = size = 0
            rows, size = rows + block.rows, size + block.length
        return list(seqs.searchsorted(starts).tolist())

    def _take_each(self, parts: Iterable[Indices]) -> Iterator[Rows]:
        """A block that neighbouring parts share is read once, as is a stage of one batch that is scanned again."""
        cursor = journal.Cursor(self.journal)
        for seqs in parts:
            if not are_consecutive(seqs):
                yield self.take(seqs)
                continue
            rows = self._last_scanned
            if rows is None or not np.array_equal(rows.seqs, seqs):
                if cursor.position != seqs[0]:
                    cursor = journal.Cursor(self.journal, int(seqs[0]))
                rows = self._last_scanned = self._rows(seqs, cursor.read(len(seqs)))
            yield rows

    def _rows(self, seqs: Indices, batches: list[pa.RecordBatch]) -> Rows:
        parts = [journal.envelope(self.codec, batch) for batch in _alike(batches)]
        stored = {name: pa.concat_arrays([part[name] for part in parts]) for name in (parts[0] if parts else ())}
        return Rows(seqs, journal.payload(self.codec, batches), stored)
