"""Writing the lanes of a repaired archive: every sound admission, the commits before the first fault, the calls."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from notebookflow.archive.storage import disk
from notebookflow.archive.storage.commitlog import FIRST_HEAD, Record
from notebookflow.archive.storage.history import EVENTS, Tip
from notebookflow.archive.storage.lane import Lane
from notebookflow.archive.storage.layout import (
    ADMISSIONS,
    COMMITS,
    EFFECTS,
    ERRORS,
    OWN,
    RECEIPTS,
    REPEATS,
    count_key,
    journal_file,
)
from notebookflow.archive.storage.packs import Pack, Summary
from notebookflow.archive.upkeep.salvage import Piece, Salvage

_COUNTED = {REPEATS: "duplicate", ERRORS: "failed"}  # What a row of a source's side journal counts as.


class _Copy:
    """A lane that begins a segment whenever a journal changes its schema, as it may have at a resume."""

    def __init__(self, folder: Path, name: str, tip: Tip, files: dict[str, int]) -> None:
        self._folder, self._name, self._files = folder, name, files
        self._begin(tip)

    def _begin(self, tip: Tip) -> None:
        self._lane = Lane(self._folder, self._name, tip, on_roll=lambda _, files: self._files.update(files))
        self._schemas: dict[str, pa.Schema] = {}

    def commit(self, batches: Mapping[str, pa.RecordBatch], record: Record) -> None:
        if any(self._schemas.get(name, batch.schema) != batch.schema for name, batch in batches.items()):
            self._begin(self.close())
        self._schemas |= {name: batch.schema for name, batch in batches.items()}
        self._lane.commit(batches, {key: value for key, value in record.items() if key != "blocks"})

    def close(self) -> Tip:
        try:
            self._lane.finish()
            self._files.update(self._lane.files())
        finally:
            self._lane.close()
        return self._lane.tip


class Rebuilding:
    def __init__(self, salvage: Salvage, folder: Path) -> None:
        self._salvage, self._folder = salvage, folder
        self.files: dict[str, int] = {}
        self.tips: dict[str, Tip] = {}
        self.packs: list[Pack] = []
        self.admitted: Counter[str] = Counter()
        self.lost_events: defaultdict[str, list[range]] = defaultdict(list)  # By their seqs in the original.
        self.gap: Counter[str] | None = None  # What had been admitted when a record, of unknown events, was lost.
        self.lost_keys = self.lost_calls = self.dropped_calls = 0
        self.is_cut = False
        self.delivered: Counter[str] = Counter()  # The most that any sound record tells of.
        stages = {} if "replay" in salvage.manifest else salvage.manifest["stages"]  # A replay admits nothing.
        self._live = [name for name, stage in stages.items() if stage["live"]]
        self._consumed: Counter[str] = Counter()

    @property
    def has_lost_events(self) -> bool:
        return bool(self.lost_events) or self.gap is not None

    def new_seq(self, source: str, seq: int) -> int:
        """How many of a source's first `seq` events are kept."""
        return seq - sum(len(range(each.start, min(each.stop, seq))) for each in self.lost_events.get(source, ()))

    def admissions(self) -> None:
        copy, head = _Copy(self._folder, ADMISSIONS, Tip(), self.files), FIRST_HEAD
        try:
            for _, summary in self._salvage.summaries(ADMISSIONS):
                if summary is None:
                    self._note_gap()
                    continue
                head = summary.record["head"]
                arrivals = summary.section("arrivals", lambda source, count: (source, count))
                positions = summary.section("positions", lambda source, position: (source, position))
                self._admit(copy, arrivals, self._salvage.packed(summary), positions)
            for segment, record in self._salvage.records(ADMISSIONS, head):
                if record is None:
                    self._note_gap()
                    continue
                arrivals = [(source, count) for _, source, count in record.get("inputs", ())]
                self._admit(copy, arrivals, self._salvage.pieces(segment, record), record.get("positions", {}).items())
        finally:
            self.tips[ADMISSIONS] = copy.close()

    def _note_gap(self) -> None:
        self.gap = self.admitted.copy() if self.gap is None else self.gap

    def _admit(
        self, copy: _Copy, arrivals: list[tuple[str, int]], pieces: Iterable[Piece], positions: Iterable[Any]
    ) -> None:
        queues: defaultdict[str, deque[Piece]] = defaultdict(deque)
        for piece in pieces:
            queues[piece.journal].append(piece)
        for source, count in arrivals:
            for piece in _taken(queues[source], count):
                if piece.batch is None:
                    start = self.admitted[source] + sum(map(len, self.lost_events[source]))
                    self.lost_events[source].append(range(start, start + piece.rows))
                else:
                    copy.commit({source: piece.batch}, {"inputs": [(EVENTS, source, piece.rows)]})
                    self.admitted[source] += piece.rows
        for piece in (piece for queue in queues.values() for piece in queue):
            source, _, table = piece.journal.rpartition("/")
            batch = self._renumbered(source, table, piece.batch)
            self.lost_keys += piece.rows - len(batch or ()) if table == RECEIPTS else 0
            if batch:
                counts = {count_key(source, OWN, _COUNTED[table]): len(batch)} if table in _COUNTED else {}
                copy.commit({piece.journal: batch}, {"counts": counts})
        for source, (token, rows, rejected) in positions:
            kept = min(self.new_seq(source, rows), self.admitted[source])
            copy.commit({}, {"positions": {source: (token, kept, rejected)}})

    def _renumbered(self, source: str, table: str, batch: pa.RecordBatch | None) -> pa.RecordBatch | None:
        """Less the rows about lost events: a sender that tries one of those again must not be told that it is in."""
        if batch is None or table == ERRORS or not self.has_lost_events:
            return batch
        name = "first" if table == RECEIPTS else "_parent"
        olds = batch[name].to_pylist()
        sizes = batch["size"].to_pylist() if table == RECEIPTS else [1] * len(batch)
        starts = np.array([self.new_seq(source, old) for old in olds], np.int64)
        stops = np.array([self.new_seq(source, old + size) for old, size in zip(olds, sizes, strict=True)], np.int64)
        is_kept = (stops - starts == sizes) & (stops <= (self.admitted if self.gap is None else self.gap)[source])
        place = batch.schema.get_field_index(name)
        return batch.set_column(place, batch.schema.field(place), pa.array(starts)).filter(is_kept)

    def _rests_on_kept_events(self) -> bool:
        for source in self._live:
            if self._consumed[source] > self.admitted[source] and not self.has_lost_events:
                self._note_gap()
            first_lost = [each.start for each in self.lost_events.get(source, ())[:1]]
            if self._consumed[source] > min([(self.admitted if self.gap is None else self.gap)[source], *first_lost]):
                return False
        return True

    def commits(self) -> None:
        tip, head = Tip(), FIRST_HEAD
        for pack, summary in self._salvage.summaries(COMMITS):
            if summary is None:
                self.is_cut = True
                continue
            head, self._consumed = summary.record["head"], Counter(summary.record["consumed"])
            self.delivered |= Counter(summary.record["delivered"])
            is_whole = all(piece.batch is not None for piece in self._salvage.packed(summary))
            is_whole &= not any(name in self._salvage.faults for name in _files(pack, summary))
            self.is_cut |= not (self._rests_on_kept_events() and is_whole)
            if not self.is_cut:
                for name, length in _files(pack, summary).items():
                    disk.copy(self._salvage.folder / name, self._folder / name, length)
                    self.files[name] = length
                self.packs.append(pack)
                tip = Tip(pack.last, pack.length, head)
        copy = _Copy(self._folder, COMMITS, tip, self.files)
        try:
            for segment, record in self._salvage.records(COMMITS, head):
                if record is None:
                    self.is_cut = True
                    continue
                self.delivered |= Counter(record.get("delivered", {}))
                for kind, source, count in record.get("inputs", ()):
                    self._consumed[source] += count if kind == EVENTS else 0
                pieces = [] if self.is_cut else self._salvage.pieces(segment, record)
                batches = {piece.journal: piece.batch for piece in pieces if piece.batch is not None}
                self.is_cut |= not self._rests_on_kept_events() or len(batches) < len(pieces)
                if not self.is_cut:
                    copy.commit(batches, record)
        finally:
            self.tips[COMMITS] = copy.close()

    def calls(self, origins: int) -> None:
        """Once events are lost, later origins are other events', and a call recorded at one could answer another."""
        copy = _Copy(self._folder, EFFECTS, Tip(), self.files)
        try:
            for _, record in self._salvage.records(EFFECTS):
                if record is None:
                    self.lost_calls += 1
                elif self.has_lost_events and record["origin"] >= origins:
                    self.dropped_calls += "id" in record
                else:
                    copy.commit({}, record)
        finally:
            self.tips[EFFECTS] = copy.close()


def _files(pack: Pack, summary: Summary) -> dict[str, int]:
    journals = {journal_file(name, segment, serial): size for name, segment, serial, _, size in summary.record["files"]}
    return journals | {pack.file(COMMITS): pack.size}


def _taken(queue: deque[Piece], count: int) -> Iterator[Piece]:
    while count:
        journal, rows, batch = queue.popleft()
        taken = min(count, rows)
        if taken < rows:
            queue.appendleft(Piece(journal, rows - taken, batch and batch[taken:]))
        count -= taken
        yield Piece(journal, taken, batch and batch[:taken])
