"""What some ticks did, for a person to look at."""

from __future__ import annotations

import reprlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

from notebookflow.archive.storage.layout import REASONS
from notebookflow.events.codec import Events
from notebookflow.graph.topology import Topology

PREVIEW_EVENTS_MAX = 5
_brief = reprlib.Repr()
_brief.maxother = 200


class Step:
    """`step[stage]` lists what that stage emitted. A step is true if it did anything."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._emitted: dict[str, list[Events]] = {}
        self.counts: Counter[str] = Counter()
        self.events = 0  # Source events taken.
        self.ended: list[str] = []  # Sources whose end it passed.
        self.fired: list[str] = []  # Stages whose timer fired.
        self.done = False  # The run has completed.

    def add(self, other: Step) -> None:
        for stage, batches in other._emitted.items():
            self._emitted.setdefault(stage, []).extend(batches)
        self.counts.update(other.counts)
        self.events += other.events
        self.ended += other.ended
        self.fired += other.fired

    def note(self, stage: str, events: Events) -> None:
        """Only the array is kept: the objects are on their way to handlers that may change them."""
        self._emitted.setdefault(stage, []).append(Events(events.codec, events.array))

    @property
    def stages(self) -> list[str]:
        return list(self._topology.stages)

    @property
    def placeholders(self) -> list[str]:
        return [name for name, stage in self._topology.stages.items() if stage.is_placeholder]

    @property
    def dropped(self) -> dict[str, int]:
        return self._total(*REASONS)

    @property
    def failed(self) -> dict[str, int]:
        return self._total("failed")

    def _total(self, *whats: str) -> dict[str, int]:
        totals: Counter[str] = Counter()
        for key, count in self.counts.items():
            stage, _, what = key.split("/")
            totals[stage] += count if what in whats else 0
        return dict(+totals)

    def _batches(self, stage: Any) -> list[Events]:
        return self._emitted.get(stage_named(self._topology.stages, stage), [])

    def count(self, stage: str) -> int:
        return sum(map(len, self._batches(stage)))

    def head(self, stage: str, n: int) -> list[Any]:
        events: list[Any] = []
        for batch in self._batches(stage):
            if len(events) < n:
                events += batch.slice(0, n - len(events)).decode()
        return events

    def __getitem__(self, stage: str) -> list[Any]:
        return self.head(stage, self.count(stage))

    def __bool__(self) -> bool:
        return bool(self.events or self.ended or self.fired or self.counts)

    def title(self) -> str:
        parts = [f"{self.events} source event{'' if self.events == 1 else 's'}"]
        parts += [f"{source} ended" for source in self.ended]
        parts += [f"the timer of {stage} fired" for stage in dict.fromkeys(self.fired)]
        return f"Step: {', '.join(parts)}{'; the run has completed' if self.done else ''}"

    def remarks(self, stage: str) -> list[str]:
        """What happened at a stage besides emitting."""
        if stage in self.placeholders:
            return ["placeholder"]
        counted = {what: self._total(what).get(stage) for what in (*REASONS, "failed")}
        return [f"{count} {what}" for what, count in counted.items() if count]

    def __repr__(self) -> str:
        width, lines = max(map(len, self.stages)), [self.title()]
        for stage in self.stages:
            shown = [_brief.repr(event) for event in self.head(stage, PREVIEW_EVENTS_MAX)]
            if (more := self.count(stage) - len(shown)) > 0:
                shown.append(f"... and {more} more")
            shown += [f"({', '.join(remarks)})"] if (remarks := self.remarks(stage)) else []
            lines += [f"  {'' if row else stage:{width}}  {text}" for row, text in enumerate(shown or ["-"])]
        return "\n".join(lines)


class UnknownStage(KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


def stage_named(stages: Mapping[str, object], stage: Any) -> str:
    """The name of a stage that was given by name or as itself."""
    name = getattr(stage, "name", stage)
    if name not in stages:
        raise UnknownStage(f"There is no stage {name!r}. The stages are {', '.join(stages)}.")
    return str(name)
