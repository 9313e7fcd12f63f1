"""The events that did not get through: each one dropped or failed, with where it came from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from notebookflow.archive.envelope import NONE
from notebookflow.archive.history import History
from notebookflow.archive.layout import DROPPED, ERRORS, REASONS, REPEATS, side
from notebookflow.archive.reader import StageReader
from notebookflow.archive.summary import OWN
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


def events_at(history: History, places: Sequence[tuple[str, int]]) -> list[Any]:
    """The event at each stage and seq, as a dict."""
    wanted = defaultdict(list)
    for stage, seq in places:
        wanted[stage].append(seq)
    found = {
        stage: iter(StageReader(history, stage).take(np.array(seqs, np.int64)).events.decode())
        for stage, seqs in wanted.items()
    }
    return [next(found[stage]) for stage, _ in places]


def drops(history: History, stage: str | None) -> list[Drop]:
    """Stage by stage, each in the order of dropping."""
    found = []
    for name in history.manifest["stages"] if stage is None else [stage]:
        upstream = StageReader(history, name).upstream
        for row in _side_rows(history, name, DROPPED):
            owner = name if row["_edge"] == OWN else upstream[row["_edge"]]
            found.append(Drop(name, REASONS[row["_reason"]], owner, row["_parent"], _known(row["_origin"])))
        found += [Drop(name, "duplicate", name, row["_parent"], None) for row in _side_rows(history, name, REPEATS)]
    events = events_at(history, [(drop.upstream, drop.seq) for drop in found])
    return [drop._replace(event=event) for drop, event in zip(found, events, strict=True)]


def failures(history: History) -> list[Failure]:
    """Stage by stage, and then the failure that stopped the run."""
    found = _recorded(history, dict.fromkeys(history.manifest["stages"], 0))
    if last := history.manifest.get("failure"):
        found.append(_failure(last["stage"], None, None, last["origin"], last)._replace(fatal=True))
    return found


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
