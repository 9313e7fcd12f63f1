"""What the files are called. No name that a user or a manifest gives can leave the folder."""

from __future__ import annotations

import datetime as dt
import os
import re
from pathlib import Path

from notebookflow.archive.storage import disk
from notebookflow.errors import ArchiveError

MANIFEST = "run_manifest.json"
LOCK = "writer.lock"
CURSORS = "deliveries.cursor"
RUNS = "flows"
SHARDS, DELIVERIES = "shards", "deliveries"

# Each lane is a commit log with journals of its own, so that a sync of one never waits for another.
COMMITS, ADMISSIONS, EFFECTS = "commits", "admissions", "effects"
LANES = (COMMITS, ADMISSIONS, EFFECTS)  # In reading order: a commit rests only on what the others had before it.

# The side journals of a stage. A journal's id is the stage's name, or `side(stage, table)`.
DROPPED, ERRORS, FOLDED, REPEATS, RECEIPTS = "dropped", "errors", "folded", "repeats", "receipts"
REASONS = ("filtered", "unmatched", "late", "unrouted", "duplicate", "placeholder")

NONE = -1  # In place of an origin, a parent or a seq.
OWN = -1  # As an edge: about the stage itself rather than one of its inputs.

# Windows drops a last space, and takes the names of its devices for those devices, whatever their suffix.
_UNSAFE = re.compile(r"[^\w\- ]| $|^(?=(?:con|prn|aux|nul|(?:com|lpt)[0-9¹²³])$).", re.IGNORECASE)


def side(stage: str, table: str) -> str:
    return f"{stage}/{table}"


def count_key(stage: str, edge: int, what: str) -> str:
    """The name of a counter: what became of the events on one input edge, or on OWN of the stage's own."""
    return f"{stage}/{edge}/{what}"


def escape(name: str) -> str:
    return _UNSAFE.sub(lambda found: "".join(f"%{byte:02X}" for byte in found[0].encode()), name)


def _numbered(segment: int, serial: int) -> str:
    """A compacted file has its first segment's number, and that of the compaction, so that no name is used twice."""
    return f"{segment:06}-{serial:06}" if serial else f"{segment:06}"


def journal_file(journal: str, segment: int, serial: int = 0) -> str:
    return f"{'.'.join(map(escape, journal.split('/')))}.{_numbered(segment, serial)}.arrows"


def log_file(lane: str, segment: int, serial: int = 0) -> str:
    return f"{lane}.{_numbered(segment, serial)}.log"


def new_run_id() -> str:
    return f"{dt.datetime.now(dt.UTC):%Y%m%dT%H%M%S%f}-{os.urandom(2).hex()}"


def default_journals(flow: str) -> Path:
    return Path("journals", escape(flow))


def runs_folder(journals: Path) -> Path:
    """Create the folder of a flow's runs. A folder that is made here keeps itself out of git."""
    runs = journals / RUNS
    if not runs.is_dir():
        is_new = not journals.exists()
        runs.mkdir(parents=True, exist_ok=True)
        (journals if is_new else runs).joinpath(".gitignore").write_text("*\n")
    with os.scandir(runs) as entries:
        is_first = all(entry.name == ".gitignore" for entry in entries)
    if is_first:  # An attempt that was cut short may have made any of the folders above, and synced none.
        for folder in runs.resolve().parents:
            if folder.stat().st_dev == runs.stat().st_dev and os.access(folder, os.R_OK | os.W_OK):
                disk.sync_folder(folder)
    return runs


def run_paths(runs: Path) -> list[Path]:
    """The archives in a folder of runs, oldest first."""
    names = sorted(os.listdir(runs)) if runs.is_dir() else []
    return [runs / name for name in names if not name.startswith(".") and (runs / name / MANIFEST).exists()]


def plain_file(path: Path) -> Path:
    """In an archive only a plain file counts: a link or a pipe could lead anywhere."""
    if path.is_symlink() or not path.is_file():
        raise ArchiveError(f"{path} is missing, or is not a plain file.")
    return path


def read_bytes(path: Path, offset: int = 0, length: int = -1) -> bytes:
    with plain_file(path).open("rb") as file:
        left = max(0, os.fstat(file.fileno()).st_size - offset)
        file.seek(offset)
        return file.read(left if length < 0 else min(length, left))
