"""What a long life leaves on disk: events sent one at a time beside the same in bulk, and a thousand resumes."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from pydantic import BaseModel

import notebookflow as nf
from benchmarks.harness import scratch_folder
from benchmarks.report import AtMost, Ratio

EVENTS, QUICK_EVENTS = 100_000, 10_000
RESUMES, QUICK_RESUMES = 1000, 100
READINGS = 15
TARGET = AtMost(2)


class Reading(BaseModel):
    key: str
    value: int


@nf.transform
def doubled(reading: Reading) -> Reading:
    return Reading(key=reading.key, value=reading.value * 2)


def run(quick: bool) -> Iterator[Ratio]:
    with scratch_folder() as folder:
        yield from _one_at_a_time(folder / "sent", QUICK_EVENTS if quick else EVENTS)
        yield from _resumed(folder / "resumed", QUICK_RESUMES if quick else RESUMES)


def _flow(folder: Path) -> nf.Flow:
    return nf.Flow("segments", nf.source("readings", Reading, nf.inbox(capacity=EVENTS)) >> doubled, journals=folder)


def _reading(n: int) -> Reading:
    return Reading(key=f"key-{n % 1000}", value=n * 7919 % 1_000_003)


def _one_at_a_time(folder: Path, size: int) -> Iterator[Ratio]:
    events = [_reading(n) for n in range(size)]
    together, apart = _flow(folder).start(), _flow(folder).start()
    together.send("readings", *events)
    for event in events:
        apart.send("readings", event)
        apart.step()
    single, bulk = apart.finish(), together.finish()
    if not single.frame("doubled").equals(bulk.frame("doubled")):
        raise AssertionError("The two runs have different rows.")
    name = f"{size:,} events sent and stepped one at a time, against in bulk"
    yield Ratio(f"Size of {name}", _kilobytes(single.path), _kilobytes(bulk.path), "kB", TARGET)
    loads = _best_ms(lambda path: nf.Archive(path).frame("doubled"), [single.path], [bulk.path])
    yield Ratio(f"Opening and `frame` of {name}", *loads, "ms", TARGET)


def _resumed(folder: Path, count: int) -> Iterator[Ratio]:
    flow, paths = _flow(folder), list[Path]()
    for n in range(count + 1):
        run = flow.resume(paths[-1]) if paths else flow.start()
        run.send("readings", _reading(n))
        run.step()
        paths.append(run.stop().path)
    if nf.Archive(paths[-1]).frame("doubled")["value"].tolist() != [_reading(n).value * 2 for n in range(count + 1)]:
        raise AssertionError("The resumed run has the wrong rows.")
    late, early = paths[-16:], paths[8:24]  # Each holds whole cycles of compaction.
    name = f"after {count:,} resumes, against after 8 to 23"
    opens = _best_ms(lambda path: nf.Archive(path).frame("doubled"), late, early)
    yield Ratio(f"Opening and `frame` {name}", *opens, "ms", TARGET)
    most_late, most_early = (max(len(list(path.iterdir())) for path in paths) for paths in (late, early))
    yield Ratio(f"Most files {name}", most_late, most_early, "files", TARGET)


def _kilobytes(archive: Path) -> float:
    return sum(path.stat().st_size for path in archive.iterdir()) / 1000


def _best_ms(read: Callable[[Path], object], measured: list[Path], against: list[Path]) -> tuple[float, float]:
    """The mean time for an archive of each group, at its best. They take turns, to share the machine's noise."""

    def timed(paths: list[Path]) -> float:
        start = time.perf_counter()
        for path in paths:
            read(path)
        return (time.perf_counter() - start) * 1000 / len(paths)

    first, second = zip(*((timed(measured), timed(against)) for _ in range(READINGS)), strict=True)
    return min(first), min(second)
