"""An archive, a diff and a step as HTML that needs no kernel. None of it holds a run id, a time or a path."""

from __future__ import annotations

import re
from collections.abc import Iterator

from notebookflow.archive.archive import Archive
from notebookflow.archive.diffs.diff import Diff
from notebookflow.archive.reading.summary import StageCounts, plural
from notebookflow.archive.storage.manifest import Manifest
from notebookflow.engine.step import Step
from notebookflow.events import tagged
from notebookflow.viz import changes, theme
from notebookflow.viz.markup import escape

STEP_EVENTS_MAX = 10  # Per stage. The view says how many it left out.
TRACEBACK_LINES_MAX = 30

_STATUS_TONES = {"completed": "good", "running": "busy", "cancelled": "warning", "failed": "bad", "crashed": "bad"}
_KINSHIPS = {
    "replay": "a replay",
    "fork": "a fork",
    "resume": "resumed from an earlier run",
    "repair": "saved from a damaged archive",
    "resumed_by": "resumed since",
}
_COUNT_TONES = {"received": None, "emitted": None, "dropped": "warning", "failed": "bad", "pending": "busy"}
_FOLDER = re.compile(r'File "(?:[^"]*[/\\])?(?:\d+\.py|([^"/\\]*))", ')  # A cell's file is named by a number.


def archive_html(archive: Archive) -> str:
    """The run's status, its graph with counts, what became of each stage's events, and the failure that stopped it."""
    status, manifest, (_, counts) = archive.status, archive.manifest, archive.counts()
    facts = [plural(archive.events, "source event")]
    facts += [f"{plural(it['count'], 'shard')} by {it['key']}"] if (it := manifest.get("shards")) else []
    facts += [text for key, text in _KINSHIPS.items() if manifest.get(key)]
    title = theme.bold(manifest["flow"]), theme.badge(status, _STATUS_TONES[status]), theme.faint(" · ".join(facts))
    return theme.card(
        theme.line(*title, gap_px=2),
        '<div style="display:flex;flex-wrap:wrap;align-items:center;gap:10px 32px;margin-top:12px">',
        _graph(manifest, counts),
        _summary(counts),
        "</div>",
        _failure(manifest["failure"]) if manifest.get("failure") else "",
    )


def _graph(manifest: Manifest, counts: list[StageCounts]) -> str:
    from notebookflow.viz.topology import topology  # Graphviz loads when the first graph is displayed.

    notes = {row.stage: f"{row.emitted:,} {'delivered' if row.kind == 'sink' else 'emitted'}" for row in counts}
    picture = topology(manifest, notes, [manifest["failure"]["stage"]] if manifest.get("failure") else [])
    return picture.inline(f"The stages of {manifest['flow']}")


def _summary(counts: list[StageCounts]) -> str:
    notes = [[f"{count:,} {reason}" for reason, count in row.reasons.items()] for row in counts]
    rows = (
        [
            theme.cell(theme.bold(row.stage)),
            theme.cell(theme.faint(f"{row.kind}, placeholder" if row.placeholder else row.kind)),
            *(theme.number(getattr(row, what), tone) for what, tone in _COUNT_TONES.items()),
            *([theme.cell(escape(", ".join(note)))] if any(notes) else []),
        ]
        for row, note in zip(counts, notes, strict=True)
    )
    return theme.grid(["stage", "kind", *_COUNT_TONES, *["why dropped"] * any(notes)], rows, list(_COUNT_TONES))


def _failure(failure: Manifest) -> str:
    place = "" if failure["stage"] is None else f" in {failure['stage']!r}"
    parts = [theme.line(theme.bold(f"Stopped by {failure['error']}{place}"), escape(failure["message"]), gap_px=0)]
    if failure["event"] is not None:
        parts.append(theme.code([f"event: {tagged.loads(failure['event'], {})!r}"]))
    lines = _FOLDER.sub(lambda file: f"{file[1] or 'Cell'}, ", failure["traceback"]).splitlines()
    if len(lines) > TRACEBACK_LINES_MAX:
        lines = ["… errors() has the whole traceback", *lines[-TRACEBACK_LINES_MAX:]]
    parts.append(theme.code(lines))
    style = f"{theme.tint('bad', 0.12)};border-radius:4px;padding:8px 12px;margin-top:12px"
    return f'<div style="{style}">{"".join(parts)}</div>'


def diff_html(diff: Diff) -> str:
    """The verdict, the first changed rows of each stage, and the source of each handler that changed."""
    verdict = theme.line(theme.badge(diff.title(), "good" if diff.matches else "bad"), gap_px=2)
    return theme.card(verdict, *changes.changed_rows(diff), *changes.changed_code(diff))


def step_html(step: Step) -> str:
    """A row for each stage: how many events it emitted, and the first of them."""
    rows = (
        [
            theme.cell(theme.bold(stage) if step.count(stage) else theme.faint(stage)),
            theme.number(step.count(stage)),
            theme.cell("".join(_step_events(step, stage))),
        ]
        for stage in step.stages
    )
    return theme.card(
        theme.line(theme.bold(step.title()), gap_px=2), theme.grid(["stage", "emitted", "events"], rows, ["emitted"])
    )


def _step_events(step: Step, stage: str) -> Iterator[str]:
    lines = [repr(event) for event in step.head(stage, STEP_EVENTS_MAX)]
    if left_out := step.count(stage) - len(lines):
        lines.append(f"… and {left_out:,} more")
    if lines:
        yield theme.code(lines)
    if remarks := step.remarks(stage):
        tone = "bad" if step.failed.get(stage) else "warning" if step.dropped.get(stage) else "plain"
        yield f'<span style="{theme.tint(tone)}">({escape(", ".join(remarks))})</span>'
