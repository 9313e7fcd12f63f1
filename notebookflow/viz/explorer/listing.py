"""The table of runs: newest first, each with its status and where it came from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from notebookflow.archive.runs import Listing
from notebookflow.viz.tables import cell, grid
from notebookflow.viz.widgets import badge


def runs_html(shown: Sequence[Listing], every: Sequence[Listing], dated: bool = True) -> str:
    """Runs are numbered by age, which is easier to follow down a table than their ids."""
    numbers = {run.run_id: f"#{number}" for number, run in enumerate(every, 1)}
    has_several = len({run.flow for run in every if run.flow}) > 1
    rows = []
    for run in shown:
        cells = [f"<td><b>{numbers[run.run_id]}</b></td>", *([cell(run.flow or "")] if has_several else [])]
        cells += [f"<td>{badge(run.status)}</td>", cell(_lineage(run, numbers))]
        cells.append(cell("") if run.events is None else cell(f"{run.events:,}", True))
        if dated:
            cells.append(cell(f"{run.started.astimezone():%Y-%m-%d %H:%M:%S}" if run.started else ""))
            cells.append(cell(run.run_id, look="nf-note nf-code"))
        rows.append(cells)
    header = ["run", *(["flow"] if has_several else []), "status", "lineage", "source events"]
    return grid(header + (["started", "id"] if dated else []), rows)


def _lineage(run: Listing, numbers: Mapping[str, str]) -> str:
    if run.problem:
        return ""
    gone = "a run that is not here"
    text = f"{run.kind} of {numbers.get(run.parent, gone)}" if run.parent else "original"
    return f"{text}, resumed as {numbers.get(run.successor, gone)}" if run.successor else text
