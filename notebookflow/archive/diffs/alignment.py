"""Which row before is which row after, so that one extra row is one difference and not a shift of all the rest.

A row is a tuple with a token for each field. Whatever the pairing, two unequal sequences never seem equal.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import zip_longest
from operator import ne

Row = tuple[Hashable, ...]
Pair = tuple[int | None, int | None]
Anchors = list[tuple[int, int]]
Fill = Callable[[Sequence[Row], Sequence[Row]], list[Pair]]

EDITS_MAX = 100  # Past this many, the search for the fewest edits gives way to matching the rows that occur once.
_UNPAIRED_COST = 0.6  # A pair costs at most 1, so a row that changed in place is never one removed and one added.


def align(before: Sequence[Row], after: Sequence[Row]) -> list[Pair]:
    """Positions in each, in order, with None opposite a row that only one has."""
    if not before or not after or len(before) == len(after) == 1 or before == after:
        return _in_place(before, after)
    anchored = _between(before, after, _common(before, after), _by_likeness)
    return _cheapest(before, after, [_in_place(before, after), anchored])


def _in_place(before: Sequence[Row], after: Sequence[Row]) -> list[Pair]:
    return list(zip_longest(range(len(before)), range(len(after))))


def _by_likeness(before: Sequence[Row], after: Sequence[Row]) -> list[Pair]:
    """Pair rows that all changed, by whichever field tells them apart best: a key, usually."""
    candidates = [_in_place(before, after)]
    if before and after and len(before) + len(after) > 2:
        for old, new in zip(zip(*before, strict=True), zip(*after, strict=True), strict=True):
            if anchors := _unique_in_order(old, new):
                candidates.append(_between(before, after, anchors, _in_place))
    return _cheapest(before, after, candidates)


def _cheapest(before: Sequence[Row], after: Sequence[Row], candidates: list[list[Pair]]) -> list[Pair]:
    def cost(pairs: list[Pair]) -> float:
        return sum(
            _UNPAIRED_COST if old is None or new is None else sum(map(ne, before[old], after[new])) / len(after[new])
            for old, new in pairs
        )

    return min(candidates, key=cost) if len(candidates) > 1 else candidates[0]


def _between(before: Sequence[Row], after: Sequence[Row], anchors: Anchors, fill: Fill) -> list[Pair]:
    """The anchors, with the rows in each gap between them paired by `fill`."""
    pairs: list[Pair] = []
    left = right = 0
    for old, new in [*anchors, (len(before), len(after))]:
        if old > left or new > right:
            gap = fill(before[left:old], after[right:new])
            pairs += [(None if i is None else left + i, None if j is None else right + j) for i, j in gap]
        pairs.append((old, new))
        left, right = old + 1, new + 1
    return pairs[:-1]


def _common(before: Sequence[Row], after: Sequence[Row]) -> Anchors:
    """A longest common subsequence, by Myers's algorithm. `reach[k]` is the furthest point on diagonal `k`."""
    reach: dict[int, int] = {1: 0}
    trail: list[dict[int, int]] = []
    for edits in range(EDITS_MAX + 1):
        trail.append(reach.copy())
        for diagonal in range(-edits, edits + 1, 2):
            _, old = _step(reach, diagonal, edits)
            while old < len(before) and old - diagonal < len(after) and before[old] == after[old - diagonal]:
                old += 1
            reach[diagonal] = old
            if old >= len(before) and old - diagonal >= len(after):
                return _retrace(trail, diagonal, old)
    return _unique_in_order(before, after)


def _step(reach: dict[int, int], diagonal: int, edits: int) -> tuple[int, int]:
    """The diagonal from which one more edit gets furthest along this one, and where it lands."""
    if diagonal == -edits or (diagonal != edits and reach[diagonal - 1] < reach[diagonal + 1]):
        return diagonal + 1, reach[diagonal + 1]
    return diagonal - 1, reach[diagonal - 1] + 1


def _retrace(trail: list[dict[int, int]], diagonal: int, end: int) -> Anchors:
    anchors: Anchors = []
    for edits, reach in reversed(list(enumerate(trail))):
        previous, start = _step(reach, diagonal, edits)
        anchors += [(old, old - diagonal) for old in reversed(range(start, end))]
        diagonal, end = previous, reach[previous]
    return anchors[::-1]


def _unique_in_order(before: Sequence[Hashable], after: Sequence[Hashable]) -> Anchors:
    """Of the values that occur once in each, the most that are in the same order in both."""
    olds, news = Counter(before), Counter(after)
    places = {value: place for place, value in enumerate(after) if news[value] == olds[value] == 1}
    shared = [(place, places[value]) for place, value in enumerate(before) if value in places]
    tails: list[int] = []
    ranks = []
    for _, new in shared:
        ranks.append(rank := bisect_left(tails, new))
        tails[rank : rank + 1] = [new]
    anchors: Anchors = []
    for pair, rank in zip(reversed(shared), reversed(ranks), strict=True):
        if rank == len(tails) - len(anchors) - 1:
            anchors.append(pair)
    return anchors[::-1]
