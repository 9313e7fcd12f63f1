"""What a user waits for: a replay, a verify, one step, a small flow and the import."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.contenders import dataflow, flow, stepper
from benchmarks.harness import Contender, Disagreement, Trial, compare, scratch_folder
from benchmarks.report import AtMost, Ratio

EVENTS = 200_000
QUICK_EVENTS = 20_000
STEPS = 2_000
SMALL_EVENTS = 50
SHORT_REPEATS = 7  # For what takes under a second. `--repeats` does not lower it.
REPEATS = 3

OUR_IMPORT = "from notebookflow import Flow, sink, source, stateful, transform"  # The package alone defers it all.
BASE_IMPORT = "from pydantic import BaseModel; import pyarrow"  # `import pydantic` alone defers nearly all of it.


def run(quick: bool) -> Iterator[Ratio]:
    repeats = 1 if quick else REPEATS
    contenders: dict[str, Contender] = {how: partial(_bank, how) for how in ("run", "replay", "verify")}
    live, replay, verify = compare(contenders, QUICK_EVENTS if quick else EVENTS, repeats).values()
    yield Ratio("bank: replay against the live run", replay.seconds, live.seconds, "s", AtMost(1))
    yield Ratio("bank: verify against the live run", verify.seconds, live.seconds, "s", AtMost(1.5))

    steps = compare({"notebookflow": stepper.flow, "Burr": stepper.burr}, STEPS, repeats, SMALL_EVENTS)
    ours, theirs = (trial.seconds / STEPS * 1e6 for trial in steps.values())
    yield Ratio("`step()` against a step of Burr with its tracker", ours, theirs, "µs", AtMost(1))

    contenders = {
        "notebookflow": partial(_fastest, flow.chain),
        "Bytewax": partial(_fastest, partial(dataflow.chain, history=dataflow.file_sink, with_setup=True)),
    }
    ours, theirs = (trial.seconds * 1e3 for trial in compare(contenders, SMALL_EVENTS, 1, SMALL_EVENTS).values())
    yield Ratio(f"chain of {SMALL_EVENTS} events against Bytewax at equal work", ours, theirs, "ms", AtMost(2))

    ours, theirs = _import_milliseconds(OUR_IMPORT, BASE_IMPORT)
    yield Ratio("importing against importing pydantic and pyarrow", ours, theirs, "ms", AtMost(1.5))


def _bank(how: str, trial: Trial) -> object:
    bank, _ = flow.bank_flow(trial, generated=False)
    if how == "run":
        with trial.clock():
            archive = bank.run()
    elif how == "replay":
        original = bank.run()
        with trial.clock():
            archive = bank.replay(original).finish()
    else:
        archive = bank.run()
        with trial.clock():
            difference = bank.verify(archive)
        if not difference.matches:
            raise Disagreement(f"A run does not verify: {difference}")
    return int(archive.frame("book")["balance_cents"].sum())


def _fastest(contender: Contender, trial: Trial) -> object:
    trials = [Trial(trial.size, trial.folder / str(number)) for number in range(SHORT_REPEATS)]
    for each in trials:
        each.folder.mkdir()
        each.answer = contender(each)
    trial.seconds = min(each.seconds for each in trials)
    return [each.answer for each in trials]


def _import_milliseconds(*statements: str) -> list[float]:
    """Each in new interpreters, whose own start is left out. The first turn fills a bytecode cache, as pip does."""
    with scratch_folder() as cache:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(cache)}

        def milliseconds(statement: str) -> float:
            clock = "time.perf_counter()"
            program = f"import time; started = {clock}; {statement}; print({clock} - started)"
            return float(subprocess.check_output([sys.executable, "-c", program], env=environment)) * 1e3

        turns = [[milliseconds(statement) for statement in statements] for _ in range(SHORT_REPEATS)]
    return [min(times) for times in zip(*turns, strict=True)]
