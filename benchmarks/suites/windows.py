"""Events a second through per-event handlers in event-time windows, beside Bytewax's windows."""

from collections.abc import Iterator
from functools import partial

from benchmarks.contenders import dataflow, flow
from benchmarks.harness import Contender, compare, require_agreement
from benchmarks.report import AtLeast, Ratio

EVENTS = 200_000
QUICK_EVENTS = 20_000
REPEATS = 3


def run(quick: bool) -> Iterator[Ratio]:
    for kind in ("tumbling", "sliding", "session"):
        contenders: dict[str, Contender] = {
            "notebookflow": partial(flow.windows, kind=kind),
            "Bytewax": partial(dataflow.windows, kind=kind, history=dataflow.file_sink),
        }
        best = compare(contenders, QUICK_EVENTS if quick else EVENTS, 1 if quick else REPEATS)
        require_agreement("numbers of events kept", [(name, each.notes["events kept"]) for name, each in best.items()])
        ours, theirs = (trial.thousands_per_second for trial in best.values())
        yield Ratio(f"{kind} against Bytewax at equal work", ours, theirs, "k events/s", AtLeast(2))
