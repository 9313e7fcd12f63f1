"""A transform on an executor: a tick's inputs go out in consecutive batches, and come back in the same order."""

from __future__ import annotations

import os
import time
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from itertools import pairwise
from typing import Any

from notebookflow.engine.batches import Inputs, Operator, Outcome
from notebookflow.engine.effects.raising import recorded_error
from notebookflow.engine.failures import raised_elsewhere
from notebookflow.engine.operators.errands import Errand, Report, from_wire, to_wire
from notebookflow.engine.waiting import Waits
from notebookflow.errors import FlowError, WiringError
from notebookflow.events.codec import Codec, Events
from notebookflow.graph.middleware import WAITER
from notebookflow.graph.stages import Transform

TASK_SECONDS_MIN = 0.2  # A Dask task costs about 11 ms, whatever is in it.
TASKS_PER_WORKER_MAX = 4  # With several each, a worker that is done early takes on more.
STOP_POLL_SECONDS = 0.05


class Spreading(Operator):
    def __init__(self, stage: Transform, takes: Codec, codec: Codec) -> None:
        self._stage, self._takes, self._codec = stage, takes, codec
        self._errand = Errand.between(stage.handler.function, stage.returns, takes, codec)
        self._seconds_each = 0.0
        self.workers = 1

    def advance(self, inputs: Inputs) -> list[Outcome]:
        self._check_sendable()
        array, count, started = inputs.events(self._takes).array, len(inputs), time.perf_counter()
        futures: list[Future[Report]] = []
        outcomes: list[Outcome] = []
        try:
            pool = self._pool()
            rounds = max(1, min(int(count * self._seconds_each / TASK_SECONDS_MIN), TASKS_PER_WORKER_MAX))
            tasks = min(count, self.workers * rounds)
            for start, stop in pairwise(count * task // tasks for task in range(tasks + 1)):
                batch = to_wire(array[start:stop]), inputs.refs[:, start:stop].copy()
                futures.append(pool.submit(self._errand, *batch, self.keep_going))
            for future in futures:
                report = _awaited(future)
                if report.refused:
                    break
                outcomes.append(self._outcome(report))
                if report.outcome.failures and not self.keep_going:
                    break
        except Exception as error:
            raise FlowError(
                f"The executor of {self._stage.name!r} failed: {type(error).__name__}: {error}\n"
                "No event is lost. With one that works, flow.resume() carries on from there."
            ) from error
        finally:
            for future in futures:
                future.cancel()
        if report.refused:
            raise WiringError(
                f"{self._stage.name!r} called {report.refused} on a worker, which has no access to the run's record. "
                "Move the call to a stage without executor=, and flow.resume() carries on."
            )
        self._seconds_each = (time.perf_counter() - started) / count
        return outcomes

    def _check_sendable(self) -> None:
        try:
            if not isinstance(self._stage.executor, ThreadPoolExecutor):
                self._errand.packed  # noqa: B018
        except Exception as error:
            raise WiringError(
                f"{self._stage.name!r} cannot be sent to its executor: {error}. "
                "Make locks, files and connections inside the handler, or in a module that the workers import."
            ) from error

    def _pool(self) -> Executor:
        """Workers are counted each time, as a cluster may grow or shrink."""
        given: Any = self._stage.executor
        if isinstance(given, Executor):
            self.workers = getattr(given, "_max_workers", None) or os.cpu_count() or 1
            return given
        self.workers = max(1, sum(given.nthreads().values()))
        pool: Executor = given.get_executor(pure=False)
        return pool

    def _outcome(self, report: Report) -> Outcome:
        outcome = report.outcome
        outcome.events = None if report.events is None else Events(self._codec, from_wire(report.events))
        for place, failure in enumerate(outcome.failures):
            told: Any = failure.error
            error = raised_elsewhere(recorded_error(told[0], self._stage.handler.globals), told[1])
            outcome.failures[place] = failure._replace(error=error)
        return outcome


def _awaited(future: Future[Report]) -> Report:
    waits = WAITER.get()
    while not future.done():  # `wait` alone does not notice a future that was cancelled before it began.
        if isinstance(waits, Waits):
            waits.check_stop()
        wait([future], STOP_POLL_SECONDS)
    return future.result()
