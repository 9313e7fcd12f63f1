"""Leases: how a follower tells the producer where it is. Each is a small file in `<journals>/followers/`.

A lease is never synced. It says nothing that its follower's journal does not, and one that is lost or cannot be read
has expired.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from notebookflow.archive.storage import lock
from notebookflow.archive.storage.layout import escape, read_bytes
from notebookflow.errors import ArchiveError, FlowError

if TYPE_CHECKING:
    from filelock import BaseFileLock

FOLLOWERS = "followers"
SUFFIX = ".lease"
LEFT_SUFFIX = ".position"  # The lease of a follower that stopped with more to read. It holds back only `prune`.
LEASE_BYTES_MAX = 8192


class Lease(NamedTuple):
    consumer: str
    stage: str
    identity: str | None  # The producer's; None while the follower waits for one.
    processed: int  # How many of the stage's events the follower is done with.
    capacity: int | None
    expires: float = 0.0  # Seconds since 1970.


def living(folder: str) -> list[Lease]:
    """The leases in a `followers` folder that have not expired. Where nobody has followed, it is one system call."""
    if not os.access(folder, os.R_OK):
        return []
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    leases = [_read(Path(folder, name)) for name in names if name.endswith(SUFFIX)]
    now = time.time()
    return [lease for lease in leases if lease and lease.expires > now]


def unfinished(journals: Path) -> dict[Path, Lease]:
    """By file, the followers that have not read to the end, whether they are running, stopped or dead."""
    paths = [path for suffix in (SUFFIX, LEFT_SUFFIX) for path in (journals / FOLLOWERS).glob(f"*{suffix}")]
    return {path: lease for path in paths if (lease := _read(path))}


def _read(path: Path) -> Lease | None:
    try:
        lease = Lease(**json.loads(read_bytes(path, 0, LEASE_BYTES_MAX)))
    except (ArchiveError, OSError, ValueError, TypeError, RecursionError):
        return None
    kinds = (str, str, str | None, int, int | None, float)
    return lease if all(map(isinstance, lease, kinds)) else None


class Holder:
    """The one process that writes a consumer's lease, by an OS lock, so that a restart need not wait for an expiry."""

    def __init__(self, journals: Path, consumer: str, is_shared_name: bool) -> None:
        folder = journals / FOLLOWERS
        folder.mkdir(parents=True, exist_ok=True)
        if not (ignore := folder / ".gitignore").exists():
            ignore.write_text("*\n")
        name = escape(consumer)
        self._path, self._draft = folder / f"{name}{SUFFIX}", folder / f"{name}.draft"
        self._lock: BaseFileLock | None = None
        if is_shared_name:
            self._lock = lock.acquire(folder, name=f"{name}.lock")
            if self._lock is None:
                raise FlowError(
                    f"The consumer {consumer!r} is already following {journals}, in this process or another. "
                    "Stop it there first, or give this follower another consumer=."
                )

    def renew(self, lease: Lease, seconds: float) -> None:
        self._draft.unlink(missing_ok=True)
        with self._draft.open("x") as file:
            file.write(json.dumps(lease._replace(expires=time.time() + seconds)._asdict()))
        os.replace(self._draft, self._path)

    def release(self, has_finished: bool) -> None:
        with contextlib.suppress(OSError):  # It then expires.
            os.replace(self._path, left := self._path.with_suffix(LEFT_SUFFIX))
            if has_finished:
                left.unlink()
        if self._lock:
            self._lock.release()
