"""The body of a diff's display: changed cells in their rows, and changed handlers side by side."""

from __future__ import annotations

from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import groupby, islice, zip_longest
from typing import Any

from notebookflow.archive.diffs.diff import CodeChange, Diff, describe
from notebookflow.archive.diffs.difference import ABSENT, WHOLE_EVENT, WHOLE_STAGE, Difference
from notebookflow.archive.reading.summary import plural
from notebookflow.viz import theme
from notebookflow.viz.markup import escape

ROWS_PER_STAGE_MAX = 10
COLUMNS_MAX = 12  # Changed fields are kept first.
CODE_LINES_MAX = 80  # Per handler.
CONTEXT_LINES = 6  # Unchanged lines shown around a changed one.


def changed_rows(diff: Diff) -> Iterator[str]:
    for stage, group in groupby(diff.differences, lambda difference: difference.stage):
        differences = list(group)
        if differences[0].field == WHOLE_STAGE:
            yield theme.line(theme.bold(stage), theme.faint(describe(differences[0])))
            continue
        yield theme.line(theme.bold(stage), theme.faint(plural(len(differences), "difference")))
        # An event that was added has the seq of the later run, so it may share one with another row.
        by_row = groupby(differences, lambda each: id(each) if each.field == WHOLE_EVENT else (each.seq,))
        rows = [list(row) for _, row in islice(by_row, ROWS_PER_STAGE_MAX)]
        yield from _stage_table(diff, rows)
        if left_out := len(differences) - sum(map(len, rows)):
            yield theme.line(theme.faint(f"… and {left_out:,} more in frame()"), gap_px=4)


def _stage_table(diff: Diff, rows: list[list[Difference]]) -> Iterator[str]:
    events = [_event(diff, row[0]) for row in rows]
    changed = dict.fromkeys(each.field for row in rows for each in row if each.field != WHOLE_EVENT)
    names = dict.fromkeys(name for event in events for name in event) | changed
    kept = list(changed | names)[:COLUMNS_MAX]
    shown = [name for name in names if name in kept]
    yield theme.grid(["seq", *shown], (_cells(row, event, shown) for row, event in zip(rows, events, strict=True)))
    if left_out := len(names) - len(shown):
        yield theme.line(theme.faint(f"… and {plural(left_out, 'more field')}"), gap_px=4)


def _event(diff: Diff, difference: Difference) -> Any:
    """The row that a difference is in: as it was before, unless it is new."""
    if difference.field == WHOLE_EVENT:
        return difference.after if difference.before is None else difference.before
    assert difference.seq is not None
    return diff.before.readers()(difference.stage).read(difference.seq, difference.seq + 1).events.decode()[0]


def _cells(row: list[Difference], event: dict[str, Any], names: list[str]) -> Iterator[str]:
    first = row[0]
    if first.field == WHOLE_EVENT:
        word, tone = ("added", "good") if first.before is None else ("removed", "bad")
        for text in (f"{first.seq} {word}", *(repr(event[name]) if name in event else "" for name in names)):
            yield theme.cell(escape(text), f"{theme.CODE};{theme.tint(tone)}")
        return
    yield theme.cell(str(first.seq), f"{theme.CODE};{theme.FAINT}")
    changes = {difference.field: difference for difference in row}
    for name in names:
        if change := changes.get(name):
            before, after = _from_first_change(repr(change.before), repr(change.after))
            yield theme.cell(f"{_marked('del', before)} → {_marked('ins', after)}", theme.CODE)
        else:
            yield theme.cell(escape(repr(event.get(name, ABSENT))), theme.CODE)


def _from_first_change(before: str, after: str, lead: int = 40) -> tuple[str, str]:
    """Long values are cut off at the end, so a long start that they share is left out."""
    shared = next((n for n, pair in enumerate(zip_longest(before, after)) if pair[0] != pair[1]), 0)
    return (before, after) if shared <= 2 * lead else (f"…{before[shared - lead :]}", f"…{after[shared - lead :]}")


def _marked(tag: str, text: str) -> str:
    tint = theme.tint("bad" if tag == "del" else "good", 0.28)
    return f'<{tag} style="{tint};text-decoration:none;border-radius:3px;padding:1px 4px">{escape(text)}</{tag}>'


def changed_code(diff: Diff) -> Iterator[str]:
    for change in diff.changed_code():
        rows = list(_code_rows(change))
        yield theme.line(theme.bold(change.stage), theme.faint(f"{change.role} changed"), gap_px=16)
        yield theme.grid(["before", "after"], rows[:CODE_LINES_MAX], style="table-layout:fixed;width:100%", ruled=False)
        if len(rows) > CODE_LINES_MAX:
            yield theme.line(theme.faint("… and more in changed_code()"), gap_px=4)


def _code_rows(change: CodeChange) -> Iterator[list[str]]:
    before, after = ((text or "(no source)").expandtabs(4).splitlines() for text in (change.before, change.after))
    shown_to = 0
    for hunk in SequenceMatcher(None, before, after).get_grouped_opcodes(CONTEXT_LINES):
        if hunk[0][1] > shown_to:
            yield [_code_cell("…")] * 2
        for verdict, start, shown_to, new_start, new_stop in hunk:
            marks = (" ", " ") if verdict == "equal" else ("-", "+")
            for pair in zip_longest(before[start:shown_to], after[new_start:new_stop]):
                yield [_code_cell(text, mark) for text, mark in zip(pair, marks, strict=True)]
    if shown_to < len(before):
        yield [_code_cell("…")] * 2


def _code_cell(text: str | None, mark: str = " ") -> str:
    if text is None:
        return theme.cell("", theme.tint("plain", 0.08))
    tint = {"-": theme.tint("bad"), "+": theme.tint("good")}.get(mark, "")
    return theme.cell(escape(f"{mark} {text}"), f"{theme.CODE};padding:1px 10px;{tint}")
