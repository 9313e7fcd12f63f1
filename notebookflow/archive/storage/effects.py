"""The effects lane: one record for each call, read as a stream, so that opening an archive never parses it."""

from __future__ import annotations

import datetime as dt
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from notebookflow.archive.storage import commitlog
from notebookflow.archive.storage.commitlog import FIRST_HEAD, Record, damaged
from notebookflow.archive.storage.layout import EFFECTS, log_file, plain_file, read_bytes
from notebookflow.archive.storage.manifest import Manifest
from notebookflow.archive.storage.packs import packs_of, repacked, unpacked
from notebookflow.errors import ArchiveError
from notebookflow.events import tagged

READ_BYTES = 1 << 18


class Log(NamedTuple):
    """One file of the lane. Compaction only puts files end to end, so an offset in the whole lane never changes."""

    name: str
    base: int  # Where it starts in the whole lane.
    size: int | None  # None while it may have a torn tail.
    segment: int  # The last that it holds.
    length: int = 0  # Of that segment, if it is in a pack.

    @property
    def is_packed(self) -> bool:
        return bool(self.length)


class Line(NamedTuple):
    """A record, where it lies in its file, and the head of the chain after it."""

    record: Record
    log: Log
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


def _sealed(manifest: Manifest) -> Record:
    sealed: Record = manifest["sealed"].get(EFFECTS, {"segment": 0, "length": 0, "head": FIRST_HEAD})
    return sealed


def sealed_files(folder: Path, manifest: Manifest) -> dict[str, int]:
    packs, sealed, files = packs_of(folder, manifest, EFFECTS), _sealed(manifest), manifest.get("files", {})
    lengths = {pack.file(EFFECTS): pack.size for pack in packs}
    for segment in range(
        unpacked(packs), min(sealed["segment"] + bool(sealed["length"]), unpacked(packs) + len(files))
    ):
        lengths[log_file(EFFECTS, segment)] = files.get(log_file(EFFECTS, segment), 0)
    return lengths


def _logs(folder: Path, manifest: Manifest) -> Iterator[Log]:
    packs, base = packs_of(folder, manifest, EFFECTS), 0
    for pack in packs:
        yield Log(pack.file(EFFECTS), base, pack.size, pack.last, pack.length)
        base += pack.size
    segment = unpacked(packs)
    while (folder / log_file(EFFECTS, segment + 1)).exists():
        size = plain_file(folder / log_file(EFFECTS, segment)).stat().st_size
        yield Log(log_file(EFFECTS, segment), base, size, segment)
        base, segment = base + size, segment + 1
    yield Log(log_file(EFFECTS, segment), base, None, segment)


def lines(folder: Path, manifest: Manifest) -> Iterator[Line]:
    """Every valid record, in the order written. A torn tail ends them quietly; a fault before it is damage."""
    offset, head = 0, FIRST_HEAD
    while True:
        try:
            for line in _lines(folder, manifest, offset, head):
                yield line
                offset, head = line.log.base + line.end, line.head
        except (ArchiveError, FileNotFoundError):
            if not (newer := repacked(folder, manifest)):
                raise
        else:
            if not (newer := repacked(folder, manifest)):
                return
        manifest = newer


def _lines(folder: Path, manifest: Manifest, offset: int, head: str) -> Iterator[Line]:
    sealed, reached = _sealed(manifest), (0, 0)
    seal = sealed["segment"], sealed["length"]
    for log in _logs(folder, manifest):
        path, end = folder / log.name, max(0, offset - log.base)
        for entry in _entries(path, end, head) if log.size is not None or path.exists() else ():
            is_seal = (log.segment, log.length) == seal and entry.end == log.size
            if (is_seal if log.is_packed else (log.segment, entry.end) == seal) and entry.head != sealed["head"]:
                raise damaged(path, end, "it is not the log that was sealed")
            yield Line(entry.record, log, end, entry.end, entry.head)
            end, head = entry.end, entry.head
        reached = (log.segment, log.length or end) if end else reached
        if reached < seal if log.size is None else end < log.size:
            raise damaged(path, end, "the log is cut short, or a record fails its checksum")


def _entries(path: Path, offset: int, head: str) -> Iterator[commitlog.Entry]:
    size = READ_BYTES
    while data := read_bytes(path, offset, size):
        start = offset
        for entry in commitlog.entries(path, data, start, head):
            yield entry
            offset, head = entry.end, entry.head
        if offset == start and len(data) < size:
            return
        size = READ_BYTES if offset > start else size * 2  # A long record, or a fault that a later sync may vouch for.


def is_intact(folder: Path, manifest: Manifest, segment: int, start: int, end: int, head: str) -> bool:
    """Whether the records that a commit rests on are all there. A closed segment was synced before the next began."""
    if segment < unpacked(packs_of(folder, manifest, EFFECTS)):
        return True
    path = folder / log_file(EFFECTS, segment)
    data = read_bytes(path, start, end - start) if path.exists() else b""
    return any(entry.end == end for entry in commitlog.entries(path, data, start, head))


def record_at(folder: Path, manifest: Manifest, offset: int, length: int) -> Record:
    """A record that `lines` has checked, by its offset in the whole lane."""
    try:
        log = next(log for log in _logs(folder, manifest) if log.size is None or offset < log.base + log.size)
        data = read_bytes(folder / log.name, offset - log.base, length)
        if len(data) < length:
            raise damaged(folder / log.name, offset - log.base, "it is cut short")
    except (ArchiveError, FileNotFoundError):
        if newer := repacked(folder, manifest):
            return record_at(folder, newer, offset, length)
        raise
    record: Record = json.loads(data.partition(b" ")[2])
    return record


def calls(folder: Path, manifest: Manifest) -> Iterator[Call]:
    for line in lines(folder, manifest):
        if "id" in line.record:
            try:
                yield _call(line.record)
            except (TypeError, ValueError, KeyError, AttributeError, OverflowError) as error:
                path = folder / line.log.name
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
