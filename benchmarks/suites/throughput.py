"""Events a second on chain, bank and rollup, beside Bytewax and the bare loop."""

from collections.abc import Iterator
from functools import partial

from benchmarks.contenders import dataflow, flow, loop
from benchmarks.harness import REPEATS, Contender, compare, require_agreement, without_collector
from benchmarks.report import AtLeast, AtMost, Ratio

EVENTS = 300_000
QUICK_EVENTS = 30_000

OURS = "notebookflow"
EQUAL_WORK = "Bytewax at equal work"
TUNED = "tuned Bytewax"
NO_HISTORY = "Bytewax with no history"
BARE_LOOP = "the bare loop"

TARGETS = {EQUAL_WORK: AtLeast(3), TUNED: None, NO_HISTORY: AtLeast(1.5)}
LOOP_TARGETS = {"chain": AtMost(1.5), "bank": AtMost(1.5), "rollup": None}


def run(quick: bool) -> Iterator[Ratio]:
    for workload in LOOP_TARGETS:
        bytewax = getattr(dataflow, workload)
        contenders: dict[str, Contender] = {
            OURS: getattr(flow, workload),
            EQUAL_WORK: partial(bytewax, history=dataflow.file_sink),
            TUNED: partial(without_collector, partial(bytewax, history=dataflow.tuned_writer)),
            NO_HISTORY: partial(bytewax, history=None),
            BARE_LOOP: partial(without_collector, getattr(loop, workload)),
        }
        best = compare(contenders, QUICK_EVENTS if quick else EVENTS, 1 if quick else REPEATS)
        kept = [(name, best[name].notes["events kept"]) for name in (OURS, EQUAL_WORK, TUNED)]
        require_agreement("numbers of events kept", kept)
        speed = {name: trial.thousands_per_second for name, trial in best.items()}
        for rival, target in TARGETS.items():
            yield Ratio(f"{workload} against {rival}", speed[OURS], speed[rival], "k events/s", target)
        ours, loops = best[OURS].seconds, best[BARE_LOOP].seconds
        yield Ratio(f"{workload}: time against {BARE_LOOP}", ours, loops, "s", LOOP_TARGETS[workload])
