"""Each reading interface on each shape, at ten times the events or the stages. A row is an interface's worst case."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import notebookflow as nf
from benchmarks.contenders.flow import shaped_paths
from benchmarks.harness import in_fresh_process, require_agreement, scratch_folder
from benchmarks.report import Ratio
from benchmarks.shapes import SHAPES, Shape
from benchmarks.suites.growth import CHANGED_EVERY, GOAL, TARGET, Stopwatch

SHARE, QUICK_SHARE = 4, 40  # Of a shape's own number of events.
EVENTS_MAX = 50_000
REPEAT_UNDER_S = 0.1
STAGES, STAGED_EVENTS = 100, 200


def run(quick: bool) -> Iterator[Ratio]:
    cases = {}
    for name, shape in SHAPES.items():
        size = min(shape.events // (QUICK_SHARE if quick else SHARE), EVENTS_MAX)
        cases[f"{name}, {size:,} events against {size // 10:,}"] = [(name, {"events": n}) for n in (size // 10, size)]
    stages = STAGES // 5 if quick else STAGES
    for name, extent in ("50 stages", "depth"), ("a fan-out of 20", "width"):
        changes = [(name, {"events": STAGED_EVENTS, extent: n}) for n in (stages // 10, stages)]
        cases[f"a {extent} of {stages} stages against {stages // 10}"] = changes
    found = in_fresh_process(_measure_all, cases)
    for interface in next(iter(found.values()))[0]:
        ratios = (
            Ratio(
                f"{interface}, at worst on {case}", whole[interface] * 1e3, tenth[interface] * 1e3, "ms", TARGET, GOAL
            )
            for case, (tenth, whole) in found.items()
        )
        yield max(ratios, key=lambda ratio: ratio.value)


def _measure_all(cases: dict[str, list[tuple[str, dict[str, Any]]]]) -> dict[str, list[dict[str, float]]]:
    _measure(Shape(STAGED_EVENTS))  # Pays for lazy imports and first-use caches.
    return {case: [_measure(replace(SHAPES[name], **size)) for name, size in sizes] for case, sizes in cases.items()}


def _flow(shape: Shape, rows: list[Any], folder: Path) -> nf.Flow:
    def sift(event: Any) -> Any:
        if event.value % 100 == 1:
            raise ValueError("refused")
        return event if event.value % 10 else None

    sift.__annotations__ = {"event": shape.model, "return": shape.model | None}
    source = nf.source("events", shape.model, rows)
    sifted = source >> nf.transform(sift, on_error="record")
    return nf.Flow("shaped", *shaped_paths(shape, source)[0], sifted, journals=folder)


def _measure(shape: Shape) -> dict[str, float]:
    rows, stage, watch = shape.rows(shape.events), shape.branches()[-1][-1], Stopwatch()
    altered = [row if index % CHANGED_EVERY else row | {"value": -1} for index, row in enumerate(rows)]
    with scratch_folder() as folder:
        flow = _flow(shape, rows, folder / "runs")
        path, changed = flow.run().path, _flow(shape, altered, folder / "changed").run().path
        targets = (folder / f"export-{number}" for number in count())
        command = [sys.executable, "-m", "notebookflow", "show", str(path), stage]
        actions: dict[str, Callable[[nf.Archive], Any]] = {
            "frame": lambda archive: archive.frame(stage, envelope=True),
            "trace": lambda archive: archive.trace(stage, shape.events - 1),
            "fate": lambda archive: archive.fate("events", shape.events // 2),
            "dropped": lambda archive: archive.dropped(),
            "errors": lambda archive: archive.errors(),
            "summary": lambda archive: archive.summary(),
            "sql": lambda archive: archive.sql(f"select sum(value) from {stage}"),
            "export to Parquet": lambda archive: archive.export(next(targets)),
            "export to JSON Lines": lambda archive: archive.export(next(targets), "jsonl"),
            "opening the explorer": lambda archive: nf.explore(archive.path.parents[1]).show(stage=stage),
            "`notebookflow show`": lambda archive: subprocess.check_output(command),
            "diff with 1% of the inputs changed": lambda archive: not archive.diff(changed).matches,
            "verify": lambda archive: flow.verify(archive).matches,
        }
        results = [watch.fastest(name, _on_opening(path, action), REPEAT_UNDER_S) for name, action in actions.items()]
    require_agreement("verdicts", [("the input", [True, True]), ("diff and verify", results[-2:])])
    return dict(watch.seconds)


def _on_opening(path: Path, action: Callable[[nf.Archive], Any]) -> Callable[[], Any]:
    return lambda: action(nf.Archive(path))
