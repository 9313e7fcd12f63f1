"""What a plan means: one origin at a time, one event at a time, and a deep copy at every hand-over.

It shares no code with the engine, and is written to be obviously right rather than fast.
"""

from collections import defaultdict
from copy import deepcopy

import plans
from outcomes import Outcome, Row


class _Stopped(Exception):
    pass


def interpret(plan, order):
    """The outcome of the whole input. `order` breaks the ties in the topological order."""
    assert sorted(order) == sorted(plan.nodes)
    assert all(order.index(edge.start) < order.index(edge.end) for edge in plan.edges if edge.kind != "feedback")
    machine = _Machine(plan, order)
    for source, row in inputs(plan):
        try:
            machine.take(source, row)
        except _Stopped as stopped:
            return machine.before_this_origin(failed=stopped.args[0])
    return machine.outcome


def inputs(plan):
    """(source, row) in order of origin. A row of None is that source's end."""
    sources = [node for node in plan.nodes.values() if node.kind == "source"]
    finite = [node for node in sources if node.style != "inbox"]
    for node in sorted(finite, key=lambda node: not reaches_only_catalogs(plan, node.name)):
        yield from ((node.name, row) for row in [*node.rows, None])
    yield from ((name, row) for name, rows in plan.sends for row in rows)
    yield from ((node.name, None) for node in sources if node.style == "inbox")


def reaches_only_catalogs(plan, name):
    edges = plan.outputs(name)
    return bool(edges) and all(
        edge.kind == "catalog" or (edge.kind == "stream" and reaches_only_catalogs(plan, edge.end)) for edge in edges
    )


class _Machine:
    def __init__(self, plan, order):
        self.plan, self.order = plan, order
        self.outcome = Outcome()
        self.origin = -1
        self.ended = set()
        self.queues = defaultdict(list)  # By edge: (seq, event).
        kinds = {"source": _Stage, "transform": _Transform, "stateful": _Fold, "join": _Join, "sink": _Sink}
        self.stages = {name: kinds[node.kind](self, node) for name, node in plan.nodes.items()}
        self.is_cyclic = any(edge.kind == "feedback" for edge in plan.edges)

    def take(self, source, row):
        self.origin += 1
        if row is None:
            self.ended.add(source)
        else:
            self.stages[source].emit([self.plan.nodes[source].emits[0](**row)], 0, -1)
        self.drain(flush=row is None and not self.is_cyclic)
        while row is None and (pending := [name for name in self.order if self.can_flush(name)]):
            self.stages[pending[0]].flush()
            self.drain(flush=False)

    def can_flush(self, name):
        return self.plan.sources(name) <= self.ended and self.stages[name].is_pending()

    def drain(self, flush):
        while True:
            for name in self.order:
                for index, edge in enumerate(self.plan.inputs(name)):
                    for seq, event in self.queues.pop(edge, []):
                        self.stages[name].receive(event, index, seq)
                if flush and self.can_flush(name):
                    self.stages[name].flush()
            if not self.queues:
                return

    def before_this_origin(self, failed):
        outcome = self.outcome
        for table in (outcome.drops, outcome.errors):
            table.update({name: [row for row in rows if row[0] < self.origin] for name, rows in table.items()})
        for name, rows in outcome.rows.items():
            outcome.rows[name] = [row for row in rows if row.origin < self.origin]
        outcome.failure = failed, self.origin
        return outcome


class _Stage:
    def __init__(self, machine, node):
        self.machine, self.node, self.plan = machine, node, machine.plan

    def is_pending(self):
        return False

    def emit(self, events, edge, parent, catalog=-1):
        machine, rows = self.machine, self.machine.outcome.rows[self.node.name]
        outputs = self.plan.outputs(self.node.name)
        for event in events:
            takers = [out for out in outputs if out.kind == "catalog" or type(event) in self.plan.nodes[out.end].takes]
            for out in takers:
                machine.queues[out].append((len(rows), deepcopy(event)))
            if outputs and not takers:
                self.drop(-1, len(rows), "unrouted")
            rows.append(Row(plans.plain(event), machine.origin, edge, parent, catalog))

    def drop(self, edge, parent, reason):
        self.machine.outcome.drops[self.node.name].append((self.machine.origin, edge, parent, reason))

    def fail(self, edge, parent):
        if self.plan.on_error == "stop":
            raise _Stopped(self.node.name)
        self.machine.outcome.errors[self.node.name].append((self.machine.origin, edge, parent))

    def call(self, handler, arguments, edge, parent, catalog=-1):
        try:
            events = _listed(handler(*arguments))
        except ValueError:
            return self.fail(edge, parent)
        if not events:
            self.drop(edge, parent, "filtered")
        self.emit(events, edge, parent, catalog)


def _listed(result):
    if result is None:
        return []
    return [deepcopy(result)] if type(result) in plans.TYPES else [deepcopy(event) for event in result]


class _Transform(_Stage):
    def receive(self, event, edge, seq):
        self.call(plans.transform_handler(self.node), [event], edge, seq)


class _Sink(_Stage):
    def receive(self, event, edge, seq):
        self.emit([event], edge, seq)


class _Fold(_Stage):
    def __init__(self, machine, node):
        super().__init__(machine, node)
        self.states = {}
        self.changed = {}  # In first-changed order: the edge and seq of each key's last input.
        self.count = 0
        if not node.keyed and not node.seeded:
            self.states[None], self.changed[None] = plans.initial_state(node), (0, -1)

    def receive(self, event, edge, seq):
        node = self.node
        key = event.key if node.keyed else None
        if key in self.states:
            state = deepcopy(self.states[key])
        else:
            state = plans.state_from(node)(event) if node.seeded else plans.initial_state(node)
        try:
            state = plans.fold_handler(node)(state, event) or state
        except ValueError:
            return self.fail(edge, seq)
        self.states[key], self.changed[key] = state, (edge, seq)
        self.count += 1
        if node.emit == "always" or (node.emit == "predicate" and plans.is_due(state, event)):
            self.release(key)
        elif isinstance(node.emit, int) and self.count % node.emit == 0:
            self.flush()

    def release(self, key):
        state, output = self.states[key], plans.output_handler(self.node)
        result = state if output is None else output(key, state) if self.node.keyed else output(state)
        self.emit(_listed(result), *self.changed.pop(key))

    def is_pending(self):
        return bool(self.changed)

    def flush(self):
        for key in list(self.changed):
            self.release(key)


class _Join(_Stage):
    def __init__(self, machine, node):
        super().__init__(machine, node)
        self.table = {}
        self.held = []
        catalog, *streams = (edge.start for edge in self.plan.inputs(node.name))
        self.handler = plans.join_handler(node, self.plan.nodes[catalog].emits)
        # A second row for a key is a duplicate in a finite table, and an update in any other catalog.
        self.is_table = not any(
            self.plan.nodes[name].style == "inbox" or any(name in self.plan.sources(stream) for stream in streams)
            for name in self.plan.sources(catalog)
        )

    def receive(self, event, edge, seq):
        if edge == 0:
            self.write(event, seq)
        elif event.key in self.table:
            catalog, reference = self.table[event.key]
            self.call(self.handler, [event, deepcopy(reference)], edge, seq, catalog)
        elif self.node.style == "left":
            self.call(self.handler, [event, None], edge, seq)
        elif self.node.style == "wait":
            self.held.append((event, edge, seq))
        elif self.node.style == "strict":
            self.fail(edge, seq)
        else:
            self.drop(edge, seq, "unmatched")

    def write(self, row, seq):
        if row.key in self.table and self.is_table:
            self.drop(0, self.table[row.key][0], "duplicate")
        self.table[row.key] = seq, row
        held, self.held = self.held, []
        for entry in held:
            self.receive(*entry)

    def is_pending(self):
        return bool(self.held)

    def flush(self):
        for _, edge, seq in self.held:
            self.drop(edge, seq, "unmatched")
        self.held = []
