"""A shard's task, or a delivery's. It can be run again at will: it starts its run, resumes it, or finds it done."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from notebookflow.archive.merging import ROW
from notebookflow.archive.sharded import latest_archive, shard_folder
from notebookflow.archive.storage import layout
from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.journal import Cursor
from notebookflow.cluster.delivery import MergedFeed, Withheld, delivery_flow
from notebookflow.cluster.exchange import STOP_POLL_SECONDS, Exchange
from notebookflow.cluster.partition import key_hashes, shards_of
from notebookflow.cluster.plan import Plan, refusal
from notebookflow.cluster.shard_feed import Dealt, ShardFeed
from notebookflow.engine.batches import OWN, Inputs
from notebookflow.engine.flow import Flow
from notebookflow.engine.guarding import guards_reading
from notebookflow.engine.inputs.feeding import End, Fault, Feeder
from notebookflow.engine.observers import Quiet
from notebookflow.engine.recovery import comparing, continuing
from notebookflow.engine.recovery.upgrading import as_today
from notebookflow.engine.run import Run
from notebookflow.errors import FlowError, HandlerError
from notebookflow.events.validation import Validator, validator_for
from notebookflow.graph.feeds import Feed
from notebookflow.graph.keys import Key
from notebookflow.graph.stages import Sink, Source, Stage
from notebookflow.graph.topology import Topology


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
                try:
                    _finish(run, shard.exchange)
                except HandlerError as error:
                    if error.origin is not None:
                        error.add_note(f"The origin is as shard {shard.number} numbers its own inputs.")
                    raise

    def deliver(self, job: tuple[Exchange, str]) -> None:
        """Write the rows that the shards have journaled for one destination."""
        (exchange, sink), whole = job, self._with(self.stages)
        feed = MergedFeed(exchange.run, whole.topology, sink)
        if run := _continued(delivery_flow(whole, exchange.run, sink, feed)):
            with run:
                feed.start = run.archive.events
                _finish(run, exchange)

    def check(self, shard: Shard) -> None:
        """Refuse input that is not what the shard has recorded, changing nothing."""
        flow = self._flow(shard)
        earlier = latest_archive(flow.journals)
        assert earlier is not None
        topology, history = flow.topology, earlier.history()
        continuing.check_same_shape(topology, history, flow.describe())
        history, recorded = as_today(topology, history), history
        if history is not recorded and earlier.status == "completed":
            raise comparing.refusal(f"a model has changed, and shard {shard.number} completed with the earlier one")
        for name, source in topology.sources.items():
            if isinstance(source.feed, ShardFeed):
                validator = validator_for(topology.classes[name][0])
                _check_events(name, source.feed, validator, history)
                _check_places(name, source.feed, validator, history)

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


def _continued(flow: Flow) -> Run | None:
    """The flow's run, started or resumed, unless it has completed."""
    if (earlier := latest_archive(flow.journals)) is None:
        return flow.start()
    return None if earlier.status == "completed" else flow.resume(earlier)


def _finish(run: Run, exchange: Exchange) -> None:
    """Run to the end, unless the client asks for a stop."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(STOP_POLL_SECONDS):
            if not exchange.is_open:
                run.stop()

    threading.Thread(target=watch, name="notebookflow-shard", daemon=True).start()
    try:
        with run.observed(Quiet()):
            run.finish()
    finally:
        done.set()
    if run.status != "completed":
        raise FlowError("The run was stopped.")


def _check_events(name: str, feed: ShardFeed, validator: Validator, history: History) -> None:
    journal, rejected = history.journal(name), history.counts[layout.count_key(name, OWN, "failed")]
    with closing(Feeder(name, feed, validator, history.manifest["identity"])) as feeder:
        feeder.reposition(journal, journal.rows, history, rejected, 0)
        while name in history.ended and not isinstance(item := feeder.take(1), End):
            if isinstance(item, Fault):
                raise comparing.refusal(f"{name!r} cannot be read again: {item.failure.error}")
            if len(item.events):
                raise comparing.refusal(f"{name!r} has gained rows since shard {feed.shard} read it to its end")


def _check_places(name: str, feed: ShardFeed, validator: Validator, history: History) -> None:
    """A shard's own rows may be the same though another's have come or gone between them."""
    recorded = Cursor(history.journal(name))
    for chunk in feed.chunks(validator.codec):
        if batches := recorded.read(len(chunk.envelope.get(ROW, ()))):
            before = np.concatenate([batch[ROW].to_numpy() for batch in batches])
            now = chunk.envelope[ROW].to_numpy()[: len(before)]
            if (moved := before != now).any():
                where = f"seq {before[moved][0]} is now seq {now[moved][0]}"
                raise comparing.refusal(f"the input of {name!r} has changed: {where}")
        if recorded.peek() is None:
            return
