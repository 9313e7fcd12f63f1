"""Session windows. An event can join two sessions into one, so inputs are held, and folded in time order at the close.

An input behind the watermark is late unless it falls inside an open session: it could overlap one that has closed.
"""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import Any

import numpy as np

from notebookflow.engine.batches import (
    EDGE,
    NO_REFS,
    ORIGIN,
    SEQ,
    Inputs,
    Operator,
    Outcome,
    Refs,
    failure_at,
)
from notebookflow.engine.operators.emission import extend
from notebookflow.engine.windows.closing import Closed, Closing, FoldFor, Held
from notebookflow.engine.windows.event_time import LATEST, EventTime
from notebookflow.engine.windows.gathering import Gathering
from notebookflow.engine.windows.watermark import Watermark
from notebookflow.events.codec import Codec, Indices
from notebookflow.events.records import copy_value
from notebookflow.graph.stateful import Stateful
from notebookflow.graph.windows import Window

_START = attrgetter("start")


@dataclass(slots=True, eq=False)
class _Session:
    key: Any
    arrival: int
    start: int
    end: int
    held: list[Held]  # Empty once it has been merged into another.


class Sessions(Operator):
    failed_before: Collection[tuple[int, int]] = ()  # In a refold, the edge and seq of each input that failed.

    def __init__(self, stage: Stateful, codec: Codec, fold_for: FoldFor) -> None:
        assert stage.window is not None
        self._key, self._gap = stage.key, stage.window.size
        self._closing = Closing(stage, codec, fold_for)
        self._time = EventTime(stage.window)
        self._watermark = Watermark(stage.name, stage.window)
        self._open: dict[Any, list[_Session]] = {}  # Each key's, earliest first.
        self._ends: list[tuple[int, int, _Session]] = []  # A heap. A session may have grown since it was put there.
        self._arrived = 0

    def _window(self, session: _Session) -> Window:
        return self._time.window(session.start, session.end, bool(self._time.aware))

    def state(self) -> Any:
        return copy_value(dict(self.peek(len(self._ends))[1]), {})

    def peek(self, limit: int) -> tuple[int | None, list[tuple[Any, Any]]]:
        first = []
        for session in islice((session for sessions in self._open.values() for session in sessions), limit):
            window, events = self._window(session), [held[-1] for held in sorted(session.held)]
            first.append(((session.key, window) if self._key else window, events))
        return sum(map(len, self._open.values())), first

    def save(self) -> Any:
        spans = {key: [(it.arrival, it.start, it.end, it.held) for it in own] for key, own in self._open.items()}
        counts = self._arrived, self._closing.count
        return {"aware": self._time.aware, "watermark": self._watermark.save(), "counts": counts, "open": spans}

    def load(self, saved: Any) -> None:
        self._time.aware, (self._arrived, self._closing.count) = saved["aware"], saved["counts"]
        self._watermark.load(saved["watermark"])
        self._open = {key: [_Session(key, *span) for span in spans] for key, spans in saved["open"].items()}
        self._ends = sorted((each.end, each.arrival, each) for sessions in self._open.values() for each in sessions)

    def advance(self, inputs: Inputs) -> list[Outcome]:
        times, aware, errors = self._time.read(inputs)
        events, keys = inputs.objects(), list[Any]()
        if self._key:
            extend(keys, map(self._key.of, events), errors, None)
            extend([], map(hash, keys), errors, None)
        else:
            keys = [None] * len(events)
        is_used = np.ones(len(inputs), np.bool_)
        is_used[list(errors)] = False
        if self._time.aware is None and is_used.any():
            self._time.aware = bool(aware[is_used.argmax()])
        for position in np.flatnonzero(is_used & (aware != self._time.aware)).tolist():
            errors[position], is_used[position] = self._time.mismatch(not self._time.aware), False
        if errors and not self.keep_going:
            is_used[min(errors) :] = False
        gathering, used = Gathering(), np.flatnonzero(is_used)
        for position, error in errors.items():
            failure = failure_at(inputs.refs, position, error)._replace(origin=position)
            gathering.failures += [] if (failure.edge, failure.seq) in self.failed_before else [failure]
        closed, late = self._hold(used, times[used], inputs.refs, events, keys)
        return [self._fold(closed, gathering, inputs.refs[ORIGIN], inputs.refs.take(late, axis=1))]

    def _hold(
        self, used: Indices, times: Indices, refs: Refs, events: list[Any], keys: list[Any]
    ) -> tuple[list[Closed], Indices]:
        """Put each input in its session. Gives the sessions that closed, with where they did, and the late inputs."""
        closed, late, ends, gap, find = list[Closed](), [], self._ends, self._gap, self._open.get
        columns = (used, times, self._watermark.advance(times), refs[EDGE, used], refs[SEQ, used])
        rows = zip(*(column.tolist() for column in columns), strict=True)
        for arrival, (position, time, mark, edge, seq) in enumerate(rows, self._arrived):
            if ends and ends[0][0] <= mark:
                self._close(mark, position, closed)
            held, sessions = (time, arrival, edge, seq, events[position]), find(keys[position])
            if sessions and (last := sessions[-1]).end - gap <= time < last.end:
                last.held.append(held)
                last.end = time + gap
            elif time >= mark or (sessions and sessions[0].start <= time):
                self._place(keys[position], held)
            else:
                late.append(position)
        self._arrived += len(used)
        return closed, np.array(late, np.int64)

    def _place(self, key: Any, held: Held) -> None:
        time, arrival, sessions = held[0], held[1], self._open.setdefault(key, [])
        after = bisect_right(sessions, time, key=_START)
        first = after - (after > 0 and time < sessions[after - 1].end)
        stop = after + (after < len(sessions) and sessions[after].start < time + self._gap)
        if near := sessions[first:stop]:
            start, end = min(time, near[0].start), max(time + self._gap, near[-1].end)
            session, *others = sorted(near, key=attrgetter("arrival"))
            session.start, session.end = start, end
            for other in others:
                longer, shorter = sorted((session.held, other.held), key=len, reverse=True)
                longer += shorter
                session.held, other.held = longer, []
            session.held.append(held)
        else:
            session = _Session(key, arrival, time, time + self._gap, [held])
            heapq.heappush(self._ends, (session.end, arrival, session))
        sessions[first:stop] = [session]

    def _close(self, mark: int, position: int, closed: list[Closed]) -> None:
        counts: dict[Any, int] = {}  # A key's sessions close earliest first, and are taken out together.
        while self._ends and self._ends[0][0] <= mark:
            end, arrival, session = heapq.heappop(self._ends)
            if session.held and end < session.end:
                heapq.heappush(self._ends, (session.end, arrival, session))
            elif session.held:
                closed.append(Closed(position, self._window(session), session.held))
                counts[session.key] = counts.get(session.key, 0) + 1
        for key, count in counts.items():
            del self._open[key][:count]
            if not self._open[key]:
                del self._open[key]

    def _fold(self, closed: list[Closed], gathering: Gathering, origins: Indices, late: Refs) -> Outcome:
        for session in closed if self.failed_before else ():
            session.held[:] = [held for held in session.held if held[2:4] not in self.failed_before]
        return gathering.outcome(origins, self._closing.fold(closed, gathering, origins, self.keep_going), late)

    def end(self, origin: int) -> list[Outcome]:
        closed = list[Closed]()
        self._close(LATEST + self._gap, 0, closed)
        return [self._fold(closed, Gathering(), np.array([origin]), NO_REFS)] if closed else []
