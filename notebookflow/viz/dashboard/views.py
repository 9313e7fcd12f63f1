"""The dashboard's HTML. However much a run holds, each piece reads and shows a bounded part of it."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import islice
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from notebookflow.archive.reading import losses
from notebookflow.archive.reading.summary import StageCounts
from notebookflow.archive.storage.history import History
from notebookflow.engine.guarding import Standing
from notebookflow.errors import HandlerError
from notebookflow.events.records import is_record
from notebookflow.viz.dashboard.refreshing import SAMPLES_MAX
from notebookflow.viz.markup import CELL_CHARACTERS_MAX, escape
from notebookflow.viz.picture import Picture
from notebookflow.viz.tables import NUMBERS, cell, grid, note
from notebookflow.viz.topology import topology
from notebookflow.viz.widgets import error_html, preformatted

LATEST_EVENTS_MAX = 5
STATE_KEYS_MAX = 20
COLUMNS_MAX = 30
ITEMS_MAX = 8  # Of a container inside a cell.
DEPTH_MAX = 3
CONSOLE_LINES_MAX = 200
NOTE_WIDTH = 17  # Padding the notes keeps the graph still while its numbers grow.


def heading(title: str, subject: str = "") -> str:
    return f'<div class="nf-heading">{title} <span>{escape(subject)}</span></div>'


def per_second(rate: float) -> str:
    size, unit = next(((size, unit) for size, unit in ((1e6, "M"), (1e3, "k")) if rate >= size * 0.9995), (1, ""))
    return f"{rate / size:.{3 if rate >= 10 else 2}g}{unit}/s"


def passed_on(row: StageCounts) -> int:
    """An inbox journals an event on admitting it, which may be long before the flow takes it."""
    return row.processed if row.kind == "source" else row.emitted


def picture(
    description: Mapping[str, Any], counts: list[StageCounts], rates: Mapping[str, float], lit: Collection[str]
) -> Picture:
    notes = {}
    for row in counts:
        flowing = f"{passed_on(row):,}" + (f" · {per_second(rates[row.stage])}" if rates.get(row.stage) else "")
        lost = [f"{count:,} {what}" for what, count in (("dropped", row.dropped), ("failed", row.failed)) if count]
        notes[row.stage] = "\n".join([flowing.center(NOTE_WIDTH), *lost])
    return topology(description, notes, lit)


def themed(graph: Picture) -> str:
    """As part of the page, where the theme's colours can reach it."""
    try:
        svg = str(graph.pipe("svg", encoding="utf-8"))
    except ImportError:
        return graph.fallback_html
    return svg[svg.index("<svg") :]


def counts_table(counts: list[StageCounts], rates: Mapping[str, float], lit: Collection[str]) -> str:
    rows = []
    for row in counts:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in row.reasons.items())
        rate = rates.get(row.stage, 0)
        cells = [
            cell(row.stage + (" (placeholder)" if row.placeholder else ""), look="nf-lit" * (row.stage in lit)),
            *(cell(f"{count:,}", True, "" if count else "nf-zero") for count in (row.received, passed_on(row))),
            cell(per_second(rate), True, "" if rate else "nf-zero"),
            cell(f"{row.pending:,}", True, "" if row.pending else "nf-zero"),
            cell(f"{row.dropped:,}", True, "nf-dropped" if row.dropped else "nf-zero", title=reasons),
            cell(f"{row.failed:,}", True, "nf-problem" if row.failed else "nf-zero"),
        ]
        rows.append(cells)
    titles = ("stage", "in", "out", "rate", "pending", "dropped", "failed")
    return grid(titles, rows)


def middleware_table(standings: list[Standing]) -> str:
    rows = []
    for place, name, state in standings:
        look = "nf-problem" if state.get("circuit", "closed") != "closed" else ""
        rows.append([cell(place), cell(name), cell(" · ".join(f"{k} {v}" for k, v in state.items()), look=look)])
    return grid(("place", "middleware", "state"), rows) if rows else ""


def _fields_of(value: Any) -> Mapping[str, Any] | None:
    if isinstance(value, BaseModel):
        return vars(value)
    if is_record(type(value)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def brief(value: Any, depth: int = 0) -> str:
    """Like `repr`, but it looks at only the first items of a container. `reprlib` sorts all of a dict's keys."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, str | bytes):
        start = value[: CELL_CHARACTERS_MAX + 1]
        return start if isinstance(start, str) and not depth else repr(start)
    if isinstance(value, Decimal | date | time | timedelta | UUID):
        return str(value)
    if (fields := _fields_of(value)) is not None:
        ends, size = (f"{type(value).__name__}(", ")"), len(fields)
        parts = (f"{name}={brief(item, depth + 1)}" for name, item in fields.items())
    elif isinstance(value, Mapping):
        ends, size = ("{", "}"), len(value)
        parts = (f"{brief(key, depth + 1)}: {brief(item, depth + 1)}" for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset | deque):
        ends = ("(", ")") if isinstance(value, tuple) else ("{", "}") if isinstance(value, set) else ("[", "]")
        size, parts = len(value), (brief(item, depth + 1) for item in value)
    else:
        return repr(value)
    shown = list(islice(parts, ITEMS_MAX if depth < DEPTH_MAX else 0))
    return ", ".join(shown + [f"… {size - len(shown):,} more"] * (size > len(shown))).join(ends)


def _records(index: str | None, records: Sequence[tuple[Any, Mapping[str, Any]]]) -> str:
    names = list(dict.fromkeys(name for _, fields in records for name in fields))
    shown = names[:COLUMNS_MAX]
    numeric = {name for _, fields in records for name in shown if type(fields.get(name)) in NUMBERS}
    header = [index, *shown] if index else shown
    rows = []
    for key, fields in records:
        cells = [cell(brief(key), look="nf-note")] if index else []
        cells += [cell(brief(fields[name]) if name in fields else "", name in numeric) for name in shown]
        rows.append(cells)
    return grid(header, rows) + (note(f"… and {len(names) - len(shown)} more columns") if names != shown else "")


def latest_events(history: History, row: StageCounts) -> str:
    """Newest first."""
    seqs = range(max(0, row.emitted - LATEST_EVENTS_MAX), row.emitted)
    if not seqs:
        return heading("Latest events") + note("None yet.")
    events = losses.events_at(history, [(row.stage, seq) for seq in seqs])
    records = list(zip(seqs, events, strict=True))[::-1]
    return heading("Latest events", f"{len(seqs)} of {row.emitted:,}") + _records("seq", records)


def state(size: int | None, first: list[tuple[Any, Any]]) -> str:
    """From what `Run.peek` gives."""
    if not first:
        return heading("State") + note("Empty so far.")
    records = [(key, _fields_of(value) or {"value": value}) for key, value in first]
    if size is None:
        return heading("State") + _records(None, records)
    return heading("State", f"{len(first)} of {size:,} keys") + _records("key", records)


def throughput(rates: Sequence[float]) -> str:
    peak, height = max(rates, default=0), 40
    width = max(len(rates), SAMPLES_MAX // 4)
    heights = [0.0] * (width - len(rates)) + [rate / (peak or 1) * (height - 2) for rate in rates]
    line = " ".join(f"{x},{height - 1 - y:.1f}" for x, y in enumerate(heights))
    return heading("Throughput", f"now {per_second(rates[-1] if rates else 0)}, peak {per_second(peak)}") + (
        f'<svg class="nf-plot" viewBox="0 0 {width - 1} {height}" preserveAspectRatio="none">'
        f'<polygon points="0,{height} {line} {width - 1},{height}"/><polyline points="{line}"/></svg>'
    )


def console(lines: Sequence[tuple[str, str]], is_named: bool) -> str:
    """`is_named` puts its sink's name before each line."""
    shown = [f"{stage}: {text}" if is_named else text for stage, text in lines[-CONSOLE_LINES_MAX:]]
    earlier = ["… earlier lines are in the archive"] if len(lines) > len(shown) else []
    return preformatted("\n".join(earlier + shown)) if lines else note("Nothing printed yet.")


def _failed(title: str, event: Any, traceback: str) -> str:
    on = "" if event is None else f"<div>Event: <code>{escape(brief(event))}</code></div>"
    return f'<div class="nf-error"><b>{escape(title)}</b>{on}{preformatted(traceback)}</div>'


def failure(error: BaseException | None) -> str:
    if not isinstance(error, HandlerError):
        return error_html(error) if error else ""
    return _failed(f"{error.stage} failed, and the run stopped", error.event, error.traceback or str(error))


def recorded_failure(history: History, stage: str) -> str:
    """The newest failure that the stage went on from."""
    last = losses.latest_failure(history, stage)
    return _failed(f"The latest failure at {stage}", last.event, last.traceback or last.message) if last else ""
