"""A shard's task, or a delivery's. It can be run again at will: it starts its run, resumes it, or finds it done."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from notebookflow.archive.archive import Archive
from notebookflow.archive.merging import ROW
from notebookflow.archive.sharded import latest_archive, shard_folder
from notebookflow.archive.storage.journal import Cursor, payload
from notebookflow.cluster.delivery import MergedFeed, Withheld, delivery_flow
from notebookflow.cluster.exchange import STOP_POLL_SECONDS, Exchange, lane_batches
from notebookflow.cluster.partition import key_hashes, shards_of
from notebookflow.cluster.plan import Plan, refusal
from notebookflow.cluster.rechecking import recheck
from notebookflow.cluster.shard_feed import Dealt, ShardFeed
from notebookflow.engine.batches import Inputs
from notebookflow.engine.flow import Flow
from notebookflow.engine.guarding import guards_reading
from notebookflow.engine.recovery.comparing import first_mismatch
from notebookflow.engine.recovery.upgrading import as_today
from notebookflow.engine.run import Run
from notebookflow.errors import FlowError, HandlerError
from notebookflow.graph.feeds import Feed
from notebookflow.graph.keys import Key
from notebookflow.graph.stages import Sink, Source, Stage
from notebookflow.graph.topology import Topology

COMPARED_ROWS = 4096


class Shard(NamedTuple):
    exchange: Exchange
    number: int
    inputs: Mapping[str, Dealt]


@dataclass(frozen=True)
class ShardFlow:
    """A flow as shards are sent it: without its feeds, which only their readers need."""

    settings: Flow
    stages: Mapping[str, Stage]
    links: Any
    labels: Mapping[str, str]
    key: Key
    plan: Plan

    @classmethod
    def of(cls, flow: Flow, topology: Topology, key: Key, plan: Plan) -> ShardFlow:
        stages, labels = dict(topology.declared), {}
        for name, source in topology.sources.items():
            if isinstance(source.feed, Feed):
                gates = tuple(each for each in source.middleware if not guards_reading(each))
                stages[name], labels[name] = replace(source, feed=None, middleware=gates), source.feed.label
        return cls(flow.changed(topology=None), stages, topology.links, labels, key, plan)

    def run(self, shard: Shard) -> None:
        if run := _continued(self._flow(shard)):
            with run:
                run.runner.machine.inspect = partial(self._check_keys, shard)
                for deliverer in run.runner.sinks.batched:
                    deliverer.middleware = ()  # It is for the delivery.
                _finish(run, shard.exchange, partial(_whole_origin, shard, run.runner.topology.finite_sources))

    def deliver(self, job: tuple[Exchange, str]) -> None:
        """Write the rows that the shards have journaled for one destination."""
        (exchange, sink), whole = job, self._with(self.stages)
        feed = MergedFeed(exchange.run, whole.topology, sink)
        if run := _continued(delivery_flow(whole, exchange.run, sink, feed)):
            with run:
                feed.start = run.archive.events
                _finish(run, exchange, feed.origin_of)  # In a delivery, a row's origin is its seq.

    def check(self, shard: Shard) -> None:
        recheck(self._flow(shard), _archive_of(shard.exchange, shard.number))

    def compare(self, shard: Shard) -> None:
        """The archive shows the first shard's catalogs, so this one must have joined to the same rows."""
        topology = self._with(self.stages).topology
        histories = [as_today(topology, _archive_of(shard.exchange, it).history()) for it in (0, shard.number)]
        for name in self.plan.shared:
            codec, journals = topology.codecs[name], [history.journal(name) for history in histories]
            cursors = list(map(Cursor, journals))
            for seq in range(0, max(journal.rows for journal in journals), COMPARED_ROWS):
                first, own = (payload(codec, cursor.read(COMPARED_ROWS)) for cursor in cursors)
                if found := first_mismatch(first, own, seq):
                    reason = f"every shard runs {name!r}, and shard {shard.number} did not get the rows of shard 0"
                    raise refusal(self.key, f"{reason}: {found}. Write that catalog to a file first")

    def _flow(self, shard: Shard) -> Flow:
        stages = dict(self.stages)
        for name, dealt in shard.inputs.items():
            source = stages[name]
            assert isinstance(source, Source)
            records = shard.number == 0 or name in self.plan.shared
            stops = (source.on_error or self.settings.on_error) == "stop"
            feed = ShardFeed(shard.exchange, dealt, shard.number, records, stops, self.labels[name])
            stages[name] = replace(source, feed=feed)
        for name, stage in self.stages.items():
            if isinstance(stage, Sink) and stage.destination:
                stages[name] = replace(stage, destination=Withheld(stage.destination.describe()))
        return self._with(stages).changed(journals=shard_folder(shard.exchange.run, shard.number))

    def _with(self, stages: Mapping[str, Stage]) -> Flow:
        topology = Topology(dict(stages), self.links)
        topology.upgrades = self.settings.upgrades
        return self.settings.changed(topology=topology)

    def _check_keys(self, shard: Shard, stage: str, inputs: Inputs) -> None:
        for events in inputs.parts if stage in self.plan.guarded else ():
            if (foreign := shards_of(key_hashes(self.key, events), shard.exchange.shards) != shard.number).any():
                value = self.key.of(events.decode()[foreign.argmax()])
                reason = f"{stage!r} was given the key {value!r}, which is another shard's"
                raise refusal(self.key, f"{reason}, so a stage before it changes the key. Run it without cluster=")


def _archive_of(exchange: Exchange, shard: int) -> Archive:
    archive = latest_archive(shard_folder(exchange.run, shard))
    assert archive is not None
    return archive


def _whole_origin(shard: Shard, sources: list[str], own: int) -> int:
    """The number that one process would have given an input. The journals cannot say, if it was never committed."""
    first = 0
    for source in sources:
        for receipt in shard.inputs[source].receipts if source in shard.inputs else ():
            for batch in lane_batches(shard.exchange, receipt, shard.number):
                if own < len(batch):
                    return first + int(batch[ROW][own].as_py())
                own -= len(batch)
            first += receipt.rows
        if not own:  # The source's end.
            break
        own, first = own - 1, first + 1
    return first


def _renumber(error: FlowError, own: int, origin: int) -> None:
    error.args = (re.sub(rf"(?<=origin ){own}(?=\)?: )", str(origin), str(error), count=1),)
    if isinstance(error, HandlerError):
        error.origin = origin


def _continued(flow: Flow) -> Run | None:
    """The flow's run, started or resumed, unless it has completed."""
    if (earlier := latest_archive(flow.journals)) is None:
        return flow.start()
    return None if earlier.status == "completed" else flow.resume(earlier)


def _finish(run: Run, exchange: Exchange, whole_origin: Callable[[int], int]) -> None:
    """Run to the end, unless the client asks for a stop. An error names its origin as the whole run numbers it."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(STOP_POLL_SECONDS):
            if not exchange.is_open:
                run.stop()

    threading.Thread(target=watch, name="notebookflow-shard", daemon=True).start()
    try:
        run.drain(wait_for_feeds=False, shows_progress=False)
    except FlowError as error:
        if (own := run.archive.manifest.get("failure", {}).get("origin", -1)) >= 0:
            _renumber(error, own, whole_origin(own))
        raise
    finally:
        done.set()
    if run.status != "completed":
        raise FlowError("The run was stopped.")
