import asyncio
import datetime as dt
import email.utils
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from clocks import Clock

import notebookflow as nf


def failing(*errors):
    pending = list(errors)

    def function():
        if pending:
            raise pending.pop(0)
        return "done"

    return function


def throttled(header):
    error = OSError("throttled")
    error.response = SimpleNamespace(headers={"Retry-After": header})
    return error


def test_waits_double_with_jitter_and_the_last_error_is_raised():
    clock, retry = Clock(), nf.retry(attempts=4, backoff="1s")
    with pytest.raises(OSError, match="3"):
        retry(nf.Call("f", waiter=clock), failing(*map(OSError, range(5))))
    assert all(most / 2 <= wait < most for wait, most in zip(clock.waits, (1, 2, 4), strict=True))
    assert retry.state() == {"calls": 1, "retries": 3, "exhausted": 1}


def test_only_the_errors_named_are_retried():
    with pytest.raises(KeyError):
        nf.retry(on=OSError, backoff="0s")(failing(OSError(), KeyError()))()


@pytest.mark.parametrize("header, wait", [("7", 7), ("9999", 300), ("inf", 300), ("soon", 0), ("-1", 0), ("nan", 0)])
def test_retry_after_is_honoured_up_to_the_cap(header, wait):
    clock = Clock()
    assert nf.retry(backoff="0s")(nf.Call("f", waiter=clock), failing(throttled(header))) == "done"
    assert clock.now == wait


def test_retry_after_may_be_a_date(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1000)
    clock, date = Clock(), email.utils.format_datetime(dt.datetime.fromtimestamp(1060, dt.UTC), usegmt=True)
    nf.retry()(nf.Call("f", waiter=clock), failing(throttled(date)))
    assert clock.waits == [60]


def test_a_breaker_opens_tries_once_and_closes():
    clock, breaker = Clock(), nf.circuit_breaker(failures=2, cooldown="10s")
    breaker.clock = clock
    function = breaker(failing(*[OSError()] * 3))
    for circuit in ("closed", "open"):
        with pytest.raises(OSError):
            function()
        assert breaker.state()["circuit"] == circuit
    clock.wait(4)
    with pytest.raises(nf.CircuitOpen) as raised:
        function()
    assert raised.value.retry_after == 6
    clock.wait(6)
    assert breaker.state()["circuit"] == "half-open"
    with pytest.raises(OSError):
        function()
    assert nf.retry()(nf.Call("f", waiter=clock), function) == "done"
    assert (clock.now, breaker.state()) == (20, {"circuit": "closed", "failures": 0, "opened": 2})


def test_a_rate_limit_is_exact_across_threads():
    limit = nf.rate_limit(50)
    limit.clock = Clock()

    def passes(_):
        try:
            return limit(nf.Call("f", may_wait=False), lambda: True)
        except nf.RateLimited:
            return False

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(passes, range(400))) == 50


def test_an_async_function_is_retried_on_its_own_loop():
    function = failing(OSError())

    @nf.retry(backoff="0s")
    async def fetch():
        return function(), asyncio.get_running_loop()

    async def main():
        assert await fetch() == ("done", asyncio.get_running_loop())

    asyncio.run(main())


@pytest.mark.parametrize("wrong", [nf.retry, nf.rate_limit, "retry", [None], lambda call: 1])
def test_what_is_not_middleware_is_refused(wrong):
    with pytest.raises(nf.WiringError, match="middleware="):
        nf.sink(print, middleware=wrong)
