"""One run, opened for reading: from any process, with none of the user's code, while the run goes on or after."""

from __future__ import annotations

import os
import threading
from pathlib import Path

from notebookflow.archive import lock
from notebookflow.archive.history import History
from notebookflow.archive.manifest import Manifest, read_manifest
from notebookflow.archive.writer import digest


class Archive:
    """The journals and manifest of one run."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._manifest = read_manifest(self.path)
        self._history: History | None = None
        self._reading = threading.RLock()

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def manifest(self) -> Manifest:
        self._manifest = read_manifest(self.path)
        return self._manifest

    @property
    def status(self) -> str:
        """`running`, `completed`, `cancelled`, `failed`, or `crashed` if its writer died."""
        if self.manifest["status"] == "running" and not lock.is_held(self.path):
            # Read again: the writer may have closed between the two looks.
            return "crashed" if self.manifest["status"] == "running" else str(self._manifest["status"])
        return str(self._manifest["status"])

    @property
    def digest(self) -> str:
        """A SHA-256 over every committed byte. It identifies bytes, not results: use `diff` to compare runs."""
        return digest(self.history().tips)

    def history(self) -> History:
        """The commits so far."""
        with self._reading:
            if self._history is None:
                history = History(self.path, self.manifest)
                history.check_lengths(exact=False)
                self._history = history
            elif self._history.manifest["status"] == "running":
                self._history.refresh(self.manifest)
            return self._history

    def check_integrity(self) -> None:
        """Verify every committed byte, raising `ArchiveError` with the file and offset of the first fault."""
        history = History(self.path, self.manifest)
        history.check_lengths(exact=history.manifest["status"] != "running")
        for journal in history.journals.values():
            journal.check()
