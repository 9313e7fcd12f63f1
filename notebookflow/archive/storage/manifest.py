"""The manifest: what was run, and how it ended. It is replaced whole, and carries its own checksum."""

from __future__ import annotations

import json
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from notebookflow.archive.storage import disk
from notebookflow.archive.storage.layout import MANIFEST, RUNS, read_bytes, run_paths
from notebookflow.archive.storage.structure import Malformed, check_manifest
from notebookflow.errors import ArchiveError

Manifest = dict[str, Any]

FORMAT_VERSION = 1
CHECKS_REMEMBERED = 16


def _checksum(manifest: Manifest) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return sha256(json.dumps(content).encode()).hexdigest()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    manifest = {"format_version": FORMAT_VERSION} | manifest
    manifest["checksum"] = _checksum(manifest)
    disk.replace(folder / MANIFEST, _bytes(manifest))


def _bytes(manifest: Manifest) -> bytes:
    # One key to a line reads well enough, and `indent=` would leave json's C encoder.
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in manifest.items())
    return f"{{\n{lines}\n}}\n".encode()


def input_edges(manifest: Manifest) -> dict[str, list[dict[str, Any]]]:
    """By stage, the edges into it, each at the position that `_edge` gives."""
    found: dict[str, list[dict[str, Any]]] = {stage: [] for stage in manifest["stages"]}
    for edge in manifest["edges"]:
        found[edge["to"]].append(edge)
    return found


def generation_of(manifest: Manifest) -> int:
    """How many resumes lie behind this run."""
    return int(manifest.get("resume", {}).get("resume_generation", 0))


def _why_not(folder: Path) -> str:
    if not folder.exists():
        return "there is no such folder."
    if runs := run_paths(folder / RUNS):
        return f"it holds a flow's runs, which nf.runs(folder) lists. The newest is {runs[-1]}"
    return f"it has no {MANIFEST}. nf.runs(folder) lists a flow's runs."


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.exists():
        raise ArchiveError(f"{folder} is not an archive: {_why_not(folder)}")
    data = read_bytes(path)
    _check(path, data)
    manifest: Manifest = json.loads(data)  # Each caller gets its own, to change as it likes.
    return manifest


@lru_cache(CHECKS_REMEMBERED)  # By content, so a file that changed in any way is checked again.
def _check(path: Path, data: bytes) -> None:
    try:
        manifest = json.loads(data)
    except (ValueError, RecursionError) as error:
        offset = getattr(error, "pos", getattr(error, "start", 0))
        raise ArchiveError(f"{path} is damaged at offset {offset}: {error}.") from None
    if not isinstance(manifest, dict) or "format_version" not in manifest:
        raise ArchiveError(f"{path} is damaged at offset 0: it gives no format version.")
    if manifest["format_version"] != FORMAT_VERSION:
        raise ArchiveError(
            f"{path} has format version {manifest['format_version']!r}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade notebookflow to open it, unless it is damaged after offset 0."
        )
    try:
        if manifest.get("checksum") != _checksum(manifest) or data != _bytes(manifest):
            raise ArchiveError(f"{path} is damaged, at or after offset 0: it fails its checksum.")
        check_manifest(manifest)
    except (Malformed, RecursionError) as error:
        raise ArchiveError(f"{path} is damaged at offset 0: {error}.") from None
