"""Whatever goes wrong, the run ends as an unbroken one does. `make soak` tries far more flows and schedules."""

import pytest

from simulation.schedules import Trials, smallest

FLOWS = range(5)
SCHEDULES_PER_FLOW = 8


@pytest.mark.parametrize("call", ["write", "sync", "link", "rename"])
def test_failing_the_nth_call_for_every_n(call, root):
    trials = smallest(root)
    schedules = trials.at_every("error", call)
    assert schedules
    for schedule in schedules:
        assert trials.check(schedule) == list(schedule.faults)


def test_losing_power_at_every_sync(root):
    trials = smallest(root)
    for schedule in trials.at_every("power", "sync"):
        assert trials.check(schedule) == list(schedule.faults)


@pytest.mark.parametrize("flow", FLOWS)
def test_random_faults_in_random_flows(flow, root):
    trials = Trials(flow, root)
    struck = [trials.check(trials.at_random(seed)) for seed in range(SCHEDULES_PER_FLOW)]
    assert max(map(len, struck)) > 1
