"""Appending to one lane. A commit is its journal blocks and then one log record; it happens whole or not at all."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pyarrow as pa

from notebookflow.archive.storage import commitlog, disk
from notebookflow.archive.storage.commitlog import Record
from notebookflow.archive.storage.history import Tip
from notebookflow.archive.storage.journal import checksum
from notebookflow.archive.storage.layout import EFFECTS, journal_file, log_file

_LOG = ""  # No journal has this name.
SEGMENT_BYTES_MAX = 1 << 26  # Over all its files. The commit that passes a limit is the segment's last.
SEGMENT_COMMITS_MAX = 2048
HASHED_ASIDE_BYTES_MIN = 1 << 21  # Below this, a thread costs more than it saves.


def _checksums(messages: list[pa.Buffer], size: int) -> Callable[[], list[str]]:
    """A function that gives their checksums. A thread starts on large ones while the caller writes, then both go on."""
    if size < HASHED_ASIDE_BYTES_MIN:
        return lambda: list(map(checksum, messages))
    sums, due = dict[int, str](), enumerate(messages)

    def work() -> None:
        for place, message in due:
            sums[place] = checksum(message)

    thread = threading.Thread(target=work, name="notebookflow checksums")
    thread.start()

    def joined() -> list[str]:
        work()
        thread.join()
        return [sums[place] for place in range(len(messages))]

    return joined


class Lane:
    def __init__(
        self,
        folder: Path,
        name: str,
        sealed: Tip,
        rests_on: Sequence[Lane] = (),
        on_roll: Callable[[str, dict[str, int]], None] = lambda lane, files: None,
    ) -> None:
        """The lanes that it `rests_on` are synced before it is, and `on_roll` is given each closed segment's files."""
        self._rests_on = rests_on
        self._on_roll = on_roll
        self._commits = 0
        self._folder = folder
        self._name = name
        self.tip = sealed
        self.committed = sealed  # The tip after the last commit, with no `synced` line after it.
        self._segment = sealed.segment + 1 if sealed.length else sealed.segment
        self._files: dict[str, int] = {}
        self._lengths: dict[str, int] = {}
        self._unsynced: set[str] = set()
        self._has_new_files = False
        self._appending = threading.RLock()
        self._syncing = threading.RLock()
        self.broken: BaseException | None = None  # Set once what is on disk is no longer known.

    def files(self) -> dict[str, int]:
        """The committed length of each file of the open segment."""
        return {self._path(name).name: length for name, length in self._lengths.items() if length}

    def _path(self, name: str) -> Path:
        return self._folder / (journal_file(name, self._segment) if name else log_file(self._name, self._segment))

    def commit(self, batches: Mapping[str, pa.RecordBatch], record: Record) -> int:
        """It gives the size of the blocks in bytes."""
        if self._is_full():
            self._roll()
        with self._appending:
            blocks: list[tuple[str, int, pa.Buffer]] = []
            for name, batch in batches.items():
                if not self._lengths.get(name):
                    blocks.append((name, 0, batch.schema.serialize()))
                blocks.append((name, batch.num_rows, batch.serialize()))
            messages = [message for _, _, message in blocks]
            checksums = _checksums(messages, size := sum(map(len, messages)))

            def described() -> Record:
                summed = zip(blocks, checksums(), strict=True)
                listed = [(name, rows, len(message), digest) for (name, rows, message), digest in summed]
                return {"time": time.time_ns() // 1000, "blocks": listed} | record

            self._append([(name, message) for name, _, message in blocks], described)
            self._unsynced.update(batches, [_LOG])
            self._commits, self.committed = self._commits + 1, self.tip
        return size

    def _is_full(self) -> bool:
        has_many = self._commits >= SEGMENT_COMMITS_MAX and self._name != EFFECTS  # No summary can replace its records.
        return has_many or sum(self._lengths.values()) >= SEGMENT_BYTES_MAX

    def _roll(self) -> None:
        """Close the segment. It is durable before the next exists, since readers take one with a successor as whole."""
        for lane in self._rests_on:
            lane.sync()
        with self._syncing, self._appending:
            if not self._is_full():
                return
            try:
                self.finish()
                files = self.files()
                self._close_files()
                self._segment, self._lengths, self._commits = self._segment + 1, {}, 0
                self._on_roll(self._name, files)
            except BaseException as error:
                self.broken = self.broken or error
                raise

    def _append(self, writes: list[tuple[str, pa.Buffer]], record: Callable[[], Record]) -> None:
        if self.broken:
            raise OSError(f"{self._path(_LOG)} cannot be written after an earlier failure: {self.broken}")
        lengths = self._lengths.copy()
        try:
            for name, data in writes:
                self._write(name, data, lengths)
            head, line = commitlog.line(self.tip.head, record())
            self._write(_LOG, line, lengths)
            self._lengths, self.tip = lengths, Tip(self._segment, lengths[_LOG], head)
        except BaseException as error:
            self.broken = error
            if isinstance(error, OSError):  # A full disk, most likely: take the part back, and try again next time.
                for name, file in self._files.items():
                    disk.cut(file, self._lengths.get(name, 0))
                self.broken = None
            raise

    def _write(self, name: str, data: bytes | pa.Buffer, lengths: dict[str, int]) -> None:
        if name not in self._files:
            self._has_new_files = True
            self._files[name] = disk.create(self._path(name))
        disk.write(self._files[name], data)
        lengths[name] = lengths.get(name, 0) + len(data)

    def sync(self) -> None:
        """Make every commit so far durable. Commits go on meanwhile."""
        with self._syncing:
            if self.broken:
                raise OSError(f"{self._path(_LOG)} cannot be synced after an earlier failure: {self.broken}")
            try:
                with self._appending:
                    names, self._unsynced = self._unsynced, set()
                    has_new_files, self._has_new_files = self._has_new_files, False
                    length = self.tip.length
                for lane in self._rests_on:  # Only now: a commit may have come since the caller synced it.
                    lane.sync()
                for name in sorted(names):
                    disk.sync(self._files[name])
                if has_new_files:
                    disk.sync_folder(self._folder)
            except BaseException as error:
                # After a failed fsync the kernel may have dropped the pages, and a second would not say so.
                self.broken = error
                raise
            if names:
                self._vouch(length)

    def _vouch(self, length: int) -> None:
        with self._appending:
            try:
                self._append([], lambda: {"synced": length})
            except OSError:  # The commits are durable all the same, and readers then check their blocks.
                if self.broken:
                    raise

    def finish(self) -> None:
        """Sync for the last time. The manifest will vouch for the log, so no record needs to."""
        with self._syncing, self._appending:
            if self.broken:
                raise OSError(f"{self._path(_LOG)} is in an unknown state: {self.broken}")
            for name in sorted(self._unsynced | ({_LOG} & self._files.keys())):
                disk.sync(self._files[name])
            if self._has_new_files:
                disk.sync_folder(self._folder)
            self._unsynced = set()

    def close(self) -> None:
        with self._syncing, self._appending:
            self.broken = self.broken or OSError("the run has ended")
            self._close_files()

    def _close_files(self) -> None:
        while self._files:
            name, file = self._files.popitem()
            disk.close(file)
            if not self._lengths.get(name):
                self._path(name).unlink(missing_ok=True)
