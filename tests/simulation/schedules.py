"""The schedules of one flow: a fault at every call in turn, or a few faults at random."""

import random
from collections import Counter

from plans import Flat, Node, Plan

from simulation.faults import Fault
from simulation.scenario import Scenario
from simulation.simulator import Schedule, Simulator, check, outcome_of

LINES_PER_CALL = 60  # About how many lines run for each disk call.
RECOVERY_CALLS = 60  # About how many disk calls a resume makes before it takes new input.
SMALLEST_SEED = 5
KINDS = [
    *[("power", "any")] * 4,
    ("kill", "any"),
    ("error", "disk"),
    ("error", "sync"),
    ("full", "write"),
    ("interrupt", "any"),
    ("interrupt", "line"),
]


def smallest(root):
    """Three events sent to an inbox: few enough calls to try a fault at each."""
    inbox = Node("inbox", "source", emits=(Flat,), style="inbox")
    sends = [("inbox", [{"key": 0, "value": value} for value in values]) for values in ([1, 2], [90])]
    return Trials(SMALLEST_SEED, root, Plan({"inbox": inbox}, [], sends))


class Trials:
    """A scenario, and what its unbroken run gives."""

    def __init__(self, seed, root, plan=None):
        self.scenario = Scenario(seed, root, plan)
        script, self.scenario.script = self.scenario.script, [("finish",)]
        self.unbroken = outcome_of(Simulator(self.scenario, Schedule(seed)))
        self.scenario.script = script
        self._calls = {}

    def calls(self, has_small_limits):
        """How often the script reaches each site when nothing goes wrong."""
        if has_small_limits not in self._calls:
            simulator = Simulator(self.scenario, Schedule(0, (), has_small_limits))
            simulator.play()
            counts = simulator.injector.counts
            self._calls[has_small_limits] = counts + Counter(line=counts["any"] * LINES_PER_CALL)
        return self._calls[has_small_limits]

    def at_every(self, kind, site, has_small_limits=False):
        count = self.calls(has_small_limits)[site]
        return [Schedule(n, (Fault(kind, site, n),), has_small_limits) for n in range(count)]

    def at_random(self, seed):
        """Up to three faults. Most of the later ones strike during the recovery from the one before."""
        rng, faults = random.Random(f"{self.scenario.seed} {seed}"), []
        has_small_limits = rng.random() < 0.4
        calls = self.calls(has_small_limits)
        for _ in range(rng.choice([1, 2, 2, 3])):
            kind, site = rng.choice(KINDS)
            share = min(1, RECOVERY_CALLS / calls["any"]) if faults and rng.random() < 0.7 else 1
            faults.append(Fault(kind, site, int(rng.random() * share * calls[site])))
        return Schedule(seed, tuple(faults), has_small_limits)

    def check(self, schedule):
        return check(self.scenario, schedule, self.unbroken)
