"""The explorer on a long bank run, beside loading the whole of the stage that it shows."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import notebookflow as nf
from benchmarks import workloads as work
from benchmarks.harness import (
    REPEATS,
    WARM_UP_SIZE,
    Contender,
    Disagreement,
    Trial,
    compare,
    in_fresh_process,
    scratch_folder,
)
from benchmarks.report import AtMost, Ratio
from notebookflow.viz.explorer import Explorer
from notebookflow.viz.explorer.events import PAGE_ROWS

EVENTS = 10_000_000
QUICK_EVENTS = 100_000
SHARE_OF_LOAD = 1 / 5
ALLOWANCE_MIN_S = 0.2
NEWCOMER = work.Account(account_id="newcomer", owner="Newcomer", initial_balance_cents=0)

Archives = dict[int, Path]  # By size.


def run(quick: bool) -> Iterator[Ratio]:
    size = QUICK_EVENTS if quick else EVENTS
    with scratch_folder() as folder:
        archives = {events: in_fresh_process(_write, folder / str(events), events) for events in (WARM_UP_SIZE, size)}
        yield from measure(archives, size, 1 if quick else REPEATS)


def measure(archives: Archives, size: int, repeats: int) -> Iterator[Ratio]:
    for stage, label in ("posted", "a join"), ("checkbook", "a keyed fold"):
        contenders: dict[str, Contender] = {
            "load": partial(_load, archives, stage),
            "open": partial(_open, archives, stage),
            "turn a page": partial(_act, archives, stage, _turn),
            "trace a row": partial(_act, archives, stage, partial(_trace, 2)),
        }
        if stage == "checkbook":  # The worst case: all of the fold's history is searched for earlier inputs.
            contenders["trace a row of a new key"] = partial(_act, archives, stage, partial(_trace, 1))
        best = compare(contenders, size, repeats)
        load = best.pop("load").seconds
        allowance = max(load * SHARE_OF_LOAD, ALLOWANCE_MIN_S)
        for action, trial in best.items():
            name = (
                f"Explorer on {label} of {size:,} events: {action}, "
                f"against a fifth of loading it ({load * 1000:,.0f} ms) or 200 ms"
            )
            yield Ratio(name, trial.seconds * 1000, allowance * 1000, "ms", AtMost(1))


def _entries(size: int) -> Iterator[work.Row]:
    yield from work.entries(size - 2)
    for account in "acct-0", NEWCOMER.account_id:
        yield {"account_id": account, "kind": "Credit", "amount_cents": 1}


def _write(folder: Path, size: int) -> Path:
    accounts = nf.source("accounts", work.Account, [*work.accounts(), NEWCOMER.model_dump()])
    posted = nf.join(name="posted", catalog=accounts, on="account_id")(work.post)
    checkbook = nf.stateful(
        name="checkbook", key="account_id", initial_from=work.open_ledger, output=work.snapshot, emit=nf.always
    )(work.book)
    entries = nf.source("entries", work.Entry, _entries(size))
    return Path(nf.Flow("bank", entries >> posted >> checkbook, journals=folder).run().path)


def _load(archives: Archives, stage: str, trial: Trial) -> object:
    with trial.clock():
        frame = nf.Archive(archives[trial.size]).frame(stage)
    return len(frame)


def _explore(archive: Path, stage: str) -> Explorer:
    explorer: Explorer = nf.explore(archive.parents[1])
    explorer.show(stage=stage)
    return explorer


def _rows(explorer: Explorer, stage: str) -> int:
    assert explorer.archive is not None
    return explorer.archive.history().journal(stage).rows


def _open(archives: Archives, stage: str, trial: Trial) -> object:
    with trial.clock():
        explorer = _explore(archives[trial.size], stage)
    _require("Owner", explorer.events.rows.table.value)
    return _rows(explorer, stage)


def _act(archives: Archives, stage: str, action: Callable[[Explorer, int], None], trial: Trial) -> object:
    explorer = _explore(archives[trial.size], stage)
    rows = _rows(explorer, stage)
    with trial.clock():
        action(explorer, rows)
    return rows


def _turn(explorer: Explorer, rows: int) -> None:
    explorer.show(page=(rows - 1) // PAGE_ROWS)
    _require(NEWCOMER.owner, explorer.events.rows.table.value)


def _trace(from_end: int, explorer: Explorer, rows: int) -> None:
    explorer.choose(rows - from_end)
    _require("entries", explorer.events.trace.value)


def _require(text: str, html: str) -> None:
    if text not in html:
        raise Disagreement(f"The explorer does not show {text!r}.")
