"""The tables and notes of widgets, styled by `widgets.css`. Static displays have no style sheet, and use `theme`."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from notebookflow.viz.markup import escape

NUMBERS = (int, float, Decimal)


def note(text: str) -> str:
    return f'<span class="nf-note">{escape(text)}</span>'


def cell(text: str, is_number: bool = False, look: str = "", tag: str = "td", title: str = "") -> str:
    classes = f"{'nf-number' if is_number else ''} {look}".strip()
    attributes = "".join(
        f' {name}="{escape(value)}"' for name, value in (("class", classes), ("title", title)) if value
    )
    return f"<{tag}{attributes}>{escape(text)}</{tag}>"


def value_cell(value: Any) -> str:
    return cell(str(value), type(value) in NUMBERS, "nf-note" if value is None else "")


def grid(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """`rows` hold cells that are already HTML. A column's title stands over its numbers."""
    numeric = [any('class="nf-number' in cells[place] for cells in rows) for place in range(len(header))]
    head = "".join(cell(title, is_number, tag="th") for title, is_number in zip(header, numeric, strict=True))
    body = "".join(f"<tr>{''.join(cells)}</tr>" for cells in rows)
    return f'<table class="nf-table"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
