"""Checkpoint files. The manifest lists each with its hash, and the journals never depend on one.

A file is lines of JSON: where the run stood, then the state of each stage that the first line names.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from notebookflow.archive.storage import disk
from notebookflow.archive.storage.commitlog import damaged
from notebookflow.archive.storage.layout import MANIFEST, read_bytes
from notebookflow.archive.storage.manifest import Manifest, read_manifest
from notebookflow.errors import ArchiveError

CHECKPOINTS_KEPT_MAX = 2

Listing = list[dict[str, Any]]  # The manifest's "checkpoints", oldest first: the `origins` and `sha256` of each.


class Checkpoint(NamedTuple):
    origins: int
    rows: dict[str, int]  # By journal, how many rows those origins account for.
    ended: list[str]
    fingerprints: dict[str, str]
    states: dict[str, str]  # By stage, tagged JSON.


def _path(folder: Path, entry: dict[str, Any]) -> Path:
    return folder / f"state.{entry['origins']:012d}.checkpoint"


def listed(folder: Path, manifest: Manifest) -> Listing:
    listing = manifest.get("checkpoints", [])
    if type(listing) is not list or not all(
        type(each) is dict and type(each.get("origins")) is int and "sha256" in each for each in listing
    ):
        raise damaged(folder / MANIFEST, 0, "its list of checkpoints is malformed")
    return listing


def write(folder: Path, checkpoint: Checkpoint) -> dict[str, Any]:
    """Make the file durable, and give its entry for the manifest. Its origins must have been synced."""
    head = {"rows": checkpoint.rows, "ended": checkpoint.ended, "fingerprints": checkpoint.fingerprints}
    lines = [json.dumps(head), *(checkpoint.states[stage] for stage in checkpoint.fingerprints), ""]
    data = "\n".join(lines).encode(errors="surrogatepass")
    entry = {"origins": checkpoint.origins, "sha256": sha256(data).hexdigest()}
    disk.replace(_path(folder, entry), data)
    return entry


def remove(folder: Path, listing: Listing) -> None:
    for entry in listing:
        _path(folder, entry).unlink(missing_ok=True)


def _verified(folder: Path, entry: dict[str, Any]) -> bytes:
    data = read_bytes(path := _path(folder, entry))
    if sha256(data).hexdigest() != entry["sha256"]:
        raise damaged(path, 0, "the checkpoint fails its checksum, so a resume will refold without it")
    return data


def _read(folder: Path, entry: dict[str, Any]) -> Checkpoint:
    try:
        first, *states, _ = _verified(folder, entry).decode(errors="surrogatepass").split("\n")
        head = json.loads(first)
        rows, ended, fingerprints = dict(head["rows"]), list(map(str, head["ended"])), dict(head["fingerprints"])
        if not all(type(count) is int and count >= 0 for count in (entry["origins"], *rows.values())):
            raise ValueError("a count is not a whole number")
        return Checkpoint(entry["origins"], rows, ended, fingerprints, dict(zip(fingerprints, states, strict=True)))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise damaged(_path(folder, entry), 0, f"the checkpoint is malformed ({error})") from None


def sound(folder: Path, manifest: Manifest, origins: int) -> Iterator[Checkpoint]:
    """Those that can be read and lie within the first `origins` origins, newest first."""
    for entry in reversed(listed(folder, manifest)):
        if entry["origins"] <= origins:
            try:
                checkpoint = _read(folder, entry)
            except (ArchiveError, OSError):
                continue
            yield checkpoint


def carry(old: Path, manifest: Manifest, origins: int, new: Path) -> Listing:
    """Link the sound ones into a resume's folder, and list them."""
    carried = []
    for entry in listed(old, manifest):
        if entry["origins"] <= origins:
            with contextlib.suppress(ArchiveError):
                _verified(old, entry)
                disk.link(_path(old, entry), _path(new, entry))
                carried.append(entry)
    return carried


def check(folder: Path, manifest: Manifest, origins: int) -> None:
    for entry in listed(folder, manifest):
        try:
            _read(folder, entry)
        except (ArchiveError, FileNotFoundError):
            if entry in listed(folder, read_manifest(folder)):  # A run that goes on may have just replaced it.
                raise
        if entry["origins"] > origins:
            raise damaged(_path(folder, entry), 0, f"the checkpoint is past the {origins} origins of the commit log")
