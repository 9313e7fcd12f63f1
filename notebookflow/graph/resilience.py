"""Retries, circuit breakers and rate limits. In a run they change when a call is made, never which event gets one."""

from __future__ import annotations

import copy
import datetime as dt
import inspect
import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from notebookflow.errors import CircuitOpen, FlowError, RateLimited, WiringError
from notebookflow.graph.durations import Duration, seconds
from notebookflow.graph.effects import bookmark, is_replaying
from notebookflow.graph.middleware import Call, Proceed, wrap
from notebookflow.graph.options import positive
from notebookflow.graph.paths import Wire

PROBE_POLL_SECONDS = 0.05

Errors = type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], bool]


class Policy:
    """Middleware that is also a decorator. All that share one instance share its counts."""

    name: str
    clock: Callable[[], float] = staticmethod(time.monotonic)

    def reset(self) -> None:
        self._lock = threading.Lock()

    def fresh(self) -> Self:
        """The same settings, with counts of its own."""
        other = copy.copy(self)
        other.reset()
        return other

    def around(self, call: Call, proceed: Proceed) -> Any:
        raise NotImplementedError

    def __call__(self, call: Any, proceed: Proceed | None = None, /) -> Any:
        if proceed is not None:
            return self.around(call, proceed)
        if isinstance(call, Wire) or inspect.isgeneratorfunction(call) or inspect.isasyncgenfunction(call):
            raise WiringError(f"nf.{self.name} cannot decorate a stage or a generator. Give the stage middleware=.")
        return wrap(call, self, getattr(call, "__name__", type(call).__name__), is_replaying)

    def __repr__(self) -> str:
        return f"<{self.name}>"


def _matcher(on: Errors) -> Callable[[BaseException], bool]:
    if callable(on) and not isinstance(on, type):
        return lambda error: isinstance(error, Exception) and bool(on(error))
    kinds = tuple(on) if isinstance(on, tuple | list) else (on,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise WiringError(f"on= takes an exception class, a tuple of them, or a function of the error, not {on!r}.")
    return lambda error: isinstance(error, kinds)


def _is_outside_failure(error: Exception) -> bool:
    """The run's own errors, such as a missing effect, would only come again."""
    return not isinstance(error, FlowError) or hasattr(error, "retry_after")


def asked_delay(error: BaseException | None) -> float:
    """The seconds that an error's `retry_after`, or its response's Retry-After, asks for; 0 if there is none."""
    asked = getattr(error, "retry_after", None)
    if asked is None:
        headers = getattr(getattr(error, "response", None), "headers", None) or {}
        asked = next((value for name, value in headers.items() if name.lower() == "retry-after"), 0)
    if isinstance(asked, dt.timedelta):
        asked = asked.total_seconds()
    try:
        delay = float(asked)
    except (TypeError, ValueError):
        import email.utils  # Slow to load, and few runs meet a date here.

        try:
            moment = asked if isinstance(asked, dt.datetime) else email.utils.parsedate_to_datetime(str(asked))
        except ValueError:
            return 0.0
        delay = moment.replace(tzinfo=moment.tzinfo or dt.UTC).timestamp() - time.time()
    return delay if delay > 0 else 0.0


class _Attempt(NamedTuple):
    result: Any
    error: Exception | None


class Retry(Policy):
    name = "retry"

    def __init__(self, attempts: int, on: Errors, backoff: Duration, max_wait: Duration) -> None:
        self._attempts = positive("attempts=", attempts)
        self._matches = _matcher(on)
        self._backoff = seconds("backoff=", backoff, may_be_zero=True)
        self._max_wait = seconds("max_wait=", max_wait, may_be_zero=True)
        self._jitter = random.Random()  # The user's seeded sequence is left alone.
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._counts = {"calls": 0, "retries": 0, "exhausted": 0}

    def state(self) -> dict[str, Any]:
        return dict(self._counts)

    def around(self, call: Call, proceed: Proceed) -> Any:
        import tenacity

        def count(what: str) -> None:
            with self._lock:
                self._counts[what] += not call.replaying

        def delay(state: tenacity.RetryCallState) -> float:
            most = min(self._backoff * 2.0 ** min(state.attempt_number - 1, 64), self._max_wait)
            asked = asked_delay(state.outcome.result().error if state.outcome else None)
            return min(max(asked, self._jitter.uniform(most / 2, most)), self._max_wait)

        rewind = bookmark()

        def attempt() -> _Attempt:
            rewind()
            try:
                return _Attempt(proceed(), None)
            except Exception as error:
                return _Attempt(None, error)

        count("calls")
        outcome = tenacity.Retrying(
            sleep=call.wait,
            stop=tenacity.stop_after_attempt(self._attempts),
            wait=delay,
            retry=tenacity.retry_if_result(lambda outcome: outcome.error is not None and self._matches(outcome.error)),
            before_sleep=lambda _: count("retries"),
            after=lambda state: count("exhausted") if state.attempt_number == self._attempts else None,
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )(attempt)
        if outcome.error is not None:
            raise outcome.error  # From here, so that the user's frames, and not tenacity's, lead the traceback.
        return outcome.result


class CircuitBreaker(Policy):
    name = "circuit_breaker"

    def __init__(self, failures: int, cooldown: Duration, on: Errors) -> None:
        self._limit = positive("failures=", failures)
        self._cooldown = seconds("cooldown=", cooldown)
        self._matches = _matcher(on)
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._failures = self._opened = 0
        self._until: float | None = None
        self._is_probing = False

    def state(self) -> dict[str, Any]:
        until = self._until
        circuit = "closed" if until is None else "open" if self.clock() < until else "half-open"
        return {"circuit": circuit, "failures": self._failures, "opened": self._opened}

    def _enter(self, call: Call) -> bool:
        """Whether this call is the one trial of a half-open circuit."""
        while True:
            with self._lock:
                if self._until is None:
                    return False
                left = self._until - self.clock()
                if left <= 0 and not self._is_probing:
                    self._is_probing = True
                    return True
            left = left if left > 0 else PROBE_POLL_SECONDS
            if not (call.waiter and call.may_wait):
                raise CircuitOpen(f"The circuit of {call.place!r} is open. Try again in {left:.3g} s.", left)
            call.wait(left)  # Failing at once would fail all of a run's input within the cooldown.

    def around(self, call: Call, proceed: Proceed) -> Any:
        if call.replaying:
            return proceed()
        is_probe = self._enter(call)
        try:
            result = proceed()
        except Exception as error:
            if self._matches(error):
                with self._lock:
                    self._failures += 1
                    if is_probe or (self._until is None and self._failures >= self._limit):
                        self._until, self._opened = self.clock() + self._cooldown, self._opened + 1
            raise
        else:
            with self._lock:
                if is_probe or self._until is None:  # A call from before it opened proves nothing.
                    self._failures, self._until = 0, None
            return result
        finally:
            if is_probe:
                self._is_probing = False


class RateLimit(Policy):
    name = "rate_limit"

    def __init__(self, n: int, per: Duration) -> None:
        self.n = positive("A rate limit", n)
        self._per = seconds("per=", per)
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._expiries: deque[float] = deque()  # One for each event of the last period.
        self._counts = {"passed": 0, "waits": 0, "refused": 0}

    def state(self) -> dict[str, Any]:
        return dict(self._counts)

    def _take(self, call: Call, count: int) -> float:
        """Take room for `count` events, or else say in how many seconds there will be some."""
        with self._lock:
            now, expiries = self.clock(), self._expiries
            while expiries and expiries[0] <= now:
                expiries.popleft()
            if (excess := len(expiries) + count - self.n) <= 0:
                expiries.extend([now + self._per] * count)
                self._counts["passed"] += count
                return 0
            self._counts["waits" if call.may_wait else "refused"] += 1
            return expiries[excess - 1] - now if count <= self.n else math.inf

    def around(self, call: Call, proceed: Proceed) -> Any:
        if call.may_wait:
            for _ in range(0 if call.replaying else call.events):
                while delay := self._take(call, 1):
                    call.wait(delay)
        elif delay := self._take(call, call.events):
            raise RateLimited(f"{call.place!r} takes {self.n} events in {self._per:g} s.", delay)
        return proceed()


def retry(
    attempts: int = 3, *, on: Errors = _is_outside_failure, backoff: Duration = "100ms", max_wait: Duration = "5min"
) -> Retry:
    """Make up to `attempts` calls. Waits double from `backoff`, with jitter, and honour Retry-After up to `max_wait`.

    >>> answers = iter(["busy", "7"])
    >>> retry(on=ValueError, backoff="0s")(lambda: int(next(answers)))()
    7
    """
    return Retry(attempts, on, backoff, max_wait)


def circuit_breaker(
    failures: int = 5, *, cooldown: Duration = "30s", on: Errors = _is_outside_failure
) -> CircuitBreaker:
    """After `failures` in a row, make no call for `cooldown`, and then one trial call.

    Meanwhile a run waits. Anywhere else the call raises `nf.CircuitOpen`.
    """
    return CircuitBreaker(failures, cooldown, on)


def rate_limit(n: int, per: Duration = "1s") -> RateLimit:
    """Let at most `n` events through in any period of `per`. The rest wait, or on an HTTP route are answered 429."""
    return RateLimit(n, per)
