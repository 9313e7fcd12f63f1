"""Whatever goes wrong, the run ends as an unbroken one does. `make soak` tries far more flows and schedules."""

import pytest

from simulation.faults import Fault
from simulation.schedules import Trials, smallest
from simulation.simulator import Schedule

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


def test_folders_that_a_killed_start_made_are_synced_by_the_next(root):
    trials = smallest(root)
    for seed in range(8):  # Each simulation ends with a power cut of its own.
        assert trials.check(Schedule(seed, (Fault("kill", "sync", 0),)))
