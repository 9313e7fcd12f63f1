"""`to_csv`, `to_jsonl` and `to_parquet`: a column for each field, and every row exactly once."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from notebookflow.archive.exports import writers
from notebookflow.archive.reading.fields import fields_of, object_field
from notebookflow.archive.reading.reader import BATCH_ROWS_MAX
from notebookflow.archive.storage.journal import payload
from notebookflow.connectors.outputs import LineFile, OutputFile, WholeFile
from notebookflow.errors import WiringError
from notebookflow.events.codec import Codec, Events, concat
from notebookflow.graph.declare import to_destination
from notebookflow.graph.middleware import MiddlewareLike
from notebookflow.graph.sinks import SinkContext
from notebookflow.graph.stages import OnError, Sink

EXTRA_COLUMN = "_extra"
ROW_GROUP_BYTES_MAX = 32 * 2**20
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip")

PathLike = str | os.PathLike[str]


class _Jsonl(LineFile):
    def write_rows(self, file: BinaryIO, events: Events) -> None:
        writers.write_jsonl(file, fields_of(events))


class _Csv(LineFile):
    def write_header(self, file: BinaryIO, codec: Codec) -> None:
        batch = fixed_columns(payload(codec, []))
        writers.write_csv(file, batch, list(batch), header=True)

    def write_rows(self, file: BinaryIO, events: Events) -> None:
        batch = fixed_columns(events)
        writers.write_csv(file, batch, list(batch), header=False)


def fixed_columns(events: Events) -> writers.Batch:
    """The header is written before any extra field is known, so those share one column, as a JSON object."""
    fields = fields_of(events)
    if not any(schema.get("extra") for schema in events.codec.schemas):
        return fields
    declared = {name: fields.pop(name) for name in fields_of(payload(events.codec, []))}
    extras = {name: field.values() for name, field in fields.items()}
    rows = [
        {name: values[row] for name, values in extras.items() if values[row] is not None} or None
        for row in range(len(events))
    ]
    return declared | {EXTRA_COLUMN: object_field(rows)}


class _Parquet(WholeFile):
    def write_all(self, file: BinaryIO, context: SinkContext, stop: int) -> None:
        writers.write_parquet(file, lambda: map(fields_of, _row_groups(context, stop)))


def _row_groups(context: SinkContext, stop: int) -> Iterator[Events]:
    """At least one, so that an empty file has its schema."""
    if stop == context.first:
        yield payload(context.codec, [])
        return
    group, rows, size = [], 0, 0
    for events in context.recorded(context.first, stop):
        group.append(events)
        rows, size = rows + len(events), size + events.array.nbytes
        if rows >= BATCH_ROWS_MAX or size >= ROW_GROUP_BYTES_MAX:
            yield concat(group)
            group, rows, size = [], 0, 0
    if group:
        yield concat(group)


def _sink(name: str, event: Any, file: OutputFile, on_error: OnError | None, middleware: MiddlewareLike) -> Sink:
    if isinstance(file, LineFile) and file.path.suffix.lower() in _COMPRESSED:
        raise WiringError(f"{name!r} writes plain text, not {file.path.suffix}. For a compressed file, use to_parquet.")
    return to_destination(name, event, file, on_error=on_error, middleware=middleware)


def to_csv(
    name: str,
    event: Any,
    path: PathLike,
    *,
    overwrite: bool = False,
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
) -> Sink:
    """A sink that appends to a UTF-8 CSV file as the run goes on. Only `overwrite=True` replaces another's file.

    >>> from dataclasses import make_dataclass
    >>> to_csv("saved", make_dataclass("Reading", [("value", int)]), "readings.csv")
    <sink 'saved'>
    """
    return _sink(name, event, _Csv(path, overwrite), on_error, middleware)


def to_jsonl(
    name: str,
    event: Any,
    path: PathLike,
    *,
    overwrite: bool = False,
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
) -> Sink:
    """As `to_csv`, with a JSON object on each line."""
    return _sink(name, event, _Jsonl(path, overwrite), on_error, middleware)


def to_parquet(
    name: str,
    event: Any,
    path: PathLike,
    *,
    overwrite: bool = False,
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
) -> Sink:
    """As `to_csv`, but the Parquet file gets its rows when the run finishes, stops or fails."""
    return _sink(name, event, _Parquet(path, overwrite), on_error, middleware)
