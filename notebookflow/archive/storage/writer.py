"""The life of an archive on disk: created or continued, written, and sealed."""

from __future__ import annotations

import contextlib
import datetime as dt
import shutil
import threading
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from notebookflow.archive.storage import checkpoints, commitlog, disk, layout, lock
from notebookflow.archive.storage.commitlog import FIRST_HEAD, Record
from notebookflow.archive.storage.compaction import Compaction
from notebookflow.archive.storage.compactor import Compactor
from notebookflow.archive.storage.cursors import Cursors, sinks_of
from notebookflow.archive.storage.history import History, Tip
from notebookflow.archive.storage.lane import Lane
from notebookflow.archive.storage.layout import COMMITS, EFFECTS, LANES
from notebookflow.archive.storage.manifest import Manifest, read_manifest, write_manifest
from notebookflow.errors import ResumeError

if TYPE_CHECKING:
    from filelock import BaseFileLock

SYNC_SECONDS = 0.8  # With the time that a sync takes, every commit is durable within a second.


def now() -> str:
    return dt.datetime.now(dt.UTC).isoformat()


def digest(tips: Mapping[str, Tip]) -> str:
    """One hash over the head of every lane's chain."""
    heads = [f"{lane} {tip.head}" for lane, tip in sorted(tips.items()) if tip.head != FIRST_HEAD]
    return commitlog.chain(FIRST_HEAD, " ".join(heads).encode())


def seal(tips: Mapping[str, Tip], files: dict[str, int]) -> Manifest:
    """The part of a manifest that vouches for everything up to these tips."""
    return {"sealed": {lane: asdict(tip) for lane, tip in tips.items()}, "files": files, "digest": digest(tips)}


def trim(history: History) -> None:
    """Cut every file back to its last commit. Only the holder of the lock may."""
    history.check_effects()
    history.check_lengths(exact=False)
    files, earlier = history.files(), history.manifest.get("files", {})
    for path in history.folder.iterdir():
        if path.suffix in (".arrows", ".log") and path.name not in earlier:
            if path.name in files:
                disk.trim(path, files[path.name])
            else:
                path.unlink()
    disk.sync_folder(history.folder)


class Writer:
    def __init__(self, folder: Path, manifest: Manifest, held: BaseFileLock, delivered: dict[str, int]) -> None:
        self.folder = folder
        self.manifest = manifest
        self._lock = held
        self._noting = threading.RLock()
        self.compactor = Compactor(folder, lambda: self.manifest, self._switch)
        lanes: dict[str, Lane] = {}
        for name in reversed(LANES):
            rests_on = [lanes[EFFECTS]] if name == COMMITS else []
            lanes[name] = Lane(folder, name, Tip(**manifest["sealed"].get(name, {})), rests_on, self._rolled)
        self.lanes = {name: lanes[name] for name in LANES}
        self.cursors = Cursors(folder, sinks_of(manifest), delivered)
        self._recorded: dict[str, int] = {}
        self._calls = self.lanes[EFFECTS].committed  # As of the last commit.
        self._timer: threading.Timer | None = None
        self._timing = threading.Lock()
        self._closed = False

    @classmethod
    def create(cls, journals: Path, manifest: Manifest) -> Writer:
        run_id = layout.new_run_id()
        folder = layout.runs_folder(journals) / run_id
        folder.mkdir()
        manifest = {
            "run_id": run_id,
            "identity": run_id,
            "status": "running",
            "started": now(),
            "sealed": {},
        } | manifest
        held = claim(folder)  # Before the manifest exists, so that nobody takes the run for one that crashed.
        try:
            write_manifest(folder, manifest)
            disk.sync_folder(folder.parent)
            return cls(folder, manifest, held, {})
        except BaseException:
            held.release()
            shutil.rmtree(folder, ignore_errors=True)
            raise

    @classmethod
    def succeed(cls, history: History, changes: Manifest) -> Writer:
        """A new archive beside `history`'s that holds all of it. The caller has that archive's lock."""
        old, previous = history.folder, history.manifest
        if previous["status"] == "running":
            trim(history)
            previous = previous | seal(history.tips, history.files()) | {"status": "crashed"}
            write_manifest(old, previous)
        run_id = layout.new_run_id()
        manifest = {
            key: value for key, value in previous.items() if key not in ("ended", "failure", "resumed_by", "repair")
        }
        manifest |= changes | {"run_id": run_id, "status": "running", "started": now(), "delivered": history.delivered}
        draft, folder = old.with_name(f".{run_id}"), old.with_name(run_id)
        draft.mkdir()
        try:
            for name in history.files():
                disk.link(old / name, draft / name)
            if "checkpoints" in previous:
                manifest["checkpoints"] = checkpoints.carry(old, previous, history.origins, draft)
            write_manifest(draft, manifest)
            disk.rename(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        held = claim(folder)
        try:
            # Between its rename and its lock, the new archive passes for one that crashed.
            if read_manifest(folder)["status"] != "running":
                raise ResumeError(f"Run {old.name} has just been resumed, in this process or another.")
            write_manifest(old, previous | {"resumed_by": run_id})
            writer = cls(folder, manifest, held, history.delivered)
            if previous["status"] == "crashed":  # A run that only ever crashes must not pile up segments either.
                writer.compactor.tidy(long_logs=False)
            return writer
        except BaseException:
            held.release()
            raise

    def commit(self, batches: Mapping[str, pa.RecordBatch], record: Record, passed_over: str | None = None) -> int:
        """Commit a tick, to be durable within a second, and say how many bytes its blocks took.

        The cursor of the sink `passed_over` moves on with it.
        """
        delivered = self.cursors.counts()
        if passed_over:
            delivered[passed_over] += 1
        before, calls = self._calls, self.lanes[EFFECTS].committed
        if calls.segment != before.segment:
            self.lanes[EFFECTS].sync()
        elif calls != before:  # A power cut can keep this commit and lose these calls, and then it must not count.
            record = record | {"calls": [calls.segment, before.length, calls.length, before.head]}
        size = self.lanes[COMMITS].commit(batches, record | {"delivered": delivered} if delivered else record)
        self._recorded, self._calls = delivered, calls
        self.sync_soon()
        return size

    def note(self, **facts: Any) -> None:
        """Add to the manifest while the run goes on."""
        with self._noting:
            self.manifest = self.manifest | facts
            write_manifest(self.folder, self.manifest)

    def _rolled(self, lane: str, files: dict[str, int]) -> None:
        with self._noting:
            self.manifest = self.manifest | {"files": self.manifest.get("files", {}) | files}
        self.compactor.rolled(lane, sum(files.values()))

    def _switch(self, lane: str, compaction: Compaction) -> None:
        with self._noting:
            replaced = set(compaction.replaced)
            files = {name: length for name, length in self.manifest["files"].items() if name not in replaced}
            packs = self.manifest.get("packs", {}) | {lane: [pack._asdict() for pack in compaction.packs]}
            manifest = self.manifest | {"files": files | compaction.written, "packs": packs}
            write_manifest(self.folder, manifest)
            self.manifest = manifest

    def sync_soon(self) -> None:
        with self._timing:
            if self._timer is None and not self._closed:
                self._timer = threading.Timer(SYNC_SECONDS, self._sync_on_time)
                self._timer.daemon = True
                self._timer.start()

    def _sync_on_time(self) -> None:
        with contextlib.suppress(OSError):  # The lane remembers, and fails the next commit.
            with self._timing:
                self._timer = None
                if self._closed:
                    return
                self._record_deliveries()
            self._sync_lanes()

    def _record_deliveries(self) -> None:
        if (delivered := self.cursors.counts()) != self._recorded and any(delivered.values()):
            self.lanes[COMMITS].commit({}, {"delivered": delivered})
            self._recorded = delivered

    def _sync_lanes(self) -> None:
        for lane in reversed(self.lanes.values()):
            lane.sync()

    def sync(self) -> None:
        self._record_deliveries()
        self._sync_lanes()

    def close(self, status: str, **more: Any) -> None:
        """Seal the archive. If the disk refuses, it is left as a crash would leave it."""
        self._stop_timer()
        try:
            try:
                self.compactor.stop()
                self._record_deliveries()
                for lane in reversed(self.lanes.values()):
                    lane.finish()
                files = {name: length for lane in self.lanes.values() for name, length in lane.files().items()}
                sealed = seal(
                    {name: lane.tip for name, lane in self.lanes.items()}, self.manifest.get("files", {}) | files
                )
            except OSError:
                sealed = self._salvage(status)
            self.manifest = self.manifest | sealed
            try:
                for lane in self.lanes.values():
                    lane.close()
                self.compactor.tidy(long_logs=True)  # Before the status changes: a closed archive never does.
            finally:
                self.note(**{"status": status, "ended": now(), "delivered": self.cursors.counts()} | more)
        finally:
            self._release()
        disk.remove(self.folder / layout.CURSORS)

    def _salvage(self, status: str) -> Manifest:
        """After an interrupt in mid-commit, seal what a resume would find. A failed sync leaves nothing to trust."""
        interrupted = [lane for lane in self.lanes.values() if lane.broken and not isinstance(lane.broken, OSError)]
        if not interrupted or status == "completed":
            raise
        for lane in self.lanes.values():
            lane.close()
        history = History(self.folder, self.manifest)
        trim(history)
        self.manifest = history.manifest
        return seal(history.tips, history.files())

    def withdraw(self) -> None:
        """Remove a continuation that was refused before it wrote anything, so that the refusal changes nothing."""
        self._stop_timer()
        self.compactor.stop()
        old = self.folder.with_name(self.manifest["resume"]["resumed_from"])
        try:
            (self.folder / layout.MANIFEST).unlink()
            if (old / layout.MANIFEST).exists():
                write_manifest(old, {key: value for key, value in read_manifest(old).items() if key != "resumed_by"})
        finally:
            self._release()
        shutil.rmtree(self.folder)

    def _stop_timer(self) -> None:
        with self._timing:
            self._closed = True
            if self._timer:
                self._timer.cancel()

    def _release(self) -> None:
        self.compactor.stop()
        for lane in self.lanes.values():
            lane.close()
        self.cursors.close()
        self._lock.release()


def claim(folder: Path) -> BaseFileLock:
    if held := lock.acquire(folder):
        return held
    raise ResumeError(f"Run {folder.name} is still open, in this process or another. Stop it there first.")
