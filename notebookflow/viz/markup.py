"""The user's text goes into a page or a graph through these functions only, so that it stays text."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

CELL_CHARACTERS_MAX = 300  # Longer text ends in an ellipsis.

_CELL_STYLE = "text-align:left;vertical-align:top;white-space:pre-wrap;overflow-wrap:anywhere"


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


def table(caption: str, header: Sequence[str], rows: Iterable[Sequence[str | Sequence[str]]]) -> str:
    """An HTML table, coloured by the notebook's theme. A cell is a text or a list of lines."""
    head = "".join(_cell("th", title) for title in header)
    body = "".join(f"<tr>{''.join(_cell('td', cell) for cell in row)}</tr>" for row in rows)
    # The classes stop MathJax from reading the text between two dollar signs as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(caption)}</p>'
        f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>"
    )


def _cell(tag: str, content: str | Sequence[str]) -> str:
    lines = [content] if isinstance(content, str) else content
    return f'<{tag} style="{_CELL_STYLE}">{"<br>".join(map(escape, lines))}</{tag}>'
