"""Every write that durability rests on goes through this module, so that a test can make any one of them fail."""

from __future__ import annotations

import errno
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

WRITING = os.O_WRONLY | getattr(os, "O_BINARY", 0)  # Windows would otherwise translate line ends.
READER_PATIENCE_SECONDS = 5.0
READER_PAUSE_SECONDS = 0.002


def create(path: Path) -> int:
    """Open a new file for appending. An existing one is never opened: it may be linked from another archive."""
    return os.open(path, WRITING | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)


def write(file: int, data: Any) -> None:
    done = os.write(file, data)
    while done < len(data):
        done += os.write(file, memoryview(data)[done:])


def sync(file: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)  # There, fsync stops at the drive's cache.
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise
            os.fsync(file)  # The file system, such as a network share, has nothing stronger.
    else:
        os.fsync(file)


def cut(file: int, length: int) -> None:
    os.ftruncate(file, length)


def close(file: int) -> None:
    os.close(file)


def sync_folder(folder: Path) -> None:
    if sys.platform != "win32":  # Windows cannot open a folder, and journals its entries itself.
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def trim(path: Path, length: int) -> None:
    """Leave exactly the first `length` bytes, durably."""
    file = os.open(path, WRITING)
    try:
        if os.fstat(file).st_size > length:
            cut(file, length)
        sync(file)
    finally:
        close(file)


def _after_readers(change: Callable[[], None]) -> None:
    """Windows refuses to replace or remove a file for as long as a reader has it open."""
    deadline = time.monotonic() + READER_PATIENCE_SECONDS
    while True:
        try:
            return change()
        except PermissionError:
            if sys.platform != "win32" or time.monotonic() > deadline:
                raise
            time.sleep(READER_PAUSE_SECONDS)


def rename(source: Path, target: Path) -> None:
    _after_readers(lambda: os.replace(source, target))
    sync_folder(target.parent)


def remove(path: Path) -> None:
    _after_readers(lambda: path.unlink(missing_ok=True))


def replace(path: Path, data: bytes) -> None:
    """Write a whole file so that a crash leaves either the old one or the new."""
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)
    file = create(draft)
    try:
        write(file, data)
        sync(file)
    finally:
        close(file)
    rename(draft, path)


def copy(source: Path, target: Path, length: int) -> None:
    """The first `length` bytes, durably."""
    shutil.copyfile(source, target)
    trim(target, length)


def link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Another volume, or a file system without hard links.
        shutil.copyfile(source, target)
        trim(target, target.stat().st_size)
