"""However a random flow is driven, it leaves what the naive interpreter says. PLAN_SEEDS=2000 tries more flows."""

from contextlib import suppress
from dataclasses import replace
from functools import cache

import pytest
from interpreter import interpret
from outcomes import read_outcome
from random_plans import random_plan
from trials import SEEDS, Trial, send

import notebookflow as nf

pytestmark = pytest.mark.filterwarnings("ignore::notebookflow.FlowWarning")


def to_the_end(run):
    with suppress(nf.HandlerError):
        run.finish()
    return run.archive


@pytest.mark.parametrize("seed", SEEDS)
def test_stepping_by_one(seed):
    trial = Trial(seed)
    run = trial.started()
    with suppress(nf.HandlerError):
        for _ in range(trial.plan.event_count):
            run.step()
        run.finish()
    trial.check(run.archive)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_batch_size_and_its_replay(seed):
    trial = Trial(seed)
    archive = to_the_end(trial.started(max_batch=trial.rng.choice([2, 3, 5, 1000, 1000])))
    trial.check(archive)
    archive.check_integrity()

    replayed = to_the_end(trial.flow(max_batch=trial.rng.choice([1, 4, 1000])).replay(archive))
    assert read_outcome(replayed).tables() == read_outcome(archive).tables()
    trial.check(archive)  # The replay changed nothing, and called no sink.


@pytest.mark.parametrize("seed", SEEDS)
def test_stopping_anywhere_then_resuming(seed):
    trial = Trial(seed)
    rng, sends = trial.rng, trial.plan.sends
    early = rng.randint(0, len(sends))
    run = trial.started(sends[:early], max_batch=rng.choice([1, 3, 1000]))
    with suppress(nf.HandlerError):
        for late in (sends[early:], []):
            if count := rng.randint(0, trial.plan.event_count * 2 // 3):
                run.step(count)
            if run.status == "completed":
                break
            run = send(trial.flow(max_batch=rng.choice([2, 1000])).resume(run.stop()), late)
        run.finish()
    trial.check(run.archive)
    run.archive.check_integrity()


@pytest.mark.parametrize("seed", SEEDS)
def test_forking_anywhere(seed):
    trial = Trial(seed)
    trial.plan = replace(trial.plan, on_error="record")
    original = trial.started().finish()
    upto = trial.rng.randint(0, trial.plan.event_count)
    singles = [(source, [row]) for source, rows in trial.plan.sends for row in rows]
    replayed_sends = max(0, upto - (trial.plan.event_count - len(singles)))
    if singles and replayed_sends == len(singles):  # Or the fork would pass the inboxes' recorded ends.
        upto, replayed_sends = upto - 1, replayed_sends - 1
    trial.delivered.clear()
    fork = send(trial.flow().fork(original, upto=upto, deliver=True), singles[replayed_sends:])
    trial.check(fork.finish())


@cache
def seeds_that_stop():
    plans = {seed: random_plan(seed) for seed in range(len(SEEDS) * 2)}
    return [seed for seed, plan in plans.items() if interpret(plan, list(plan.nodes)).failure]


@pytest.mark.parametrize("seed", seeds_that_stop())
def test_resuming_after_a_failure(seed):
    trial = Trial(seed)
    failed = to_the_end(trial.started())
    trial.check(failed)
    if trial.rng.random() < 0.5:
        trial.plan = trial.plan.fixed()
        run = trial.flow().resume(failed)
    else:
        run = trial.flow().resume(failed, on_error="record")
        trial.plan = replace(trial.plan, on_error="record")
    trial.check(to_the_end(run))


def test_the_seeds_reach_every_kind_of_stage_edge_and_drop():
    plans = [random_plan(seed) for seed in SEEDS]
    nodes = [node for plan in plans for node in plan.nodes.values()]
    outcomes = [interpret(plan, list(plan.nodes)) for plan in plans]
    assert {node.style for node in nodes} >= {"inner", "left", "strict", "wait", "inbox", "lazy", "listed", "same"}
    assert len({(node.keyed, node.emit) for node in nodes if node.kind == "stateful"}) == 10
    assert {edge.kind for plan in plans for edge in plan.edges} == {"stream", "catalog", "feedback"}
    reasons = {drop[-1] for outcome in outcomes for drops in outcome.drops.values() for drop in drops}
    assert reasons == {"filtered", "unmatched", "unrouted", "duplicate"}
    assert any(outcome.failure for outcome in outcomes)
    assert any(outcome.errors for outcome in outcomes)
