"""Each sink's count of deliveries, in a memory-mapped file: one store a delivery, and it outlives `kill -9`.

A count is stored times an odd prime, so a flipped bit cannot pass for another count.
"""

from __future__ import annotations

import mmap
from pathlib import Path

from notebookflow.archive.storage import disk
from notebookflow.archive.storage.layout import CURSORS, read_bytes
from notebookflow.archive.storage.manifest import Manifest
from notebookflow.errors import ArchiveError

STRIDE = 65_521
_WIDTH_BYTES = 8


def sinks_of(manifest: Manifest) -> list[str]:
    return [name for name, stage in manifest["stages"].items() if stage["kind"] == "sink"]


def read(folder: Path, manifest: Manifest) -> dict[str, int]:
    """The counts that a run which did not close left behind. The commit log has the rest."""
    sinks = sinks_of(manifest)
    try:
        data = read_bytes(folder / CURSORS, 0, len(sinks) * _WIDTH_BYTES)
    except (ArchiveError, FileNotFoundError):
        return {}
    marks = memoryview(data[: len(data) - len(data) % _WIDTH_BYTES]).cast("q")
    return {sink: mark // STRIDE for sink, mark in zip(sinks, marks, strict=False) if mark % STRIDE == 0}


class Cursors:
    """`marks[slots[sink]] = count * STRIDE` records a delivery."""

    def __init__(self, folder: Path, sinks: list[str], delivered: dict[str, int]) -> None:
        self.slots = {sink: slot for slot, sink in enumerate(sinks)}
        self._path = folder / CURSORS
        disk.close(disk.create(self._path))
        with self._path.open("r+b") as file:
            file.write(bytes(max(1, len(sinks)) * _WIDTH_BYTES))
            file.flush()
            self._map = mmap.mmap(file.fileno(), 0)
        self.marks = memoryview(self._map).cast("q")
        for sink, slot in self.slots.items():
            self.marks[slot] = delivered.get(sink, 0) * STRIDE

    def counts(self) -> dict[str, int]:
        return {sink: self.marks[slot] // STRIDE for sink, slot in self.slots.items()}

    def close(self) -> None:
        self.marks.release()
        self._map.close()
