"""Listing runs. An archive that cannot be read is a row that says so, and hides no other."""

from __future__ import annotations

import datetime as dt
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from notebookflow.archive.archive import Archive
from notebookflow.archive.storage.layout import MANIFEST, RUNS, run_paths
from notebookflow.errors import ArchiveError

if TYPE_CHECKING:
    import pandas as pd

_PARENTS = {"resume": "resumed_from", "replay": "replayed_from", "fork": "forked_from"}  # A resumed fork is a resume.


class HasJournals(Protocol):
    @property
    def journals(self) -> Path: ...


class Listing(NamedTuple):
    run_id: str
    flow: str | None = None
    status: str = "unreadable"
    kind: str | None = None
    parent: str | None = None
    successor: str | None = None
    started: dt.datetime | None = None
    ended: dt.datetime | None = None
    events: int | None = None
    path: str = ""
    problem: str | None = None


def runs(folder_or_flow: HasJournals | str | os.PathLike[str] = "journals") -> pd.DataFrame:
    """The runs of a flow, oldest first. A folder may be a flow's, its `flows` folder, or the root of several flows'.

    `kind` is run, replay, resume or fork; `parent` is the run that it came from, and `successor` the one that resumed
    it. `nf.Archive(path)` opens a row.
    """
    from notebookflow.archive.reading.frames import records_frame

    return records_frame(Listing, listings(folder_or_flow))


def listings(folder_or_flow: HasJournals | str | os.PathLike[str]) -> list[Listing]:
    """The rows of `runs`."""
    if isinstance(folder_or_flow, str | os.PathLike):
        paths = find_runs(Path(folder_or_flow).absolute())
    else:
        paths = run_paths(folder_or_flow.journals.absolute() / RUNS)
    return [_listing(path) for path in sorted(paths, key=lambda path: path.name)]


def find_runs(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise ArchiveError(f"{folder} is not a folder. Give a flow, or the folder that holds its journals.")
    if (folder / MANIFEST).exists():
        return [folder]
    places = [folder, folder / RUNS, *(child / RUNS for child in folder.iterdir())]
    return [path for place in places for path in run_paths(place)]


def _listing(path: Path) -> Listing:
    try:
        archive = Archive(path)
        status, manifest = archive.status, archive.manifest
        events = manifest.get("events") if status not in ("running", "crashed") else None
        events = archive.events if events is None else events
    except (ArchiveError, OSError) as error:
        return Listing(path.name, path=str(path), problem=str(error))
    kind = next((kind for kind in _PARENTS if manifest.get(kind)), "run")
    parent = manifest[kind][_PARENTS[kind]] if kind in _PARENTS else None
    started, ended = (
        dt.datetime.fromisoformat(text) if text else None for text in map(manifest.get, ("started", "ended"))
    )
    successor = manifest.get("resumed_by")
    return Listing(
        manifest["run_id"], manifest["flow"], status, kind, parent, successor, started, ended, events, str(path)
    )
