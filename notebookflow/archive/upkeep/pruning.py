"""Removing old runs. Whatever is in doubt stays, and says why."""

from __future__ import annotations

import datetime as dt
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from notebookflow.archive.archive import Archive
from notebookflow.archive.runs import find_runs
from notebookflow.archive.storage import disk, layout, leases, lock
from notebookflow.archive.storage.manifest import Manifest, generation_of
from notebookflow.errors import ArchiveError

_REMOVED = ".pruned-"  # A run is hidden in one step before its files go, so half of one is never seen.
_OWN_NAMES = (layout.MANIFEST, f".{layout.MANIFEST}.draft", layout.LOCK, layout.CURSORS)
_OWN_SUFFIXES = (".arrows", ".log", ".draft", ".checkpoint")


class Verdict(NamedTuple):
    path: Path
    kept_because: str | None


class _Run(NamedTuple):
    archive: Archive
    manifest: Manifest
    status: str

    @property
    def name(self) -> str:
        return self.archive.path.name


def prune(
    folder: Path, keep: int | None = None, older_than: dt.timedelta | None = None, dry_run: bool = False
) -> list[Verdict]:
    """Remove each run that is not among its flow's newest `keep`, and that was last written `older_than` ago."""
    if keep is None and older_than is None:
        raise ValueError("Say which runs are old, with --keep or --older-than or both.")
    if (folder / layout.MANIFEST).exists():
        raise ArchiveError(f"{folder} is one run. Give its flow's folder.")
    paths = sorted(find_runs(folder.absolute()), key=lambda path: (path.name, path))
    runs, kept = _readable(paths)
    flows = defaultdict(list)
    for run in runs:  # Replays count apart, so that verifying a run does not push it out.
        flows[run.archive.path.parent, run.manifest["flow"], "replay" in run.manifest].append(run)
    for alike in flows.values():
        for run, reason in _wanted(alike, keep, older_than):
            kept.setdefault(run.archive.path, reason)
    _keep_followed(runs, kept)
    _keep_needed(runs, kept)
    if not dry_run:
        for run in runs:  # Oldest first: at no moment is a run left without its successor.
            if run.archive.path not in kept and not _remove(run):
                kept[run.archive.path] = "it has just been taken up"
                _keep_needed(runs, kept)
        for parent in {path.parent for path in paths}:
            for hidden in parent.glob(f"{_REMOVED}*"):
                shutil.rmtree(hidden)
    return [Verdict(path, kept.get(path)) for path in paths]


def _readable(paths: list[Path]) -> tuple[list[_Run], dict[Path, str]]:
    runs, kept = [], {}
    for path in paths:
        try:
            archive = Archive(path)
            runs.append(run := _Run(archive, archive.manifest, archive.status))
            if path.is_symlink() or path.name != run.manifest["run_id"]:
                kept[path] = "it is a link or a renamed copy"
            elif foreign := [each.name for each in path.iterdir() if not _is_own(each, run.manifest)]:
                kept[path] = f"it holds {min(foreign)}, which is no part of an archive"
        except (ArchiveError, OSError):
            kept[path] = "it cannot be read"
    return runs, kept


def _is_own(path: Path, manifest: Manifest) -> bool:
    is_named = path.name in _OWN_NAMES or path.name in manifest.get("files", {})
    is_segment = path.suffix in _OWN_SUFFIXES and any(suffix[1:].isdigit() for suffix in path.suffixes)
    return (is_named or is_segment) and not path.is_dir()


def _wanted(alike: list[_Run], keep: int | None, older_than: dt.timedelta | None) -> Iterator[tuple[_Run, str]]:
    yield from ((run, "it is running") for run in alike if run.status == "running")
    newest = {run.manifest["identity"]: run for run in sorted(alike, key=lambda run: generation_of(run.manifest))}
    open_ended = [run for run in newest.values() if run.status != "completed" and "replay" not in run.manifest]
    if open_ended:
        yield max(open_ended, key=lambda run: run.name), "it is the newest unfinished run"
    yield from ((run, f"it is among the newest {keep}") for run in alike[::-1][: keep or 0])
    if older_than is not None:
        now = dt.datetime.now(dt.UTC)
        yield from ((run, "it is not old enough") for run in alike if now - _last_written(run) < older_than)


def _last_written(run: _Run) -> dt.datetime:
    if "ended" in run.manifest:
        return dt.datetime.fromisoformat(run.manifest["ended"])
    logs = [dt.datetime.fromtimestamp(path.lstat().st_mtime, dt.UTC) for path in run.archive.path.glob("*.log")]
    return max([dt.datetime.fromisoformat(run.manifest["started"]), *logs])


def _keep_followed(runs: list[_Run], kept: dict[Path, str]) -> None:
    """A follower reads the latest archive of an identity, which holds all of it."""
    latest = {run.manifest["identity"]: run for run in sorted(runs, key=lambda run: generation_of(run.manifest))}
    for journals in {run.archive.path.parent.parent for run in runs}:
        for path, lease in leases.unfinished(journals).items():
            if lease.identity in latest:
                reason = f"{lease.consumer!r} has not finished following it. To give that up, delete {path}"
                kept.setdefault(latest[lease.identity].archive.path, reason)


def _keep_needed(runs: list[_Run], kept: dict[Path, str]) -> None:
    by_name, lines = defaultdict(list), defaultdict(list)
    for run in sorted(runs, key=lambda run: generation_of(run.manifest)):
        by_name[run.manifest["run_id"]].append(run)
        lines[run.manifest["identity"]].append(run)
    for run in runs:
        successor = run.archive.path.with_name(run.manifest.get("resumed_by", run.name))
        if successor in kept and successor.name not in by_name:
            kept.setdefault(run.archive.path, "its successor cannot be read")
    pending = [run for run in runs if run.archive.path in kept]
    for run in pending:
        generation = generation_of(run.manifest)
        later = [each for each in lines[run.manifest["identity"]] if generation_of(each.manifest) > generation]
        needs = [(each, f"without it, {run.name} could be resumed twice") for each in later[:1] + later[-1:]]
        if not later:
            needs += [(each, f"{run.name} is still replaying it") for each in by_name.get(_replaying(run), ())]
        for other, reason in needs:
            if other.archive.path not in kept:
                kept[other.archive.path] = reason
                pending.append(other)


def _replaying(run: _Run) -> str:
    """The id of the run that this one still reads, if there is one."""
    fork, replay = run.manifest.get("fork"), run.manifest.get("replay")
    if replay:
        return str(replay["replayed_from"]) if run.status == "running" else ""
    if not fork or run.status == "completed":
        return ""
    try:
        is_past = run.status != "running" and run.archive.history().origins >= fork["origins"]
    except ArchiveError:  # Repaired, it may fall back into its replayed part.
        is_past = False
    return "" if is_past else str(fork["forked_from"])


def _remove(run: _Run) -> bool:
    """Under its lock, so that no resume is linking its files meanwhile."""
    path = run.archive.path
    if not (held := lock.acquire(path)):
        return False
    try:
        if run.archive.manifest != run.manifest:
            return False
        if sys.platform == "win32":  # It renames no folder with an open file in it: our lock, or a resume's.
            held.release()
        disk.rename(path, path.with_name(_REMOVED + path.name))
        return True
    finally:
        held.release()
