"""Each interface on the bank workload at several sizes. Ten times the events must not take over ten times as long."""

import gc
import json
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

import httpx

import notebookflow as nf
from benchmarks import harness
from benchmarks import workloads as work
from benchmarks.contenders.flow import bank_path
from benchmarks.harness import in_fresh_process, require_agreement, scratch_folder
from benchmarks.report import AtMost, Ratio

SMALL_EVENTS = 50
EVENTS = 500_000
QUICK_EVENTS = 50_000
LARGE_EVENTS = 5_000_000
SENT_AT_ONCE = 10_000
CHANGED_EVERY = 100
CHANGED_FIRST = 5 * work.ACCOUNTS  # So that nearly every balance differs at any size, and the answer grows linearly.
REPEATS_MIN, REPEATS_MAX = 2, 5
REPEAT_UNDER_S = 0.5
GOAL = AtMost(10)
TARGET = AtMost(12.5)  # Linear, and a quarter for noise: work that is exactly linear would miss 10x every other run.

Result = TypeVar("Result")


class Stopwatch:
    """Seconds by interface."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    def add(self, name: str, action: Callable[[], Result]) -> Result:
        started = time.perf_counter()
        result = action()
        self.seconds[name] += time.perf_counter() - started
        return result

    def fastest(self, name: str, action: Callable[[], Result], repeat_under_s: float = REPEAT_UNDER_S) -> Result:
        """Even a long action is repeated: its one turn on cold files would be set against a short one's best."""
        gc.collect()
        turns = Stopwatch()
        for turn in range(REPEATS_MAX):
            if turn < REPEATS_MIN or sum(turns.seconds.values()) < repeat_under_s:
                result = turns.add(str(turn), action)
        self.seconds[name] = min(turns.seconds.values())
        return result


def run(quick: bool) -> Iterator[Ratio]:
    size = QUICK_EVENTS if quick else LARGE_EVENTS if harness.large else EVENTS
    sizes = sorted({SMALL_EVENTS, min(QUICK_EVENTS, size // 10), size // 10, size})
    *smaller, tenth, whole = (in_fresh_process(measure, events) for events in sizes)
    for name, seconds in whole.items():
        others = ", ".join(f"{took[name] * 1e3:,.1f} ms at {at:,}" for at, took in zip(sizes, smaller, strict=False))
        label = f"{name}: {size:,} events against {size // 10:,} ({others})"
        yield Ratio(label, seconds * 1e3, tenth[name] * 1e3, "ms", TARGET, GOAL)


def measure(size: int) -> dict[str, float]:
    with scratch_folder() as folder:
        _recorded(Stopwatch(), folder / "warm-up", SMALL_EVENTS)  # Pays for lazy imports and first-use caches.
        watch = Stopwatch()
        archive = _recorded(watch, folder / "recorded", size)
        command = [sys.executable, "-m", "notebookflow", "show", str(archive.path), "book"]
        watch.fastest("`notebookflow show`", lambda: subprocess.check_output(command))
        _live(watch, folder / "live", size)
        _served(watch, folder / "served", size)
    return dict(watch.seconds)


def _bank(folder: Path, feed: object) -> nf.Flow:
    return nf.Flow("bank", bank_path(nf.source("entries", work.Entry, feed), work.snapshot_sink()[0]), journals=folder)


def _changed(size: int) -> Iterator[work.Row]:
    for index, row in enumerate(work.entries(size)):
        yield row if index % CHANGED_EVERY and index >= CHANGED_FIRST else row | {"amount_cents": 1}


def _recorded(watch: Stopwatch, folder: Path, size: int) -> nf.Archive:
    flow = _bank(folder, lambda: work.entries(size))
    archive = watch.fastest("run", flow.run)
    changed = _bank(folder / "changed", _changed(size)).run()
    replayed = watch.fastest("replay", lambda: flow.replay(archive).finish())

    def opened() -> nf.Archive:
        return nf.Archive(archive.path)

    verified = watch.fastest("verify", lambda: flow.verify(opened()).matches)
    same = watch.fastest("diff of equal runs", lambda: opened().diff(replayed.path).matches)
    other = watch.fastest("diff with nearly every balance changed", lambda: opened().diff(changed.path).matches)
    require_agreement("verdicts", [("the input", (True, True, False)), ("the diffs", (verified, same, other))])

    frame = watch.fastest("frame", lambda: opened().frame("book"))
    total = watch.fastest("sql", lambda: opened().sql("select sum(balance_cents) from book").iloc[0, 0])
    require_agreement("totals", [("frame", frame["balance_cents"].sum()), ("sql", total)])
    watch.fastest("trace", lambda: opened().trace("book", len(frame) - 1))
    watch.fastest("dropped", lambda: opened().dropped())
    targets = (folder / f"export-{number}" for number in range(REPEATS_MAX))
    watch.fastest("export", lambda: opened().export(next(targets)))
    watch.fastest("opening the explorer", lambda: nf.explore(folder).show(stage="book"))
    return archive


def _live(watch: Stopwatch, folder: Path, size: int) -> None:
    flow, rows = _bank(folder, nf.inbox()), work.entries(size)
    running = flow.start()
    while batch := list(islice(rows, SENT_AT_ONCE)):
        watch.add(f"send, {SENT_AT_ONCE:,} at a time", lambda: running.send("entries", *batch))
        watch.add(f"step, {SENT_AT_ONCE:,} at a time", lambda: running.step(len(batch) + work.ACCOUNTS))
    entry = next(work.entries(1))
    watch.fastest("one more send", lambda: running.send("entries", entry))
    watch.fastest("one more step", running.step)
    path = running.stop().path

    def resume() -> nf.Run:
        resumed = flow.resume(path)
        resumed.send("entries", entry)
        resumed.step()
        return resumed

    watch.add("resume, to the next event", resume).stop()


def _served(watch: Stopwatch, folder: Path, size: int) -> None:
    name, rows = f"HTTP, {work.BATCH_EVENTS:,} in each POST", work.entries(size)
    with _bank(folder, nf.inbox()).start() as running, httpx.Client(trust_env=False) as client:
        url = f"{nf.serve(running, {'/entries': 'entries'}, port=0).url}/entries/batch"
        while batch := list(islice(rows, work.BATCH_EVENTS)):
            body = json.dumps({"events": [{"event_type": "Entry", "data": row} for row in batch]})
            post = partial(client.post, url, content=body, headers={"Content-Type": "application/json"})
            watch.add(name, post).raise_for_status()
            watch.add(name, running.wait_idle)
        require_agreement(
            "counts", [("the client", size), ("the archive", running.archive.history().consumed["entries"])]
        )
