from functools import partial
from operator import attrgetter

import pytest

from benchmarks import workloads
from benchmarks.contenders import loop
from benchmarks.harness import Disagreement, compare


def test_contenders_that_agree_are_measured():
    best = compare({"listed": loop.chain, "generated": partial(loop.chain, generated=True)}, size=50, repeats=1)
    expected = sum(max(-(2**63), min(2**63 - 1, 2 * row["value"])) for row in workloads.readings(50))
    assert [trial.answer for trial in best.values()] == [[expected], [expected]]
    assert all(trial.peak_bytes > 2**20 and not trial.folder.exists() for trial in best.values())


def test_a_disagreement_names_both_contenders():
    with pytest.raises(Disagreement, match=r"chain gave .* but rollup gave"):
        compare({"chain": loop.chain, "rollup": loop.rollup}, size=50, repeats=1)


def test_a_contender_that_times_nothing_is_refused():
    with pytest.raises(RuntimeError, match="timed nothing"):
        compare({"idle": attrgetter("size")}, size=50, repeats=1)
