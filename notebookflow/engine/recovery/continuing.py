"""Runs that begin from an archive: a replay, a fork, and a resume."""

from __future__ import annotations

import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from notebookflow.archive.archive import Archive
from notebookflow.archive.storage import layout
from notebookflow.archive.storage.history import END, EVENTS, TIMER, History
from notebookflow.archive.storage.journal import Cursor, payload
from notebookflow.archive.storage.layout import ADMISSIONS, count_key
from notebookflow.archive.storage.manifest import Manifest, read_manifest
from notebookflow.archive.storage.writer import Writer, claim
from notebookflow.engine.batches import ORIGIN, OWN
from notebookflow.engine.delivering import Deliverer
from notebookflow.engine.effects.recall import Recall
from notebookflow.engine.inputs.feeding import End, Piece
from notebookflow.engine.inputs.script import Script, consumed_before, origins_upto
from notebookflow.engine.recovery.comparing import refusal
from notebookflow.engine.recovery.refolding import refold, stored_lineage
from notebookflow.engine.recovery.upgrading import as_today, earlier_schemas, inputs_as_today
from notebookflow.engine.runner import CONSOLE_LINES_MAX, Runner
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


def catch_up(runner: Runner) -> None:
    """Bring a resume to where its archive ends, or ready a fork. Every refusal comes before anything is delivered."""
    topology, writer, schedule = runner.topology, runner.writer, runner.schedule
    history = as_today(topology, History(writer.folder, writer.manifest))
    started = time.perf_counter()
    runner.machine.operators |= refold(topology, history, runner.max_rounds, history.origins, runner.check_stop)
    runner.checkpointer.caught_up(history, time.perf_counter() - started)
    runner.set_policy(runner.on_error)
    runner.ledger.restore(history)
    taken, ended = history.consumed, set(history.ended)
    fork = writer.manifest.get("fork", {})
    if (fork and "resume" not in writer.manifest) or history.origins < runner.replayed_origins:
        parent = inputs_as_today(topology, Archive(fork["path"]).history())
        schedule.script = Script(topology, parent, history.origins, runner.replayed_origins, has_live_rows=True)
        runner.ledger.past = Recall(parent, lends=True)
        taken = consumed_before(parent, runner.replayed_origins)
        ended |= {span.stage for span in schedule.script.spans if span.kind == END}
        _copy_admissions(runner, parent, history, None if fork["upto"] is None else taken)
    _reposition(runner, history, taken, ended, fork.get("rows", {}))
    schedule.leave_out(ended)
    runner.admissions.restore(history, taken)
    runner.machine.origins, runner.machine.ended = history.origins, set(history.ended)
    runner.emitted = Counter(
        {name: history.journal(name).rows for name in topology.stages if name not in topology.sources}
    )
    runner.emitted.update(history.consumed)
    runner.machine.emitted = runner.emitted.copy()
    runner.counts, runner.events = history.counts.copy(), history.consumed.total()
    runner.timers.note(runner.emitted)
    runner.open_destinations()
    for deliverer in runner.sinks.deliverers.values():
        _deliver_backlog(runner, history, deliverer)


def _copy_admissions(runner: Runner, parent: History, own: History, upto: Counter[str] | None) -> None:
    """Give a fork its live sources' journals at once, so that whatever is sent to it comes after them."""
    sources, lane = runner.topology.sources, runner.writer.lanes[ADMISSIONS]
    cursors = {name: Cursor(parent.journal(name), own.journal(name).rows) for name in sources if sources[name].live}
    taken = [(span.stage, span.count) for span in parent.spans if span.kind == EVENTS]
    reached: Counter[str] = Counter()
    for source, count in (*taken, *parent.waiting(parent.consumed)):
        if source in cursors:
            reached[source] += count
            wanted = reached[source] if upto is None else min(reached[source], upto[source])
            while (cursor := cursors[source]).position < wanted and (block := cursor.peek()) is not None:
                (batch,) = cursor.read(min(len(block), wanted - cursor.position))
                lane.commit({source: batch}, {"inputs": [(EVENTS, source, len(batch))]})
    for source, cursor in cursors.items():
        if usable := [each for each in parent.positions.get(source, []) if each.rows <= cursor.position]:
            lane.commit({}, {"positions": {source: usable[-1]}})
    lane.sync()
    own.refresh(own.manifest)


def _reposition(runner: Runner, history: History, taken: Counter[str], ended: set[str], forked: dict[str, int]) -> None:
    for name, feeder in runner.schedule.feeders.items():
        journal, feed = history.journal(name), feeder.feed
        rows, cause = journal.rows if feed.live else taken[name], feed.unavailable()
        if name in ended and (cause or feed.live or forked.get(name, 0) >= rows):
            continue
        if cause:
            raise ResumeError(f"{name!r} cannot go on: {cause}.")
        rejected = history.counts[count_key(name, OWN, "failed")]
        for fault in feeder.reposition(journal, rows, history, rejected, forked.get(name, 0)):
            runner.admissions.announce(fault)
        if name in ended:
            while isinstance(item := feeder.take(1), Piece) and not len(item.events):
                pass
            if not isinstance(item, End):
                message = f"{name!r} had ended after {rows} events, so the rows that it has gained are not read."
                warnings.warn(message, FlowWarning, stacklevel=2)
            feeder.close()


def _deliver_backlog(runner: Runner, history: History, deliverer: Deliverer) -> None:
    name, delivered = deliverer.sink.name, deliverer.delivered
    journal, codec = history.journal(name), runner.topology.codecs[name]
    if deliverer.sink.is_console:
        deliverer.show_again(payload(codec, list(journal.batches(max(0, delivered - CONSOLE_LINES_MAX), delivered))))
    cursor = Cursor(journal, delivered)
    while (block := cursor.peek()) is not None:
        lineage = stored_lineage(runner.topology, name, [block])
        replayed = int((lineage[ORIGIN] < runner.replayed_origins).sum())  # A compacted block can hold both kinds.
        count = replayed or len(block)
        runner.sinks.deliver(name, payload(codec, cursor.read(count)), lineage[:, :count], bool(replayed))
        if not runner.sinks.may_queue_more:
            runner.flush()
    runner.flush()
