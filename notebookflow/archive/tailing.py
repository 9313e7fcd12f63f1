"""One run identity, read while it is written, across its resumes. Only commits that are synced are seen."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import NamedTuple

from notebookflow.archive.archive import Archive
from notebookflow.archive.reading.reader import unknown
from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.layout import COMMITS, MANIFEST, RUNS, log_file
from notebookflow.archive.storage.manifest import read_manifest
from notebookflow.errors import FlowError

LISTING_SECONDS = 0.1  # Between two looks for a run that has begun.
REREAD_SECONDS = 1.0  # The log is read this often even if no file seems to have changed.


class _Head(NamedTuple):
    run_id: str
    identity: str
    flow: str
    generation: int
    stages: tuple[str, ...]


class Tail:
    """With no `identity`, it takes that of the newest run that has `stage`, once there is one."""

    def __init__(self, journals: Path, stage: str, identity: str | None) -> None:
        self.identity = identity
        self.history: History | None = None
        self._runs = journals / RUNS
        self._stage = stage
        self._heads: dict[str, _Head | None] = {}  # None for a replay.
        self._rival: _Head | None = None  # A later run of the same flow, under another identity.
        self._stamp: object = None
        self._list_at = self._reread_at = 0.0

    @property
    def rows(self) -> int:
        """How many events the stage has emitted. A live source's journal also has some that the run has yet to take."""
        if (history := self.history) is None:
            return 0
        rows = history.journal(self._stage).rows
        is_source = history.manifest["stages"][self._stage]["kind"] == "source"
        return min(rows, history.consumed[self._stage]) if is_source else rows

    @property
    def has_completed(self) -> bool:
        return self.history is not None and self.history.manifest["status"] == "completed"

    def forget(self) -> None:
        """Read everything anew at the next look: files may have been swapped, or a refused resume withdrawn."""
        self.history, self._list_at = None, 0.0

    def look(self) -> None:
        """Take in what has been synced since the last look."""
        now = time.monotonic()
        if now >= self._list_at:
            self._list_at = now + LISTING_SECONDS
            if (folder := self._latest()) and not (self.history and self.history.folder == folder):
                self.history, self._stamp = History(folder, read_manifest(folder), synced_only=True), None
        if (history := self.history) is None:
            return
        log = log_file(COMMITS, history.tips[COMMITS].segment)
        stamp = [_stamp(os.path.join(history.folder, name)) for name in (".", MANIFEST, log)]
        if stamp != self._stamp or now >= self._reread_at:
            self._stamp, self._reread_at = stamp, now + REREAD_SECONDS
            history.refresh(read_manifest(history.folder))

    def check_not_abandoned(self) -> None:
        """For a reader that has had every row: refuse to wait for a run that another has taken the place of."""
        if not (self._rival and self.history) or Archive(self.history.folder).status in ("running", "completed"):
            return
        rows, self._list_at, self._stamp = self.rows, 0.0, None
        self.look()  # It may have written more, or been resumed, since the last look.
        if self._rival and self.rows == rows:
            raise self._afresh(f"has started afresh, as run {self._rival.run_id}")

    def _afresh(self, what: str) -> FlowError:
        return FlowError(
            f"The producer in {self._runs.parent} {what}. This follower's position is in run {self.identity}, and "
            "means nothing in another. Resume that run, or start the follower afresh too."
        )

    def _latest(self) -> Path | None:
        heads = self._list()
        if self.identity is None:
            if not heads:
                return None
            if not (having := [head for head in heads if self._stage in head.stages]):
                raise unknown(f"The flow in {self._runs.parent}", "stage", self._stage, heads[-1].stages)
            self.identity = having[-1].identity
        if not (own := [head for head in heads if head.identity == self.identity]):
            raise self._afresh("has started afresh" if heads else "has no runs any more")
        latest = max(own, key=lambda head: head.generation)
        if self._stage not in latest.stages:
            raise unknown(f"Run {latest.run_id}", "stage", self._stage, latest.stages)
        newest = [head for head in heads if head.flow == latest.flow][-1]
        self._rival = None if newest.identity == self.identity else newest
        return self._runs / latest.run_id

    def _list(self) -> list[_Head]:
        """The runs that are not replays, oldest first. Each manifest is read once."""
        names = sorted(os.listdir(self._runs)) if self._runs.is_dir() else []
        known, self._heads = self._heads, {}
        for name in names:
            if name in known:
                self._heads[name] = known[name]
            elif not name.startswith(".") and (self._runs / name / MANIFEST).exists():
                manifest = read_manifest(self._runs / name)
                generation = manifest.get("resume", {}).get("resume_generation", 0)
                head = _Head(name, manifest["identity"], manifest["flow"], generation, tuple(manifest["stages"]))
                self._heads[name] = None if "replay" in manifest else head
        return [head for head in self._heads.values() if head]


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        found = os.stat(path)
    except FileNotFoundError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns
