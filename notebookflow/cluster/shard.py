"""One shard's task. It may be run any number of times, anywhere: it starts its run, resumes it, or finds it done."""

from __future__ import annotations

import json
import threading
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from notebookflow.archive.archive import Archive
from notebookflow.archive.sharded import shard_archive, shard_folder
from notebookflow.archive.storage import disk, layout
from notebookflow.cluster.partition import key_hashes, shards_of
from notebookflow.cluster.plan import Plan, refusal
from notebookflow.cluster.shard_feed import ShardFeed
from notebookflow.cluster.shipping import unpack
from notebookflow.engine.batches import OWN, Inputs
from notebookflow.engine.flow import Flow
from notebookflow.engine.inputs.feeding import End, Fault, Feeder
from notebookflow.engine.observers import Quiet
from notebookflow.engine.recovery import comparing
from notebookflow.engine.run import Run
from notebookflow.errors import ArchiveError
from notebookflow.events.validation import validator_for
from notebookflow.graph.feeds import Feed
from notebookflow.graph.keys import Key
from notebookflow.graph.topology import Topology

STOP = "stop"  # A file in the run's folder, which asks every shard to stop.
STOP_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Shard:
    folder: Path  # The whole run's.
    number: int
    count: int
    plan: Plan

    def run_packed(self, packed: bytes) -> None:
        self.run(*unpack(packed))

    def run(self, flow: Flow, key: Key) -> None:
        if not (self.folder / layout.MANIFEST).exists():
            raise ArchiveError(f"A worker cannot see {self.folder}. Give journals= a folder that all machines share.")
        flow, earlier = self._own(flow, key), shard_archive(self.folder, self.number)
        if earlier and earlier.status == "completed":
            return self._check_input(flow.topology, earlier)
        with flow.resume(earlier) if earlier else flow.start() as run, run.observed(Quiet()):
            run.runner.machine.inspect = partial(self._check_keys, key)
            done = threading.Event()
            threading.Thread(target=self._watch, args=(run, done), name="notebookflow-shard", daemon=True).start()
            try:
                run.finish()
            finally:
                done.set()

    def keys_read(self, source: str) -> Path:
        """The file that says what the shard found in the whole of a source."""
        return shard_folder(self.folder, self.number) / f"{layout.escape(source)}.keys.json"

    def _own(self, flow: Flow, key: Key) -> Flow:
        def note(source: str, keys: list[int]) -> None:
            disk.replace(self.keys_read(source), json.dumps(keys).encode())

        stages = dict(flow.topology.declared)
        for name, source in flow.topology.sources.items():
            if isinstance(source.feed, Feed) and name not in self.plan.shared:
                # One shard records an invalid row. But all stop at it, since any of them may own it once it is mended.
                reports = self.number == 0 or (source.on_error or flow.on_error) == "stop"
                stages[name] = replace(source, feed=ShardFeed(source.feed, key, self.number, self.count, reports, note))
        topology = Topology(stages, flow.topology.links)
        return flow.changed(topology=topology, journals=shard_folder(self.folder, self.number))

    def _watch(self, run: Run, done: threading.Event) -> None:
        while not done.wait(STOP_POLL_SECONDS):
            if (self.folder / STOP).exists():
                run.stop()

    def _check_keys(self, key: Key, stage: str, inputs: Inputs) -> None:
        for events in inputs.parts if stage in self.plan.guarded else ():
            if (foreign := shards_of(key_hashes(key, events), self.count) != self.number).any():
                value = key.of(events.decode()[foreign.argmax()])
                reason = f"{stage!r} was given the key {value!r}, which is another shard's"
                raise refusal(key, f"{reason}, so a stage before it changes the key. Run it without cluster=")

    def _check_input(self, topology: Topology, archive: Archive) -> None:
        """A shard that has completed can take no more, so its part of the input must be as it was."""
        history = archive.history()
        for name, source in topology.sources.items():
            if isinstance(source.feed, Feed):
                validator, journal = validator_for(topology.classes[name][0]), history.journal(name)
                with closing(Feeder(name, source.feed, validator, history.manifest["identity"])) as feeder:
                    feeder.reposition(
                        journal, journal.rows, history, history.counts[layout.count_key(name, OWN, "failed")], 0
                    )
                    while not isinstance(item := feeder.take(1), End):
                        if isinstance(item, Fault) or len(item.events):
                            raise comparing.refusal(f"{name!r} has gained rows since shard {self.number} completed")
