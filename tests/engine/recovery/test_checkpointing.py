"""A resume from a checkpoint, at any origin, equals an unbroken run, and folds only what came after it."""

import datetime as dt
import json
import logging
from collections import Counter, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np
import pytest
from trials import SEEDS, Trial
from windowed import SHAPES, Hit, case, flow_of, observed

import notebookflow as nf
from notebookflow.archive.storage import checkpoints, disk
from notebookflow.engine.inputs.script import Script
from notebookflow.engine.recovery import checkpointing
from notebookflow.engine.recovery.checkpointing import keepers, restored

pytestmark = pytest.mark.filterwarnings("ignore::notebookflow.FlowWarning")


def save(run):
    with run.runner.turn():
        run.runner.prepare()
        run.runner.checkpointer.take(run.runner.emitted)


def loaded(run):
    """The stages that a resume of this run would take from a checkpoint."""
    history = run.archive.history()
    return set(restored(run.runner.topology, history, history.origins)[1])


def saved_at(archive):
    return [each["origins"] for each in archive.manifest.get("checkpoints", [])]


@pytest.fixture
def refolds(monkeypatch):
    """The first and last origin of each refold."""
    stretches = []

    def script(topology, history, start, stop):
        stretches.append((start, stop))
        return Script(topology, history, start, stop)

    monkeypatch.setattr("notebookflow.engine.recovery.refolding.Script", script)
    return stretches


@pytest.mark.parametrize("seed", SEEDS)
def test_random_flows(seed):
    trial = Trial(seed)
    run = trial.started()
    with suppress(nf.HandlerError):
        for _ in range(3):
            run.step(trial.rng.randint(1, 1 + trial.plan.event_count // 4))
            if run.status == "completed":
                break
            save(run)
            assert loaded(run) == set(keepers(run.runner.topology))
            if after := trial.rng.randint(0, 5):
                run.step(after)
            if run.status == "completed":
                break
            run = trial.flow(max_batch=trial.rng.choice([2, 1000])).resume(run.stop())
        run.finish()
    trial.check(run.archive)
    run.archive.check_integrity()


@pytest.mark.parametrize("seed", [1, 4])
@pytest.mark.parametrize("shape", SHAPES)
def test_windows_from_every_origin(tmp_path, shape, seed):
    hits, window, emit, expected = case(shape, seed, failing=True, count=16)
    flow = flow_of(tmp_path, hits, window, emit, on_error="record")
    run = flow.start()
    for _ in hits:
        run.step()
        save(run)
        assert loaded(run) == {"gather"}
        run = flow.resume(run.stop())
    assert observed(run.finish()) == expected


@dataclass
class Sale:
    shop: str
    at: dt.datetime
    weight: float
    price: Decimal
    units: int


@dataclass
class Shop:
    shop: str
    town: str


@pytest.mark.parametrize("stop", [1, 5, 9, 14])
def test_the_shortcuts(tmp_path, stop):
    start, weights = dt.datetime(2024, 5, 1, tzinfo=dt.UTC), [0.1, float("nan"), 0.7]
    rows = [
        Sale("abc"[n % 3], start + dt.timedelta(seconds=n), weights[n % 5 % 3], Decimal("1.10") * n, 2**62 + n)
        for n in range(14)
    ]
    sales, shops = nf.source("sales", Sale, nf.inbox()), nf.source("shops", Shop, nf.inbox())
    columns = {"total": ("units", "sum"), "mean": ("price", "mean"), "w": ("weight", "sum"), "last": ("at", "max")}
    stages = [
        nf.aggregate("totals", Sale, key="shop", emit=nf.every(4), **columns),
        nf.aggregate("by_weight", Sale, key="weight", emit=nf.always, n=("units", "count")),
        nf.aggregate("recent", Sale, window=nf.sliding("4s", "2s", time="at", lateness="1s"), **columns),
        nf.merge("placed", Sale, catalog=shops, on="shop", how="wait"),
        nf.latest("latest", Sale, key="shop", emit=nf.every(3)),
        nf.top_n("best", Sale, 2, by="price", key="shop", agg="sum", emit=nf.every(2)),
    ]
    flow = nf.Flow("shops", sales >> stages, journals=tmp_path)

    def started():
        run = flow.start()
        run.send("sales", *rows[:7])
        run.send("shops", Shop("a", "Oslo"))
        run.send("sales", *rows[7:])
        run.send("shops", Shop("b", "Bergen"))
        return run

    run = started()
    run.step(stop)
    save(run)
    assert loaded(run) == {stage.name for stage in stages}
    run.step()
    assert flow.resume(run.stop()).finish().diff(started().finish()).matches


def test_a_held_event_that_fails_after_the_checkpoint(tmp_path):
    shops = nf.source("shops", Shop, nf.inbox())

    @nf.join(catalog=shops, key="key", catalog_key="shop", how="wait")
    def placed(hit: Hit, shop: Shop) -> Hit:
        return Hit(shop.town, 6 // hit.value)

    flow = nf.Flow("held", nf.source("hits", Hit, nf.inbox()) >> placed, journals=tmp_path, on_error="record")
    run = flow.start()
    run.send("hits", Hit("a", 0, 0), Hit("a", 0, 2))
    run.send("shops", Shop("a", "Oslo"))
    run.step(2)
    save(run)
    run.step()
    archive = flow.resume(run.stop()).finish()
    assert (archive.frame("placed")["at"].tolist(), len(archive.errors())) == ([3], 1)


def summing(folder, factor=1, **options):
    @nf.stateful(key="key", initial=Hit("", 0, 0), emit=nf.always)
    def total(state: Hit, hit: Hit) -> None:
        state.value += hit.value * factor

    return nf.Flow("sums", nf.source("hits", Hit, nf.inbox(capacity=10**6)) >> total, journals=folder, **options)


def fed(flow, saves=(4,), count=6):
    run = flow.start()
    run.send("hits", *(Hit("a", n) for n in range(count)))
    for done in range(1, count + 1):
        run.step()
        if done in saves:
            save(run)
    return run


def test_only_what_follows_is_refolded_and_two_are_kept(tmp_path, refolds):
    flow = summing(tmp_path)
    archive = fed(flow, saves=(1, 2, 4)).stop()
    assert [flow.state(archive, "total", upto=upto)["a"].value for upto in (1, 3, 4)] == [1, 3, 4]
    run = flow.resume(archive)
    assert run.state("total")["a"].value == 6
    assert refolds == [(0, 1), (2, 3), (4, 4), (4, 6)]
    assert saved_at(run.stop()) == [2, 4]
    assert len(list(run.archive.path.glob("*.checkpoint"))) == 2 == len(list(archive.path.glob("*.checkpoint")))


def test_changed_code_is_still_refused(tmp_path):
    archive = fed(summing(tmp_path), saves=(6,)).stop()
    with pytest.raises(nf.ResumeError, match="no longer emits"):
        summing(tmp_path, factor=2).resume(archive).step()


def test_a_changed_upgrade_function_sets_it_aside(tmp_path):
    archive = fed(summing(tmp_path, upgrade={Hit: lambda row: row})).stop()
    for upgrade, stages in [(lambda row: row, {"total"}), (lambda row: row | {"value": 2}, set())]:
        run = summing(tmp_path, upgrade={Hit: upgrade}).resume(archive)
        assert loaded(run) == stages
        archive = run.stop()


def test_a_fork_takes_its_own_and_a_replay_none(tmp_path, refolds):
    flow = summing(tmp_path)
    archive = fed(flow).stop()
    fork, replay = flow.fork(archive), flow.replay(archive)
    for run in (fork, replay):
        run.step(2)
        save(run)
        run.step()
    assert saved_at(replay.stop()) == []
    assert flow.resume(fork.stop()).finish().frame("total")["value"].tolist() == [1, 2, 3, 4, 5, 6]
    assert refolds[-1] == (2, 3)


def test_code_that_changes_during_the_run_is_not_saved(tmp_path):
    run = fed(flow := summing(tmp_path), saves=())
    flow_stage = run.runner.topology.stages["total"]
    flow_stage.handler.function.__closure__[0].cell_contents = 2
    save(run)
    archive = run.stop()
    assert saved_at(archive) == []
    with pytest.raises(nf.ResumeError, match="no longer emits"):
        flow.resume(archive).step()


@pytest.mark.parametrize("harm", ["edited", "cut", "missing"])
def test_a_damaged_one_is_reported_and_passed_over(tmp_path, harm, refolds):
    flow = summing(tmp_path)
    archive = fed(flow).stop()
    (path,) = archive.path.glob("*.checkpoint")
    data = path.read_bytes()
    path.unlink()
    if harm != "missing":
        path.write_bytes(data.replace(b'["values",[4]]', b'["values",[5]]') if harm == "edited" else data[:-9])
    with pytest.raises(nf.ArchiveError, match=path.name):
        archive.check_integrity()
    assert flow.state(archive, "total")["a"].value == 6
    run = flow.resume(archive)
    assert run.state("total")["a"].value == 6
    assert refolds == [(0, 6), (0, 6)]
    run.stop().check_integrity()


def test_it_is_written_after_a_sync_and_a_full_disk_costs_only_the_checkpoint(tmp_path, monkeypatch):
    run, calls, replace = fed(summing(tmp_path), saves=()), [], disk.replace
    sync = run.runner.writer.sync
    monkeypatch.setattr(run.runner.writer, "sync", lambda: (sync(), calls.append("synced")))

    def refuse(path, data):
        if path.suffix == ".checkpoint":
            calls.append("written")
            raise OSError(28, "No space left on device")
        replace(path, data)

    monkeypatch.setattr(disk, "replace", refuse)
    save(run)
    assert calls == ["synced", "written"]
    assert run.finish().status == "completed"
    run.archive.check_integrity()


@dataclass
class Box:
    held: Any = None
    count: int = 0
    spare: list = field(default_factory=list)


@dataclass
class Stranger:
    value: int = 0


def cyclic():
    items = []
    items.append(items)
    return items


def with_attribute():
    box = Box()
    box.more = 1
    return box


def colliding():
    numbers = set()
    for number in (8, 0):
        numbers.add(number)
    return numbers


def exact():
    moment = dt.datetime(2024, 5, 1, tzinfo=dt.UTC)
    return [Counter(a=1), deque([1], 3), {(1, "a"): 2**80}, {1, 2}, Decimal("1.10"), moment, "\ud800\n", Box(b"\xff")]


def boxed(folder, make):
    @nf.stateful(initial=Box(), output=lambda box: Hit("a", box.count), emit=nf.always)
    def awkward(box: Box, hit: Hit) -> None:
        box.held, box.count = make(), box.count + 1

    hits = nf.source("hits", Hit, nf.inbox())
    return nf.Flow("boxes", hits >> nf.latest("before", Hit, emit=nf.always) >> awkward >> sums(), journals=folder)


def sums():
    return nf.aggregate("after", Hit, emit=nf.always, total=("at", "sum"))


@pytest.mark.parametrize(
    "make",
    [
        cyclic,
        with_attribute,
        colliding,
        lambda: [[]] * 2,
        lambda: Stranger(),
        lambda: defaultdict(list),
        lambda: np.int64(1),
        lambda: {float("nan"): 1},
    ],
)
def test_a_state_that_cannot_be_stored_is_refolded(tmp_path, make, refolds, caplog):
    caplog.set_level(logging.INFO, "notebookflow")
    run = fed(flow := boxed(tmp_path, make))
    assert loaded(run) == {"before", "after"}
    assert "'awkward' is left out of a checkpoint: its state" in caplog.text
    run = flow.resume(run.stop())
    run.send("hits", Hit("a", 0))
    assert run.finish().frame("after")["total"].tolist() == [1, 3, 6, 10, 15, 21, 28]
    assert refolds == [(0, 4), (4, 6)]


def test_values_come_back_exactly(tmp_path, refolds):
    archive = fed(flow := boxed(tmp_path, exact), saves=(6,)).stop()
    assert repr(flow.state(archive, "awkward").held) == repr(exact())
    assert refolds == [(6, 6)]


def test_a_file_can_name_no_class_of_its_own(tmp_path):
    run = fed(summing(tmp_path))
    checkpoint = next(checkpoints.sound(run.archive.path, run.archive.manifest, 6))
    forged = checkpoint._replace(states={"total": json.dumps({"$": "Popen", "v": ["true"]})})
    run.runner.writer.note(checkpoints=[checkpoints.write(run.archive.path, forged)])
    assert loaded(run) == set()
    run.stop()


def test_they_are_taken_when_the_work_outweighs_the_cost(tmp_path, monkeypatch):
    def after(work, end, count=6):
        run = fed(summing(tmp_path), saves=(), count=count)
        run.send("hits", Hit("a", 0))
        run.runner.checkpointer.work = work
        return saved_at(end(run))

    def step(run):
        run.step()
        run.runner.checkpointer.work = 0
        return run.stop()

    monkeypatch.setattr(checkpointing, "FIRST_COST_SECONDS", 100)
    monkeypatch.setattr(checkpointing, "SMALL_RUN_SECONDS", 10**6)
    monkeypatch.setattr(checkpointing, "SMALL_RUN_ORIGINS", 5)
    assert after(6000, step) == [7]
    assert after(4000, step) == []
    assert after(4000, nf.Run.stop) == [6]
    assert after(300, nf.Run.stop) == []
    assert after(4000, nf.Run.finish) == []
    assert after(6000, step, count=2) == []
    with monkeypatch.context() as patch:
        patch.setattr(checkpointing, "FIRST_WORK_SECONDS_MIN", 7000)
        assert (after(6000, step), after(6000, nf.Run.stop)) == ([], [6])
    monkeypatch.setattr(checkpointing, "PART_SECONDS", 100)
    assert after(6000, step) == []
