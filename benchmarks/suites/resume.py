"""Resume time follows state, not history: a hundred times the events, over the same keys, must hardly lengthen it."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

import notebookflow as nf
from benchmarks.report import AtMost, Ratio

EVENTS = (100_000, 10_000_000)
QUICK_EVENTS = (100_000, 1_000_000)
KEYS = 1000
SENT_AT_ONCE = 50_000
REPEATS = 5
TARGET = AtMost(2)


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


def _resume_milliseconds(events: int) -> float:
    """From a stopped run's folder to the first new event being processed: the best of a few resumes."""
    sent = pd.DataFrame({"account": np.arange(SENT_AT_ONCE) % KEYS, "cents": 1})
    with tempfile.TemporaryDirectory() as folder:
        payments = nf.source("payments", Payment, nf.inbox(capacity=SENT_AT_ONCE))
        flow = nf.Flow("resume", payments >> balances, journals=folder)
        running, seconds = flow.start(), []
        for _ in range(events // SENT_AT_ONCE):
            running.send("payments", sent)
            running.step(SENT_AT_ONCE)
        for _ in range(REPEATS):
            path = running.stop().path
            started = time.perf_counter()
            running = flow.resume(path)
            running.send("payments", Payment(0, 1))
            running.step()
            seconds.append(time.perf_counter() - started)
        total = sum(balance.cents for balance in running.state("balances").values())
        running.stop()
    if total != events + REPEATS:
        raise AssertionError(f"The balances add up to {total}, not {events + REPEATS}.")
    return min(seconds) * 1000
