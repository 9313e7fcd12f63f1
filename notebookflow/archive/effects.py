"""The effects lane: one record for each call, read as a stream, so that opening an archive never parses it."""

from __future__ import annotations

import datetime as dt
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from notebookflow.archive import commitlog
from notebookflow.archive.commitlog import FIRST_HEAD, Record, damaged
from notebookflow.archive.layout import EFFECTS, log_file, plain_file, read_bytes
from notebookflow.archive.manifest import Manifest
from notebookflow.events import tagged

READ_BYTES = 1 << 18


class Line(NamedTuple):
    """A record, where it lies, and the head of the chain after it."""

    record: Record
    segment: int
    start: int
    end: int
    head: str


class Call(NamedTuple):
    """A row of `archive.effects()`."""

    stage: str
    origin: int
    effect: str
    version: Any
    arguments: Any
    result: Any
    error: str | None
    message: str | None
    attempts: int
    seconds: float
    reused: bool
    details: Any
    key: str
    time: dt.datetime


def lines(folder: Path, manifest: Manifest) -> Iterator[Line]:
    """Every valid record, in the order written. A torn tail ends them quietly; a fault before it is damage."""
    sealed = manifest["sealed"].get(EFFECTS, {"segment": 0, "length": 0, "head": FIRST_HEAD})
    segment, head, has_next = 0, FIRST_HEAD, True
    while has_next:
        path, end = folder / log_file(EFFECTS, segment), 0
        has_next = (folder / log_file(EFFECTS, segment + 1)).exists()
        for entry in _entries(path, head) if path.exists() else ():
            if (segment, entry.end) == (sealed["segment"], sealed["length"]) and entry.head != sealed["head"]:
                raise damaged(path, end, "it is not the log that was sealed")
            yield Line(entry.record, segment, end, entry.end, entry.head)
            end, head = entry.end, entry.head
        if (
            end < plain_file(path).stat().st_size
            if has_next
            else (segment, end) < (sealed["segment"], sealed["length"])
        ):
            raise damaged(path, end, "the log is cut short, or a record fails its checksum")
        segment += 1


def _entries(path: Path, head: str) -> Iterator[commitlog.Entry]:
    offset, size = 0, READ_BYTES
    while data := read_bytes(path, offset, size):
        start = offset
        for entry in commitlog.entries(path, data, start, head):
            yield entry
            offset, head = entry.end, entry.head
        if offset == start and len(data) < size:
            return
        size = READ_BYTES if offset > start else size * 2  # A long record, or a fault that a later sync may vouch for.


def record_at(folder: Path, segment: int, start: int, end: int) -> Record:
    """A record that `lines` has checked."""
    record: Record = json.loads(read_bytes(folder / log_file(EFFECTS, segment), start, end - start).partition(b" ")[2])
    return record


def calls(folder: Path, manifest: Manifest) -> Iterator[Call]:
    for line in lines(folder, manifest):
        if "id" in line.record:
            try:
                yield _call(line.record)
            except (TypeError, ValueError, KeyError, AttributeError, OverflowError) as error:
                path = folder / log_file(EFFECTS, line.segment)
                raise damaged(path, line.start, f"a record is malformed ({error})") from None


def _call(record: Record) -> Call:
    error = record.get("error", {})
    return Call(
        record["stage"],
        record["origin"],
        record["name"],
        record["version"],
        tagged.loads(record["arguments"], {}),
        tagged.loads(record.get("result", "null"), {}),
        error.get("classes", [[None, None]])[0][1],
        error.get("message"),
        record["attempts"],
        record["seconds"],
        record.get("reused", False),
        tagged.loads(record.get("details", "{}"), {}),
        record["key"],
        dt.datetime.fromtimestamp(0, dt.UTC) + dt.timedelta(microseconds=record["time"]),
    )
