"""The events that did not get through: each one dropped or failed, with where it came from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from notebookflow.archive.reading.reader import StageReader
from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.layout import DROPPED, ERRORS, NONE, OWN, REASONS, REPEATS, side
from notebookflow.archive.storage.manifest import Manifest
from notebookflow.events import tagged


class Drop(NamedTuple):
    """`upstream` and `seq` name the event's row. An unrouted output or a repeated input is a row of `stage` itself."""

    stage: str
    reason: str
    upstream: str
    seq: int
    origin: int | None
    event: Any = None


class Failure(NamedTuple):
    """`fatal` marks the failure that stopped the run."""

    stage: str
    error: str
    message: str
    upstream: str | None
    seq: int | None
    origin: int | None
    event: Any
    traceback: str
    fatal: bool


def _side_rows(history: History, stage: str, table: str, start: int = 0) -> Iterator[dict[str, Any]]:
    for batch in history.journal(side(stage, table)).batches(start):
        yield from batch.to_pylist()


def _known(number: int | None) -> int | None:
    return None if number == NONE else number


def events_at(history: History, places: Iterable[tuple[str, int]]) -> list[Any]:
    """The event at each stage and seq, as a dict."""
    wanted, stages = defaultdict(list), []
    for stage, seq in places:
        stages.append(stage)
        wanted[stage].append(seq)
    found = {
        stage: iter(StageReader(history, stage).take(np.array(seqs, np.int64)).events.decode())
        for stage, seqs in wanted.items()
    }
    return [next(found[stage]) for stage in stages]


def drops(history: History, stage: str | None) -> list[Drop]:
    """Stage by stage, each in the order of dropping."""
    stages: list[str] = []
    reasons: list[str] = []
    owners: list[str] = []
    seqs: list[int] = []
    origins: list[int | None] = []
    for name in history.manifest["stages"] if stage is None else [stage]:
        by_edge = dict(enumerate(StageReader(history, name).upstream)) | {OWN: name}
        for batch in history.journal(side(name, DROPPED)).batches(0):
            reasons += map(REASONS.__getitem__, batch["_reason"].to_numpy().tolist())
            owners += map(by_edge.__getitem__, batch["_edge"].to_numpy().tolist())
            seqs += batch["_parent"].to_numpy().tolist()
            origins += map(_known, batch["_origin"].to_numpy().tolist())
        for batch in history.journal(side(name, REPEATS)).batches(0):
            reasons += ["duplicate"] * len(batch)
            owners += [name] * len(batch)
            seqs += batch["_parent"].to_numpy().tolist()
            origins += [None] * len(batch)
        stages += [name] * (len(seqs) - len(stages))
    events = events_at(history, zip(owners, seqs, strict=True))
    return list(map(Drop, stages, reasons, owners, seqs, origins, events))


def failures(history: History) -> list[Failure]:
    """Stage by stage, and then the failure that stopped the run."""
    found = _recorded(history, dict.fromkeys(history.manifest["stages"], 0))
    return [*found, last] if (last := fatal_failure(history.manifest)) else found


def fatal_failure(manifest: Manifest) -> Failure | None:
    last = manifest.get("failure")
    return _failure(last["stage"], None, None, last["origin"], last)._replace(fatal=True) if last else None


def latest_failure(history: History, stage: str) -> Failure | None:
    """The last failure that a stage recorded and went on from."""
    rows = history.journal(side(stage, ERRORS)).rows
    return _recorded(history, {stage: rows - 1})[0] if rows else None


def _recorded(history: History, starts: dict[str, int]) -> list[Failure]:
    found = []
    for name, start in starts.items():
        upstream = StageReader(history, name).upstream
        for row in _side_rows(history, name, ERRORS, start):
            seq = None if row["_edge"] == OWN else _known(row["_parent"])
            found.append(_failure(name, None if seq is None else upstream[row["_edge"]], seq, row["_origin"], row))
    places = {
        number: (row.upstream, row.seq)
        for number, row in enumerate(found)
        if row.event is None and row.upstream is not None and row.seq is not None
    }
    for number, event in zip(places, events_at(history, list(places.values())), strict=True):
        found[number] = found[number]._replace(event=event)
    return found


def _failure(stage: str, upstream: str | None, seq: int | None, origin: int | None, row: dict[str, Any]) -> Failure:
    event = None if row["event"] is None else tagged.loads(row["event"], {})
    return Failure(stage, row["error"], row["message"], upstream, seq, _known(origin), event, row["traceback"], False)
