"""A random flow, run and held to the naive interpreter. PLAN_SEEDS=2000 tries more flows."""

import os
import random
from collections import defaultdict

from interpreter import interpret
from outcomes import assert_same, read_outcome
from plans import build
from random_plans import random_plan

SEEDS = range(int(os.environ.get("PLAN_SEEDS", 30)))


class Trial:
    """One plan, and what its sinks have been handed."""

    def __init__(self, seed):
        self.plan = random_plan(seed)
        self.rng = random.Random(seed)
        self.delivered = defaultdict(list)
        self.ids = []

    def deliver(self, sink, delivery_id, event):
        self.delivered[sink].append(event)
        self.ids.append(delivery_id)

    def flow(self, **options):
        return build(self.plan, self.deliver, **options)

    def started(self, sends=None, **options):
        return send(self.flow(**options).start(), self.plan.sends if sends is None else sends)

    def expected(self, archive):
        return interpret(self.plan, list(archive.manifest["stages"]))

    def check(self, archive, delivered=True):
        expected = self.expected(archive)
        assert_same(read_outcome(archive), expected)
        assert archive.status == ("failed" if expected.failure else "completed")
        if delivered:
            sinks = [name for name, node in self.plan.nodes.items() if node.kind == "sink"]
            assert {name: self.delivered[name] for name in sinks} == {
                name: [row.event for row in expected.rows[name]] for name in sinks
            }
        assert len(set(self.ids)) == len(self.ids)


def send(run, sends):
    for source, rows in sends:
        run.send(source, *rows)
    return run
