"""When two outputs are the same: in type and in every digit, with nan equal to nan."""

from __future__ import annotations

import math
from collections import OrderedDict
from typing import Any

import pyarrow as pa

from notebookflow.archive.reading.reader import StageReader
from notebookflow.archive.storage.journal import Cursor, payload
from notebookflow.events.columns import UNSET


def same_value(before: Any, after: Any, rtol: float) -> bool:
    """`rtol` applies to floats alone, however deeply nested."""
    kind = type(before)
    if kind is not type(after):
        return False
    if kind is float and rtol and math.isclose(before, after, rel_tol=rtol):
        return True
    if isinstance(before, dict) and kind is not OrderedDict:
        olds, news = ({repr(key): value for key, value in side.items()} for side in (before, after))
        return olds.keys() == news.keys() and all(same_value(olds[key], news[key], rtol) for key in olds)
    if kind in (list, tuple):
        return len(before) == len(after) and all(same_value(*pair, rtol) for pair in zip(before, after, strict=True))
    if kind in (set, frozenset):
        return set(map(repr, before)) == set(map(repr, after))
    return repr(before) == repr(after)


def same_journal(before: StageReader, after: StageReader, rows: int) -> bool:
    """Whether the first `rows` payloads are equal as stored, a block at a time and without building an event."""
    if before.codec.shapes != after.codec.shapes:
        return not rows
    bits = _as_bits(before.codec.type)
    compared = [place for place, name in enumerate(bits.names) if name != UNSET]
    theirs = Cursor(after.journal)
    for batch in before.journal.batches(0, rows):
        done = 0
        for piece in theirs.read(batch.num_rows):
            old = payload(before.codec, [batch.slice(done, piece.num_rows)]).array.view(bits)
            new = payload(after.codec, [piece]).array.view(bits)
            if not all(old.field(place).equals(new.field(place)) for place in compared):
                return False
            done += piece.num_rows
    return True


def _as_bits(kind: pa.DataType) -> pa.DataType:
    """The same layout with integers for floats, because to Arrow nan differs from nan and -0.0 equals 0.0."""
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _as_bits(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_as_bits(kind.value_type))
    return pa.int64() if kind == pa.float64() else kind
