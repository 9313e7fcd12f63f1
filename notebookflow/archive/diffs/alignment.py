"""Which row before is which row after, so that one extra row is one difference and not a shift of all the rest.

Rows are paired within groups, and every group is worked on at once, in arrays. A pairing gives for each row before
the place of its partner after, or NONE. Only integers come in here, and the pairs are then compared in full.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from notebookflow.archive.diffs.subsequences import common_runs, longest_rise
from notebookflow.archive.storage.layout import NONE
from notebookflow.events.codec import Indices

# A pair in which every field changed costs less than two lone rows, so it is never one removed and one added.
_PAIR_COST, _LONE_COST = 5, 3
_MIXER = np.int64(0x5851F42D4C957F2D)


class Marked(NamedTuple):
    """One run's rows: their groups, which ascend, and for each field a number that equal values share."""

    groups: Indices
    fields: list[Indices]

    def where(self, mask: Any, groups: Indices) -> Marked:
        return Marked(groups[mask], [field[mask] for field in self.fields])


def mixed(columns: Iterable[Indices]) -> Indices:
    """One number for each row of some columns of marks."""
    total: Any = 0
    for column in columns:
        total = total * _MIXER + column
    return np.asarray(total)


def numbered(before: Indices, after: Indices) -> tuple[Indices, Indices]:
    """Labels as the numbers of their groups, in order of first appearance."""
    _, firsts, groups = np.unique(np.concatenate([before, after]), return_index=True, return_inverse=True)
    groups = np.argsort(np.argsort(firsts, kind="stable"), kind="stable")[groups]
    return groups[: len(before)], groups[len(before) :]


def sizes(before: Indices, after: Indices) -> tuple[Indices, Indices]:
    """How many rows each group has in each run."""
    count = max(before.max(initial=0), after.max(initial=0)) + 1
    return np.bincount(before, minlength=count), np.bincount(after, minlength=count)


def in_place(before: Indices, after: Indices) -> Indices:
    """The first of each group with the first, the second with the second, and so on."""
    olds, news = sizes(before, after)
    ranks = np.arange(len(before)) - (olds.cumsum() - olds)[before]
    return np.where(ranks < news[before], (news.cumsum() - news)[before] + ranks, NONE)


def unpaired(partners: Indices, count: int) -> Indices:
    """Of `count` rows after, those that are no row's partner."""
    return np.flatnonzero(np.bincount(partners[partners != NONE], minlength=count) == 0)


def align(before: Marked, after: Marked) -> Indices:
    """A pairing that keeps the order of both runs, and leaves few differences."""
    anchored = _between(before, after, _common(before, after), _by_likeness)
    return _cheapest(before, after, [anchored])


def _in_place(before: Marked, after: Marked) -> Indices:
    return in_place(before.groups, after.groups)


def _by_likeness(before: Marked, after: Marked) -> Indices:
    """Pair rows that all changed, by whichever field tells them apart best: a key, usually."""
    bare = Marked(before.groups, []), Marked(after.groups, [])
    anchors = (
        _unique_in_order(before.groups, after.groups, old, new)
        for old, new in zip(before.fields, after.fields, strict=True)
    )
    return _cheapest(before, after, (_between(*bare, each, _in_place) for each in anchors))


def _cheapest(before: Marked, after: Marked, candidates: Iterable[Indices]) -> Indices:
    """For each group, the first candidate that costs least, unless pairing in place costs no more."""
    best = _in_place(before, after)
    least = _costs(before, after, best)
    for partners in candidates:
        if not np.array_equal(partners, best):
            costs = _costs(before, after, partners)
            best, least = np.where((costs < least)[before.groups], partners, best), np.minimum(costs, least)
    return best


def _costs(before: Marked, after: Marked, partners: Indices) -> Indices:
    olds = np.flatnonzero(partners != NONE)
    news, lone = partners[olds], _LONE_COST * len(before.fields)
    changed = sum(old[olds] != new[news] for old, new in zip(before.fields, after.fields, strict=True))
    costs: Indices = lone * np.add(*sizes(before.groups, after.groups))
    np.add.at(costs, before.groups[olds], _PAIR_COST * changed - 2 * lone)
    return costs


def _between(before: Marked, after: Marked, anchors: Indices, fill: Callable[[Marked, Marked], Indices]) -> Indices:
    """The anchors, with the rows in each gap between them paired by `fill`."""
    is_old, is_new = anchors == NONE, np.ones(len(after.groups), np.bool_)
    is_new[anchors[~is_old]] = False
    gaps = before.groups + np.cumsum(~is_old), after.groups + np.cumsum(~is_new)
    filled = fill(before.where(is_old, gaps[0]), after.where(is_new, gaps[1]))
    partners = anchors.copy()
    partners[is_old] = np.append(np.flatnonzero(is_new), NONE)[filled]
    return partners


def _common(before: Marked, after: Marked) -> Indices:
    """In each group a longest common subsequence or, if that is too far to seek, the rows that occur once."""
    olds, news = (mixed([side.groups, *side.fields]) for side in (before, after))
    counts = sizes(before.groups, after.groups)
    may_gain = (counts[0] != counts[1]) | (
        _costs(before, after, _in_place(before, after)) > 2 * _LONE_COST * len(before.fields)
    )
    sought = np.unique(before.groups[may_gain[before.groups] & np.isin(olds, news)])
    bounds = chain.from_iterable(((each.cumsum() - each)[sought], each.cumsum()[sought]) for each in counts)
    anchors, is_far = np.full(len(olds), NONE), np.zeros(len(may_gain), np.bool_)
    for group, start, stop, new_start, new_stop in zip(sought.tolist(), *map(np.ndarray.tolist, bounds), strict=True):
        runs = common_runs(olds.data[start:stop], news.data[new_start:new_stop])
        is_far[group] = runs is None
        for old, new, length in runs or ():
            anchors[start + old : start + old + length] = np.arange(new_start + new, new_start + new + length)
    if is_far.any():
        anchors = np.where(is_far[before.groups], _unique_in_order(before.groups, after.groups, olds, news), anchors)
    return anchors


def _unique_in_order(old_groups: Indices, new_groups: Indices, old_marks: Indices, new_marks: Indices) -> Indices:
    """Of the marks that occur once in a group of each run, the most that are in the same order in both."""
    (old_values, olds), (new_values, news) = _once(old_groups, old_marks), _once(new_groups, new_marks)
    _, left, right = np.intersect1d(old_values, new_values, assume_unique=True, return_indices=True)
    is_together = old_groups[olds[left]] == new_groups[news[right]]  # Not so only if two numbers collide.
    shared = np.full(len(old_groups), NONE)
    shared[olds[left[is_together]]] = news[right[is_together]]
    places = np.flatnonzero(shared != NONE)
    kept = places[longest_rise(shared[places])]
    anchors = np.full(len(old_groups), NONE)
    anchors[kept] = shared[kept]
    return anchors


def _once(groups: Indices, marks: Indices) -> tuple[Indices, Indices]:
    """The marks that occur once in their group, mixed with it, and their places."""
    values, places, counts = np.unique(mixed([groups, marks]), return_index=True, return_counts=True)
    return values[counts == 1], places[counts == 1]
