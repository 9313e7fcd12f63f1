"""Resume time follows state, not history: a hundred times the events, over the same keys, must hardly lengthen it.

After a kill there is also the work since the last checkpoint to fold again, which must be a small part of the run.
"""

import multiprocessing
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import pandas as pd

import notebookflow as nf
from benchmarks.harness import scratch_folder
from benchmarks.report import AtMost, Ratio

EVENTS = (100_000, 10_000_000)
QUICK_EVENTS = (100_000, 1_000_000)
KEYS = 1000
SENT_AT_ONCE = 50_000
REPEATS = 5
TARGET = AtMost(2)
KILLED_EVENTS = 10_000_000
KILLED_KEYS = 10_000
KILLED_TARGET = AtMost(0.2)


@dataclass
class Payment:
    account: int
    cents: int


@nf.stateful(key="account", initial=Payment(0, 0), emit=nf.every(100_000))
def balances(balance: Payment, payment: Payment) -> None:
    balance.account = payment.account
    balance.cents += payment.cents


def run(quick: bool) -> Iterator[Ratio]:
    few, many = QUICK_EVENTS if quick else EVENTS
    name = f"resume after {many:,} events against {few:,}, {KEYS:,} keys"
    yield Ratio(name, _resume_milliseconds(many), _resume_milliseconds(few), "ms", TARGET)
    name = f"resume after a kill against the run of {KILLED_EVENTS:,} events, {KILLED_KEYS:,} keys"
    yield Ratio(name, *_killed_seconds(), "s", KILLED_TARGET)


def _resume_milliseconds(events: int) -> float:
    """The best of a few resumes of a run that was stopped."""
    with scratch_folder() as folder:
        running, seconds = _fed(folder, events, KEYS), []
        for _ in range(REPEATS):
            running, taken = _resumed(folder, running.stop().path)
            seconds.append(taken)
        _check(running, events + REPEATS)
    return min(seconds) * 1000


def _killed_seconds() -> tuple[float, float]:
    """Of one resume, and of the run that was killed."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with scratch_folder() as folder:
        child = context.Process(target=_run_until_killed, args=(folder, theirs))
        child.start()
        theirs.close()
        try:
            path, live = ours.recv()
        finally:
            child.kill()
            child.join()
        running, seconds = _resumed(folder, path)
        _check(running, KILLED_EVENTS + 1)
    return seconds, live


def _run_until_killed(folder: Path, parent: Connection) -> None:
    started = time.perf_counter()
    running = _fed(folder, KILLED_EVENTS, KILLED_KEYS)
    seconds = time.perf_counter() - started
    parent.send((running.archive.path, seconds))
    parent.recv()


def _flow(folder: Path) -> nf.Flow:
    payments = nf.source("payments", Payment, nf.inbox(capacity=SENT_AT_ONCE))
    return nf.Flow("resume", payments >> balances, journals=folder)


def _fed(folder: Path, events: int, keys: int) -> nf.Run:
    running, sent = _flow(folder).start(), pd.DataFrame({"account": np.arange(SENT_AT_ONCE) % keys, "cents": 1})
    for _ in range(events // SENT_AT_ONCE):
        running.send("payments", sent)
        running.step(SENT_AT_ONCE)
    return running


def _resumed(folder: Path, path: Path) -> tuple[nf.Run, float]:
    """With the seconds from the run's folder to the first new event being processed."""
    flow, started = _flow(folder), time.perf_counter()
    running = flow.resume(path)
    running.send("payments", Payment(0, 1))
    running.step()
    return running, time.perf_counter() - started


def _check(running: nf.Run, events: int) -> None:
    total = sum(balance.cents for balance in running.state("balances").values())
    running.stop()
    if total != events:
        raise AssertionError(f"The balances add up to {total}, not {events}.")
