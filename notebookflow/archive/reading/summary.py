"""What became of every event, from counters alone: an archive's summary and a live display share this arithmetic.

Of what a stage received, each event is processed, dropped, failed or pending. An `unrouted` drop is the exception:
it is one of the stage's outputs, which no edge took.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.layout import OWN, REASONS, count_key
from notebookflow.archive.storage.manifest import Manifest, input_edges


class EdgeCounts(NamedTuple):
    upstream: str
    stage: str
    kind: str
    received: int
    processed: int
    dropped: int
    failed: int
    pending: int
    reasons: dict[str, int]


class StageCounts(NamedTuple):
    stage: str
    kind: str
    placeholder: bool
    received: int
    processed: int
    emitted: int
    dropped: int
    failed: int
    pending: int
    reasons: dict[str, int]


def _reasons(counts: Mapping[str, int], stage: str, edges: Iterable[int]) -> dict[str, int]:
    totals = Counter[str]()
    for edge in edges:
        totals.update({reason: counts.get(count_key(stage, edge, reason), 0) for reason in REASONS})
    return dict(+totals)


def _edges_into(stage: str, edges: list[dict[str, Any]], counts: Mapping[str, int]) -> list[EdgeCounts]:
    rows = []
    for number, edge in enumerate(edges):
        received, processed, failed = (
            counts.get(count_key(stage, number, what), 0) for what in ("received", "processed", "failed")
        )
        reasons = _reasons(counts, stage, [number])
        dropped = sum(reasons.values())
        held = received - processed - dropped - failed
        rows.append(EdgeCounts(edge["from"], stage, edge["kind"], received, processed, dropped, failed, held, reasons))
    return rows


def edge_counts(manifest: Manifest, counts: Mapping[str, int]) -> list[EdgeCounts]:
    """One row for each edge. An event has crossed an edge into a sink once it is committed for delivery."""
    return [row for stage, edges in input_edges(manifest).items() for row in _edges_into(stage, edges, counts)]


def stage_counts(
    manifest: Manifest,
    counts: Mapping[str, int],
    rows: Mapping[str, int],
    consumed: Mapping[str, int],
    delivered: Mapping[str, int],
) -> list[StageCounts]:
    """One row for each stage, from the length of each journal and how far each source and sink has got."""
    table, inputs = [], input_edges(manifest)
    for name, stage in manifest["stages"].items():
        edges = _edges_into(name, inputs[name], counts)
        reasons = _reasons(counts, name, range(OWN, len(edges)))
        failed = counts.get(count_key(name, OWN, "failed"), 0) + sum(edge.failed for edge in edges)
        received, processed = sum(edge.received for edge in edges), sum(edge.processed for edge in edges)
        emitted, pending = rows.get(name, 0), sum(edge.pending for edge in edges)
        if stage["kind"] == "source":
            received, processed = emitted + failed + reasons.get("duplicate", 0), consumed.get(name, 0)
            pending = emitted - processed
        elif stage["kind"] == "sink":
            undelivered = emitted - delivered.get(name, 0)
            emitted = processed = processed - undelivered
            pending += undelivered
        kind, placeholder, dropped = stage["kind"], bool(stage.get("placeholder")), sum(reasons.values())
        table.append(
            StageCounts(name, kind, placeholder, received, processed, emitted, dropped, failed, pending, reasons)
        )
    return table


def history_counts(history: History) -> list[StageCounts]:
    rows = {name: journal.rows for name, journal in history.journals.items()}
    return stage_counts(history.manifest, history.counts, rows, history.consumed, history.delivered)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def count_lines(table: list[StageCounts]) -> list[str]:
    """A line of text for each stage: what it emitted, and anything that did not get through."""
    width, lines = max((len(row.stage) for row in table), default=0), []
    for row in table:
        parts = [f"{row.emitted:,} {'delivered' if row.kind == 'sink' else 'emitted'}"]
        if row.dropped:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in row.reasons.items())
            parts.append(f"{row.dropped:,} dropped ({reasons})")
        parts += [f"{count:,} {what}" for what, count in (("failed", row.failed), ("pending", row.pending)) if count]
        lines.append(f"  {row.stage:<{width}}  {', '.join(parts)}{' [placeholder]' if row.placeholder else ''}")
    return lines
