"""The client's part of a sharded run: it has the input read and the shards run, and touches no event."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from notebookflow.archive.archive import Archive
from notebookflow.archive.diffs.diff import Diff
from notebookflow.archive.diffs.difference import WHOLE_EVENT, WHOLE_STAGE
from notebookflow.archive.sharded import ShardedArchive, shard_folder
from notebookflow.archive.storage import disk, layout
from notebookflow.archive.storage.manifest import Manifest, read_manifest, write_manifest
from notebookflow.archive.storage.writer import claim, now, seal
from notebookflow.cluster.exchange import Exchange, opened
from notebookflow.cluster.parts import split
from notebookflow.cluster.plan import plan
from notebookflow.cluster.reading import Job, PartReader
from notebookflow.cluster.shard import Shard, ShardFlow
from notebookflow.cluster.shard_feed import Dealt
from notebookflow.cluster.shipping import Remote
from notebookflow.engine.batches import OWN
from notebookflow.engine.failures import event_text
from notebookflow.engine.flow import Flow
from notebookflow.engine.observers import Progress
from notebookflow.errors import ArchiveError, FlowError, HandlerError, InvalidInput, ResumeError, WiringError
from notebookflow.graph.feeds import Feed
from notebookflow.graph.keys import Key, KeyLike
from notebookflow.graph.options import positive
from notebookflow.graph.stages import Sink
from notebookflow.graph.topology import Topology

PARTS_PER_SHARD = 2  # More than one, so that a slow worker can be left fewer.


class ShardedRun:
    """What `flow.resume` gives for a sharded archive. It cannot be stepped or played: `finish()` runs it to the end."""

    def __init__(self, flow: Flow, topology: Topology, cluster: Any, key: Key) -> None:
        if cluster is not None and not hasattr(cluster, "nthreads"):
            raise WiringError(f"cluster= takes a dask.distributed.Client, from the `dask` extra, not {cluster!r:.80}.")
        self.flow, self.plan, self._stages = flow, plan(topology, key), topology.describe()["stages"]
        remote = partial(Remote, cluster=cluster, flow=flow.name, topology=topology)
        self._readers: dict[str, tuple[Feed, Remote]] = {}
        for name, source in topology.sources.items():
            if isinstance(source.feed, Feed):
                if cause := source.feed.unavailable():
                    raise InvalidInput(f"{name!r} cannot feed this run: {cause}.")
                stops = (source.on_error or flow.on_error) == "stop"
                reader = PartReader(source, topology.classes[name][0], None if name in self.plan.shared else key, stops)
                self._readers[name] = source.feed, remote(reader)
        self._shards = remote(ShardFlow.of(flow, topology, key, self.plan))
        self.archive: ShardedArchive

    @property
    def status(self) -> str:
        return self.archive.status

    def __repr__(self) -> str:
        return f"<Sharded run of {self.flow.name!r}: {self.status}. finish() runs it to the end>"

    def finish(self) -> Archive:
        """Run each shard that has not completed. If some fail, the others go on, and the first failure is raised."""
        folder, count = self.archive.path, self.archive.manifest["shards"]["count"]
        if self.archive.manifest["status"] == "completed":
            return self.archive
        with _writing(folder) as manifest, opened(self.archive) as exchange:
            started = self.archive.shards
            counts = started[0].history().counts if 0 in started else Counter()
            inputs = {
                name: self._read(name, exchange, counts[layout.count_key(name, OWN, "failed")])
                for name in self._readers
            }
            shards = [Shard(exchange, number, inputs) for number in range(count)]
            self._shards.all("check", [shards[number] for number in started])  # A refusal comes before any goes on.
            manifest["stages"] = self._stages
            self._run(shards, sum(receipt.rows for dealt in inputs.values() for receipt in dealt.receipts))
            self._shards.all("compare", shards[1:] if self.plan.shared else [])
            self._shards.all("deliver", [(exchange, sink) for sink in self.plan.destinations])
        return self.archive

    def _read(self, source: str, exchange: Exchange, recorded: int) -> Dealt:
        """Have a source read into the exchange, as far as a run in one process would read it."""
        feed, reader = self._readers[source]
        parts = split(feed, exchange.shards * PARTS_PER_SHARD, partial(reader.all, "cuts"))
        jobs, receipts, rows = [Job(exchange, part, recorded) for part in parts], [], 0
        with (
            closing(Progress(f"Reading {source}", None, 0)) as progress,
            closing(reader.each("read", jobs, lambda: progress.reach(rows))) as results,
        ):
            for receipt in results:
                if isinstance(receipt, FlowError):
                    raise receipt
                receipts.append(receipt)
                progress.reach(rows := rows + receipt.rows)
                if receipt.is_last:
                    break
        return Dealt(receipts, recorded)

    def _run(self, shards: list[Shard], events: int) -> None:
        def count() -> None:
            if progress.is_seen:
                with suppress(ArchiveError, OSError):  # Watching a run must not be able to harm it.
                    progress.reach(self.archive.events)

        with closing(Progress(self.flow.name, events, 0)) as progress:
            self._shards.all("run", shards, count)


def run(flow: Flow, topology: Topology, manifest: Manifest, cluster: Any, by: KeyLike | None, count: Any) -> Archive:
    if cluster is None or by is None:
        raise WiringError("A sharded run needs both cluster=, a Dask client, and partition_by=, the key to shard by.")
    sharded = ShardedRun(flow, topology, cluster, key := Key(by))
    if count is None and not (count := len(cluster.nthreads())):
        raise WiringError("The cluster has no workers yet. Call client.wait_for_workers(n), or give shards=.")
    shards = {"count": positive("shards=", count), "key": str(key), "fields": key.fields}
    shards |= {"shared": sharded.plan.shared, "sources": topology.finite_sources}
    shards["destinations"] = sharded.plan.destinations
    for stage in topology.stages.values():
        if isinstance(stage, Sink) and stage.destination:
            stage.destination.check(None)
    sharded.archive = _create(flow, manifest | {"shards": shards})
    return sharded.finish()


def resume(flow: Flow, topology: Topology, archive: ShardedArchive, cluster: Any, by: KeyLike | None) -> ShardedRun:
    manifest = archive.manifest
    if "replay" in manifest or manifest["status"] == "completed":
        raise _refusal("the archive is a replay" if "replay" in manifest else "the run completed")
    if manifest["flow"] != flow.name:
        raise _refusal(f"the archive is of the flow {manifest['flow']!r}, not {flow.name!r}")
    shards = manifest["shards"]
    by = by or shards["fields"]
    if not by or str(key := Key(by)) != shards["key"]:
        raise ResumeError(f"The run was sharded by {shards['key']}. Give that as partition_by=.")
    sharded = ShardedRun(flow, topology, cluster, key)
    sharded.archive = archive
    return sharded


def verify(flow: Flow, manifest: Manifest, archive: ShardedArchive) -> Diff:
    """Replay each shard here, into a new sharded archive, and number the differences as the whole has its rows."""
    before = archive.merged()
    replay = {"replayed_from": archive.manifest["run_id"], "path": str(archive.path), "upto": None, "origins": 0}
    replay |= {"deliver": False, "call_effects": False}
    shards = archive.manifest["shards"] | {"destinations": []}  # A replay delivers nothing.
    after = _create(flow, manifest | {"shards": shards, "replay": replay})
    with _writing(after.path):
        diffs = [
            flow.changed(journals=shard_folder(after.path, number)).verify(shard)
            for number, shard in archive.shards.items()
        ]
    replayed, found = after.merged(), []
    for part, diff in enumerate(diffs):
        for each in diff.differences:
            if part == 0 or (each.stage not in before.shared and each.field != WHOLE_STAGE):
                side = replayed if each.field == WHOLE_EVENT and each.before is None else before
                found.append(each._replace(seq=side.seq(each.stage, part, each.seq)))
    order = list(archive.manifest["stages"] | manifest["stages"])
    return Diff(archive, after, sorted(found, key=lambda each: (order.index(each.stage), each.seq or 0)))


def _create(flow: Flow, manifest: Manifest) -> ShardedArchive:
    run_id = layout.new_run_id()
    folder = layout.runs_folder(flow.journals) / run_id
    (folder / layout.SHARDS).mkdir(parents=True)
    own = {"run_id": run_id, "identity": run_id, "status": "running", "started": now()}
    write_manifest(folder, own | seal({}, {}) | manifest)
    disk.sync_folder(folder.parent)
    return ShardedArchive(folder)


def _refusal(cause: str) -> ResumeError:
    """A local run's would point to `fork`, which takes no sharded archive."""
    return ResumeError(f"Cannot resume: {cause}. A resume never rewrites history; flow.run() starts a new run.", cause)


def _stopped_by(archive: ShardedArchive, error: FlowError) -> Manifest:
    """The `failure` for the whole run's manifest: that of the shard or delivery that raised `error`, else the first."""
    failures = [manifest["failure"] for run in archive.runs() if "failure" in (manifest := run.manifest)]
    if isinstance(error, HandlerError) and error.origin is not None:
        for failure in failures:
            if (failure["stage"], failure["event"]) == (error.stage, event_text(error.event)):
                return {"failure": failure | {"origin": error.origin}}
    return {"failure": failures[0] | {"origin": -1}} if failures else {}


@contextmanager
def _writing(folder: Path) -> Iterator[Manifest]:
    """Hold the run's lock, and say in its manifest how it ended."""
    held, status = claim(folder), "failed"
    try:
        manifest = {key: value for key, value in read_manifest(folder).items() if key not in ("ended", "failure")}
        write_manifest(folder, manifest | {"status": "running"})
        try:
            yield manifest
            status = "completed"
        except KeyboardInterrupt:
            status = "cancelled"
            raise
        except FlowError as error:
            manifest |= _stopped_by(ShardedArchive(folder), error)
            if isinstance(error, ResumeError) and error.difference:
                raise _refusal(error.difference) from error.__cause__
            raise
        finally:
            write_manifest(folder, manifest | {"status": status, "ended": now()})
    finally:
        held.release()
