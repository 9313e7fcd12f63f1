"""However a windowed flow is driven, it does what a model that takes one event at a time does."""

import random

import pytest
from windowed import CROWDER, DAY, POISON, Hit, emitted, flow_of, seconds, session_model, sliding_model

import notebookflow as nf

pytestmark = pytest.mark.filterwarnings("ignore:.*far ahead of the events")
SHAPES = {"tumbling": (5, 5), "sliding": (6, 2), "uneven": (7, 3), "session": (4, 4)}


def case(shape, seed, failing, count=60):
    """Inputs, a window, a trigger and the model's answer."""
    rng, now, hits = random.Random(f"{shape}{seed}"), -20, []
    for _ in range(count):
        now += rng.choices([0, 1, 2, 9, 3 * DAY], [20, 20, 10, 3, 1])[0]
        at = now + rng.choices([0, -2, -11, 400 * DAY], [25, 10, 5, 1])[0]
        hits.append(Hit(rng.choice("abc"), at, rng.choice([1, 2, 3, 4, *[POISON, CROWDER, CROWDER] * failing])))
    (size, step), lateness = SHAPES[shape], [0, 3, None][seed % 3]
    options = {"time": "at" if seed % 4 else lambda hit: hit.at, "lateness": seconds(lateness)}
    if shape == "session":
        return hits, nf.session(seconds(size), **options), nf.on_eof, session_model(hits, size, lateness)
    window, always = nf.sliding(seconds(size), seconds(step), **options), seed % 5 == 4
    return hits, window, nf.always if always else nf.on_eof, sliding_model(hits, size, step, lateness, always)


def observed(archive):
    return emitted(archive), archive.dropped()["seq"].tolist(), sorted(archive.errors()["seq"])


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
