"""The parts that static displays are made of. They take their colours from the notebook's theme.

Styles are inline, so an output needs nothing from any other. Where a page strips them, as JupyterLab does in a
notebook that is not trusted, the tags alone still say what changed. Arguments named `html` are already escaped.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from urllib.parse import quote

from notebookflow.viz.markup import element, escape, table, without_math

BORDER = "1px solid var(--jp-border-color2,#ddd)"
FAINT = "color:var(--jp-content-font-color2,#666)"
CODE = "font-family:var(--jp-code-font-family,monospace);font-size:12px;white-space:pre-wrap;overflow-wrap:anywhere"
CELL = "text-align:left;vertical-align:top;padding:3px 10px;max-width:none"

_TONES = {
    "good": "46,160,67",
    "bad": "248,81,73",
    "busy": "56,139,253",
    "warning": "210,153,34",
    "plain": "128,128,128",
}


def tint(tone: str, strength: float = 0.22) -> str:
    """A translucent background, under which the theme's text can be read on white and on black."""
    return f"background-color:rgba({_TONES[tone]},{strength})"


def card(*html: str) -> str:
    box = f"border:{BORDER};border-radius:6px;padding:10px 14px;overflow-x:auto"
    return without_math("\n", *html, style=f"{box};font-size:13px;color:var(--jp-content-font-color1,inherit)")


def badge(text: str, tone: str) -> str:
    return f'<span style="{tint(tone)};border-radius:10px;padding:2px 10px;font-weight:600">{escape(text)}</span>'


def faint(text: str) -> str:
    return f'<span style="{FAINT}">{escape(text)}</span>'


def bold(text: str) -> str:
    return f"<b>{escape(text)}</b>"


def line(*html: str, gap_px: int = 12) -> str:
    return f'<div style="margin-top:{gap_px}px;margin-bottom:4px">{" &nbsp;".join(html)}</div>\n'


def code(lines: Iterable[str]) -> str:
    return f'<div style="{CODE}">{"<br>".join(map(escape, lines))}</div>'


def image(svg: str, description: str) -> str:
    """An SVG file as an image. JupyterLab shows that in a notebook that is not trusted, where it strips an `<svg>`."""
    # Attributes stay legible, so that a notebook's tests can compare a graph's text and ignore its geometry.
    data = quote(svg[svg.index("<svg") :], safe=' ="/:,;()')
    return f'<img alt="{escape(description)}" style="max-width:100%" src=\'data:image/svg+xml,{data}\'>'


def cell(html: str, style: str = "") -> str:
    return element("td", html, style=f"{CELL};{style}")


def number(count: int, tone: str | None = None) -> str:
    """A cell for a count. Zero recedes, and any other number takes the tone."""
    style = FAINT if not count else tint(tone) if tone else ""
    return cell(f"{count:,}", f"text-align:right;font-variant-numeric:tabular-nums;{style}")


def grid(
    header: Sequence[str],
    rows: Iterable[Iterable[str]],
    numeric: Sequence[str] = (),
    style: str = "",
    ruled: bool = True,
) -> str:
    """A table of cells made by `cell` and `number`. The titles in `numeric` stand to the right."""
    head = (
        element("th", escape(title), style=f"{CELL};{'text-align:right' if title in numeric else ''}")
        for title in header
    )
    row_style = "background:none;" + (f"border-top:{BORDER}" if ruled else "")
    return table(
        head, rows, row_style, "\n", style=f"margin:0;border-collapse:collapse;font-size:12px;table-layout:auto;{style}"
    )
