"""When an open archive is compacted, and the switch: new files, a sync, the manifest, and only then the unlinks.

Compaction is never needed. One that fails, on a full disk or on damage, leaves the segments as they were.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from notebookflow.archive.storage.compaction import Abandoned, Compaction
from notebookflow.archive.storage.layout import LANES, log_file
from notebookflow.archive.storage.manifest import Manifest
from notebookflow.archive.storage.packs import packs_of, unpacked
from notebookflow.errors import ArchiveError

LOOSE_SEGMENTS_MAX = 8  # With fewer than these, and a short log, a lane is not worth the syncs.
LOOSE_LOG_BYTES_MAX = 1 << 18  # For every four stages, since each adds to every record.
SEGMENTS_AT_ONCE_MAX = 16  # Their blocks are all indexed in memory.
BULK_SEGMENT_BYTES_MIN = 1 << 25
BULK_RUN_SECONDS_MAX = 10


class Compactor:
    """`manifest()["files"]` names the closed segments, and `switch` makes a compaction's files the archive's."""

    def __init__(self, folder: Path, manifest: Callable[[], Manifest], switch: Callable[[str, Compaction], None]):
        self._folder, self._manifest, self._switch = folder, manifest, switch
        self._serial = max((pack.serial for lane in LANES for pack in packs_of(folder, manifest(), lane)), default=0)
        self._state = threading.Lock()
        self._due: set[str] = set()
        self._thread: threading.Thread | None = None
        self._stopped = False
        self._opened = time.monotonic()

    def rolled(self, lane: str, size: int) -> None:
        """A segment of this many bytes has closed."""
        # A short bulk run would only be slowed by compression that its close abandons. A later roll takes these too.
        if size < BULK_SEGMENT_BYTES_MIN or time.monotonic() - self._opened > BULK_RUN_SECONDS_MAX:
            self.soon(lane)

    def soon(self, lane: str) -> None:
        """Compact and compress the lane's closed segments in the background."""
        with self._state:
            self._due.add(lane)
            if self._thread is None and not self._stopped:
                self._thread = threading.Thread(target=self._work, name="notebookflow compaction", daemon=True)
                self._thread.start()

    def _work(self) -> None:
        while True:
            with self._state:
                if self._stopped or not self._due:
                    self._thread = None
                    return
                lane = self._due.pop()
            self._compact(lane, hurried=False)

    def wait(self) -> None:
        if (thread := self._thread) and thread.ident:
            thread.join()

    def stop(self) -> None:
        """Abandon what is under way."""
        with self._state:
            self._stopped = True
        self.wait()

    def tidy(self, long_logs: bool) -> None:
        """Compact, here and now, the lanes that would be slow to open. Nothing may be running in the background."""
        bytes_max = LOOSE_LOG_BYTES_MAX * max(1, len(self._manifest()["stages"]) // 4)
        for lane in LANES:
            logs = self._loose(lane)
            if len(logs) >= LOOSE_SEGMENTS_MAX or (long_logs and sum(logs.values()) > bytes_max):
                self._compact(lane, hurried=True)

    def _loose(self, lane: str) -> dict[int, int]:
        """The length of the log of each closed segment that is in no pack."""
        manifest, logs = self._manifest(), {}
        segment = unpacked(packs_of(self._folder, manifest, lane))
        while length := manifest.get("files", {}).get(log_file(lane, segment)):
            logs[segment], segment = length, segment + 1
        return logs

    def _compact(self, lane: str, hurried: bool) -> None:
        with contextlib.suppress(OSError, ArchiveError, Abandoned):
            while segments := list(self._loose(lane))[:SEGMENTS_AT_ONCE_MAX]:
                self._serial += 1
                compaction = Compaction(
                    self._folder, self._manifest(), lane, self._serial, hurried, lambda: self._stopped and not hurried
                )
                compaction.run(segments[-1])
                self._switch(lane, compaction)
                for name in compaction.replaced:
                    (self._folder / name).unlink()
