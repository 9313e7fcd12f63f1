"""Tumbling and sliding windows: one folding operator for each open window, and a watermark that closes them.

An input that fails changes nothing: it is in none of its windows, and does not move the watermark.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from notebookflow.engine.batches import ORIGIN, Failure, Inputs, Operator, Outcome, failure_at
from notebookflow.engine.effects.sites import here
from notebookflow.engine.operators.slots import Fold
from notebookflow.engine.windows.event_time import EventTime, Times
from notebookflow.engine.windows.gathering import Gathering
from notebookflow.engine.windows.grid import Grid
from notebookflow.engine.windows.lending import SharedInputs, lender
from notebookflow.engine.windows.watermark import Watermark
from notebookflow.events.codec import Indices
from notebookflow.graph.aggregates import Aggregate
from notebookflow.graph.stateful import Stateful
from notebookflow.graph.windows import Window

FoldFor = Callable[[Window], Fold]


@dataclass(slots=True)
class _Pane:
    """An open window."""

    window: Window
    end: int
    fold: Fold
    serial: int = -1  # Windows are numbered as they first fold an input.


class Windowing(Operator):
    def __init__(self, stage: Stateful, fold_for: FoldFor) -> None:
        assert stage.window is not None
        self._is_keyed = stage.key is not None
        self._overlaps = stage.window.size > stage.window.step
        self._lend = lender(stage)
        self._fold_for = fold_for
        self.is_columnar = isinstance(stage, Aggregate) and isinstance(stage.window.time, str)
        self._time = EventTime(stage.window)
        self._grid = Grid(stage.window)
        self._watermark = Watermark(stage.name, stage.window)
        self._panes: dict[int, _Pane] = {}
        self._numbers: list[int] = []  # A heap of the open windows.
        self._opened = 0

    def _open(self) -> list[_Pane]:
        return [self._panes[number] for number in sorted(self._panes)]

    def state(self) -> dict[Any, Any]:
        states = [(pane.window, pane.fold.state()) for pane in self._open()]
        if not self._is_keyed:
            return dict(states)
        return {(key, window): state for window, keyed in states for key, state in keyed.items()}

    def peek(self, limit: int) -> tuple[int | None, list[tuple[Any, Any]]]:
        total, first = 0, list[tuple[Any, Any]]()
        for pane in self._open():
            count, items = pane.fold.peek(limit - len(first))
            total += 1 if count is None else count
            first += [((key, pane.window) if self._is_keyed else pane.window, state) for key, state in items]
            del first[limit:]
        return total, first

    def save(self) -> Any:
        panes = [(number, pane.serial, pane.fold.save()) for number, pane in self._panes.items()]
        return {"aware": self._time.aware, "watermark": self._watermark.save(), "opened": self._opened, "panes": panes}

    def load(self, saved: Any) -> None:
        self._time.aware, self._opened = saved["aware"], saved["opened"]
        self._watermark.load(saved["watermark"])
        for number, serial, fold in saved["panes"]:
            pane = self._panes[number] = self._new_pane(number, saved["aware"])
            pane.serial = serial
            pane.fold.load(fold)
        self._numbers = sorted(self._panes)

    def _new_pane(self, number: int, aware: bool) -> _Pane:
        start, end = self._grid.bounds(number)
        window = self._time.window(start, end, aware)
        return _Pane(window, end, self._fold_for(window))

    def advance(self, inputs: Inputs) -> list[Outcome]:
        times, aware, errors = self._time.read(inputs)
        is_timeless = np.zeros(len(inputs), np.bool_)
        is_timeless[list(errors)] = True
        outcomes: list[Outcome] = []
        start, size = 0, len(inputs)
        while start < len(inputs):
            is_known = self._time.aware is not None
            kind = bool(self._time.aware if is_known else aware[start])
            stop = min(len(inputs), start + (size if is_known or not self.keep_going else 1))
            unfit = np.flatnonzero(is_timeless[start:stop] | (aware[start:stop] != kind))
            stop = start + int(unfit[0]) if len(unfit) else stop
            if stop == start:
                error = errors.get(start) or self._time.mismatch(not kind)
                result: Outcome | int = Outcome(failures=[failure_at(inputs.refs, start, error)])
                stop += 1
            else:
                stop = start + self._settled(times[start:stop]) if self.keep_going else stop
                stretch = inputs if stop - start == len(inputs) else inputs.take(np.arange(start, stop))
                result = self._take(stretch, times[start:stop], kind)
            if isinstance(result, int):
                size = result
                continue
            outcomes.append(result)
            if result.failures and not self.keep_going:
                break
            start, size = stop, max(2 * (stop - start), size // 2)
        return outcomes

    def _settled(self, times: Times) -> int:
        """How many of these inputs go to the same windows, whichever of those before them fail."""
        lowest, highest = (
            self._grid.first_unended(np.maximum(times, mark))
            for mark in (self._watermark.now, self._watermark.highest(times))
        )
        unsure = np.flatnonzero((lowest != highest) & (lowest <= self._grid.last_started(times)))
        return max(1, int(unsure[0])) if len(unsure) else len(times)

    def _take(self, inputs: Inputs, times: Times, aware: bool) -> Outcome | int:
        """Fold and close. If an input fails in only some of its windows, undo it all and give a shorter length."""
        here().origins = inputs.refs[ORIGIN]
        firsts = self._grid.first_unended(np.maximum(times, self._watermark.preview(times)))
        counts = np.maximum(self._grid.last_started(times) - firsts + 1, 0)
        folds, undo = self._fold(inputs, _rows_by_window(firsts, counts), aware)
        failed = [failure for _, _, outcomes in folds for outcome in outcomes for failure in outcome.failures]
        failures: dict[int, Failure] = {failure.origin: failure for failure in reversed(failed)}
        tally = Counter(failure.origin for failure in failed)
        if undo and (uneven := [position for position, count in tally.items() if count < counts[position]]):
            for restore in undo:
                restore()
            if len(inputs) > 1:
                return max(1, min(uneven))
            folds = []
        is_used = np.ones(len(inputs), np.bool_)
        is_used[list(failures) if self.keep_going else slice(min(failures, default=len(inputs)), None)] = False
        used, gathering = np.flatnonzero(is_used), Gathering()
        gathering.failures += failures.values()
        if len(used):
            self._time.aware = aware
            self._keep_new(folds)
            self._close(self._watermark.advance(times[used]), used, gathering)
            for _, pane, outcomes in folds:
                gathering.add(pane.serial, outcomes)
        processed, late = (inputs.refs.compress(is_used & each, axis=1) for each in (counts > 0, counts == 0))
        return gathering.outcome(inputs.refs[ORIGIN], [processed], late)

    def _fold(
        self, inputs: Inputs, shares: Iterator[tuple[int, Indices]], aware: bool
    ) -> tuple[list[tuple[int, _Pane, list[Outcome]]], list[Callable[[], None]]]:
        """Give each window its rows. Also gives what takes that back, where it may be needed."""
        folds, undo, originals = [], [], cache(inputs.objects)
        for number, rows in shares:
            pane = self._panes.get(number) or self._new_pane(number, aware)
            share = inputs.take(rows)
            share.refs[ORIGIN] = rows
            share = SharedInputs(share, originals, self._lend) if self._overlaps else share
            pane.fold.keep_going = self.keep_going
            if self._overlaps and self.keep_going:
                outcomes, take_back = pane.fold.provisionally(share)
                undo.append(take_back)
            else:
                outcomes = pane.fold.advance(share)
            folds.append((number, pane, outcomes))
        return folds, undo

    def _keep_new(self, folds: list[tuple[int, _Pane, list[Outcome]]]) -> None:
        new = []
        for number, pane, outcomes in folds:
            if pane.serial < 0 and (used := [each.processed for each in outcomes if each.processed.shape[1]]):
                new.append((int(used[0][ORIGIN, 0]), number, pane))
        for _, number, pane in sorted(new):
            pane.serial, self._opened, self._panes[number] = self._opened, self._opened + 1, pane
            heapq.heappush(self._numbers, number)

    def _close(self, marks: Times, positions: Indices, gathering: Gathering) -> None:
        """End each window at the first input that takes the watermark to its end."""
        while self._numbers and self._panes[self._numbers[0]].end <= marks[-1]:
            pane = self._panes.pop(heapq.heappop(self._numbers))
            gathering.add_whole(pane.serial, pane.fold.end(int(positions[np.searchsorted(marks, pane.end)])))

    def flush(self, origin: int) -> list[Outcome]:
        gathering, here().origins = Gathering(), np.array([origin])
        for pane in self._open():
            gathering.add_whole(pane.serial, pane.fold.flush(0))
        return [gathering.outcome(np.array([origin]), [])]

    def end(self, origin: int) -> list[Outcome]:
        if not self._panes:
            return []
        gathering, here().origins = Gathering(), np.array([origin])
        self._close(np.array([np.iinfo(np.int64).max]), np.zeros(1, np.int64), gathering)
        return [gathering.outcome(np.array([origin]), [])]


def _rows_by_window(firsts: Indices, counts: Indices) -> Iterator[tuple[int, Indices]]:
    """Each window that has inputs, earliest first, and their positions. An input is in `count` from its `first` on."""
    rows = np.repeat(np.arange(len(counts)), counts)
    if not len(rows):
        return
    numbers = np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(len(rows))
    order = np.argsort(numbers, kind="stable")
    rows, numbers = rows[order], numbers[order]
    cuts = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist()]
    for start, stop in zip(cuts, [*cuts[1:], len(rows)], strict=True):
        yield int(numbers[start]), rows[start:stop]
