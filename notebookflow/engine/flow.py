"""A flow is an immutable value: stages, the edges between them, and where its runs are kept.

Whatever goes back to an archive is imported where it is used, so that a first run does not wait for it.
"""

from __future__ import annotations

import copy
import importlib
import os
import platform
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa
import pydantic

from notebookflow.archive.archive import Archive
from notebookflow.archive.storage.layout import default_journals
from notebookflow.archive.storage.manifest import Manifest
from notebookflow.archive.storage.writer import Writer
from notebookflow.engine import roster
from notebookflow.engine.guarding import with_middleware
from notebookflow.engine.run import Run
from notebookflow.engine.runner import Runner, log
from notebookflow.engine.settings import checked, upgrades_by_type
from notebookflow.errors import InvalidInput, ResumeError, WiringError
from notebookflow.events.upgrades import Upgrade
from notebookflow.graph import wiring
from notebookflow.graph.definitions import warn_of_redefined
from notebookflow.graph.feeds import Feed
from notebookflow.graph.keys import KeyLike
from notebookflow.graph.middleware import Middleware, MiddlewareLike
from notebookflow.graph.options import check_choice
from notebookflow.graph.paths import Wire, as_path
from notebookflow.graph.stages import OnError, Sink, Stage
from notebookflow.graph.topology import Topology, gather
from notebookflow.version import __version__

if TYPE_CHECKING:
    from notebookflow.archive.diffs.diff import Diff

FEEDBACK_ROUNDS_MAX = 1000

ArchiveLike = Archive | Run | str | os.PathLike[str] | None


def _sharding() -> Any:
    """It is built on flows, so it is a layer above, and is loaded only when a run is sharded."""
    return importlib.import_module("notebookflow.cluster.sharding")


class Flow:
    """Paths of stages under a name. The wiring is checked here, before anything runs.

    >>> import notebookflow as nf
    >>> from dataclasses import make_dataclass
    >>> Reading = make_dataclass("Reading", [("value", int)])
    >>> readings = nf.source("readings", Reading, [{"value": 7}])
    >>> nf.Flow("demo", readings >> nf.console("show", Reading)).run().status
    Reading(value=7)
    'completed'
    """

    name: str
    journals: Path
    on_error: OnError
    middleware: tuple[Middleware, ...]
    max_batch: int | None
    max_rounds: int

    def __init__(
        self,
        name: str,
        *paths: Wire | list[Wire],
        journals: str | os.PathLike[str] | None = None,
        on_error: OnError = "stop",
        middleware: MiddlewareLike = None,
        max_batch: int | None = None,
        max_rounds: int = FEEDBACK_ROUNDS_MAX,
        upgrade: Mapping[type, Upgrade] | None = None,
    ) -> None:
        vars(self).update(
            checked(name=name, on_error=on_error, middleware=middleware, max_batch=max_batch, max_rounds=max_rounds)
        )
        vars(self).update(checked(journals=default_journals(name) if journals is None else journals))
        if not paths:
            raise WiringError(f"Flow {name!r} has no stages. Give it a path, such as `source >> transform`.")
        whole = as_path(paths)
        topology = wiring.check(Topology(gather(whole.stages), whole.links))
        self.upgrades = upgrades_by_type(topology, upgrade)
        self.topology = topology

    def __setattr__(self, name: str, value: object) -> None:
        if "topology" in vars(self):
            raise AttributeError("A flow cannot be changed. Build another, or use flow.replace(stage).")
        super().__setattr__(name, value)

    def changed(self, **changes: Any) -> Flow:
        """The same flow with other settings, which are checked as a new flow's are."""
        other = copy.copy(self)
        vars(other).update(checked(**changes))
        return other

    @property
    def stages(self) -> dict[str, Stage]:
        """By name, in topological order."""
        return dict(self.topology.stages)

    @property
    def open_runs(self) -> list[Run]:
        """This process's paused and playing runs of a flow with this name and folder, oldest first."""
        return roster.open_runs(self)

    def replace(self, *stages: Stage) -> Flow:
        """A flow with the stage of each of these names swapped."""
        declared = self.topology.declared.copy()
        for stage in as_path(stages).stages:
            if stage.name not in declared:
                raise WiringError(f"Flow {self.name!r} has no stage {stage.name!r}. It has {', '.join(declared)}.")
            declared[stage.name] = stage
        return self.changed(topology=wiring.check(Topology(gather(declared.values()), self.topology.links)))

    def describe(self) -> Manifest:
        """Its stages and edges as plain data, as a run's manifest has them."""
        return {"flow": self.name} | self.topology.describe()

    def run(self, cluster: Any = None, partition_by: KeyLike | None = None, shards: int | None = None) -> Archive:
        """Run to the end. Inboxes end at once; a live feed is read until it ends or the run is interrupted.

        With a Dask client as `cluster`, it is split by the key `partition_by` into `shards`, by default one a worker.
        """
        topology = self._today()
        if cluster is not None or partition_by is not None or shards is not None:
            return cast(
                Archive, _sharding().run(self, topology, self._manifest(topology), cluster, partition_by, shards)
            )
        return self._start(topology).drain(wait_for_feeds=True)

    def start(self) -> Run:
        """A paused run."""
        return self._start(self._today())

    def replay(
        self, archive: ArchiveLike = None, upto: int | None = None, deliver: bool = False, call_effects: bool = False
    ) -> Run:
        """A paused run of today's code on the archive's first `upto` source events. Sinks need `deliver=True`.

        Effects give their recorded results. A call that has none is `MissingEffect` or, with `call_effects`, is made.
        """
        return roster.enrol(self, self._replay(self._today(), self._archive(archive), upto, deliver, call_effects))

    def verify(self, archive: ArchiveLike = None) -> Diff:
        """Replay, then diff: does today's code give what the archive has?"""
        from notebookflow.engine.recovery import verifying

        topology, original = self._today(), self._archive(archive)
        if "shards" in original.manifest:
            return cast("Diff", _sharding().verify(self, self._manifest(topology), original))
        return verifying.verify(self, original, partial(self._replay, topology, original))

    def fork(self, archive: ArchiveLike = None, upto: int | None = None, deliver: bool = False) -> Run:
        """A paused run that replays the archive with today's code, and then goes live under a new identity."""
        from notebookflow.engine.inputs.script import consumed_before
        from notebookflow.engine.recovery import catching_up, continuing

        topology, original = self._today(), self._archive(archive)
        fork = continuing.replayed_part(topology, original, upto, goes_live=True) | {"deliver": deliver}
        fork["rows"] = consumed_before(original.history(), fork["origins"])
        runner = self._runner(topology, {"fork": fork}, self._policy_of(original))
        runner.catch_up = catching_up.catch_up
        return roster.enrol(self, runner)

    def resume(
        self,
        archive: ArchiveLike = None,
        on_error: OnError | None = None,
        cluster: Any = None,
        partition_by: KeyLike | None = None,
    ) -> Run:
        """A paused continuation of a run that was stopped, failed or crashed. It catches up when first used.

        That of a sharded run can only `finish()`: on `cluster`, or else here. A key function is given again.
        """
        from notebookflow.engine.recovery import catching_up, continuing

        check_choice("on_error", on_error, None, "stop", "record")
        topology, original = self._today(), self._archive(archive)
        if "shards" in original.manifest:
            flow = self.changed(on_error=on_error or self.on_error)
            return cast(Run, _sharding().resume(flow, topology, original, cluster, partition_by))
        if cluster is not None or partition_by is not None:
            raise ResumeError(f"Run {original.path.name} was not sharded. Resume it without cluster= or partition_by=.")
        writer = continuing.succeed(topology, original, self._manifest(topology))
        runner = Runner(topology, writer, self.max_batch, self.max_rounds, on_error or self.on_error)
        runner.catch_up = catching_up.catch_up
        return roster.enrol(self, runner)

    def state(
        self,
        archive: ArchiveLike,
        stage: str,
        upto: int | None = None,
        on_progress: Callable[[int], None] = lambda origins: None,
    ) -> Any:
        """A stage's state after the archive's first `upto` source events, as `run.state` gives it. Nothing is written.

        It is rebuilt from the journals with today's code, and refused if that no longer emits what was recorded.
        `on_progress` is told how many origins are done, and may raise to give up.
        """
        from notebookflow.engine.inputs.script import origins_upto
        from notebookflow.engine.recovery import continuing
        from notebookflow.engine.recovery.refolding import keeping_state, refold
        from notebookflow.engine.recovery.upgrading import as_today

        topology, history = self._today(), self._archive(archive).history()
        name, origins = keeping_state(topology, stage), origins_upto(history, upto)
        try:
            continuing.check_same_shape(topology, history, self._manifest(topology))
            history = as_today(topology, history)
            return refold(topology, history, self.max_rounds, origins, on_progress)[name].state()
        except ResumeError as refused:
            raise ResumeError(
                f"The state cannot be rebuilt: {refused.difference}. A replay shows the state that today's code gives.",
                refused.difference,
            ) from refused.__cause__

    def _today(self) -> Topology:
        """The topology with each class as it is now defined."""
        topology = self.topology
        warn_of_redefined(self.name, topology.stages.values())
        if sketches := [name for name, stage in topology.stages.items() if stage.is_placeholder]:
            log.warning("Flow %r has placeholders, which emit nothing: %s.", self.name, ", ".join(sketches))
        if changed := topology.definitions.changed():
            try:
                topology = wiring.check(Topology(topology.declared, topology.links))
            except WiringError as error:
                since = f"Flow {self.name!r} uses today's {', '.join(changed)}, redefined since the flow was built."
                raise WiringError(f"{error} {since}") from None
        topology = with_middleware(topology, self.middleware)
        topology.upgrades = self.upgrades
        return topology

    def _archive(self, archive: ArchiveLike) -> Archive:
        if archive is None:
            from notebookflow.engine.recovery import continuing

            return continuing.newest(self.journals, self.name)
        if isinstance(archive, Run):
            return archive.archive
        return archive if isinstance(archive, Archive) else Archive(archive)

    def _policy_of(self, archive: Archive) -> OnError:
        """A run that went past failures is replayed the same way."""
        return "record" if archive.manifest.get("records_errors") else self.on_error

    def _manifest(self, topology: Topology) -> Manifest:
        versions = {
            "notebookflow": __version__,
            "python": platform.python_version(),
            "pydantic": pydantic.VERSION,
            "pyarrow": pa.__version__,
        }
        return {"flow": self.name, "versions": versions} | topology.describe()

    def _runner(self, topology: Topology, more: Manifest, on_error: OnError) -> Runner:
        if all(more[kind]["deliver"] for kind in ("replay", "fork") if kind in more):
            for stage in topology.stages.values():  # Before there is an archive, which `resume` would take for newest.
                if isinstance(stage, Sink) and stage.destination:
                    stage.destination.check(None)
        writer = Writer.create(self.journals, self._manifest(topology) | more)
        return Runner(topology, writer, self.max_batch, self.max_rounds, on_error)

    def _start(self, topology: Topology) -> Run:
        for name, source in topology.sources.items():
            if isinstance(source.feed, Feed) and (cause := source.feed.unavailable()):
                raise InvalidInput(f"{name!r} cannot feed this run: {cause}.")
        runner = self._runner(topology, {}, self.on_error)
        runner.open_destinations()
        return roster.enrol(self, runner)

    def _replay(
        self, topology: Topology, original: Archive, upto: int | None = None, deliver: bool = False, calls: bool = False
    ) -> Runner:
        from notebookflow.engine.recovery import continuing

        replay = continuing.replayed_part(topology, original, upto, goes_live=False)
        replay |= {"deliver": deliver, "call_effects": calls}
        runner = self._runner(topology, {"replay": replay}, self._policy_of(original))
        continuing.replay(runner, original.history())
        runner.open_destinations()
        return runner

    def __repr__(self) -> str:
        edges = [edge for edges in self.topology.inputs.values() for edge in edges]
        arrows = [f"{e.stage} << {e.upstream}" if e.kind == "feedback" else f"{e.upstream} >> {e.stage}" for e in edges]
        return f"<Flow {self.name!r}: {', '.join(arrows or self.topology.stages)}>"
