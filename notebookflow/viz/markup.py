"""The user's text goes into a page or a graph through these functions only, so that it stays text."""

from __future__ import annotations

import html
from collections.abc import Iterable

CELL_CHARACTERS_MAX = 300  # Longer text ends in an ellipsis.
# These stop MathJax from reading the text between two dollar signs as a formula.
NO_MATH_CLASSES = ("tex2jax_ignore", "mathjax_ignore")


def inert(text: str) -> str:
    """One line, with its control characters spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def escape(text: str) -> str:
    """One line of HTML. A character that cannot be seen, or that XML forbids, is spelled as in a Python string."""
    if len(text) > CELL_CHARACTERS_MAX:
        text = text[: CELL_CHARACTERS_MAX - 1] + "…"
    return html.escape(inert(text))


def graph_text(text: str) -> str:
    """Text for an HTML-like Graphviz label, where a backslash would otherwise start a substitution."""
    return escape(text).replace("\\", "\\\\")


def element(tag: str, inner: str, **attributes: str) -> str:
    """`inner` is already HTML. `classes` stands for `class`, and an empty attribute is left out."""
    named = {"class": attributes.pop("classes", "")} | attributes
    opening = "".join(f' {name}="{html.escape(value)}"' for name, value in named.items() if value)
    return f"<{tag}{opening}>{inner}</{tag}>"


def table(
    header: Iterable[str], rows: Iterable[Iterable[str]], row_style: str = "", end: str = "", **attributes: str
) -> str:
    """Cells that are already HTML, with `end` after each row. `theme` and `tables` give it its two looks."""
    body = "".join(element("tr", "".join(cells), style=row_style) + end for cells in rows)
    return element("table", f"<thead><tr>{''.join(header)}</tr></thead><tbody>{end}{body}</tbody>", **attributes)


def without_math(*parts: str, style: str = "") -> str:
    return element("div", "".join(parts), classes=" ".join(NO_MATH_CLASSES), style=style)
