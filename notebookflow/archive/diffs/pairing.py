"""The rows of a stage in two runs, paired within their labels, and the differences that this leaves."""

from __future__ import annotations

import numpy as np

from notebookflow.archive.diffs.alignment import Marked, align, in_place, numbered, sizes, unpaired
from notebookflow.archive.diffs.difference import Difference
from notebookflow.archive.diffs.equality import Mask
from notebookflow.archive.diffs.sides import Sides
from notebookflow.archive.storage.layout import NONE
from notebookflow.events.codec import Indices


class Pairing:
    """At first each label's rows are paired in order. A place is a row's position once they are sorted by label."""

    def __init__(self, sides: Sides, old_labels: Indices, new_labels: Indices) -> None:
        self._sides = sides
        old, new = numbered(old_labels, new_labels)
        self._old_seqs, self._new_seqs = np.argsort(old, kind="stable"), np.argsort(new, kind="stable")
        self._old_groups, self._new_groups = old[self._old_seqs], new[self._new_seqs]
        self._group_of = old  # By seq before.
        self._partners = in_place(self._old_groups, self._new_groups)

    def aligned(self, rtol: float) -> Pairing:
        """Pair by content where there is a choice, and the rows in order are not the same."""
        olds, news = sizes(self._old_groups, self._new_groups)
        is_open = (olds != news) & (olds > 0) & (news > 0)
        is_even = (olds == news) & (olds > 1)
        is_single = is_even.sum() == 1  # As in a source.
        for seqs in self._sides.may_differ(*self._seqs_at(self._by_seq(is_even[self._old_groups]))):
            is_open[self._group_of[seqs]] = True
            if is_single and len(seqs):
                break
        if is_open.any():
            sides, left, right = self._sides, is_open[self._old_groups], is_open[self._new_groups]
            before = Marked(self._old_groups[left], sides.old.marks(sides.names, self._old_seqs[left]))
            after = Marked(self._new_groups[right], sides.new.marks(sides.names, self._new_seqs[right]))
            in_order = self._partners.copy()
            self._partners[left] = np.append(np.flatnonzero(right), NONE)[align(before, after)]
            moved = np.unique(self._old_groups[self._partners != in_order])
            self._restore(in_order, moved[olds[moved] == news[moved]], rtol)
        return self

    def _restore(self, in_order: Indices, groups: Indices, rtol: float) -> None:
        """Put back those of these groups that are the same in order. Marks heed a dict's order, and not `rtol`."""
        places = self._by_seq(np.isin(self._old_groups, groups))
        same = set(groups.tolist())
        for difference in self._sides.changed(self._old_seqs[places], self._new_seqs[in_order[places]], rtol):
            same.discard(self._group_of[difference.seq])
            if not same:
                return
        np.copyto(self._partners, in_order, where=np.isin(self._old_groups, list(same)))

    def _by_seq(self, mask: Mask) -> Indices:
        places = np.flatnonzero(mask)
        return places[np.argsort(self._old_seqs[places], kind="stable")]

    def _seqs_at(self, places: Indices) -> tuple[Indices, Indices]:
        return self._old_seqs[places], self._new_seqs[self._partners[places]]

    def pairs(self) -> tuple[Indices, Indices]:
        """The seqs before, which ascend, and after."""
        return self._seqs_at(self._by_seq(self._partners != NONE))

    def lone(self) -> tuple[Indices, Indices]:
        """The seqs, ascending, that only the run before has, and those that only the run after has."""
        added = unpaired(self._partners, len(self._new_seqs))
        return np.sort(self._old_seqs[self._partners == NONE]), np.sort(self._new_seqs[added])

    def differences(self, rtol: float, by_seq: bool) -> list[Difference]:
        """In the order of the alignment, or first by seq."""
        removed, added = self.lone()
        found = [*self._sides.changed(*self.pairs(), rtol), *self._sides.removed(removed)]
        seqs = np.array([difference.seq for difference in found], np.int64)
        old_places, new_places = (np.argsort(each, kind="stable") for each in (self._old_seqs, self._new_seqs))
        turns = np.concatenate([old_places[seqs], self._next_places(new_places[added]) - 0.5])
        found += self._sides.added(added)
        order = np.lexsort([turns, np.concatenate([seqs, added])] if by_seq else [turns])
        return list(map(found.__getitem__, order.tolist()))

    def _next_places(self, added: Indices) -> Indices:
        """For rows that only the run after has, the place of the row before that each comes in front of."""
        paired = np.flatnonzero(self._partners != NONE)
        following = np.append(paired, len(self._partners))[np.searchsorted(self._partners[paired], added)]
        ends = np.searchsorted(self._old_groups, self._new_groups[added], side="right")
        return np.asarray(np.minimum(following, ends))
