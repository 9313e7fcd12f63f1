"""Seeded random plans: `random_plan(seed)` is always the same flow and input, and is always a valid flow."""

import random

from plans import TYPES, Edge, Nested, Node, Plan

KEYS = 4


def random_plan(seed):
    return _Planner(random.Random(seed)).finish()


class _Planner:
    def __init__(self, rng):
        self.rng = rng
        self.plan = Plan({}, [], [], on_error=rng.choice(["stop", "record"]))
        self.failing = rng.random() < 0.6
        self.streams = []  # The stages that others may follow: all but sinks and those that serve only a catalog.

    def finish(self):
        rng = self.rng
        self.streams = [self.source(rng.random() < 0.3) for _ in range(rng.choice([1, 1, 2, 3]))]
        for _ in range(rng.randint(2, 5)):
            grow = rng.choice([self.transform, self.stateful, self.join, self.transform, self.stateful, self.cycle])
            self.streams.append(grow(self.some()))
        for name in self.streams:
            if not self.plan.outputs(name) and (self.plan.nodes[name].kind == "source" or rng.random() < 0.7):
                self.add("sink", [name])
        self.add("sink", self.some())
        rng.shuffle(self.plan.sends)
        return self.plan

    def some(self):
        """Stages to follow: mostly a recent one, and often a second, which makes fan-in and diamonds."""
        return list(dict.fromkeys([self.rng.choice(self.streams[-2:]), self.rng.choice(self.streams)]))[
            : self.rng.choice([1, 1, 2])
        ]

    def add(self, kind, parents, **options):
        rng, plan = self.rng, self.plan
        takes = set()
        for parent in parents:
            offered = plan.nodes[parent].emits
            takes.update(offered if rng.random() < 0.6 else [rng.choice(offered)])
        node = Node(
            f"{kind}{len(plan.nodes)}",
            kind,
            takes=tuple(cls for cls in TYPES if cls in takes),
            salt=rng.randrange(100),
            fails=self.failing and rng.random() < 0.4,
            mutates=rng.random() < 0.5,
            **options,
        )
        plan.nodes[node.name] = node
        plan.edges.extend(Edge(parent, node.name) for parent in parents)
        return node

    def rows(self, most):
        count = self.rng.randint(most // 2, most) if self.rng.random() < 0.93 else 0
        return [{"key": self.rng.randrange(KEYS), "value": self.rng.randrange(100)} for _ in range(count)]

    def source(self, live, most=10):
        style = "inbox" if live else self.rng.choice(["dicts", "objects", "generator"])
        node = self.add("source", [], emits=(self.rng.choice(TYPES),), style=style)
        if live:
            self.plan.sends += [(node.name, rows) for _ in range(3) if (rows := self.rows(most // 3))]
        else:
            node.rows = self.rows(most)
        return node.name

    def transform(self, parents):
        style = self.rng.choice(["route", "route", "same", "lazy", "listed"])
        count = 1 if style == "lazy" else self.rng.choice([1, 2, 3])
        node = self.add("transform", parents, style=style, emits=tuple(self.rng.sample(TYPES, count)))
        if style == "same":
            node.emits = node.takes
        return node.name

    def stateful(self, parents, policies=("on_eof", "always", "predicate", 2, 3)):
        rng = self.rng
        style = rng.choice(["state", "output"])
        return self.add(
            "stateful",
            parents,
            style=style,
            emits=(Nested if style == "state" else rng.choice(TYPES),),
            keyed=rng.random() < 0.6,
            seeded=rng.random() < 0.4,
            in_place=rng.random() < 0.6,
            emit=rng.choice(policies),
        ).name

    def join(self, parents):
        how = self.rng.choice(["inner", "left", "strict", "wait"])
        catalog = self.catalog(parents, how)
        node = self.add("join", parents, style=how, emits=(self.rng.choice(TYPES),))
        self.plan.edges.append(Edge(catalog, node.name, "catalog"))
        return node.name

    def catalog(self, parents, how):
        """A catalog that can fill in time: one that moves with the stream, a live one, or a table of its own."""
        rng, plan = self.rng, self.plan
        feeding = set().union(*(plan.sources(parent, ["stream"]) for parent in parents))
        abreast = [
            name
            for name in self.streams
            if plan.sources(name) == feeding and len(plan.nodes[name].emits) == 1 and not self.is_held_back(name)
        ]
        if len(parents) > 1:  # Beside another input, `catalog >> join` would only restate the catalog's edge.
            abreast = [name for name in abreast if name not in parents]
        if abreast and rng.random() < 0.4:
            return rng.choice(abreast)
        if (how == "wait" or all(plan.nodes[name].style == "inbox" for name in feeding)) and rng.random() < 0.7:
            return self.source(live=True, most=6)
        table = self.source(live=False, most=6)
        return self.stateful([table]) if rng.random() < 0.3 else table

    def is_held_back(self, name):
        nodes = map(self.plan.nodes.get, self.plan.upstream(name))
        return any(node.kind == "stateful" and node.emit == "on_eof" for node in nodes)

    def cycle(self, parents):
        """A head, perhaps a fold, and a stage that sends each event round again a bounded number of times."""
        head = self.transform(parents)
        last = self.stateful([head], ("always", "predicate", 2, 3)) if self.rng.random() < 0.6 else head
        back = self.add("transform", [last], style="loop", emits=self.plan.nodes[head].takes[:1])
        self.plan.edges.append(Edge(back.name, head, "feedback"))
        return last
