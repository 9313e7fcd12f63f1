import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import pytest
from clocks import Clock
from serving import cents, entry, flow_of, served

import notebookflow as nf
from notebookflow.engine.waiting import Waits
from notebookflow.graph.resilience import Policy


@dataclass
class N:
    n: int


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(Policy, "clock", clock)
    monkeypatch.setattr(Waits, "wait", lambda self, seconds: clock.wait(seconds))
    return clock


def numbers(count=5, **options):
    return nf.source("numbers", N, [N(n) for n in range(count)], **options)


def column(archive, stage):
    return archive.frame(stage)["n"].tolist()


def every_other_call():
    calls = Counter()

    def fail():
        calls["all"] += 1
        if calls["all"] % 2:
            raise OSError("down")

    return fail


def test_a_retried_fold_applies_once_to_an_unchanged_event(tmp_path, clock):
    fail = every_other_call()

    @nf.stateful(initial=N(0), emit=nf.always, middleware=nf.retry())
    def total(state: N, event: N) -> None:
        state.n += event.n
        event.n += 100
        fail()

    flow = nf.Flow("f", numbers() >> total, journals=tmp_path)
    archive = flow.run()
    assert column(archive, "total") == [0, 1, 3, 6, 10]
    assert flow.verify(archive).matches
    assert len(clock.waits) == 5


def test_a_generator_is_retried_whole_by_the_flows_middleware(tmp_path, clock):
    fail = every_other_call()

    @nf.transform
    def twice(event: N) -> Iterator[N]:
        yield event
        fail()
        yield N(-event.n)

    archive = nf.Flow("f", numbers(3) >> twice, journals=tmp_path, middleware=nf.retry()).run()
    assert column(archive, "twice") == [0, 0, 1, -1, 2, -2]


def test_the_users_frames_lead_the_traceback(tmp_path, clock):
    @nf.transform(middleware=nf.retry())
    def broken(event: N) -> N:
        raise OSError("down")

    with pytest.raises(nf.HandlerError) as raised:
        nf.Flow("f", numbers() >> broken, journals=tmp_path).run()
    assert "in broken" in raised.value.traceback.splitlines()[1]


def same(event: N) -> N:
    return event


def same_frame(frame: nf.Frame[N]) -> nf.Frame[N]:
    return frame


def paired(event: N, reference: N) -> N:
    return event


CATALOG = nf.source("catalog", N, [N(n) for n in range(5)])
PATHS = {
    "source": lambda m, _: numbers(middleware=m),
    "transform": lambda m, _: numbers() >> nf.transform(same, middleware=m),
    "vectorized": lambda m, _: numbers() >> nf.vectorized(same_frame, middleware=m),
    "join": lambda m, _: numbers() >> nf.join(catalog=CATALOG, on="n", middleware=m)(paired),
    "sink": lambda m, _: numbers() >> nf.sink(lambda event: None, name="s", middleware=m),
    "console": lambda m, _: numbers() >> nf.console("s", N, middleware=m),
    "file": lambda m, folder: numbers() >> nf.to_csv("s", N, folder / "n.csv", middleware=m),
    "aggregate": lambda m, _: numbers() >> nf.aggregate("s", N, total=("n", "sum"), middleware=m),
    "merge": lambda m, _: numbers() >> nf.merge("s", N, catalog=CATALOG, on="n", middleware=m),
    "latest": lambda m, _: numbers() >> nf.latest("s", N, key="n", middleware=m),
    "top_n": lambda m, _: numbers() >> nf.top_n("s", N, 2, by="n", middleware=m),
}


@pytest.mark.parametrize("kind", PATHS)
def test_a_rate_limit_counts_events_and_a_replay_skips_it(kind, tmp_path, clock):
    limit = nf.rate_limit(2)
    flow = nf.Flow("f", PATHS[kind](limit, tmp_path), journals=tmp_path)
    assert flow.verify(flow.run()).matches
    assert (clock.now, limit.state()["passed"]) == (2, 5)


def test_an_open_breaker_holds_the_input_back(tmp_path, clock):
    @nf.transform(middleware=nf.circuit_breaker(failures=2, cooldown="30s"), on_error="record")
    def call(event: N) -> N:
        if clock.now < 30:
            raise OSError("down")
        return event

    assert column(nf.Flow("f", numbers(50) >> call, journals=tmp_path).run(), "call") == list(range(2, 50))


def test_a_failed_feed_is_read_again_without_gaps_or_repeats(tmp_path, clock):
    breaks = [5, 2, 9]

    def feed():
        for n in range(12):
            if breaks and n == breaks[0]:
                raise OSError(breaks.pop(0))
            yield N(n)

    source = nf.source("numbers", N, feed, middleware=nf.retry())
    assert column(nf.Flow("f", source, journals=tmp_path).run(), "numbers") == list(range(12))
    assert not breaks


def test_a_destination_is_retried_from_the_row_that_failed(tmp_path, clock):
    rows, fail = [], every_other_call()

    class Flaky(nf.Destination, nf.Outlet):
        def open(self, context):
            return self

        def write(self, events, first):
            for seq, event in enumerate(events.decode(), first):
                try:
                    if event.n == 3:
                        fail()
                    rows.append(10 // (event.n - 4))
                except Exception as error:
                    raise nf.RowFailed(seq, error) from None

    sink = nf.to_destination("s", N, Flaky(), middleware=nf.retry(on=OSError), on_error="record")
    archive = nf.Flow("f", numbers(6) >> sink, journals=tmp_path).run()
    assert (rows, archive.errors()["seq"].tolist()) == ([-3, -4, -5, -10, 10], [4])


@pytest.mark.parametrize("kind", ["source", "transform", "sink", "file", "latest"])
def test_a_pause_and_a_stop_do_not_sit_out_a_wait(kind, tmp_path):
    waiting = threading.Event()

    def stall(call, proceed):
        if not waiting.is_set():
            waiting.set()
            call.wait(3600)
        return proceed()

    flow = nf.Flow("f", PATHS[kind](stall, tmp_path), journals=tmp_path)
    run = flow.start().play()
    assert waiting.wait(10)
    run.pause()
    assert run.status == "paused"
    assert run.stop().status == "cancelled"
    archive = flow.resume().finish()
    assert column(archive, list(flow.stages)[-1]) == list(range(5))


def test_a_route_answers_429_and_counts_each_event(tmp_path, clock):
    run = flow_of(tmp_path).start()
    with served(run, {"/tx": nf.route("tx", middleware=nf.rate_limit(3, per="10s"))}) as client:

        def post(count):
            return client.post("/tx/batch", json={"events": [entry(1)] * count})

        assert post(2).status_code == 200
        clock.wait(4)
        refused = post(2)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "6")
        assert [post(4).status_code, post(1).status_code] == [413, 200]
        assert 'middleware="rate_limit",name="passed",place="/tx"} 3.0' in client.get("/metrics").text
        assert "rate_limit" in nf.dashboard(run).counts.value
        run.wait_idle()
        assert cents(run) == [1, 1, 1]


def test_failed_inputs_are_sent_again_once(tmp_path):
    down = {1, 2}

    @nf.transform(on_error="record")
    def call(event: N) -> N:
        if event.n in down:
            raise OSError("down")
        return event

    with nf.Flow("f", nf.source("in", N, nf.inbox()) >> nf.transform(same) >> call, journals=tmp_path).start() as run:
        assert run.resend() == 0
        run.send("in", *map(N, range(4)))
        run.wait_idle()
        down.clear()
        assert [run.resend(run.archive.errors()[:1]), run.resend(), run.resend()] == [1, 1, 0]
        run.wait_idle()
        assert column(run.archive, "call") == [0, 3, 1, 2]
        assert run.archive.frame("in", envelope=True)["_metadata"][5] == {"repeats": 2, "failed_at": "call"}


@pytest.mark.parametrize("as_decorator", [False, True])
def test_a_retried_handler_reuses_the_effects_that_succeeded(as_decorator, tmp_path, clock):
    charged, fail = [], every_other_call()

    @nf.effect
    def charge(n: int) -> int:
        charged.append(n)
        return n

    @nf.effect(middleware=nf.rate_limit(100))
    def ship(n: int) -> int:
        fail()
        return n

    def pay(event: N) -> N:
        return N(charge(event.n) + ship(event.n))

    stage = nf.transform(nf.retry()(pay)) if as_decorator else nf.transform(pay, middleware=nf.retry())
    flow = nf.Flow("f", numbers(3) >> stage, journals=tmp_path)
    run = flow.start()
    assert column(run.finish(), "pay") == [0, 2, 4]
    assert flow.verify().matches
    assert (charged, len(clock.waits)) == ([0, 1, 2], 3)
    assert ("ship", "rate_limit", {"passed": 6, "waits": 0, "refused": 0}) in run.middleware()


def test_a_stages_breaker_recovers_among_concurrent_effects(tmp_path):
    failing = set(range(20, 30))

    @nf.effect(concurrency=8)
    def charge(n: int) -> int:
        if n in failing:
            failing.remove(n)
            raise OSError("down")
        return n

    @nf.transform(middleware=[nf.retry(backoff="0s"), nf.circuit_breaker(failures=1, cooldown="1ms")])
    def pay(event: N) -> N:
        return N(charge(event.n))

    assert column(nf.Flow("f", numbers(40) >> pay, journals=tmp_path).run(), "pay") == list(range(40))


def test_a_stop_ends_the_wait_of_an_effect(tmp_path):
    called = threading.Event()

    @nf.effect(concurrency=4, middleware=nf.retry(backoff="1h", max_wait="1h"))
    def charge(n: int) -> int:
        if n == 3 and not called.is_set():
            called.set()
            raise OSError("down")
        return n

    @nf.transform
    def pay(event: N) -> N:
        return N(charge(event.n))

    flow = nf.Flow("f", numbers() >> pay, journals=tmp_path)
    run = flow.start().play()
    assert called.wait(10)
    assert run.stop().status == "cancelled"
    assert column(flow.resume().finish(), "pay") == list(range(5))
