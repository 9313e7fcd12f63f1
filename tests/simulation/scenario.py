"""A random plan with effects, a window and every kind of sink added, and what its user does to it, step by step."""

import random
from dataclasses import replace

from interpreter import interpret, reaches_only_catalogs
from plans import Flat, Nested, Plain, plain, wire
from random_plans import random_plan

import notebookflow as nf

DRAWN = ("drawn", "numbered", "noted", "posted", "lines", "table")  # Their `hops` is whatever an effect gave.
FILES = {"lines": "lines.jsonl", "table": "table.parquet"}
WINDOWS = (
    nf.tumbling("40s", time="value", lateness="30s"),
    nf.sliding("40s", "20s", time="value", lateness="30s"),
    nf.session("10s", time="value", lateness="30s"),
)


class Scenario:
    def __init__(self, seed, root, plan=None):
        self.seed, self.root, self.rng = seed, root, random.Random(seed)
        self.plan = plan or random_plan(seed)
        if interpret(self.plan, list(self.plan.nodes)).failure:
            self.plan = replace(self.plan, on_error="record")
        self.outside = None  # The simulation that is under way.
        self.flow = self._flow()
        self.script = self._script()

    def _flow(self):
        stages, paths = wire(self.plan, self._deliver)
        sources = [name for name, node in self.plan.nodes.items() if node.kind == "source"]
        streams = [name for name in sources if any(edge.kind == "stream" for edge in self.plan.outputs(name))]
        # One that reaches only catalogs is read first, and another branch from it would change that.
        streams = [name for name in streams if not reaches_only_catalogs(self.plan, name)]
        return nf.Flow(
            "simulated",
            *paths,
            *self._additions([stages[name] for name in streams[:2] or sources]),
            journals=self.root / "journals",
            on_error=self.plan.on_error,
            max_batch=self.rng.choice([2, 5, 1000]),
        )

    def _deliver(self, sink, delivery_id, event):
        self.outside.deliver(sink, int(delivery_id.rpartition(":")[2]), delivery_id, event)

    def _additions(self, sources):
        @nf.effect
        def draw(value: int) -> int:
            return self.outside.call(nf.idempotency_key())

        @nf.transform
        def drawn(event: Flat | Plain | Nested) -> Flat:
            return Flat(key=event.key, value=event.value, hops=draw(event.value))

        @nf.stateful(initial=Flat(key=0, value=-1), emit=nf.always)
        def numbered(last: Flat, event: Flat) -> Flat:
            return Flat(key=event.key, value=last.value + 1, hops=last.hops + event.hops + draw(event.key))

        @nf.stateful(key="key", initial=Nested(key=0, value=0), window=self.rng.choice(WINDOWS))
        def windowed(state: Nested, event: Flat | Plain | Nested) -> None:
            state.key = event.key
            state.trail.append(event.value)

        @nf.sink
        def noted(event: Flat) -> None:
            self.outside.deliver("noted", max(event.value, 0))  # With no input, the initial state is emitted.

        @nf.sink
        def posted(event: Flat, delivery) -> None:
            self._deliver("posted", delivery.id, plain(event))

        lines = nf.to_jsonl("lines", Flat, self.root / FILES["lines"])
        table = nf.to_parquet("table", Flat, self.root / FILES["table"])
        sinks = [noted, *(sink for sink in (posted, lines, table) if self.rng.random() < 0.6)]
        return [sources >> drawn >> numbered >> sinks, sources >> windowed]

    def _script(self):
        rng = self.rng
        script = [("step", rng.randint(1, 4)) for _ in range(rng.randint(2, 4))]
        script += [("send",)] * len(self.plan.sends) + [("wait",), ("pause",)]
        rng.shuffle(script)
        script.insert(rng.randint(1, len(script)), ("resume",))
        return [*script, ("finish",)]
