"""Trace and fate against the naive interpreter, whose folds here also remember every input of each key."""

import os
import random
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace

import interpreter
import numpy as np
import pandas as pd
import pytest
from plans import build
from random_plans import random_plan

import notebookflow as nf
from notebookflow.archive.storage.journal import Journal
from notebookflow.engine.batches import Outcome
from notebookflow.engine.operators.folding import Folding

SEEDS = range(int(os.environ.get("PLAN_SEEDS", 24)))
EVERY_ROW_MAX = 12  # Of a plan with more rows, this many are sampled.

pytestmark = pytest.mark.filterwarnings("ignore::notebookflow.FlowWarning")


def naive_lineage(plan, order, monkeypatch):
    """The interpreter's outcome, and for each of its rows the row itself and all behind it."""
    folded, causes = defaultdict(list), {}

    class Remembering(interpreter._Fold):
        def receive(self, event, edge, seq):
            self.inputs = folded[self.node.name, event.key if self.node.keyed else None]
            self.inputs.append((plan.inputs(self.node.name)[edge].start, seq))
            super().receive(event, edge, seq)

        def fail(self, edge, parent):
            self.inputs.pop()
            super().fail(edge, parent)

        def release(self, key):
            rows = self.machine.outcome.rows[self.node.name]
            before = len(rows)
            super().release(key)
            causes.update(
                {(self.node.name, seq): list(folded[self.node.name, key]) for seq in range(before, len(rows))}
            )

    monkeypatch.setattr(interpreter, "_Fold", Remembering)
    outcome = interpreter.interpret(plan, order)
    places = [(name, seq) for name, rows in outcome.rows.items() for seq in range(len(rows))]
    for name, seq in places:
        row, edges = outcome.rows[name][seq], plan.inputs(name)
        links = [(edges[edge].start, up) for edge, up in ((row.edge, row.parent), (0, row.catalog)) if up >= 0]
        causes.setdefault((name, seq), links)
    behind = {}
    for place in places:
        found, edge = set(), {place}
        while edge:
            found |= edge
            edge = {cause for each in edge for cause in causes[each]} - found
        behind[place] = found
    return outcome, behind


def naive_endings(plan, outcome):
    endings = defaultdict(set)
    for name in plan.nodes:
        losses = [(*drop[1:3], "dropped", drop[3]) for drop in outcome.drops[name]]
        for edge, seq, what, why in [*losses, *((*error[1:], "failed", "") for error in outcome.errors[name])]:
            endings[name if edge == -1 else plan.inputs(name)[edge].start, seq].add((name, what, why))
    return endings


def resumed_midway(plan, rng):
    run = build(plan, max_batch=rng.choice([1, 3, 1000])).start()
    for source, rows in plan.sends:
        run.send(source, *rows)
    run.step(rng.randint(1, plan.event_count // 2 + 1))
    if run.status == "completed":
        return run.archive
    return build(plan, max_batch=rng.choice([2, 1000])).resume(run.stop()).finish()


def places(frame):
    return list(zip(frame["stage"], frame["seq"], strict=True))


@pytest.mark.parametrize("seed", SEEDS)
def test_trace_and_fate_match_the_naive_lineage_and_are_inverses(seed, monkeypatch):
    plan, rng = replace(random_plan(seed), on_error="record"), random.Random(seed)
    archive = nf.Archive(resumed_midway(plan, rng).path)
    order = list(archive.manifest["stages"])
    outcome, behind = naive_lineage(plan, order, monkeypatch)
    endings = naive_endings(plan, outcome)

    def in_order(found):
        return sorted(found, key=lambda place: (order.index(place[0]), place[1]))

    for place in rng.sample(sorted(behind), min(len(behind), EVERY_ROW_MAX)):
        trace, fate = archive.trace(*place), archive.fate(*place)
        assert places(trace) == in_order(behind[place])
        assert places(fate) == in_order(other for other in behind if place in behind[other])
        assert place in places(archive.trace(*rng.choice(places(fate))))
        for frame in trace, fate:
            expected = [outcome.rows[stage][seq].event[1:3] for stage, seq in places(frame)]
            assert [(event["key"], event["value"]) for event in frame["event"]] == expected
        for each, what, why in zip(places(fate), fate["outcome"].fillna(""), fate["reason"].fillna(""), strict=True):
            assert what == max((ending[1] for ending in endings[each]), default="")
            assert all(f"{at}: {reason}" in why for at, _, reason in endings[each])
        to = rng.choice(order)
        for follow, whole in (archive.trace, trace), (archive.fate, fate):
            assert list(follow(*place, to=to).index) == [seq for stage, seq in places(whole) if stage == to]


@dataclass
class Sale:
    shop: str
    cents: int


def sales(count, shops="ab"):
    return nf.source("sales", Sale, [Sale(shops[number % len(shops)], number) for number in range(count)])


@nf.stateful(key="shop", initial=Sale("", 0), emit=nf.always)
def total(state: Sale, sale: Sale) -> Sale:
    return Sale(sale.shop, state.cents + sale.cents)


@pytest.fixture
def totals():
    return nf.Flow("totals", sales(100) >> total, max_batch=10).run()


def endings(fate):
    return fate.dropna()[["stage", "seq", "outcome", "reason"]].to_numpy().tolist()


def test_to_gives_typed_rows_that_add_up(totals):
    inputs = totals.trace("total", 51, to="sales")
    pd.testing.assert_frame_equal(inputs, totals.frame("sales", rows=range(1, 52, 2)))
    assert inputs["cents"].sum() == totals.frame("total").loc[51, "cents"]
    assert list(totals.trace("sales", 3, to="total").columns) == ["shop", "cents"]


def test_a_trace_needs_none_of_the_users_code(totals):
    code = "import sys, notebookflow as nf; print(nf.Archive(sys.argv[1]).trace('total', 2).event.tolist())"
    printed = subprocess.check_output([sys.executable, "-c", code, totals.path], text=True)
    assert printed.strip() == str([{"shop": "a", "cents": cents} for cents in (0, 2, 2)])


def test_limit_keeps_the_latest_inputs_and_says_so(totals):
    cut, whole = totals.trace("total", 50, limit=2), totals.trace("total", 2, limit=2)
    assert (places(cut), cut.is_partial) == ([("sales", 48), ("sales", 50), ("total", 50)], True)
    assert (places(whole), whole.is_partial) == ([("sales", 0), ("sales", 2), ("total", 2)], False)


def test_only_the_blocks_that_are_needed_are_read(totals, monkeypatch):
    read, rows = Journal.read, []
    monkeypatch.setattr(
        Journal, "read", lambda self, block, *rest: rows.append(block.first) or read(self, block, *rest)
    )
    totals.trace("total", 5)
    assert max(rows) <= 5
    for follow in lambda: totals.trace("total", 99, limit=2), lambda: totals.fate("sales", 95):
        rows.clear()
        follow()
        assert min(rows) > 70


def test_an_input_may_be_folded_into_several_slots_late_and_in_any_order(monkeypatch):
    slots = [[2, 0, 1], [4, 1], [3, 4, 0]]

    def end(self, origin):
        folded = np.array([(origin, 0, seq, slot) for slot, seqs in enumerate(slots) for seq in seqs]).T
        events, _ = self._emitter.pack([Sale("a", slot) for slot in range(len(slots))], {})
        return [Outcome(events, folded[:, np.cumsum(list(map(len, slots))) - 1], folded=folded)]

    monkeypatch.setattr(Folding, "advance", lambda self, inputs: [Outcome(processed=inputs.refs)])
    monkeypatch.setattr(Folding, "end", end)
    archive = nf.Flow("overlapping", sales(5) >> total, max_batch=2).run()
    assert [list(archive.trace("total", slot, to="sales").index) for slot in range(3)] == list(map(sorted, slots))
    assert [list(archive.fate("sales", seq, to="total").index) for seq in range(5)] == [
        [0, 2],
        [0, 1],
        [0],
        [2],
        [1, 2],
    ]


def test_a_damaged_folded_journal_is_refused(totals):
    path = totals.path / "total.folded.000000.arrows"
    block = totals.history().journal("total/folded").blocks[0]
    data = bytearray(path.read_bytes())
    data[block.offset + block.length - 8] ^= 1
    path.write_bytes(data)
    with pytest.raises(nf.ArchiveError, match=r"total\.folded.*checksum"):
        totals.trace("total", 99)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("totl", 0), nf.ArchiveError, "no stage 'totl'"),
        (("total", 0, "sale"), nf.ArchiveError, "no stage 'sale'"),
        (("total", 100), nf.ArchiveError, "seqs are 0 to 99"),
        (("total", -1), nf.ArchiveError, "no seq -1"),
        (("total", 2**70), nf.ArchiveError, "seqs are 0 to 99"),
        (("total", 1.0), TypeError, "number of one row"),
    ],
)
def test_bad_arguments_are_named(totals, arguments, error, message):
    for follow in totals.trace, totals.fate:
        with pytest.raises(error, match=message):
            follow(*arguments)


def test_fate_in_a_run_that_goes_on():
    shops, live = nf.source("shops", Sale, nf.inbox()), nf.source("sales", Sale, nf.inbox())

    @nf.join(catalog=shops, on="shop", how="wait")
    def known(sale: Sale, shop: Sale) -> Sale:
        return sale

    with nf.Flow("waiting", live >> known).start() as run:
        run.send("sales", Sale("a", 1))
        assert endings(run.archive.fate("sales", 0)) == [["sales", 0, "waiting", "sales: not yet processed"]]
        run.step()
        assert endings(run.archive.fate("sales", 0)) == [["sales", 0, "waiting", "known: no match yet"]]
        run.send("shops", Sale("a", 0))
        run.step()
        fate = run.archive.fate("sales", 0)
        assert (places(fate), endings(fate)) == ([("sales", 0), ("known", 0)], [])


@pytest.mark.parametrize("on_error", ["stop", "record"])
@pytest.mark.parametrize("declare", [nf.sink, nf.transform])
def test_fate_names_the_failure(declare, on_error):
    def picky(sale):
        if sale.cents == 1:
            raise ValueError("not one cent")
        return None if declare is nf.sink else sale

    picky.__annotations__ = {"sale": Sale, "return": None if declare is nf.sink else Sale}
    run = nf.Flow("picky", nf.source("sales", Sale, nf.inbox()) >> declare(picky), on_error=on_error).start()
    run.send("sales", *(Sale("a", cents) for cents in range(3)))
    with suppress(nf.HandlerError):
        run.finish()
    fates = [run.archive.fate("sales", seq) for seq in range(3)]
    assert places(fates[0]) == [("sales", 0), ("picky", 0)]
    assert places(fates[1]) == [("sales", 1)]
    assert endings(fates[1]) == [["sales", 1, "failed", "picky: ValueError: not one cent"]]
    assert list(fates[2]["outcome"].dropna()) == (["waiting"] if on_error == "stop" else [])
