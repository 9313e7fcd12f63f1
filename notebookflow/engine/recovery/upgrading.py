"""An archive's rows as today's models. Whatever in the engine reads old events reads them through `as_today`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

import pyarrow as pa

from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.manifest import Manifest
from notebookflow.archive.storage.versions import EARLIER, Converted, Reading, Version, by_type, versions
from notebookflow.errors import FlowError, ResumeError, WiringError
from notebookflow.events.codec import Codec
from notebookflow.events.columns import Event
from notebookflow.events.defaults import Incompatible
from notebookflow.events.evolution import Added, Convert, Evolution, new_fields, same
from notebookflow.events.schema import Schema, describe
from notebookflow.events.upgrades import upgraded
from notebookflow.graph.topology import Topology

Refuse = Callable[[str, str], FlowError]  # From the cause, and what to do about it.


def cannot_resume(cause: str, advice: str) -> FlowError:
    return ResumeError(f"Cannot resume: {cause}. {advice} flow.fork(archive) reads only the sources.", cause)


def cannot_replay(cause: str, advice: str) -> FlowError:
    return WiringError(f"The archive cannot be replayed: {cause}. {advice}")


class _Stage:
    """How each version of one stage's rows becomes today's events."""

    def __init__(self, topology: Topology, history: History, name: str, refuse: Refuse) -> None:
        self._name, self._refuse = name, refuse
        self._codec, self._upgrades = topology.codecs[name], topology.upgrades
        self._journal = history.journal(name)
        self._depends_on_rows = False
        self.losing: set[str] = set()  # The event types whose old rows have fields that today's lack.
        found = copy.deepcopy(versions(history.manifest, name, self._journal.rows))
        starts = [0, *(each.stop for each in found)]
        self.versions = [each for each, start in zip(found, starts, strict=False) if each.stop > start]
        while self.versions and same(self.versions[-1].schemas, self._codec.schemas):
            self.versions.pop()
        self.view = Converted(self._journal, self._codec, list(map(self._reading, self.versions)))

    def _reading(self, version: Version) -> Reading:
        stored, today = Codec(version.schemas), self._codec.events
        if stored.events.keys() != today.keys():
            raise self._refuse(
                f"{self._name!r} had the event type {' | '.join(stored.events)}, and now has {' | '.join(today)}",
                "A class that was renamed must keep its earlier name as its event_type.",
            )
        converts, lacking = {}, set[tuple[str, str]]()
        for name, event in today.items():
            old = stored.events[name].schema
            converts[name] = self._convert(old, event, version.added.setdefault(name, {}))
            lacking |= new_fields(old, event.schema)
        return Reading(version.stop, stored, by_type(converts), frozenset(lacking))

    def _convert(self, old: Schema, new: Event, added: Added) -> Convert:
        name, convert = old["event_type"], None
        if name in self._upgrades and old["fields"] != new.schema["fields"]:
            convert = partial(upgraded, old, new, self._upgrades[name])
        evolution = Evolution(added, describe(new.cls)[1])
        try:
            plan = convert or evolution.event(old, new.schema)
        except Incompatible as error:
            raise self._refusal(new, error) from None
        self._depends_on_rows |= evolution.depends_on_rows
        self.losing |= {name} if evolution.loses_fields else set()

        def guarded(array: pa.Array) -> pa.Array:
            try:
                return plan(array)
            except Incompatible as error:
                raise self._refusal(new, error) from error.__cause__

        return guarded

    def _refusal(self, event: Event, error: Incompatible) -> FlowError:
        cls = event.cls.__name__
        cause = f"the {cls} of {self._name!r} is not the one recorded: {error}"
        advice = f"nf.Flow(..., upgrade={{{cls}: function}}) takes a function from an old row, as a dict, to a new one."
        return self._refuse(cause, advice)

    def check(self) -> None:
        """Refuse now what would be refused later. An upgrade function is tried on one block of each version."""
        start = 0
        for version in self.versions:
            for _ in self.view.batches(start, version.stop if self._depends_on_rows else start + 1):
                pass
            start = version.stop


def _changed(topology: Topology, history: History, stages: Iterable[str]) -> list[str]:
    recorded, earlier = history.manifest["stages"], history.manifest.get(EARLIER, ())
    return [
        name
        for name in stages
        if name in recorded and (name in earlier or not same(recorded[name]["schemas"], topology.codecs[name].schemas))
    ]


def _viewed(history: History, stages: Mapping[str, _Stage]) -> History:
    if views := {name: stage.view for name, stage in stages.items() if stage.versions}:
        history = copy.copy(history)
        history.journals = history.journals | views
    return history


def as_today(topology: Topology, history: History, refuse: Refuse = cannot_resume) -> History:
    """`history` with every stage's rows as today's models: itself, if none has changed."""
    changed = _changed(topology, history, topology.stages)
    return _viewed(history, {name: _Stage(topology, history, name, refuse) for name in changed})


def inputs_as_today(topology: Topology, history: History, check: bool = False) -> History:
    """The same for the sources alone, which is all that a replay reads."""
    changed = _changed(topology, history, topology.sources)
    stages = {name: _Stage(topology, history, name, cannot_replay) for name in changed}
    for stage in stages.values() if check else ():
        stage.check()
    return _viewed(history, stages)


def earlier_schemas(topology: Topology, history: History) -> Manifest:
    """What the manifest of a resume says of the versions before today's. Refuses those that cannot be read."""
    earlier = {}
    for name in _changed(topology, history, topology.stages):
        stage = _Stage(topology, history, name, cannot_resume)
        stage.check()
        if stage.versions:
            earlier[name] = [version._asdict() for version in stage.versions]
    return {EARLIER: earlier} if earlier or EARLIER in history.manifest else {}


def for_verifying(topology: Topology, history: History) -> History:
    """`history` as today's models, but for stages that cannot be read so or whose output has lost a field."""
    inputs = {name for source in topology.sources for name in topology.codecs[source].events}
    stages = {}
    for name in _changed(topology, history, topology.stages):
        with suppress(WiringError):  # The diff then shows how they differ.
            stage = _Stage(topology, history, name, cannot_replay)
            stage.check()
            if stage.losing <= inputs:
                stages[name] = stage
    if not stages:
        return history
    history, manifest = copy.copy(_viewed(history, stages)), history.manifest
    today = {name: manifest["stages"][name] | {"schemas": topology.codecs[name].schemas} for name in stages}
    earlier = {name: each for name, each in manifest.get(EARLIER, {}).items() if name not in stages}
    history.manifest = manifest | {"stages": manifest["stages"] | today, EARLIER: earlier}
    return history
