"""Reading a damaged archive: whatever a checksum still vouches for, and a note of each place that none does."""

from __future__ import annotations

import json
import mmap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from notebookflow.archive.storage.commitlog import FIRST_HEAD, Record, chain
from notebookflow.archive.storage.compression import read_block
from notebookflow.archive.storage.journal import checksum, schema_of
from notebookflow.archive.storage.layout import EFFECTS, journal_file, log_file, plain_file, read_bytes
from notebookflow.archive.storage.manifest import Manifest
from notebookflow.archive.storage.packs import Pack, Summary, packs_of, unpacked
from notebookflow.errors import ArchiveError
from notebookflow.events.codec import Codec
from notebookflow.events.scalars import TEXT

SEARCHED_MESSAGES_MAX = 10_000  # For a block whose offset was in a record that is lost.

_MESSAGE = b"\xff\xff\xff\xff"  # Every Arrow IPC message starts so.
_LIVE_ENVELOPE = [("_time", pa.timestamp("us", "UTC")), ("_actor", TEXT), ("_intent", TEXT), ("_metadata", TEXT)]


class Piece(NamedTuple):
    """A block. Its `batch` is None if it is damaged."""

    journal: str
    rows: int
    batch: pa.RecordBatch | None


class Salvage:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.faults: dict[str, int] = {}  # By file, the first offset.
        self._offsets: Counter[str] = Counter()
        self._headers: dict[str, str] = {}  # By file, the checksum of its schema.
        self._schemas: dict[str, pa.Schema] = {}
        for stage in manifest["stages"].values():  # A live source's schema can be rebuilt, and its checksum says so.
            schema = pa.schema([*Codec(stage["schemas"]).type, *_LIVE_ENVELOPE])
            self._schemas[checksum(schema.serialize())] = schema

    def summaries(self, lane: str) -> Iterator[tuple[Pack, Summary | None]]:
        for pack in packs_of(self.folder, self.manifest, lane):
            try:
                summary = Summary(self.folder / pack.file(lane), pack)
            except ArchiveError:
                self.faults[pack.file(lane)], summary = 0, None
            yield pack, summary

    def packed(self, summary: Summary) -> Iterator[Piece]:
        for number, (journal, segment, serial, _, _) in enumerate(summary.record["files"]):
            for rows, length, expected, _ in summary.section(str(number), lambda *block: block):
                yield from self._block(journal, journal_file(journal, segment, serial), rows, length, expected)

    def pieces(self, segment: int, record: Record) -> list[Piece]:
        blocks = record.get("blocks", ())
        return [piece for name, *block in blocks for piece in self._block(name, journal_file(name, segment), *block)]

    def _block(self, journal: str, file: str, rows: int, length: int, expected: str) -> Iterator[Piece]:
        data = self._find(file, length, expected)
        if not rows and file not in self._headers:
            self._headers[file] = expected
            if data:
                self._schemas[expected] = schema_of(pa.py_buffer(data))
        elif data and (schema := self._schemas.get(self._headers.get(file, ""))) is not None:
            batch = read_block(pa.py_buffer(data), schema)
            yield Piece(journal, len(batch), batch)
        else:
            yield Piece(journal, rows, None)

    def _find(self, file: str, length: int, expected: str) -> bytes | None:
        start = offset = self._offsets[file]
        self._offsets[file] += length
        try:
            if checksum(data := read_bytes(self.folder / file, offset, length)) == expected:
                return data
            with (
                (self.folder / file).open("rb") as opened,
                mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as whole,
            ):
                for _ in range(SEARCHED_MESSAGES_MAX if any(name.endswith(".log") for name in self.faults) else 0):
                    if (offset := whole.find(_MESSAGE, offset // 8 * 8 + 8)) < 0:
                        break
                    if checksum(data := whole[offset : offset + length]) == expected:
                        self._offsets[file] = offset + length
                        return data
        except (ArchiveError, OSError, ValueError):
            pass
        self.faults.setdefault(file, start)
        return None

    def records(self, lane: str, head: str = FIRST_HEAD) -> Iterator[tuple[int, Record | None]]:
        """Each record that no summary has replaced, with its segment. None stands for records that are lost.

        A line is checked against the hash that the line before it shows, or should have, so one fault hides no more.
        """
        heads = {head}
        for segment, name, is_open in self._logs(lane):
            offset = 0
            for line in self._lines(name):
                body = line[65:-1]
                hashes = {chain(each, body) for each in heads}
                shown = line[:64].decode("latin-1")
                if shown in hashes and line.endswith(b"\n"):
                    heads = {shown}
                    if "synced" not in (record := json.loads(body)):
                        yield segment, record
                else:
                    heads = {shown, *sorted(hashes)[:2]}
                    is_torn = is_open and not line.endswith(b"\n") and offset >= self._sealed_length(name)
                    if not is_torn:
                        self.faults.setdefault(name, offset)
                    if not (is_torn or (body.startswith(b'{"synced":') and b" " not in body)):
                        yield segment, None
                offset += len(line)
            if offset < self._sealed_length(name) or not (offset or is_open):
                self.faults.setdefault(name, offset)
                yield segment, None

    def _sealed_length(self, name: str) -> int:
        return int(self.manifest.get("files", {}).get(name, 0))

    def _logs(self, lane: str) -> Iterator[tuple[int, str, bool]]:
        """Each log's segment and name, and whether a crash may have torn its end."""
        packs = packs_of(self.folder, self.manifest, lane)
        if lane == EFFECTS:
            yield from ((pack.first, pack.file(lane), False) for pack in packs)
        names = {path.name for path in self.folder.glob(f"{lane}.*.log")} | self.manifest.get("files", {}).keys()
        numbers = (name.removeprefix(f"{lane}.").removesuffix(".log") for name in names)
        last = max((int(number) for number in numbers if number.isdecimal() and len(number) == 6), default=-1)
        for segment in range(unpacked(packs), last + 1):
            yield segment, log_file(lane, segment), segment == last and self.manifest["status"] == "running"

    def _lines(self, name: str) -> Iterator[bytes]:
        try:
            with plain_file(self.folder / name).open("rb") as file:
                yield from file
        except (ArchiveError, OSError):
            return
