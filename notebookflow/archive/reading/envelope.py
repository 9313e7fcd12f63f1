"""The envelope of any row. What is not stored beside it is found through its origin, at the source."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from notebookflow.archive.reading.fields import ENVELOPE, Field, stored_field, type_field
from notebookflow.archive.reading.reader import Rows, StageReader, stored_numbers
from notebookflow.archive.storage.filenames import FILE, LINE, files_at
from notebookflow.archive.storage.history import EVENTS, History
from notebookflow.archive.storage.layout import NONE
from notebookflow.events import kernels as pc
from notebookflow.events.codec import Indices
from notebookflow.events.scalars import TEXT, Moment

_UTC = pa.timestamp("us", "UTC")
_AT_SOURCE = {"_time": _UTC, "_actor": TEXT, "_intent": TEXT, "_metadata": TEXT}


class Causes(NamedTuple):
    """For each of some origins: its source's place among the stages, its seq there (NONE for an end), and its span."""

    sources: Indices
    seqs: Indices
    spans: Indices


def causes(history: History, origins: Indices) -> Causes:
    places = history.stage_places
    spans = [(span.origin, places[span.stage], span.first, span.kind == EVENTS) for span in history.spans]
    starts, sources, firsts, is_event = np.array(spans, np.int64).reshape(-1, 4).T
    found = np.searchsorted(starts, origins, side="right") - 1
    return Causes(sources[found], np.where(is_event[found], firsts[found] + origins - starts[found], NONE), found)


def origins_of(reader: StageReader, rows: Rows) -> Indices:
    """NONE for an admitted event that no tick has taken."""
    if reader.kind != "source":
        return stored_numbers(rows, "_origin", NONE)
    history = reader.history
    spans = [(span.first, span.origin) for span in history.spans if (span.kind, span.stage) == (EVENTS, reader.name)]
    firsts, starts = np.array(spans or [(0, 0)], np.int64).T
    found = np.searchsorted(firsts, rows.seqs, side="right") - 1
    return np.where(rows.seqs < history.consumed[reader.name], starts[found] + rows.seqs - firsts[found], NONE)


def envelope_fields(reader: StageReader, rows: Rows) -> dict[str, Field]:
    manifest = reader.history.manifest
    origins, parents = origins_of(reader, rows), stored_numbers(rows, "_parent", NONE)
    edges = pa.array(stored_numbers(rows, "_edge", 0), mask=parents == NONE)
    replayed = (manifest.get("replay") or manifest.get("fork") or {}).get("origins", 0)
    given = _given(rows) if reader.kind == "source" else _inherited(reader.history, origins)
    columns = [
        stored_field({"type": "int"}, pa.array(origins, mask=origins == NONE), nullable=True),
        stored_field({"type": "int"}, pa.array(parents, mask=parents == NONE), nullable=True),
        stored_field({"type": "str"}, pa.array(reader.upstream, TEXT).take(edges), nullable=True),
        type_field(rows.events),
        _time_field(given["_time"]),
        stored_field({"type": "bool"}, pa.array((origins != NONE) & (origins < replayed))),
        stored_field({"type": "str"}, given["_actor"], nullable=True),
        stored_field({"type": "str"}, given["_intent"], nullable=True),
        stored_field({"type": "any"}, given["_metadata"], nullable=True),
    ]
    return dict(zip(ENVELOPE, columns, strict=True))


def file_sources(history: History) -> list[str]:
    stages = history.manifest["stages"]
    return [name for name in stages if stages[name]["kind"] == "source" and history.journal(name).has_column(LINE)]


def place_fields(reader: StageReader, rows: Rows) -> dict[str, Field]:
    """The file and line that each row, or the source event that caused it, was read from."""
    history, count = reader.history, len(rows.seqs)
    if reader.kind == "source":
        sources, seqs = np.full(count, history.stage_places[reader.name]), rows.seqs
    else:
        sources, seqs, _ = causes(history, origins_of(reader, rows))
    files, lines, picks = [pa.nulls(1, TEXT)], [pa.nulls(1, pa.int64())], np.zeros(count, np.int64)
    for name in file_sources(history):
        mine = np.flatnonzero((sources == history.stage_places[name]) & (seqs != NONE))
        read = rows if name == reader.name else StageReader(history, name).take(seqs[mine])
        if LINE in read.stored:
            picks[mine] = np.arange(len(mine)) + sum(map(len, lines))
            lines.append(read.stored[LINE])
            files.append(pc.if_else(lines[-1].is_valid(), files_at(history.journal(name), read.seqs), None))
    return {
        FILE: stored_field({"type": "str"}, pa.concat_arrays(files).take(picks), nullable=True),
        LINE: stored_field({"type": "int"}, pa.concat_arrays(lines).take(picks), nullable=True),
    }


def _time_field(times: pa.Array) -> Field:
    constants = [pa.scalar(0, pa.int32()), pa.scalar("(fixed)", TEXT), pa.scalar(False)]
    children = [times.cast(pa.timestamp("us")), *(pa.repeat(constant, len(times)) for constant in constants)]
    field = stored_field({"type": "datetime"}, pa.StructArray.from_arrays(children, type=Moment.type))
    return field._replace(schema=field.schema | {"utc": True})


def _given(rows: Rows) -> dict[str, pa.Array]:
    """What a source's rows were given when they came in."""
    return {name: rows.stored.get(name, pa.nulls(len(rows.seqs))).cast(kind) for name, kind in _AT_SOURCE.items()}


def _inherited(history: History, origins: Indices) -> dict[str, pa.Array]:
    found, stages = causes(history, origins), list(history.manifest["stages"])
    ends = np.flatnonzero(found.seqs == NONE)
    times = np.array([span.time_us for span in history.spans], np.int64)[found.spans[ends]]
    places = [ends]
    parts = [{name: pa.nulls(len(ends), kind) for name, kind in _AT_SOURCE.items()} | {"_time": pa.array(times, _UTC)}]
    for source in np.unique(found.sources):
        places.append(np.flatnonzero((found.sources == source) & (found.seqs != NONE)))
        seqs, repeats = np.unique(found.seqs[places[-1]], return_inverse=True)
        if given := list(map(_given, StageReader(history, stages[source]).scan(seqs))):
            parts.append(_taken(given, repeats))
    return _taken(parts, np.argsort(np.concatenate(places), kind="stable"))


def _taken(parts: list[dict[str, pa.Array]], order: Indices) -> dict[str, pa.Array]:
    return {name: pa.concat_arrays([part[name] for part in parts]).take(order) for name in _AT_SOURCE}
