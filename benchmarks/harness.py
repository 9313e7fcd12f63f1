"""Every measurement gets a fresh process, and no figure is reported unless the contenders' answers agree.

A contender is a module-level function (or a `functools.partial` of one) that takes a `Trial`, does its setup, puts
the measured work inside `with trial.clock():` and returns its answer.
"""

import gc
import multiprocessing
import reprlib
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import ParamSpec, TypeVar

WARM_UP_SIZE = 2_000
REPEATS = 5
repeats_max = REPEATS  # Lowered by `--repeats`.
large = False  # Set by `--large`.

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Disagreement(Exception):
    """Two contenders did not do the same job, so comparing their speed would mean nothing."""


@dataclass
class Trial:
    """One call of a contender: how much to do, an empty folder to do it in, and what it measured."""

    size: int
    folder: Path
    seconds: float = 0.0
    peak_bytes: int = 0
    answer: object = None
    notes: dict[str, float] = field(default_factory=dict)  # Any further figures that a suite wants back.

    @contextmanager
    def clock(self) -> Iterator[None]:
        """Time the block, and note the most memory that the process has held by its end."""
        gc.collect()
        started = time.perf_counter()
        yield
        self.seconds = time.perf_counter() - started
        self.peak_bytes = _peak_resident_bytes()

    @property
    def thousands_per_second(self) -> float:
        return self.size / self.seconds / 1_000


Contender = Callable[[Trial], object]


def compare(
    contenders: Mapping[str, Contender], size: int, repeats: int = REPEATS, warm_up_size: int = WARM_UP_SIZE
) -> dict[str, Trial]:
    """Give each contender's fastest trial. They take turns, so that a busy spell does not fall on one alone."""
    trials = []
    for _ in range(min(repeats, repeats_max)):
        for name, contender in contenders.items():
            trials.append((name, in_fresh_process(_warm_up_and_measure, contender, size, warm_up_size)))
        require_agreement("answers", [(name, trial.answer) for name, trial in trials])
    return {
        name: min((trial for owner, trial in trials if owner == name), key=lambda trial: trial.seconds)
        for name in contenders
    }


def without_collector(contender: Contender, trial: Trial) -> object:
    """Run a contender with Python's cyclic collector off, which spares it much of the cost of making objects."""
    gc.disable()
    try:
        return contender(trial)
    finally:
        gc.enable()


def require_agreement(what: str, values: Sequence[tuple[str, object]]) -> None:
    """Raise `Disagreement`, naming both contenders, unless all the values are equal."""
    first, expected = values[0]
    for name, value in values[1:]:
        if value != expected:
            raise Disagreement(
                f"The {what} differ: {first} gave {reprlib.repr(expected)}, but {name} gave {reprlib.repr(value)}."
            )


def in_fresh_process(
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Call a function in a new interpreter, which imports only what the function and its arguments need."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args, **kwargs).result()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder that is removed afterwards. `TMPDIR` chooses its disk."""
    with tempfile.TemporaryDirectory(prefix="notebookflow-benchmark-") as folder:
        yield Path(folder)


def _warm_up_and_measure(contender: Contender, size: int, warm_up_size: int) -> Trial:
    _call(contender, warm_up_size)  # Pays for lazy imports and first-use caches.
    return _call(contender, size)


def _call(contender: Contender, size: int) -> Trial:
    with scratch_folder() as folder:
        trial = Trial(size, folder)
        trial.answer = contender(trial)
    if not trial.seconds:
        raise RuntimeError(f"{contender!r} timed nothing. Put its work inside `with trial.clock():`.")
    return trial


def _peak_resident_bytes() -> int:
    if sys.platform == "linux":
        # Here `ru_maxrss` starts from the parent's peak, which would hide any growth below that.
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        return int(status["VmHWM"].split()[0]) * 1024
    else:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts in bytes.
