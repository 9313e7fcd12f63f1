import asyncio
import datetime as dt
import os
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import pytest
from children import python
from pydantic import SecretStr

import notebookflow as nf
from notebookflow.archive.storage import disk, effects


@dataclass
class N:
    n: int


@dataclass
class Text:
    text: str


class Declined(Exception):
    def __init__(self, code, *, reason):
        super().__init__(f"declined: {reason}")
        self.code = code


def numbers(values):
    return nf.source("numbers", N, [N(n) for n in values])


def calling(function, values, folder, **options):
    @nf.transform
    def called(event: N) -> N:
        return N(function(event.n))

    return nf.Flow("effects", numbers(values) >> called, journals=folder, **options)


def counted(**options):
    made = []

    @nf.effect(**options)
    def double(n: int) -> int:
        made.append(n)
        return 2 * n

    return double, made


def outputs(archive):
    return archive.frame("called").n.tolist()


def test_a_replay_reuses_every_call_and_is_whole_on_its_own(tmp_path):
    double, made = counted()
    flow = calling(lambda n: double(n) + double(n=n), [1, 1, 2], tmp_path)
    archive = flow.run()
    replay = flow.replay(archive).finish()
    assert flow.verify(replay).matches
    assert (outputs(replay), made) == ([4, 4, 8], [1, 1, 1, 1, 2, 2])
    assert archive.effects().key.nunique() == 6
    assert (archive.effects().reused.any(), replay.effects().reused.all()) == (False, True)
    assert double(4) == 8


def test_only_changed_calls_are_paid_for(tmp_path):
    double, made = counted()
    archive = calling(double, range(4), tmp_path).run()
    changed = calling(lambda n: double({0: 3, 2: 20, 3: 0}.get(n, n)), range(4), tmp_path, on_error="record")
    with pytest.raises(nf.MissingEffect, match=r"'called' calls double.*origin 0"):
        changed.replay(archive).finish()
    assert changed.verify(archive).frame().field.tolist().count("(effect)") == 3
    assert outputs(changed.replay(archive, call_effects=True).finish()) == [6, 2, 40, 0]
    assert outputs(changed.fork(archive).finish()) == [6, 2, 40, 0]
    assert made[4:] == [20, 20]


@pytest.mark.parametrize("concurrency", [1, 4])
def test_max_calls_stops_resumably_whatever_catches_it(tmp_path, concurrency):
    double, made = counted(max_calls=6, concurrency=concurrency)

    def careless(n):
        try:
            return double(n)
        except Exception:
            return -1

    flow = calling(careless, range(10), tmp_path, on_error="record")
    with pytest.raises(nf.CallLimitReached, match="max_calls=6"):
        flow.run()
    assert len(made) == 6
    archive = flow.resume().finish()
    assert (outputs(archive), sorted(made)) == (list(range(0, 20, 2)), list(range(10)))
    archive.check_integrity()


@pytest.mark.parametrize("concurrency", [1, 4])
def test_resume_retries_what_stopped_the_run_with_the_same_key(tmp_path, concurrency):
    down, keys = {3, 4}, []

    @nf.effect(concurrency=concurrency)
    def charge(n: int) -> int:
        keys.append((n, nf.idempotency_key()))
        if n in down:
            raise ConnectionError("down")
        return n

    flow = calling(charge, range(8), tmp_path)
    with pytest.raises(nf.HandlerError, match="origin 3"):
        flow.run()
    down.clear()
    archive = flow.resume().finish()
    assert outputs(archive) == list(range(8))
    assert len(set(keys)) == 8
    assert sorted(n for n, _ in keys if n not in (3, 4)) == [0, 1, 2, 5, 6, 7]
    assert flow.verify(archive).matches


def test_an_exception_replays_as_its_class(tmp_path):
    @nf.effect
    def charge(n: int) -> int:
        raise Declined(n + 400, reason="no funds")

    def handled(n):
        try:
            return charge(n)
        except Declined as error:
            return error.code + len(str(error))

    flow = calling(handled, [2], tmp_path)
    assert outputs(flow.replay(flow.run()).finish()) == [420]


def test_a_stage_retry_repeats_only_the_call_that_raised(tmp_path):
    (double, made), keys = counted(), []

    @nf.effect
    def flaky(n: int) -> int:
        keys.append(nf.idempotency_key())
        if len(keys) < 3:
            raise ConnectionError
        return n

    flow = calling(lambda n: flaky(double(n)), [5], tmp_path, middleware=nf.retry(attempts=3, backoff="1ms"))
    assert flow.verify(flow.run()).matches
    assert (made, len(keys), len(set(keys))) == ([5], 3, 1)


def test_calls_overlap_while_handlers_do_not(tmp_path):
    together, inside = threading.Barrier(5), []

    @nf.effect(concurrency=5)
    def meet(n: int) -> int:
        if n:  # The first tick has one event.
            together.wait(10)
        return n

    def handler(n):
        result = meet(n)
        inside.append(n)
        os.sched_yield()
        assert inside == [n]
        inside.pop()
        return result

    assert outputs(calling(handler, range(41), tmp_path).run()) == list(range(41))


def test_async_effects_and_timeouts_under_a_running_loop(tmp_path):
    release = threading.Event()

    @nf.effect(timeout="200ms", concurrency=3)
    async def fetch(n: int) -> int:
        nf.note(key=nf.idempotency_key())
        await asyncio.sleep(60 * (n == 1))
        return n

    @nf.effect(timeout="200ms")
    def block(n: int) -> int:
        release.wait(60 * (n == 2))
        return n

    async def main():
        return calling(lambda n: block(fetch(n)), range(4), tmp_path, on_error="record").run()

    archive = asyncio.run(main())
    release.set()
    assert (outputs(archive), archive.errors().error.tolist()) == ([0, 3], ["TimeoutError"] * 2)
    assert archive.effects().details[0] == {"key": archive.effects().key[0]}


@pytest.mark.parametrize("stop_after", [0, 3, 7])
@pytest.mark.parametrize(
    "window",
    [
        None,
        nf.sliding("4s", "2s", time=lambda event: dt.datetime(2020, 1, 1, second=event.n), lateness="1s"),
        nf.session("1s", time=lambda event: dt.datetime(2020, 1, 1, second=event.n), lateness="1s"),
    ],
)
def test_chance_in_folds_is_the_same_however_it_is_batched(tmp_path, window, stop_after):
    @nf.transform
    def twice(event: N) -> Iterator[N]:
        yield from (event, event)

    def output(key, state, *window) -> Text:
        return Text(f"{state} {nf.now()}")

    @nf.stateful(initial="", key=lambda event: event.n % 2, output=output, window=window, on_error="record")
    def folded(state: str, event: N) -> str:
        state += f"{nf.uuid()} {nf.random()}"
        if event.n == 5:
            raise ValueError(state)
        return state

    flow = nf.Flow("chance", numbers(range(12)) >> twice >> folded, journals=tmp_path)
    with flow.start() as run:
        for _ in range(stop_after):
            run.step()
    archive = flow.resume().finish()
    assert flow.verify(archive).matches
    replay = flow.replay(archive)
    for _ in range(12):
        replay.step()
    assert archive.diff(replay.finish()).matches
    drawn = archive.effects().query("effect == 'nf.uuid'")
    assert len(drawn) == drawn.result.nunique() >= 24


def test_a_sink_reuses_the_calls_of_a_delivery_that_is_repeated(tmp_path):
    (double, made), broken = counted(max_calls=3), {1}

    @nf.sink
    def sent(event: N) -> None:
        double(event.n)
        assert event.n not in broken

    flow = nf.Flow("sinks", numbers(range(6)) >> sent, journals=tmp_path)
    with pytest.raises(nf.HandlerError):
        flow.run()
    broken.clear()
    with pytest.raises(nf.CallLimitReached):
        flow.resume().finish()
    assert flow.resume().finish().status == "completed"
    assert made == list(range(6))


def test_a_call_with_no_one_input_is_refused(tmp_path):
    @nf.vectorized
    def stamped(frame: nf.Frame[N]) -> nf.Frame[N]:
        return frame.assign(n=nf.now().year)

    with pytest.raises(nf.WiringError, match=r"'stamped' calls nf\.now"):
        nf.Flow("frames", numbers([1]) >> stamped, journals=tmp_path).run()


def test_a_result_whose_class_is_not_named_is_kept_until_it_is(tmp_path):
    made = []

    def fetch(n):
        made.append(n)
        return N(n)

    with pytest.raises(nf.WiringError, match="return annotation"):
        calling(lambda n: nf.effect(fetch)(n).n, [1], tmp_path).run()
    fetch.__annotations__["return"] = N
    assert outputs(calling(lambda n: nf.effect(fetch)(n).n, [1], tmp_path).resume().finish()) == made == [1]


def test_credentials_are_not_written_and_can_be_rotated(tmp_path):
    secrets = [os.urandom(8).hex() for _ in range(3)]

    @nf.effect
    def fetch(n: int, api_key: str, other: SecretStr, headers: dict) -> int:
        raise PermissionError(f"{api_key} {other.get_secret_value()} {headers}")

    def handler(n):
        return fetch(n, secrets[0], SecretStr(secrets[1]), {"Authorization": [secrets[2]]})

    flow = calling(handler, [1], tmp_path, on_error="record")
    archive = flow.run()
    written = b"".join(path.read_bytes() for path in archive.path.iterdir())
    assert b"PermissionError" in written
    assert not any(secret.encode() in written for secret in secrets)
    secrets[0] = "rotated-key"
    assert flow.replay(archive).finish().effects().reused.all()


def test_a_call_that_cannot_be_journaled_stops_the_run(tmp_path, monkeypatch):
    (double, made), write = counted(), disk.write

    def full(file, data):
        if b'"call"' in bytes(data):
            raise OSError("No space left on device")
        write(file, data)

    monkeypatch.setattr(disk, "write", full)
    with pytest.raises(nf.ArchiveError, match="No space left"):
        calling(double, range(5), tmp_path, on_error="record").run()
    assert made == [0]


def test_damage_is_found_by_reading_and_not_by_opening(tmp_path, monkeypatch):
    monkeypatch.setattr(effects, "READ_BYTES", 100)
    archive = calling(counted()[0], range(5), tmp_path).run()
    assert len(archive.effects()) == 5
    log = archive.path / "effects.000000.log"
    log.write_bytes(log.read_bytes().replace(b'"result":"4"', b'"result":"5"'))
    assert len(outputs(nf.Archive(archive.path))) == 5
    for read in (archive.effects, archive.check_integrity):
        with pytest.raises(nf.ArchiveError, match=r"effects\.000000\.log is damaged at offset"):
            read()


def charging(folder, dies_at=None):
    @nf.effect
    def charge(n: int) -> int:
        with open(f"{folder}/gateway", "a") as log:
            print(n, nf.idempotency_key(), file=log)
        if n == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return n

    return calling(charge, range(60), folder)


def test_a_kill_repeats_only_the_call_in_flight(tmp_path):
    for dies_at in (10, 40):
        with python(__file__, tmp_path, dies_at) as child:
            assert child.wait(60) == -signal.SIGKILL
        with max(tmp_path.glob("flows/*/effects.*.log")).open("ab") as log:
            log.write(b"torn")
    archive = charging(tmp_path).resume().finish()
    charges = (tmp_path / "gateway").read_text().splitlines()
    assert (len(charges), len(set(charges)), outputs(archive)) == (62, 60, list(range(60)))
    archive.check_integrity()
    assert charging(tmp_path).verify(archive).matches


if __name__ == "__main__":
    import sys

    doomed = charging(sys.argv[1], int(sys.argv[2]))
    doomed.run() if sys.argv[2] == "10" else doomed.resume().finish()


def test_calls_that_differ_only_in_a_masked_argument_never_swap_results(tmp_path):
    @nf.effect
    def charge(token: str) -> int:
        return int(token.removeprefix("card-"))

    first = calling(lambda n: charge(f"card-{n}") if n < 2 else 0, [1, 2], tmp_path).run()
    changed = calling(lambda n: charge(f"card-{n}") if n > 1 else 0, [1, 2], tmp_path)
    assert outputs(changed.replay(first, call_effects=True).finish()) == [0, 2]
