"""What a resume or a fork does when it is first used: its states, feeds and sinks are put where its archive ends."""

from __future__ import annotations

import time
import warnings
from collections import Counter

from notebookflow.archive.archive import Archive
from notebookflow.archive.storage.history import END, EVENTS, History
from notebookflow.archive.storage.journal import Cursor, payload
from notebookflow.archive.storage.layout import ADMISSIONS, count_key
from notebookflow.engine.batches import ORIGIN, OWN
from notebookflow.engine.delivering import Deliverer
from notebookflow.engine.effects.recall import Recall
from notebookflow.engine.inputs.feeding import End, Piece
from notebookflow.engine.inputs.script import Script, consumed_before
from notebookflow.engine.recovery.refolding import refold, stored_lineage
from notebookflow.engine.recovery.upgrading import as_today, inputs_as_today
from notebookflow.engine.runner import CONSOLE_LINES_MAX, Runner
from notebookflow.errors import FlowWarning, ResumeError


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
            runner.admissions.reject(fault, runner.records(name))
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
