import random

import numpy as np
import pytest

from notebookflow.archive.diffs.alignment import Marked, align
from notebookflow.archive.diffs.subsequences import EDITS_MAX


def marked(*groups):
    rows = [row for group in groups for row in group]
    fields = [np.array([hash(repr(row[field % len(row)])) for row in rows], np.int64) for field in range(2)]
    return Marked(np.repeat(np.arange(len(groups)), list(map(len, groups))), fields)


def unequal(before, after):
    pairs = {old: new for old, new in enumerate(align(marked(before), marked(after)).tolist()) if new >= 0}
    assert list(pairs.values()) == sorted(set(pairs.values()))
    added = [(None, new) for new in sorted(set(range(len(after))) - set(pairs.values()))]
    changed = [old for old, row in enumerate(before) if old not in pairs or row != after[pairs[old]]]
    return added + [(old, pairs.get(old)) for old in changed]


def test_groups_are_aligned_together_as_each_would_be_alone():
    chance = random.Random(3)
    before, after = (
        [[(chance.randrange(5), chance.randrange(3)) for _ in range(chance.randrange(6))] for _ in range(100)]
        for _ in range(2)
    )
    expected, start = [], 0
    for old, new in zip(before, after, strict=True):
        expected += [place if place < 0 else start + place for place in align(marked(old), marked(new)).tolist()]
        start += len(new)
    assert align(marked(*before), marked(*after)).tolist() == expected


def test_insertions_among_repeated_values_are_one_difference_each():
    chance = random.Random(1)
    for _ in range(200):
        before = [(chance.choice("abc"),) for _ in range(chance.randrange(30))]
        after, count = before.copy(), chance.randrange(5)
        for _ in range(count):
            after.insert(chance.randint(0, len(after)), (chance.choice("abc"),))
        assert len(unequal(before, after)) == len(unequal(after, before)) == count


def test_any_two_sequences_are_paired_whole_and_in_order():
    chance = random.Random(2)
    for _ in range(300):
        before, after = (
            [(chance.randrange(4), chance.randrange(2)) for _ in range(chance.randrange(8))] for _ in range(2)
        )
        assert bool(unequal(before, after)) == (before != after)


@pytest.mark.parametrize("count", [4, 3 * EDITS_MAX])
def test_rows_that_all_changed_are_paired_by_their_key(count):
    before = [(total, f"key {total}") for total in range(count)]
    after = [(-1, "new"), *((total + 0.5, key) for total, key in before)]
    assert unequal(before, after) == [(None, 0), *((place, place + 1) for place in range(count))]


def test_many_insertions_are_still_one_difference_each():
    after = [(number,) for number in range(6 * EDITS_MAX)]
    assert len(unequal(after[::2], after)) == 3 * EDITS_MAX
