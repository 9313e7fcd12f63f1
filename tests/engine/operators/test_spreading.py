"""A transform on an executor leaves what it would have left without one."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest
from pandas.testing import assert_frame_equal
from pydantic import BaseModel

import notebookflow as nf
from notebookflow.engine.recovery.fingerprints import fingerprint

COUNT = 60


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture
def threads():
    with ThreadPoolExecutor(3) as pool:
        yield pool


@pytest.fixture(params=["threads", "dask_client"])
def executor(request):
    return request.getfixturevalue(request.param)


# Workers cannot import this module, so these travel by value, as a notebook's classes do.
@pytest.fixture(scope="module", autouse=True)
def _by_value():
    import cloudpickle

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    yield
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


class Number(BaseModel):
    n: int


@dataclass
class Digits:
    digits: list[int]


class Unlucky(Exception):
    def __init__(self, n, why):
        super().__init__(f"{n} is {why}")
        self.n = n


@nf.transform
def thinned(number: Number) -> Number | None:
    return number if number.n % 5 else None


@nf.transform
def split(number: Number) -> list[Number | Digits]:
    if number.n in (37, 52):
        raise Unlucky(number.n, "unlucky")
    if number.n == 43:
        return [Digits(["not a digit"])]
    return [number, Digits([int(digit) for digit in str(number.n)])][: number.n % 3]


@nf.transform
def summed(event: Digits) -> Number:
    return Number(n=sum(event.digits))


def flow_of(folder, *stages, executor=None, **options):
    path = nf.source("numbers", Number, [{"n": n} for n in range(COUNT)])
    for stage in stages:
        path = path >> replace(stage, executor=executor)
    return nf.Flow("spread", path, journals=folder, **options)


def assert_identical(found, expected):
    for stage in ("thinned", "split", "summed"):
        frames = [each.frame(stage, envelope=True).drop(columns="_time", errors="ignore") for each in (found, expected)]
        assert len(frames[0])
        assert_frame_equal(*frames)
    assert_frame_equal(found.errors(), expected.errors())
    drops = [sorted(map(repr, each.dropped().itertuples(index=False))) for each in (found, expected)]
    assert drops[0] == drops[1]


def test_filters_flat_maps_routes_and_recorded_failures_match_a_local_run(executor, tmp_path):
    local, spread = (
        flow_of(tmp_path, thinned, split, summed, executor=each, on_error="record").run() for each in (None, executor)
    )
    assert list(spread.errors()["error"]) == ["Unlucky", "Unstorable", "Unlucky"]
    assert_identical(spread, local)


def test_a_failure_stops_at_the_same_event_with_the_users_traceback(executor, tmp_path):
    errors, archives = [], []
    for name, each in (("local", None), ("spread", executor)):
        run = flow_of(tmp_path / name, thinned, split, summed, executor=each).start()
        with pytest.raises(nf.HandlerError) as caught:
            run.finish()
        errors.append(caught.value)
        archives.append(run.archive)
    local, spread = errors
    assert (str(spread), spread.event, spread.traceback) == (str(local), Number(n=37), local.traceback)
    assert 'raise Unlucky(number.n, "unlucky")' in spread.traceback
    assert (type(spread.__cause__), spread.__cause__.n) == (Unlucky, 37)
    assert_identical(*archives)


def test_both_dask_workers_take_batches(dask_client, tmp_path):
    deadline = time.time() + 30

    @nf.transform
    def where(number: Number) -> Number:
        if number.n:  # The first tick has one event. From then on, a worker goes on only once the other has begun.
            (tmp_path / f"{os.getpid()}.pid").touch()
            while len(list(tmp_path.glob("*.pid"))) < 2 and time.time() < deadline:
                time.sleep(0.01)
        return Number(n=os.getpid())

    archive = flow_of(tmp_path, where, executor=dask_client).run()
    assert set(archive.frame("where")["n"]) == set(dask_client.run(os.getpid).values())


@pytest.mark.parametrize("name", ["touch", "nf.now"])
def test_an_effect_is_refused_even_if_the_handler_hides_it(executor, name, tmp_path):
    @nf.effect
    def touch() -> None:
        (tmp_path / "called").touch()

    @nf.transform
    def sly(number: Number) -> Number:
        try:
            touch() if name == "touch" else nf.now()
        except BaseException:
            return number

    with pytest.raises(nf.WiringError, match=f"'sly' called the effect '{name}' on a worker"):
        flow_of(tmp_path, sly, executor=executor, on_error="record").run()
    assert not (tmp_path / "called").exists()


def test_what_cannot_work_is_refused(threads, processes, tmp_path):
    with pytest.raises(nf.WiringError, match="executor= takes"):
        nf.transform(executor=4)(thinned)
    with pytest.raises(nf.WiringError, match="takes no middleware"):
        nf.transform(executor=threads, middleware=nf.retry())(thinned)
    with pytest.raises(nf.WiringError, match="takes no middleware"):
        flow_of(tmp_path, thinned, executor=threads, middleware=nf.retry()).run()
    assert not list(tmp_path.rglob("run_manifest.json"))
    lock = threading.Lock()

    @nf.transform
    def locked(number: Number) -> Number:
        with lock:
            return number

    with pytest.raises(nf.WiringError, match=r"'locked' cannot be sent.*lock"):
        flow_of(tmp_path, locked, executor=processes).run()
    assert len(flow_of(tmp_path, locked, executor=threads).run().frame("locked")) == COUNT


def test_a_broken_executor_is_no_failure_of_an_event(threads, tmp_path):
    threads.shutdown()
    with pytest.raises(nf.FlowError, match="The executor of 'thinned' failed"):
        flow_of(tmp_path, thinned, executor=threads, on_error="record").run()
    assert len(flow_of(tmp_path, thinned).resume().finish().frame("thinned")) == COUNT * 4 // 5


class Stuck(ThreadPoolExecutor):
    """It does the first batch, and never starts another."""

    def __init__(self, interrupts):
        super().__init__(2)
        self.interrupts, self.futures, self.is_full = interrupts, [], threading.Event()

    def submit(self, *call):
        if self.interrupts and len(self.futures) == 2:
            raise KeyboardInterrupt
        self.futures.append(Future() if self.futures else super().submit(*call))
        if len(self.futures) == 3:
            self.is_full.set()
        return self.futures[-1]


@pytest.mark.parametrize("interrupts", [False, True])
def test_a_stop_cancels_what_is_queued_and_can_be_resumed(interrupts, threads, tmp_path):
    with Stuck(interrupts) as stuck:
        run = flow_of(tmp_path, thinned, executor=stuck).start()
        if interrupts:
            with pytest.raises(KeyboardInterrupt):
                run.finish()
        else:
            run.play()
            assert stuck.is_full.wait(30)
            run.stop()
    assert run.status == "cancelled"
    assert {future.cancelled() for future in stuck.futures[1:]} == {True}
    resumed = flow_of(tmp_path, thinned, executor=threads).resume().finish()
    assert list(resumed.frame("thinned")["n"]) == [n for n in range(COUNT) if n % 5]


def test_a_fingerprint_ignores_the_executor(threads):
    assert fingerprint(replace(thinned, executor=threads)).digest == fingerprint(thinned).digest


CELL = """
import functools, multiprocessing, concurrent.futures, pydantic, notebookflow as nf
class Number(pydantic.BaseModel):
    n: int
@functools.cache
def twelve():
    return 12
pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
@nf.transform(executor=pool)
def share(number: Number) -> Number:
    return Number(n=twelve() // number.n)
archive = nf.Flow("cell", nf.source("numbers", Number, [{"n": 4}, {"n": 0}]) >> share, on_error="record").run()
print(list(archive.frame("share").n), archive.errors().traceback[0])
pool.shutdown()
"""


def test_a_cells_handler_and_classes_reach_another_process_with_their_source(tmp_path):
    command = [sys.executable, "-m", "IPython", f"--ipython-dir={tmp_path}", "-c", CELL]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert "[3] Traceback" in done.stdout, done.stdout + done.stderr
    assert "return Number(n=twelve() // number.n)" in done.stdout
