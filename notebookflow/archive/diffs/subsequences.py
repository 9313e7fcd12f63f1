"""Two classic searches in sequences of integers."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from notebookflow.events.codec import Indices

EDITS_MAX = 100  # Past this many, the search for the fewest edits is given up.

Runs = list[tuple[int, int, int]]  # Where each starts before and after, and its length.


def common_runs(before: Sequence[int], after: Sequence[int]) -> Runs | None:
    """A longest common subsequence, by Myers's algorithm. `reach[k]` is the furthest point on diagonal `k`."""
    reach: dict[int, int] = {1: 0}
    trail: list[dict[int, int]] = []
    for edits in range(EDITS_MAX + 1):
        trail.append(reach.copy())
        for diagonal in range(-edits, edits + 1, 2):
            _, old = _step(reach, diagonal, edits)
            end = min(len(before), len(after) + diagonal)
            while old < end and before[old] == after[old - diagonal]:
                old += 1
            reach[diagonal] = old
            if old >= len(before) and old - diagonal >= len(after):
                return _retrace(trail, diagonal, old)
    return None


def _step(reach: dict[int, int], diagonal: int, edits: int) -> tuple[int, int]:
    """The diagonal from which one more edit gets furthest along this one, and where it lands."""
    if diagonal == -edits or (diagonal != edits and reach[diagonal - 1] < reach[diagonal + 1]):
        return diagonal + 1, reach[diagonal + 1]
    return diagonal - 1, reach[diagonal - 1] + 1


def _retrace(trail: list[dict[int, int]], diagonal: int, end: int) -> Runs:
    runs: Runs = []
    for edits, reach in reversed(list(enumerate(trail))):
        previous, start = _step(reach, diagonal, edits)
        if end > start:
            runs.append((start, start - diagonal, end - start))
        diagonal, end = previous, reach[previous]
    return runs


def longest_rise(values: Indices) -> Indices:
    """The places of a longest increasing subsequence."""
    if (values[1:] > values[:-1]).all():
        return np.arange(len(values))
    tails, ranks, places = array("q"), array("q"), array("q")
    for value in values.data:
        ranks.append(rank := bisect_left(tails, value))
        if rank < len(tails):
            tails[rank] = value
        else:
            tails.append(value)
    for place in reversed(range(len(ranks))):
        if ranks[place] == len(tails) - len(places) - 1:
            places.append(place)
    return np.array(places[::-1])
