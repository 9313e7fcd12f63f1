"""The `_file` column of a source's journal. A name is stored now and then, and holds until the next one."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from notebookflow.archive.storage.journal import Journal
from notebookflow.events.codec import Indices
from notebookflow.events.scalars import TEXT

FILE = "_file"
LINE = "_line"
PLACE = (FILE, LINE)
STORED = pa.schema([(LINE, pa.int64()), (FILE, pa.string())])


def first_marked(name: str, count: int) -> pa.Array:
    """The stored column for `count` rows of one file."""
    return pa.concat_arrays([pa.array([name], pa.string()), pa.nulls(count - 1, pa.string())])


def files_at(journal: Journal, seqs: Indices) -> pa.Array:
    """The file of each of these rows, reading back from their blocks only as far as the last name."""
    marks: dict[int, str] = {-1: ""}
    seen: set[int] = set()
    blocks = journal.blocks
    firsts = np.array([block.first for block in blocks], np.int64)
    for index in np.unique(np.searchsorted(firsts, seqs, side="right") - 1).tolist():
        for earlier in range(index, -1, -1):
            if earlier in seen:
                break
            seen.add(earlier)
            batch = journal.read(blocks[earlier])
            if FILE not in batch.schema.names:
                break
            rows = np.flatnonzero(batch[FILE].is_valid().to_numpy(zero_copy_only=False))
            marks.update(zip((rows + firsts[earlier]).tolist(), batch[FILE].take(rows).to_pylist(), strict=True))
            if len(rows) and (earlier < index or rows[0] == 0):
                break
    starts = sorted(marks)
    names = pa.array([marks[start] or None for start in starts], TEXT)
    return names.take(np.searchsorted(starts, seqs, side="right") - 1)
