"""The tables and notes of widgets, styled by `widgets.css`. Static displays have no style sheet, and use `theme`."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from notebookflow.viz.markup import element, escape, inert, table

NUMBERS = (int, float, Decimal)


def note(text: str) -> str:
    return element("span", escape(text), classes="nf-note")


def problem(text: str, tag: str = "span") -> str:
    return element(tag, escape(text), classes="nf-problem")


def cell(text: str, is_number: bool = False, look: str = "", tag: str = "td", title: str = "") -> str:
    return element(tag, escape(text), classes=f"{'nf-number' if is_number else ''} {look}".strip(), title=inert(title))


def value_cell(value: Any) -> str:
    return cell(str(value), type(value) in NUMBERS, "nf-note" if value is None else "")


def grid(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """`rows` hold cells that are already HTML. A column's title stands over its numbers."""
    numeric = [any('class="nf-number' in cells[place] for cells in rows) for place in range(len(header))]
    head = (cell(title, is_number, tag="th") for title, is_number in zip(header, numeric, strict=True))
    return table(head, rows, classes="nf-table")
