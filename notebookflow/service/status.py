"""How a run stands now. It is read from the run's counters without taking a turn, so a busy run is never waited for."""

from __future__ import annotations

from typing import Any

from notebookflow.archive.reading.summary import StageCounts, stage_counts
from notebookflow.engine.run import Run


def why_not_ready(run: Run) -> str | None:
    runner = run.runner
    if not runner.is_open or runner.admissions.refusal:  # The input has ended, or a sync failed.
        return "closed"
    return "catching_up" if runner.catch_up is not None or runner.is_catching_up else None


def live_counts(run: Run) -> list[StageCounts]:
    """A row for each stage, which may trail by the tick under way. There are none until a resume has caught up."""
    runner = run.runner
    if runner.catch_up:
        return []
    # In the reverse of the order in which a tick writes them, so that nothing is counted before it has happened.
    try:
        delivered = runner.writer.cursors.counts()
    except ValueError:  # The run has ended and released its cursors.
        delivered = runner.writer.manifest.get("delivered", {})
    counts = runner.counts.copy() + runner.admissions.counts.copy()
    emitted = runner.emitted.copy()
    rows = emitted | runner.admissions.admitted.copy()
    return stage_counts(runner.writer.manifest, counts, rows, emitted, delivered)


def topology(run: Run) -> dict[str, Any]:
    """Stages, edges, event types and counts, for JSON. It holds no handler source, path, event or error message."""
    manifest = run.runner.writer.manifest
    counts = {row.stage: _counts(row) for row in live_counts(run)}
    stages = [
        {
            "name": name,
            "kind": stage["kind"],
            "types": [schema["event_type"] for schema in stage["schemas"]],
            "live": stage["live"],
            "placeholder": stage["placeholder"],
            "counts": counts.get(name),
        }
        for name, stage in manifest["stages"].items()
    ]
    return {
        "flow": manifest["flow"],
        "run_id": manifest["run_id"],
        "status": run.status,
        "stages": stages,
        "edges": [dict(edge) for edge in manifest["edges"]],
    }


def _counts(row: StageCounts) -> dict[str, Any]:
    return {key: value for key, value in row._asdict().items() if key not in ("stage", "kind", "placeholder")}
