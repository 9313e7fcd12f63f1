"""Events a second on other shapes of event and flow, beside Bytewax at equal work."""

from collections.abc import Iterator
from functools import partial

from benchmarks.contenders import dataflow, flow, loop
from benchmarks.harness import Contender, compare, require_agreement, without_collector
from benchmarks.report import AtLeast, Ratio
from benchmarks.shapes import SHAPES

QUICK_SHARE = 20
RIVAL_EVENTS_MAX = 100_000  # Bytewax would take most of a minute over a million keys.
REPEATS = 3
WARM_UP_SIZE = 200
TARGET = AtLeast(2)


def run(quick: bool) -> Iterator[Ratio]:
    for name, shape in SHAPES.items():
        contenders: dict[str, Contender] = {
            "notebookflow": partial(flow.shaped, name=name),
            "Bytewax": partial(dataflow.shaped, name=name, history=dataflow.file_sink),
            "the bare loop": partial(without_collector, partial(loop.shaped, name=name)),
        }
        share, repeats = (QUICK_SHARE, 1) if quick else (1, REPEATS)
        best = compare(contenders, min(shape.events, RIVAL_EVENTS_MAX) // share, repeats, WARM_UP_SIZE)
        kept = [(who, best[who].notes["events kept"]) for who in ("notebookflow", "Bytewax")]
        require_agreement("numbers of events kept", kept)
        if shape.events > RIVAL_EVENTS_MAX:
            best |= compare({"notebookflow": contenders["notebookflow"]}, shape.events // share, repeats, WARM_UP_SIZE)
        ours, theirs, limit = (trial.thousands_per_second for trial in best.values())
        yield Ratio(f"{name} against Bytewax at equal work", ours, theirs, "k events/s", TARGET)
        yield Ratio(f"{name}: the bare loop against the same", limit, theirs, "k events/s")
