"""A trace or a fate as HTML: the part of the flow that it passes through, and a few of each stage's events."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from notebookflow.archive.reading.summary import plural
from notebookflow.archive.tracing.lineage_frame import Lineage
from notebookflow.viz import theme
from notebookflow.viz.markup import escape
from notebookflow.viz.picture import Picture
from notebookflow.viz.topology import topology

STAGE_ROWS_MAX = 6  # In the table, which says how many it left out.
STAGE_SEQS_MAX = 3  # In the graph.

_TONES = {"failed": "bad", "dropped": "warning", "waiting": "busy"}


def lineage_html(trace: pd.DataFrame) -> str:
    """Display what `Archive.trace` or `Archive.fate` returned."""
    if not isinstance(trace, Lineage) or not {"stage", "seq"} <= set(trace.columns):
        return str(pd.DataFrame(trace)._repr_html_())  # type: ignore[operator]
    stage, seq = trace.start
    facts = f"{plural(len(trace), 'event')} in {plural(trace['stage'].nunique(), 'stage')}"
    title = [theme.bold(f"{'Fate' if trace.is_forward else 'Trace'} of {stage} {seq}"), theme.faint(facts)]
    if trace.is_partial:
        title.append(theme.badge("only the latest inputs of a fold", "warning"))
    return theme.card(
        theme.line(*title, gap_px=2),
        '<div style="display:flex;flex-wrap:wrap;align-items:flex-start;gap:10px 24px;margin-top:12px">',
        lineage_graph(trace).inline("The lineage graph"),
        f'<div style="flex:1 1 420px">{theme.grid(list(map(str, trace.columns)), _rows(trace), ["seq"])}</div></div>',
    )


def lineage_graph(trace: Lineage) -> Picture:
    """One node for each stage that was reached, so that the picture is no larger for a million events."""
    notes = {str(stage): _seqs(rows.tolist()) for stage, rows in trace.groupby("stage", sort=False)["seq"]}
    followed = set(trace.followed)
    for (at, outcome), count in Counter((ending.at, ending.outcome) for ending in trace.endings).items():
        notes[at] = [*notes.get(at, []), f"{count:,} {outcome}"]
    ended = {(ending.stage, ending.at) for ending in trace.endings}
    edges = [
        edge
        for edge in trace.manifest["edges"]
        if {edge["from"], edge["to"]} <= notes.keys()
        and ((edge["from"], edge["to"], edge["kind"]) in followed or (edge["from"], edge["to"]) in ended)
    ]
    stages = {name: stage for name, stage in trace.manifest["stages"].items() if name in notes}
    description = {"flow": "lineage", "stages": stages, "edges": edges}
    return topology(description, {name: "\n".join(lines) for name, lines in notes.items()}, [trace.start[0]])


def _seqs(seqs: list[int]) -> list[str]:
    if len(seqs) <= STAGE_SEQS_MAX:
        return [f"seq {', '.join(map(str, seqs))}"]
    return [plural(len(seqs), "event"), f"seq {min(seqs)} … {max(seqs)}"]


def _rows(trace: Lineage) -> Iterator[list[str]]:
    for stage, rows in trace.groupby("stage", sort=False):
        # First the events that ended somewhere, then those nearest to either end.
        places = np.arange(len(rows))
        rank = np.minimum(places, places[::-1])
        if "outcome" in rows:
            rank = np.where(rows["outcome"].notna(), rank - len(rows), rank)
        previous = -1
        for place in [*sorted(np.argsort(rank, kind="stable")[:STAGE_ROWS_MAX].tolist()), len(rows)]:
            if left_out := place - previous - 1:
                yield [f'<td colspan="{rows.shape[1]}" style="{theme.CELL}">{theme.faint(f"… {left_out:,} more")}</td>']
            if (previous := place) < len(rows):
                row = rows.iloc[place]
                style = theme.tint("busy", 0.14) if (stage, row["seq"]) == trace.start else ""
                yield [_cell(name, value, style) for name, value in row.items()]


def _cell(column: object, value: Any, style: str) -> str:
    if isinstance(value, dict):
        return theme.cell(theme.code([", ".join(f"{name}={field!r}" for name, field in value.items())]), style)
    if pd.isna(value) is True:
        return theme.cell("", style)
    if column == "outcome" and value in _TONES:
        return theme.cell(theme.badge(value, _TONES[value]), style)
    return theme.cell(escape(str(value)), f"text-align:right;{style}" if column == "seq" else style)
