"""How rows get from the workers that read them to their shards: through files in the run's folder.

Each part of a source is one Arrow file, written in rounds of a batch for each lane. A lane is a shard or, for a
catalog, all of them. Invalid rows are in a JSON Lines file beside it. Every attempt at a part has files of its own, and
only those that a receipt names are read, so nothing depends on how a task ended, and nothing needs a sync.
"""

from __future__ import annotations

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import pyarrow as pa

from notebookflow.archive.merging import ROW
from notebookflow.archive.sharded import ShardedArchive
from notebookflow.archive.storage.filenames import FILE
from notebookflow.engine.failures import event_text
from notebookflow.engine.inputs.feeding import Piece
from notebookflow.errors import Problem
from notebookflow.events import tagged
from notebookflow.graph.feeds import Rejected

EXCHANGE = "exchange"
OPEN = "open"
STOP_POLL_SECONDS = 0.2
STOP_SECONDS_MAX = 10  # How long shards are waited for. One that is still running then refuses a resume.
EVENTS = "events"
ROUND_BYTES = 32 << 20  # What a reader holds before it writes.
ROUND_PIECES_MAX = 4096


class Exchange(NamedTuple):
    run: Path
    name: str
    shards: int

    @property
    def folder(self) -> Path:
        return self.run / EXCHANGE / self.name

    @property
    def is_open(self) -> bool:
        """Once it is not, every task stops."""
        return (self.folder / OPEN).exists()


@contextmanager
def opened(archive: ShardedArchive) -> Iterator[Exchange]:
    """A new one each time, as today's input and validators may differ. The caller holds the run's lock."""
    _close_all(archive)  # A client that crashed has left its own, and perhaps tasks that still run.
    exchange = Exchange(archive.path, uuid4().hex, archive.manifest["shards"]["count"])
    try:
        exchange.folder.mkdir(parents=True)
        (exchange.folder / OPEN).touch()
        yield exchange
    finally:
        _close_all(archive)


def _close_all(archive: ShardedArchive) -> None:
    for marker in (archive.path / EXCHANGE).glob(f"*/{OPEN}"):
        marker.unlink()
    deadline = time.monotonic() + STOP_SECONDS_MAX
    while any(run.status == "running" for run in archive.runs()) and time.monotonic() < deadline:
        time.sleep(STOP_POLL_SECONDS)
    shutil.rmtree(archive.path / EXCHANGE, ignore_errors=True)  # A cancelled reader may still have a file open.


class Receipt(NamedTuple):
    """What a part came to."""

    name: str
    lanes: int
    rows: int
    rejected: int
    is_last: bool = False  # The run will not get past this part.
    error: Any = None  # What the feed raised after those rows.


class PartWriter:
    def __init__(self, exchange: Exchange, lanes: int, columns: pa.Schema) -> None:
        self._path, self._lanes, self._declared = exchange.folder / uuid4().hex, lanes, columns
        self._open = ExitStack()
        self._invalid = self._open.enter_context(self._path.with_suffix(".jsonl").open("x", encoding="ascii"))
        self._file: Any = None
        self._kinds: dict[str, pa.DataType] | None = None
        self._has_files = False
        self._held: list[tuple[pa.RecordBatch, Any, str | None]] = []
        self._bytes = self.rows = self.rejected = 0

    def add(self, piece: Piece, lanes: Any, file: str | None) -> None:
        """`lanes` has each event's."""
        count, given = len(piece.events), piece.envelope or {}
        if self._kinds is None:
            kinds = {name: column.type for name, column in given.items()} | {it.name: it.type for it in self._declared}
            self._has_files = kinds.pop(FILE, None) is not None
            self._kinds = kinds
        envelope = {name: given.get(name, pa.nulls(count, kind)) for name, kind in self._kinds.items()}
        rows = np.arange(self.rows, self.rows + count)
        batch = pa.record_batch({EVENTS: piece.events.array, ROW: rows, **envelope})
        self._held.append((batch, lanes, file))
        self.rows, self._bytes = self.rows + count, self._bytes + batch.nbytes
        if self._bytes >= ROUND_BYTES or len(self._held) >= ROUND_PIECES_MAX:
            self._write_round()

    def reject(self, rejected: Rejected) -> None:
        self._invalid.write(
            json.dumps([self.rows, rejected.place, rejected.problems, event_text(rejected.item)]) + "\n"
        )
        self.rejected += 1

    def _write_round(self) -> None:
        batches, lanes, files = zip(*self._held, strict=True)
        self._held, self._bytes = [], 0
        whole, lane_of = pa.concat_batches(batches), np.concatenate(lanes)
        names = pa.array(files, pa.string()).dictionary_encode(null_encoding="encode")
        file_of = np.repeat(names.indices.to_numpy(), list(map(len, batches)))
        ends = np.cumsum(np.bincount(lane_of, minlength=self._lanes))
        for rows in np.split(np.argsort(lane_of, kind="stable"), ends[:-1]):
            batch = whole.take(rows)
            if self._has_files:  # As in a journal, a file's name holds until the next one.
                marks = pa.array(file_of[rows], mask=np.diff(file_of[rows], prepend=-1) == 0)
                batch = batch.append_column(FILE, names.dictionary.take(marks))
            if self._file is None:
                sink = self._open.enter_context(pa.OSFile(str(self._path.with_suffix(".arrow")), "wb"))
                self._file = self._open.enter_context(pa.ipc.new_file(sink, batch.schema))
            self._file.write_batch(batch)

    def receipt(self) -> Receipt:
        """It holds once the writer is closed."""
        if self._held:
            self._write_round()
        return Receipt(self._path.name, self._lanes, self.rows, self.rejected)

    def close(self) -> None:
        self._open.close()


def lane_batches(exchange: Exchange, receipt: Receipt, shard: int) -> Iterator[pa.RecordBatch]:
    """A shard's rows of a part: `events`, `_row` counted from the part's start, and the feed's envelope."""
    if receipt.rows:
        with pa.OSFile(str(exchange.folder / f"{receipt.name}.arrow")) as file:
            batches = pa.ipc.open_file(file)
            yield from map(batches.get_batch, range(shard % receipt.lanes, batches.num_record_batches, receipt.lanes))


def rejections(exchange: Exchange, receipt: Receipt) -> Iterator[tuple[int, Rejected]]:
    """A part's invalid rows, each with the number of valid ones before it."""
    if receipt.rejected:
        with (exchange.folder / f"{receipt.name}.jsonl").open(encoding="ascii") as file:
            for before, place, problems, item in map(json.loads, file):
                yield before, Rejected(place, [Problem(*each) for each in problems], item and tagged.loads(item, {}))
