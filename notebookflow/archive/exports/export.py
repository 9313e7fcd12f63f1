"""An archive as ordinary files, one for each stage. It is read a batch at a time, and no file is ever overwritten."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from notebookflow.archive.exports import writers
from notebookflow.archive.exports.writers import Batch
from notebookflow.archive.reading.fields import stored_field
from notebookflow.archive.reading.guard import BadArgument
from notebookflow.archive.reading.reader import StageReader
from notebookflow.archive.reading.tables import SEQ, stage_fields
from notebookflow.archive.storage import layout
from notebookflow.events.collector import collector_paused


def _jsonl(file: BinaryIO, reader: StageReader, envelope: bool) -> None:
    for batch in _batches(reader, envelope):
        writers.write_jsonl(file, batch)


def _csv(file: BinaryIO, reader: StageReader, envelope: bool) -> None:
    names = []
    if reader.has_extra:  # Any row may bring another column.
        names = list(dict.fromkeys(name for batch in _batches(reader, envelope) for name in batch))
    for number, batch in enumerate(_batches(reader, envelope)):
        writers.write_csv(file, batch, names or list(batch), header=number == 0)


def _parquet(file: BinaryIO, reader: StageReader, envelope: bool) -> None:
    writers.write_parquet(file, partial(_batches, reader, envelope))


_FORMATS = {"parquet": _parquet, "jsonl": _jsonl, "csv": _csv}


def export(
    stages: list[str], read: Callable[[str], StageReader], folder: Path, format: str, envelope: bool
) -> dict[str, Path]:
    """Write every stage or, on any failure, none."""
    if format not in _FORMATS:
        raise BadArgument(f"format must be one of {', '.join(map(repr, _FORMATS))}, not {format!r}.")
    paths = {stage: folder / f"{layout.escape(stage)}.{format}" for stage in stages}
    if taken := [path.name for path in paths.values() if path.exists()]:
        raise FileExistsError(
            f"{folder} already has {', '.join(taken)}. Nothing was written: export to another folder, or delete them."
        )
    folder.mkdir(parents=True, exist_ok=True)
    made = []
    try:
        for stage, path in paths.items():
            with path.open("xb") as file, collector_paused(True):
                made.append(path)
                _FORMATS[format](file, read(stage), envelope)
    except BaseException:
        for path in made:
            path.unlink()
        raise
    return paths


def _batches(reader: StageReader, envelope: bool) -> Iterator[Batch]:
    """At least one, so that an empty stage has its columns."""
    has_own_seq = any(SEQ in schema["fields"] for schema in reader.codec.schemas)
    for start in range(0, reader.visible or 1, reader.batch_rows):
        seqs, fields = stage_fields(reader, envelope, None, slice(start, start + reader.batch_rows))
        if SEQ in fields and not has_own_seq:  # An extra field, which other batches may lack.
            fields[f"extra.{SEQ}"] = fields.pop(SEQ)
        yield {f"_{SEQ}" if has_own_seq else SEQ: stored_field({"type": "int"}, pa.array(seqs))} | fields
