"""Rows a second through Parquet, a vectorized step, a merge and an aggregate, beside Bytewax and plain pandas."""

from collections.abc import Iterator
from functools import partial

from benchmarks import orders
from benchmarks.contenders import dataflow, flow
from benchmarks.harness import Contender, compare, require_agreement
from benchmarks.report import AtLeast, AtMost, Ratio

ROWS = 5_000_000
BYTEWAX_ROWS = 500_000  # It takes the file's first rows, and is compared by rate.
QUICK_DIVISOR = 10
REPEATS = 3


def run(quick: bool) -> Iterator[Ratio]:
    rows, few = (size // QUICK_DIVISOR if quick else size for size in (ROWS, BYTEWAX_ROWS))
    repeats = 1 if quick else REPEATS
    whole = compare({"notebookflow": flow.columnar, "pandas": orders.in_pandas}, rows, repeats)
    bytewax: Contender = partial(dataflow.columnar, history=dataflow.file_sink)
    prefix = compare({"notebookflow": flow.columnar, "Bytewax": bytewax}, few, repeats)
    require_agreement("numbers of events kept", [(name, trial.notes["events kept"]) for name, trial in prefix.items()])
    ours = whole["notebookflow"]
    name = f"{rows:,} rows against Bytewax at equal work on {few:,}"
    yield Ratio(name, ours.thousands_per_second, prefix["Bytewax"].thousands_per_second, "k rows/s", AtLeast(20))
    yield Ratio(f"time for {rows:,} rows against plain pandas", ours.seconds, whole["pandas"].seconds, "s", AtMost(5))
