"""Memory follows state, not history: ten times the events must need almost no more of it."""

from collections.abc import Iterator
from functools import partial

from benchmarks.contenders import flow, loop
from benchmarks.harness import Contender, compare
from benchmarks.report import AtMost, Ratio

EVENTS = (500_000, 5_000_000)
QUICK_EVENTS = (30_000, 300_000)
TARGET = AtMost(1.2)


def run(quick: bool) -> Iterator[Ratio]:
    few, many = QUICK_EVENTS if quick else EVENTS
    for workload in ("chain", "bank"):
        name = f"{workload}: peak for {many:,} events against {few:,}"
        yield Ratio(name, _peak_mebibytes(workload, many), _peak_mebibytes(workload, few), "MiB", TARGET)


def _peak_mebibytes(workload: str, size: int) -> float:
    contenders: dict[str, Contender] = {
        "notebookflow": partial(getattr(flow, workload), generated=True),
        "the bare loop": partial(getattr(loop, workload), generated=True),  # Here only to check the answer.
    }
    return compare(contenders, size, repeats=1)["notebookflow"].peak_bytes / 2**20
