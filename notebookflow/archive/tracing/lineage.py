"""Following one event back to all that contributed to it, or forward to all that came of it.

The walk takes all the new rows of a stage at once, so that it passes a stage a second time only in a cycle.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from notebookflow.archive.reading.envelope import origins_of
from notebookflow.archive.reading.guard import BadArgument
from notebookflow.archive.reading.reader import Rows, StageReader
from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.layout import NONE, OWN
from notebookflow.archive.tracing.endings import Ending, Endings
from notebookflow.archive.tracing.links import Links, among, joined
from notebookflow.events.codec import Indices


def check_seq(stage: str, seq: object) -> None:
    if isinstance(seq, bool) or not isinstance(seq, int | np.integer):
        raise BadArgument(f"seq is the number of one row, as in the index of frame({stage!r}), not {seq!r}.")


class Walk:
    """The rows found so far, starting from row `seq` of `stage`. With `to`, only that stage's are of interest."""

    def __init__(self, history: History, stage: str, seq: int, to: str | None, forward: bool) -> None:
        check_seq(stage, seq)
        self.history, self.start, self.forward = history, (stage, int(seq)), forward
        self.found: dict[str, Indices] = defaultdict(lambda: joined([]))
        self.followed: set[tuple[str, str, str]] = set()  # Edges, as from, to and kind.
        self.endings: list[Ending] = []
        self.is_partial = False
        self._rows: dict[str, list[Rows]] = defaultdict(list)
        self._readers = {stage: StageReader(history, stage)}
        self._readers[stage].check_seqs(np.array([seq]))
        self._pending = {stage: [np.array([seq], np.int64)]}
        self._to = to
        self._useful = set(history.manifest["stages"]) if to is None else self._leading_to(self.reader(to).name)

    def reader(self, stage: str) -> StageReader:
        if not isinstance(stage, str) or stage not in self._readers:
            self._readers[stage] = StageReader(self.history, stage)
        return self._readers[stage]

    def _leading_to(self, stage: str) -> set[str]:
        near, far = ("from", "to") if self.forward else ("to", "from")
        neighbours = defaultdict(list)
        for edge in self.history.manifest["edges"]:
            neighbours[edge[far]].append(edge[near])
        stages, more = {stage}, {stage}
        while more := {each for name in more for each in neighbours[name]} - stages:
            stages |= more
        return stages

    def wants(self, stage: str) -> bool:
        return stage in self._useful

    def reach(self, edge: dict[str, Any], seqs: Indices) -> None:
        """Add rows at the far end of an edge."""
        if len(seqs) and self.wants(stage := edge["to" if self.forward else "from"]):
            self.followed.add((edge["from"], edge["to"], edge["kind"]))
            self._pending.setdefault(stage, []).append(seqs)

    def __iter__(self) -> Iterator[tuple[StageReader, Rows]]:
        """Each stage's new rows, in ascending order, for as long as any are reached."""
        while self._pending:
            stage = (min if self.forward else max)(self._pending, key=self.history.stage_places.__getitem__)
            seqs = np.unique(joined(self._pending.pop(stage)))
            if len(seqs := seqs[~among(seqs, self.found[stage])]):
                self.found[stage] = np.sort(joined([self.found[stage], seqs]), kind="stable")
                rows = self.reader(stage).take(seqs)
                if self._to is None:
                    self._rows[stage].append(rows)
                yield self.reader(stage), rows

    def events(self) -> Iterator[tuple[str, Indices, list[Any]]]:
        """Stage by stage in the flow's order: the seqs that were found, and their events as dicts."""
        for stage in self.history.manifest["stages"]:
            if parts := self._rows.get(stage):
                events = [event for rows in parts for event in rows.events.decode()]
                order = np.argsort(joined([rows.seqs for rows in parts]), kind="stable")
                yield stage, self.found[stage], list(map(events.__getitem__, order.tolist()))


def trace(history: History, stage: str, seq: int, to: str | None, limit: int | None) -> Walk:
    if limit is not None and (not isinstance(limit, int | np.integer) or limit < 1):
        raise BadArgument(f"limit is a number of inputs, 1 or more, not {limit!r}.")
    walk = Walk(history, stage, seq, to, forward=False)
    for reader, rows in walk:
        if any(map(walk.wants, reader.upstream)):
            inputs = Links(reader).behind(rows, limit)
            walk.is_partial |= inputs.is_partial
            for index, edge in enumerate(history.input_edges[reader.name]):
                walk.reach(edge, inputs.seqs[inputs.edges == index])
    return walk


def fate(history: History, stage: str, seq: int, to: str | None) -> Walk:
    walk = Walk(history, stage, seq, to, forward=True)
    outputs = defaultdict(list)
    for name in filter(walk.wants, history.manifest["stages"]):
        for index, edge in enumerate(history.input_edges[name]):
            outputs[edge["from"]].append((name, index, edge))
    for reader, rows in walk:
        endings, origins = Endings(reader, rows), origins_of(reader, rows)
        if origins[0] == NONE:
            walk.endings += endings.untaken()
            continue
        first, last = int(origins.min()), int(origins.max())
        walk.endings += endings.lost(reader, OWN, first, last)
        for name, index, edge in outputs[reader.name]:
            taker = walk.reader(name)
            links = Links(taker)
            until = history.origins if links.may_hold(index) else last
            children, used = links.ahead(index, rows.seqs, first, until)
            lost = endings.lost(taker, index, first, until)
            if taker.kind == "sink":
                is_settled = among(used, np.unique([ending.seq for ending in lost]))
                lost += endings.undelivered(taker, children[~is_settled], used[~is_settled])
                children = children[~is_settled & (children < taker.visible)]
            elif reason := links.why_held(index):
                lost += endings.held(edge, [*used.tolist(), *(ending.seq for ending in lost)], reason)
            walk.endings += lost
            walk.reach(edge, children)
    return walk
