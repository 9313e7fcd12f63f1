"""A small flow with one of everything that an archive stores. `python tests/ledgers.py` rewrites the kept archive."""

import datetime as dt
import os
import runpy
import shutil
import tempfile
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from unittest import mock
from zoneinfo import ZoneInfo

import notebookflow as nf
from notebookflow.archive.storage import compactor

KEPT = Path(__file__).parent / "archive" / "format_1"


@dataclass
class Account:
    account: str
    owner: str


@dataclass
class Entry:
    account: str
    at: dt.datetime
    amount: Decimal
    serial: int
    ratio: float | None
    raw: bytes


@dataclass
class Posted:
    owner: str
    at: dt.datetime
    amount: Decimal


@dataclass
class Total:
    owner: str
    amount: Decimal


def entry(number, account="a", amount="1.10"):
    at = dt.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")) + dt.timedelta(hours=2 * number)
    ratio = (float("nan"), None, float("inf"))[number % 3]
    return Entry(account, at.replace(fold=not number), Decimal(amount), 2**70 + number, ratio, b"\xff\x00")


ENTRIES = [entry(0), entry(1, "nobody"), entry(2, "b", "0.1234567890123456789012"), entry(3, "a", "-1"), entry(4)]


def ledger(journals, calls=None, delivered=None, name="ledger"):
    """Its effect appends to `calls`, and its sink to `delivered`."""
    accounts = nf.source("accounts", Account, [Account("a", "Ann"), Account("b", "Bo")])
    entries = nf.source("entries", Entry, nf.inbox())

    @nf.effect
    def convert(amount: Decimal) -> Decimal:
        if calls is not None:
            calls.append(amount)
        return amount * 2

    @nf.join(catalog=accounts, on="account", on_error="record")
    def posted(entry: Entry, account: Account) -> Posted:
        if entry.amount < 0:
            raise ValueError("overdrawn")
        return Posted(account.owner, entry.at, convert(entry.amount))

    @nf.stateful(key="owner", initial_from=lambda first: Total(first.owner, Decimal(0)), emit=nf.always)
    def totals(total: Total, change: Posted) -> None:
        total.amount += change.amount

    def hour(owner: str, amount: Decimal, window: nf.Window) -> Total:
        return Total(owner, amount)

    @nf.stateful(key="owner", initial=Decimal(0), output=hour, window=nf.tumbling("1h", time="at", lateness="5min"))
    def hourly(amount: Decimal, change: Posted) -> Decimal:
        return amount + change.amount

    @nf.sink
    def notify(total: Total) -> None:
        if delivered is not None:
            delivered.append(total)

    return nf.Flow(name, entries >> posted >> [totals >> notify, hourly], journals=journals)


def sent(run, entries):
    """Process each in a tick of its own, and stop the run."""
    with run:
        for each in entries:
            run.send("entries", each)
            run.play()
            run.wait_idle()
    return run.archive


def keep():
    """A run whose first segment was compacted, and which was then resumed and stopped."""
    with tempfile.TemporaryDirectory() as journals:
        flow = ledger(journals)
        with mock.patch.object(compactor, "LOOSE_LOG_BYTES_MAX", 0):
            sent(flow.start(), ENTRIES[:3])
        archive = sent(flow.resume(), ENTRIES[3:])
        shutil.rmtree(KEPT, ignore_errors=True)
        shutil.copytree(archive.path, KEPT / archive.path.name, ignore=shutil.ignore_patterns("*.lock"))


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)  # Run again under a bare name, which is all that a traceback then records.
    runpy.run_path("ledgers.py")["keep"]()
