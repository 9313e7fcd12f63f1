"""Runs that begin from an archive: a replay, a fork, and a resume."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

from notebookflow.archive.archive import Archive
from notebookflow.archive.storage import layout
from notebookflow.archive.storage.history import END, TIMER, History
from notebookflow.archive.storage.manifest import Manifest, read_manifest
from notebookflow.archive.storage.writer import Writer, claim
from notebookflow.engine.effects.recall import Recall
from notebookflow.engine.inputs.script import Script, origins_upto
from notebookflow.engine.recovery.comparing import refusal
from notebookflow.engine.recovery.upgrading import earlier_schemas, inputs_as_today
from notebookflow.engine.runner import Runner
from notebookflow.errors import ArchiveError, FlowWarning, ResumeError, WiringError
from notebookflow.events.tagged import as_python
from notebookflow.graph.topology import Topology


def newest(journals: Path, flow: str) -> Archive:
    for path in reversed(layout.run_paths(journals / layout.RUNS)):
        manifest = read_manifest(path)
        if manifest["flow"] == flow and "replay" not in manifest:
            return Archive(path)
    raise ArchiveError(f"Flow {flow!r} has no runs in {journals}. Start one with flow.run() or flow.start().")


def replayed_part(topology: Topology, archive: Archive, upto: int | None, goes_live: bool) -> dict[str, Any]:
    """What the manifest of a replay or a fork says of where it came from."""
    history, upto = archive.history(), as_python(upto)
    origins = origins_upto(history, upto)
    for source in dict.fromkeys(span.stage for span in history.spans if span.origin < origins and span.kind != TIMER):
        if source not in topology.sources:
            raise WiringError(f"The archive has the source {source!r}, which this flow lacks.")
    inputs_as_today(topology, history, check=True)
    if goes_live:  # The ends that `finish` gave live sources are left out, so that they can go on.
        for span in reversed([span for span in history.spans if span.origin < origins]):
            if span.kind != END or not topology.sources[span.stage].live:
                break
            origins = span.origin
        warn_of_repeats(history.manifest)
    name = "forked_from" if goes_live else "replayed_from"
    part = {name: history.manifest["run_id"], "path": str(archive.path), "upto": upto, "origins": origins}
    return part | {"after_repair": True} if goes_live and upto is None and "repair" in history.manifest else part


def replay(runner: Runner, history: History) -> None:
    history = inputs_as_today(runner.topology, history)
    runner.schedule.script = Script(runner.topology, history, 0, runner.replayed_origins)
    runner.ledger.past = Recall(history, lends=runner.writer.manifest["replay"]["call_effects"])
    runner.schedule.leave_out(set(runner.topology.sources))


def succeed(topology: Topology, archive: Archive, description: Manifest) -> Writer:
    """Take over a run's identity, in a new archive that holds its history."""
    folder = _latest_of(archive.path)
    if folder != archive.path:
        message = f"Run {archive.path.name} has been resumed since. Continuing from its successor, {folder.name}."
        warnings.warn(message, FlowWarning, stacklevel=3)
    held = claim(folder)
    try:
        if _latest_of(folder) != folder:
            raise ResumeError(f"Run {folder.name} has just been resumed, in this process or another.")
        history = History(folder, manifest := read_manifest(folder))
        history.check_lengths(exact=False)
        _check_resumable(topology, history, description)
        description = description | earlier_schemas(topology, history)
        stages = description["stages"]
        changed = [name for name in stages if stages[name]["fingerprint"] != manifest["stages"][name]["fingerprint"]]
        if changed:
            message = f"Resuming with changed code in {', '.join(changed)}. What was recorded stays as it is."
            warnings.warn(message, FlowWarning, stacklevel=3)
        generation = manifest.get("resume", {}).get("resume_generation", 0) + 1
        resume = {"resumed_from": manifest["run_id"], "resume_generation": generation, "changed_handlers": changed}
        return Writer.succeed(history, description | {"resume": resume})
    finally:
        held.release()


def _latest_of(folder: Path) -> Path:
    """The archive that has this one's identity now. A crash can come before a successor is noted, so look for it."""
    manifest = read_manifest(folder)
    identity, generation = manifest["identity"], manifest.get("resume", {}).get("resume_generation", 0)
    noted = manifest.get("resumed_by")
    for path in layout.run_paths(folder.parent):
        if path.name > manifest["run_id"] or path.name == noted:
            try:
                other = read_manifest(path)
            except ArchiveError:
                if path.name == noted:
                    raise
                continue
            if (
                other["identity"] == identity
                and (later := other.get("resume", {}).get("resume_generation", 0)) > generation
            ):
                folder, generation, noted = path, later, other.get("resumed_by")
    if noted:
        raise refusal(f"run {folder.name} was continued as {noted}, which is not beside it")
    return folder


def _check_resumable(topology: Topology, history: History, now: Manifest) -> None:
    before = history.manifest
    if "replay" in before:
        raise refusal("the archive is a replay")
    if before["status"] == "completed":
        raise refusal("the run completed")
    if (repair := before.get("repair")) and not repair["can_resume"]:
        raise refusal(f"the archive was repaired, and only a fork can go on from it: {'; '.join(repair['repeats'])}")
    warn_of_repeats(before)
    check_same_shape(topology, history, now)


def warn_of_repeats(manifest: Manifest) -> None:
    if repeats := manifest.get("repair", {}).get("repeats"):
        warnings.warn(f"Run {manifest['run_id']} was repaired: {'; '.join(repeats)}.", FlowWarning, stacklevel=4)


def check_same_shape(topology: Topology, history: History, now: Manifest) -> None:
    """Refuse a flow whose stages and edges are not those of this history."""
    before = history.manifest
    if before["flow"] != now["flow"]:
        raise refusal(f"the archive is of the flow {before['flow']!r}, not {now['flow']!r}")
    for name in before["stages"] | now["stages"]:
        old, new = before["stages"].get(name), now["stages"].get(name)
        if not old or not new:
            raise refusal(f"the topology changed: stage {name!r} was {'removed' if old else 'added'}")
        if (old["kind"], old["live"]) != (new["kind"], new["live"]):
            raise refusal(f"the topology changed: {name!r} is another kind of stage")
        inputs = [
            [(edge["from"], edge["kind"]) for edge in each["edges"] if edge["to"] == name] for each in (before, now)
        ]
        if inputs[0] != inputs[1]:
            was, is_now = (", ".join(repr(upstream) for upstream, _ in each) for each in inputs)
            raise refusal(f"the topology changed: {name!r} was fed by {was}, and is now fed by {is_now}")
