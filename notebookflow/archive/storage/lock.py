"""One writer for each archive, by an OS lock, which a crash releases."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from notebookflow.archive.storage.layout import LOCK
from notebookflow.errors import ArchiveError

if TYPE_CHECKING:
    from filelock import BaseFileLock

PATIENCE_SECONDS = 0.2  # Longer than a reader holds the lock to see whether anyone else does.


def acquire(folder: Path, patience_seconds: float = PATIENCE_SECONDS, name: str = LOCK) -> BaseFileLock | None:
    """The archive's lock, or None if a writer has it."""
    import filelock  # It brings asyncio with it, which `import notebookflow` can do without.

    if (folder / name).is_symlink() or ((folder / name).exists() and not (folder / name).is_file()):
        raise ArchiveError(f"{folder / name} is not a plain file.")
    lock = filelock.FileLock(folder / name, thread_local=False)
    try:
        lock.acquire(timeout=patience_seconds, poll_interval=0.005)
    except filelock.Timeout:
        return None
    return lock


def is_held(folder: Path) -> bool:
    if not (folder / LOCK).exists():
        return False
    try:
        lock = acquire(folder, 0.01)
    except OSError:  # A folder that cannot be written to has no writer of ours.
        return False
    if lock:
        lock.release()
    return lock is None
