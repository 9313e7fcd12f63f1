"""Saving what is sound of a damaged archive into a new one beside it. The original is only read."""

from __future__ import annotations

import contextlib
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from notebookflow.archive.archive import Archive
from notebookflow.archive.reading.guard import guarded
from notebookflow.archive.reading.summary import plural
from notebookflow.archive.storage import cursors, disk, layout, lock
from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.manifest import Manifest, generation_of, read_manifest, write_manifest
from notebookflow.archive.storage.versions import EARLIER
from notebookflow.archive.storage.writer import now, seal
from notebookflow.archive.upkeep.rebuilding import Rebuilding
from notebookflow.archive.upkeep.salvage import Salvage
from notebookflow.errors import ArchiveError

_DESCRIPTION = ("flow", "versions", "stages", "edges", "records_errors")


class Repaired(NamedTuple):
    """`repeats` is what going on from it may do a second time."""

    path: Path
    faults: dict[str, int]
    lost: list[str]
    repeats: list[str]
    can_resume: bool


def repair(folder: Path, like: Path | None = None) -> Repaired | None:
    """None if the archive is intact. A manifest that is damaged is replaced by that of the run `like`."""
    folder = folder.absolute()
    if lock.is_held(folder):
        raise ArchiveError(f"Run {folder.name} is still open, in this process or another. Stop it there first.")
    with contextlib.suppress(ArchiveError):
        Archive(folder).check_integrity()
        return None
    manifest, is_borrowed = _manifest(folder, like)
    run_id = layout.new_run_id()
    draft = folder.with_name(f".{run_id}")  # Half a repair must never pass for the newest run.
    draft.mkdir()
    try:
        with guarded(folder):
            salvage = Salvage(folder, manifest)
            note = _rebuild(salvage, draft, run_id, is_borrowed)
        Archive(draft).check_integrity()
        disk.rename(draft, folder.with_name(run_id))
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    faults = ({layout.MANIFEST: 0} if is_borrowed else {}) | salvage.faults
    return Repaired(folder.with_name(run_id), faults, note["lost"], note["repeats"], note["can_resume"])


def _manifest(folder: Path, like: Path | None) -> tuple[Manifest, bool]:
    try:
        return read_manifest(folder), False
    except ArchiveError as error:
        if like is None or not any(folder.glob("*.log")):
            advice = "A repair needs the flow's stages: give a run of the same code with --like."
            raise ArchiveError(f"{error} {advice}") from None
    if any(folder.glob("*-[0-9]*.log")):
        raise ArchiveError(f"{folder} is compacted, and only its own manifest has the checksums of those files.")
    described = {key: value for key, value in read_manifest(like).items() if key in _DESCRIPTION}
    return described | {"identity": layout.new_run_id(), "status": "running", "started": now(), "sealed": {}}, True


def _rebuild(salvage: Salvage, draft: Path, run_id: str, is_borrowed: bool) -> Manifest:
    old, rebuilt = salvage.manifest, Rebuilding(salvage, draft)
    rebuilt.admissions()
    rebuilt.commits()
    manifest = {key: value for key, value in old.items() if key not in ("checkpoints", "delivered", "events", "ended")}
    manifest |= {"run_id": run_id, "packs": {layout.COMMITS: [pack._asdict() for pack in rebuilt.packs]}}
    history = History(draft, manifest | {"status": "crashed"} | seal(rebuilt.tips, rebuilt.files))
    rebuilt.calls(history.origins)

    made = rebuilt.delivered.copy()
    made |= Counter(old.get("delivered", {}))
    made |= Counter(cursors.read(salvage.folder, old))
    delivered = {sink: min(made[sink], history.journal(sink).rows) for sink in cursors.sinks_of(old)}
    repeats = [
        f"{sink!r} will again be given {plural(count, 'event')}" for sink, count in (made - Counter(delivered)).items()
    ]
    if is_borrowed:
        repeats.append("the last deliveries may be made again, since the manifest counted them")
    if rebuilt.dropped_calls:
        repeats.append(f"up to {plural(rebuilt.dropped_calls, 'call')} of effects will be made again, under new keys")
    can_resume = not repeats  # Under the same identity, an id that was used could come to stand for another event.
    if earlier := old.get("repair"):
        repeats, can_resume = earlier["repeats"] + repeats, earlier["can_resume"] and can_resume
    if rebuilt.lost_calls:
        repeats.append("a call whose record is lost is made again if its event is processed again")
    note: Manifest = {"repaired_from": salvage.folder.name, "lost": list(_losses(rebuilt, history, old))}
    manifest["repair"] = note = note | {"repeats": repeats, "can_resume": can_resume}

    if old["status"] == "running" or rebuilt.is_cut or history.waiting(history.consumed):
        manifest["status"] = old["status"] if old["status"] in ("cancelled", "failed") else "crashed"
    if rebuilt.is_cut:
        manifest.pop("failure", None)
    for stage, versions in old.get(EARLIER, {}).items():
        stops = [min(rebuilt.new_seq(stage, each["stop"]), history.journal(stage).rows) for each in versions]
        manifest[EARLIER] |= {stage: [each | {"stop": stop} for each, stop in zip(versions, stops, strict=True)]}
    manifest |= _place_in_line(salvage.folder, old) | seal(rebuilt.tips, rebuilt.files)
    write_manifest(draft, manifest | {"ended": now(), "events": history.consumed.total(), "delivered": delivered})
    return note


def _place_in_line(folder: Path, old: Manifest) -> Manifest:
    """The repair succeeds the original, so that only one of them can be resumed; unless another run already has."""
    if "replay" in old or "resumed_by" in old or "run_id" not in old:
        return {}
    for path in layout.run_paths(folder.parent):
        with contextlib.suppress(ArchiveError):
            other = read_manifest(path)
            if other["identity"] == old["identity"] and generation_of(other) > generation_of(old):
                return {"resumed_by": other["run_id"]}
    generation = generation_of(old) + 1
    return {"resume": {"resumed_from": old["run_id"], "resume_generation": generation, "changed_handlers": []}}


def _losses(rebuilt: Rebuilding, history: History, old: Manifest) -> Iterator[str]:
    for source, ranges in rebuilt.lost_events.items():
        seqs = ", ".join(f"{each.start} to {each[-1]}" if len(each) > 1 else str(each.start) for each in ranges)
        yield f"{plural(sum(map(len, ranges)), 'admitted event')} of {source!r}: seq {seqs}"
    if rebuilt.gap is not None:
        counts = ", ".join(f"{count:,} of {source!r}" for source, count in rebuilt.gap.items())
        yield f"an unknown number of admitted events, {f'after the first {counts}' if counts else 'from the first on'}"
    if rebuilt.lost_keys:
        yield f"{plural(rebuilt.lost_keys, 'idempotency key')}, so a request that is repeated with one is admitted"
    if rebuilt.is_cut:
        total = f" of {old['events']:,}" if "events" in old else ""
        yield f"the results of all but the first {history.consumed.total():,}{total} source events"
    if rebuilt.lost_calls:
        yield "records of effects' calls, without which a replay or a refold of their stage is refused"
