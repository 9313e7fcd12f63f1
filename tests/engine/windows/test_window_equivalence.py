"""However a windowed flow is driven, it does what a model that takes one event at a time does."""

import random

import numpy as np
import pytest
from windowed import (
    CROWDER,
    POISON,
    SHAPES,
    Hit,
    case,
    emitted,
    flow_of,
    observed,
)

import notebookflow as nf
from notebookflow.engine.assembly import fold_for
from notebookflow.engine.batches import Inputs
from notebookflow.engine.windows import closing

pytestmark = pytest.mark.filterwarnings("ignore:.*far ahead of the events")


@pytest.mark.parametrize("on_error", ["stop", "record"])
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("shape", SHAPES)
def test_batched_stepped_live_replayed_and_resumed(tmp_path, shape, seed, on_error):
    hits, window, emit, expected = case(shape, seed, failing=on_error == "record")
    flow = flow_of(tmp_path, hits, window, emit, on_error=on_error)
    whole = flow.run()
    assert observed(whole) == expected
    run = flow.start()
    for _ in range(random.Random(seed).randrange(len(hits))):
        run.step()
    resumed = flow.resume(run.stop()).finish()
    assert observed(resumed) == expected
    assert flow.verify(resumed).matches
    lineage = ["_origin", "_parent"]
    assert resumed.frame("gather", envelope=True)[lineage].equals(whole.frame("gather", envelope=True)[lineage])
    if window.lateness is not None:
        run = flow_of(tmp_path / "live", nf.inbox(), window, emit, on_error=on_error, max_batch=7).start()
        run.send("hits", *hits)
        assert observed(run.finish()) == expected


@pytest.mark.parametrize("shape", ["sliding", "session"])
def test_stopping_anywhere_changes_nothing(tmp_path, shape):
    hits, window, emit, expected = case(shape, 1, failing=True, count=20)
    flow = flow_of(tmp_path, hits, window, emit, on_error="record")
    run = flow.start()
    for _ in hits:
        run.step()
        run = flow.resume(run.stop())
    assert expected[2]
    assert observed(run.finish()) == expected


@pytest.mark.parametrize("shape", SHAPES)
def test_a_failure_stops_at_its_origin_and_resumes(tmp_path, shape):
    hits, window, emit, expected = case(shape, 1, failing=True)
    flow = flow_of(tmp_path, hits, window, emit)
    with pytest.raises(nf.HandlerError, match="refused") as raised:
        flow.run()
    assert raised.value.event.value in (POISON, CROWDER)
    run = flow.resume(on_error="record")
    assert emitted(run.archive) == [row for row in expected[0] if row[0] < raised.value.origin]
    assert observed(run.finish()) == expected


@pytest.mark.parametrize("seed", [1, 4])
@pytest.mark.parametrize("shape", SHAPES)
def test_an_output_traces_to_the_inputs_of_its_window(tmp_path, shape, seed):
    hits, window, emit, (outputs, _, _) = case(shape, seed, failing=True, count=30)
    archive = flow_of(tmp_path, hits, window, emit, on_error="record").run()
    for seq, (_, key, start, end, values) in list(enumerate(outputs))[::3]:
        behind = archive.trace("gather", seq, to="hits")
        assert sorted(behind["value"]) == sorted(values)
        assert set(behind["key"]) == {key}
        assert behind["at"].between(start, end - 1).all()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", SHAPES)
def test_an_aggregate_has_the_same_windows(tmp_path, shape, seed):
    hits, window, _, (outputs, late, _) = case(shape, seed, failing=False)
    totals = nf.aggregate("totals", Hit, key="key", window=window, total=("value", "sum"), last=("value", "last"))
    flow = nf.Flow("totals", nf.source("hits", Hit, hits) >> totals, journals=tmp_path, on_error="record")
    run = flow.start()
    run.step(len(hits) // 2)
    archive = flow.resume(run.stop()).finish()
    rows = archive.frame("totals", envelope=True)[["_origin", "key", "window_start", "total", "last"]].to_numpy()
    assert [(origin, key, start.timestamp(), total, last) for origin, key, start, total, last in rows] == [
        (origin, key, start, sum(values), values[-1]) for origin, key, start, _, values in outputs
    ]
    assert archive.dropped()["seq"].tolist() == late


def slots(archive):
    return [slot for batch in archive.history().journal("gather").batches() for slot in batch["_slot"].to_pylist()]


@pytest.mark.parametrize("together", [1, 5])
def test_it_does_not_show_how_many_sessions_are_folded_together(tmp_path, monkeypatch, together):
    hits, window, emit, expected = case("session", 2, failing=True)
    flow = flow_of(tmp_path, hits, window, emit, on_error="record")
    whole = flow.run()
    monkeypatch.setattr(closing, "FOLDED_TOGETHER_EVENTS", together)
    archive = flow.run()
    assert observed(archive) == expected
    assert slots(archive) == slots(whole)


def test_a_session_that_stops_the_run_never_reaches_output(tmp_path):
    shown = []

    def output(key, total: int, window: nf.Window) -> Hit:
        shown.append(key)
        return Hit(key, 0, total)

    @nf.stateful(key="key", initial=0, output=output, window=nf.session("5s", "at", lateness="0s"))
    def shares(total: int, hit: Hit) -> int:
        return total + 6 // hit.value

    hits = [Hit("a", 0), Hit("a", 1), Hit("b", 10), Hit("b", 11, 0), Hit("c", 20), Hit("d", 30)]
    with pytest.raises(nf.HandlerError) as raised:
        nf.Flow("shares", nf.source("hits", Hit, hits) >> shares, journals=tmp_path).run()
    assert (raised.value.origin, raised.value.event, shown) == (4, hits[3], ["a"])


@pytest.mark.parametrize("emit", [nf.on_eof, nf.every(3)])
@pytest.mark.parametrize("is_aggregate", [False, True])
def test_inputs_that_are_taken_back_leave_no_trace(is_aggregate, emit):
    def add(state: Hit, hit: Hit) -> None:
        state.value += 6 // hit.value

    if is_aggregate:
        stage = nf.aggregate("add", Hit, key="key", emit=emit, total=("value", "sum"))
    else:
        stage = nf.stateful(key="key", initial=Hit("", 0), emit=emit)(add)
    topology = nf.Flow("sums", nf.source("hits", Hit, []) >> stage).topology

    def inputs(first, *hits):
        seqs = range(first, first + len(hits))
        return Inputs([topology.codecs["hits"].encode(list(hits))], np.array([seqs, [0] * len(hits), seqs]))

    fold = fold_for(topology, "add")
    fold.keep_going = True
    fold.advance(inputs(0, Hit("a", 0), Hit("b", 0)))
    before = repr(fold.save())
    _, take_back = fold.provisionally(inputs(2, Hit("b", 0), Hit("c", 0), Hit("a", 0, 0), Hit("b", 0), Hit("c", 0)))
    assert repr(fold.save()) != before
    take_back()
    assert repr(fold.save()) == before
