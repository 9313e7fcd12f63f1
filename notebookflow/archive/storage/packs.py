"""A pack stands for a lane's segments `first` to `last`, once they are compacted. The manifest lists the packs.

Its summary replaces their logs: one line of JSON, then compressed sections. Whatever grows with the number of ticks
is in a section, which is parsed only when somebody asks for it.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from notebookflow.archive.storage.commitlog import Record, damaged
from notebookflow.archive.storage.compression import deflate, inflate
from notebookflow.archive.storage.layout import MANIFEST, log_file, read_bytes
from notebookflow.archive.storage.manifest import Manifest, read_manifest
from notebookflow.errors import ArchiveError

T = TypeVar("T")


class Pack(NamedTuple):
    first: int
    last: int
    length: int  # Of the log of segment `last`, as it was written.
    serial: int  # Of the compaction that wrote its file, or 0 if that is the log as it was written.
    size: int
    weight: int  # The bytes that merging it with a neighbour would write again.
    checksum: str = ""  # An effects log needs none: its chain is all there.

    def file(self, lane: str) -> str:
        return log_file(lane, self.first, self.serial)


def natural(number: Any) -> int:
    if type(number) is not int or not 0 <= number < 2**62:
        raise ValueError(f"{number!r} is not a count")
    return number


@contextmanager
def parsing(path: Path, offset: int = 0) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, LookupError, AttributeError, RecursionError, zlib.error) as error:
        raise damaged(path, offset, f"a record is malformed ({error})") from None


def packs_of(folder: Path, manifest: Manifest, lane: str) -> list[Pack]:
    """They cover the lane from its first segment on, with no gaps."""
    with parsing(folder / MANIFEST):
        packs = [Pack(**each) for each in manifest.get("packs", {}).get(lane, ())]
        for index, pack in enumerate(packs):
            first, last, *_ = map(natural, pack[:-1])
            if first != unpacked(packs[:index]) or last < first or not re.fullmatch("[0-9a-f]*", pack.checksum):
                raise ValueError(f"the packs of {lane} do not follow one another")
    return packs


def unpacked(packs: list[Pack]) -> int:
    """The first segment that is still as it was written."""
    return packs[-1].last + 1 if packs else 0


def repacked(folder: Path, manifest: Manifest) -> Manifest | None:
    """The manifest on disk, if files have been swapped since this one was read. A closed archive never changes."""
    if manifest["status"] != "running":
        return None
    try:
        newer = read_manifest(folder)
    except ArchiveError:
        return None
    return newer if newer.get("packs") != manifest.get("packs") else None


class Summary:
    """Held in memory, so that it outlives its file."""

    def __init__(self, path: Path, pack: Pack) -> None:
        self.path = path
        data = read_bytes(path, 0, pack.size)
        if len(data) < pack.size:
            raise damaged(path, len(data), f"it is cut short of its {pack.size} committed bytes")
        if sha256(data).hexdigest() != pack.checksum:
            raise damaged(path, 0, "a summary fails its checksum")
        line, _, self._sections = data.partition(b"\n")
        with parsing(path):
            self.record: Record = json.loads(line)

    def section(self, name: str, build: Callable[..., T]) -> list[T]:
        with parsing(self.path):
            if name not in self.record["sections"]:
                return []
            start, stop = self.record["sections"][name]
            return [build(*row) for row in json.loads(inflate(self._sections[start:stop]))]


def summary_bytes(record: Record, sections: Mapping[str, list[Any]]) -> bytes:
    places, body = {}, bytearray()
    for name, rows in sections.items():
        if rows:
            start = len(body)
            body += deflate(json.dumps(rows, separators=(",", ":")).encode())
            places[name] = start, len(body)
    return json.dumps(record | {"sections": places}, separators=(",", ":")).encode() + b"\n" + body
