"""Files that a run owns. The manifest holds a file's length and hash; no other file is written over unasked."""

from __future__ import annotations

import hashlib
import io
import os
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from notebookflow.archive.storage import disk
from notebookflow.errors import OutputExists
from notebookflow.events.codec import Codec, Events
from notebookflow.graph.sinks import Destination, Outlet, SinkContext

READ_BYTES_MAX = 2**20


class OutputFile(Destination):
    def __init__(self, path: str | os.PathLike[str], overwrite: bool) -> None:
        self.path = Path(path).expanduser().resolve()
        self.overwrite = overwrite

    def describe(self) -> str:
        return self.path.name

    @abstractmethod
    def is_own(self, context: SinkContext) -> bool:
        """The file, which exists, is as this run left it."""

    def check(self, context: SinkContext | None) -> None:
        if not self.path.exists():
            return
        if not self.path.is_file():
            raise OutputExists(f"{self.path} is not a plain file. Give the path of a file to write.")
        if not self.overwrite and not (context and context.note and self.is_own(context)):
            raise self.refusal(context)

    def refusal(self, context: SinkContext | None) -> OutputExists:
        what = "has changed since this run wrote it" if context and context.note else "exists, and is not this run's"
        return OutputExists(f"{self.path} {what}. It is untouched: move it, use another path, or give overwrite=True.")


@dataclass(frozen=True)
class Mark:
    """The start of a file: the rows before `seq`, in `length` bytes."""

    seq: int
    length: int
    hash: Any

    def after(self, rows: int, data: bytes) -> Mark:
        longer = self.hash.copy()
        longer.update(data)
        return Mark(self.seq + rows, self.length + len(data), longer)

    def note(self, is_closed: bool) -> dict[str, Any]:
        return {"seq": self.seq, "length": self.length, "sha256": self.hash.hexdigest(), "closed": is_closed}


class LineFile(OutputFile):
    """A file that grows by a batch at a time. After a crash, what follows the noted part is checked by the journal."""

    def write_header(self, file: BinaryIO, codec: Codec) -> None:
        """What comes before the first row."""

    @abstractmethod
    def write_rows(self, file: BinaryIO, events: Events) -> None: ...

    def header(self, codec: Codec) -> bytes:
        self.write_header(file := io.BytesIO(), codec)
        return file.getvalue()

    def rows(self, events: Events) -> bytes:
        self.write_rows(file := io.BytesIO(), events)
        return file.getvalue()

    def is_own(self, context: SinkContext) -> bool:
        return self._own_part(context) is not None

    def _own_part(self, context: SinkContext) -> Mark | None:
        """A run that crashed before its model was changed wrote its last rows by the earlier model."""
        if (mark := self._whole_part(context)) is None and (earlier := context.before_change()):
            return self._whole_part(earlier)
        return mark

    def _has_header(self, codec: Codec) -> bool:
        with self.path.open("rb") as file:
            return file.read(len(header := self.header(codec))) == header

    def _pieces(self, context: SinkContext, mark: Mark) -> Iterator[tuple[int, bytes]]:
        if not mark.length:
            yield 0, self.header(context.codec)
        for events in context.recorded(mark.seq, None):
            yield len(events), self.rows(events)

    def _whole_part(self, context: SinkContext) -> Mark | None:
        """How much of the file can be kept, or None if it holds anything that this run did not write."""
        note, seen = context.note, Mark(0, 0, hashlib.sha256())
        with self.path.open("rb") as file:
            while data := file.read(min(READ_BYTES_MAX, note["length"] - seen.length)):
                seen = seen.after(0, data)
            if seen.hash.hexdigest() != note["sha256"]:
                return None
            mark, is_whole = replace(seen, seq=note["seq"]), True
            for rows, expected in () if note["closed"] else self._pieces(context, mark):
                found = file.read(len(expected))
                if found != expected:
                    is_whole, values = False, np.frombuffer(found, np.uint8)
                    # A power cut can leave zeros where a page was never written.
                    if values[values != np.frombuffer(expected, np.uint8, len(found))].any():
                        return None
                    if len(found) < len(expected):
                        break
                if is_whole:
                    mark = mark.after(rows, expected)
            return None if file.read(1) else mark

    def open(self, context: SinkContext) -> Outlet:
        exists = self.path.exists()
        kept = self._own_part(context) if exists and context.note else None
        if exists and not kept and not self.overwrite:
            raise self.refusal(context)
        if kept and kept.length and not self._has_header(context.codec):
            self.path.unlink()  # Its columns have changed, so it is written again from the journal.
            exists, kept = False, None
        if kept:
            disk.trim(self.path, kept.length)
            context.remember(kept.note(is_closed=False))
            return _Appender(self, context, os.open(self.path, _APPEND), kept)
        empty = Mark(context.first, 0, hashlib.sha256())
        context.remember(empty.note(is_closed=False))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if exists:
            self.path.unlink()  # A run that still has it open then writes to the old file, and notices.
        return _Appender(self, context, disk.create(self.path), empty)


_APPEND = disk.WRITING | os.O_APPEND


class _Appender(Outlet):
    def __init__(self, target: LineFile, context: SinkContext, file: int, mark: Mark) -> None:
        self._target = target
        self._context = context
        self._file = file
        self._mark = mark
        if not mark.length:
            self._append(0, target.header(context.codec))

    def held(self) -> int:
        return self._mark.seq

    def _check_unchanged(self) -> None:
        path, own = self._target.path, os.fstat(self._file)
        if not path.exists() or not os.path.samestat(own, path.stat()) or own.st_size != self._mark.length:
            raise OutputExists(f"{path} was changed, replaced or removed while this run was writing it.")

    def _append(self, rows: int, data: bytes) -> None:
        try:
            disk.write(self._file, data)
            self._mark = self._mark.after(rows, data)
        except BaseException:
            disk.cut(self._file, self._mark.length)
            raise

    def write(self, events: Events, first: int) -> None:
        data = self._target.rows(events)
        self._check_unchanged()
        self._append(len(events), data)

    def close(self, status: str) -> None:
        try:
            disk.sync(self._file)
            disk.sync_folder(self._target.path.parent)
            self._context.remember(self._mark.note(is_closed=True))
            if status == "completed":
                self._check_unchanged()
        finally:
            disk.close(self._file)


class WholeFile(OutputFile):
    """A file that cannot be appended to. It is written from the journal when the run ends, and put in by rename."""

    @abstractmethod
    def write_all(self, file: BinaryIO, context: SinkContext, stop: int) -> None:
        """The rows from `context.first` to `stop`."""

    def is_own(self, context: SinkContext) -> bool:
        return _hash_of(self.path) in context.note["sha256"]

    def open(self, context: SinkContext) -> Outlet:
        self.check(context)
        return _Publisher(self, context)


def _hash_of(path: Path) -> str | None:
    if not path.exists():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _Publisher(Outlet):
    def __init__(self, target: WholeFile, context: SinkContext) -> None:
        self._target = target
        self._context = context
        self._seq = context.delivered
        self._own = _hash_of(target.path) if context.note and target.is_own(context) else None
        if self._own is None:
            self._publish(context.first)  # An empty file claims the path, and shows now that it can be written.
        else:  # A kill may have come between its rename and the sync, and the next note forgets the file before it.
            disk.sync_folder(target.path.parent)

    def write(self, events: Events, first: int) -> None:
        self._seq = first + len(events)

    def close(self, status: str) -> None:
        if _hash_of(self._target.path) not in (self._own, None):
            raise OutputExists(f"{self._target.path} was changed or replaced during this run, and is left as it is.")
        self._publish(self._seq)

    def _publish(self, stop: int) -> None:
        path = self._target.path
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{self._context.identity}.draft")
        try:
            draft.unlink(missing_ok=True)
            with draft.open("xb") as file:
                self._target.write_all(file, self._context, stop)
                file.flush()
                disk.sync(file.fileno())
            new = _hash_of(draft)
            # Both, since a crash may come on either side of the rename.
            self._context.remember({"sha256": [each for each in (self._own, new) if each]})
            disk.rename(draft, path)
            self._own = new
        finally:
            draft.unlink(missing_ok=True)
