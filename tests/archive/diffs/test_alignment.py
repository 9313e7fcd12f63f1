import random

import pytest

from notebookflow.archive.diffs.alignment import EDITS_MAX, align


def unequal(before, after):
    pairs = align(before, after)
    assert [old for old, _ in pairs if old is not None] == list(range(len(before)))
    assert [new for _, new in pairs if new is not None] == list(range(len(after)))
    return [(old, new) for old, new in pairs if old is None or new is None or before[old] != after[new]]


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
