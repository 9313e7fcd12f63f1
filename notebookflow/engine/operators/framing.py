"""Batches as the DataFrames that a vectorized handler is given. A row's dtypes never depend on its neighbours.

A pandas column has one time zone, so rows in different zones go in different frames.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from notebookflow.archive.reading.fields import Field, fields_of
from notebookflow.archive.reading.frames import batch_frame
from notebookflow.archive.reading.tables import zones_of
from notebookflow.engine.batches import EDGE, SEQ, Inputs
from notebookflow.events.codec import Events, Indices, codec_for

# Far from any row number, identifier or timestamp, so that an index made any other way is known to be foreign.
LABEL_BASE = -4 * 10**18
LABELS_PER_EDGE = 10**15


class Rows(NamedTuple):
    """Some of a stage's inputs, of one type, in order."""

    events: Events
    places: Indices  # Among the inputs.
    labels: Indices  # Increasing.

    def take(self, indices: Indices) -> Rows:
        return Rows(self.events.take(indices), self.places[indices], self.labels[indices])

    def slice(self, start: int, stop: int) -> Rows:
        return Rows(self.events.slice(start, stop), self.places[start:stop], self.labels[start:stop])

    def fields(self, names: Sequence[str]) -> dict[str, Field]:
        fields = fields_of(self.events)
        return {name: fields[name] for name in names}


def uniform_rows(inputs: Inputs, names: Sequence[str]) -> Iterator[Rows]:
    """The inputs in groups that each make one frame with the columns `names`."""
    labels, start = LABEL_BASE + inputs.refs[EDGE] * LABELS_PER_EDGE + inputs.refs[SEQ], 0
    for part in inputs.parts:
        events = Events(part.codec, part.array)
        if inputs.order is None:
            rows = Rows(events, np.arange(len(part)), labels)
        else:
            places = np.flatnonzero((inputs.order >= start) & (inputs.order < start + len(part)))
            rows = Rows(events.take(inputs.order[places] - start), places, labels[places])
        start += len(part)
        for typed in _by_type(rows):
            if len(typed.places):
                yield from _by_zone(typed, names)


def _by_type(rows: Rows) -> Iterator[Rows]:
    if rows.events.codec.only:
        yield rows
        return
    for name, event in rows.events.codec.events.items():
        some = rows.take(rows.events.select([name]))
        yield some._replace(events=some.events.recast(codec_for(event.cls)))


def _by_zone(rows: Rows, names: Sequence[str]) -> Iterator[Rows]:
    assert rows.events.codec.only is not None
    stored = rows.events.codec.only.schema["fields"]
    moments = [name for name in names if stored[name].get("of", stored[name])["type"] == "datetime"]
    fields = [field for field in rows.fields(moments).values() if _is_moment(field)] if moments else []
    mixed = [_zone_codes(field) for field in fields if len(zones_of(field)) > 1]
    if not mixed:
        yield rows
        return
    groups = np.unique(np.column_stack(mixed), axis=0, return_inverse=True)[1].ravel()
    order = np.argsort(groups, kind="stable")
    for indices in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        yield rows.take(indices)


def _is_moment(field: Field) -> bool:
    return bool(field.schema["type"] == "datetime")


def _zone_codes(field: Field) -> Any:
    """Two numbers for each row, equal where the zone is. A null goes with the first row that has a value."""
    assert field.array is not None
    moments = field.array.fill_null(field.array.drop_null()[0])
    labels = moments.field("zone").fill_null("")
    offsets = pc.if_else(pc.starts_with(labels, "("), moments.field("offset"), 0)
    return np.column_stack([labels.dictionary_encode().indices.to_numpy(), offsets.to_numpy()])


def has_blank_moments(fields: Mapping[str, Field]) -> bool:
    """Whether some datetime column has only nulls, which do not say whether it is naive."""
    return any(_is_moment(field) and _is_blank(field) for field in fields.values())


def _is_blank(field: Field) -> bool:
    return field.array is not None and field.array.null_count == len(field.array)


def frame_of(labels: Indices, fields: Mapping[str, Field], blank_zone: dt.tzinfo | None = None) -> pd.DataFrame:
    """A new frame that shares nothing changeable. `blank_zone` is for a datetime column with only nulls."""
    for name, field in fields.items():
        if field.array is None:
            raise OverflowError(f"{name!r} holds an integer beyond 64 bits. Use an @nf.transform for such events.")
    moments = {name: field for name, field in fields.items() if _is_moment(field)}
    zones = {name: blank_zone if _is_blank(field) else zones_of(field).pop() for name, field in moments.items()}
    return batch_frame(pd.Index(labels, copy=True), fields, zones)


def positions_in(rows: Rows, index: pd.Index[Any]) -> Indices:
    """For each label, the position of its row."""
    if index.dtype.kind == "i" and not index.hasnans:
        labels, known = index.to_numpy(np.int64), rows.labels
        is_range = known[-1] - known[0] + 1 == len(known)
        positions: Indices = labels - known[0] if is_range else np.searchsorted(known, labels)
        if np.array_equal(known.take(positions, mode="clip"), labels):
            return positions
    raise ValueError(
        "the DataFrame that it returned has lost the index that it was given, which says what row each came from. "
        "Leave out reset_index, set_index and ignore_index, give a new DataFrame index=frame.index, and use "
        "frame.join(other, on=...) or nf.merge in place of merge, and nf.aggregate in place of groupby."
    )
