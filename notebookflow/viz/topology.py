"""A flow's stages and edges as a picture, made from its description alone, so an archive draws without its code.

Jupyter shows an SVG as an image, out of reach of the theme. So stages bring their own background, and edges use
colours that can be read on both white and black.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any

from notebookflow.archive.archive import Archive
from notebookflow.engine.flow import Flow
from notebookflow.viz import markup, theme
from notebookflow.viz.picture import Picture

Description = Mapping[str, Any]  # "flow", "stages" and "edges", as in a run's manifest.

STAGES_ACROSS_MAX = 4  # A longer path is drawn downwards, where it need not shrink to fit the page.
WIDTH_INCHES_MAX = 8.5  # Of a path drawn across: a notebook's width on a small laptop.

_NO_GRAPHVIZ = (
    "Drawing it needs pygraphviz, which could not be loaded. "
    "On Debian or Ubuntu: apt install libglib2.0-0 libxext6 libxrender1"
)
_FONT = "Courier"  # The one font that Graphviz measures well on a machine with no fonts.
_INK, _FAINT_INK, _LINE, _HIGHLIGHT = "#1f2328", "#4b535d", "#7a7a7a", "#e5484d"
_KINDS = {
    "source": {"shape": "box", "style": "filled,rounded", "fillcolor": "#d3f0d9"},
    "transform": {"shape": "box", "style": "filled", "fillcolor": "#d6e8fb"},
    "stateful": {"shape": "cylinder", "style": "filled", "fillcolor": "#fdeab8"},
    "join": {"shape": "octagon", "style": "filled", "fillcolor": "#e8dcfa", "margin": "0.08,0.03"},
    "sink": {"shape": "note", "style": "filled", "fillcolor": "#fadbd8"},
}
_EDGES = {
    "stream": {"color": _LINE, "fontcolor": _LINE},
    "catalog": {"color": "#9160d9", "fontcolor": "#9160d9", "style": "dashed", "arrowhead": "odiamond"},
    "feedback": {"color": "#c2610c", "fontcolor": "#c2610c", "style": "dotted", "penwidth": "2"},
}


def draw(flow_or_archive: Flow | Archive | str | os.PathLike[str]) -> Picture:
    """The stages and edges of a flow, or of the flow that wrote an archive, as a `graphviz.Digraph`.

    It displays in Jupyter, and `.pipe("svg")` gives a file's bytes, with no Graphviz installed on the system.

    >>> import dataclasses, notebookflow as nf
    >>> Tick = dataclasses.make_dataclass("Tick", [("n", int)])
    >>> flow = nf.Flow("clock", nf.source("ticks", Tick) >> nf.console("printer", Tick))
    >>> "ticks -> printer" in nf.draw(flow).source
    True
    """
    if isinstance(flow_or_archive, Flow):
        return topology(flow_or_archive.describe())
    if isinstance(flow_or_archive, str | os.PathLike):
        return topology(Archive(flow_or_archive).manifest)
    raise TypeError(
        f"draw() takes a Flow, an Archive or an archive's path, not {type(flow_or_archive).__name__}. "
        "Wrap stages in nf.Flow(name, ...), and for a run pass run.archive."
    )


def topology(
    description: Description, notes: Mapping[str, str] | None = None, highlight: Collection[str] = ()
) -> Picture:
    """Draw a flow. `notes` adds lines under a stage's name; `highlight` marks stages and the edges among them."""
    stages, edges = description["stages"], description["edges"]
    # DOT gives colons and backslashes in an id a meaning, so only a plain name is its own id.
    ids = {name: name if name.isidentifier() else f"stage {n}" for n, name in enumerate(stages)}
    picture = Picture(
        description["flow"] if description["flow"].isidentifier() else "flow",
        graph_attr={"bgcolor": "transparent", "ranksep": "0.25", "pad": "0.1"},
        node_attr={"fontname": _FONT, "fontsize": "12", "fontcolor": _INK, "color": _LINE, "margin": "0.18,0.1"},
        edge_attr={"fontname": _FONT, "fontsize": "10", "arrowsize": "0.8"},
    )
    if _longest_path(description) <= STAGES_ACROSS_MAX:
        picture.graph_attr |= {"rankdir": "LR", "size": f"{WIDTH_INCHES_MAX},1000"}
    marked = {"color": _HIGHLIGHT, "penwidth": "2.5"}
    for name, stage in stages.items():
        look = _KINDS[stage["kind"]] | (marked if name in highlight else {})
        if stage["placeholder"]:
            look |= {"style": look["style"] + ",dashed", "fillcolor": "#f3f3f3"}
        details = _details(stage) + (notes[name].split("\n") if notes and name in notes else [])
        picture.node(ids[name], _stage_label(name, details), **look)
    for edge in edges:
        look = _EDGES[edge["kind"]] | (marked if edge["from"] in highlight and edge["to"] in highlight else {})
        lines = "<br/>".join(f" {markup.graph_text(line)} " for line in _carried(edge)) or " "
        picture.edge(ids[edge["from"]], ids[edge["to"]], f"<{lines}>", **look)
    picture.fallback_html = _as_table(description)
    return picture


def _details(stage: Description) -> list[str]:
    kind = f"live {stage['kind']}" if stage.get("live") else stage["kind"]
    return [kind, "placeholder"] if stage["placeholder"] else [kind]


def _carried(edge: Description) -> list[str]:
    return [*edge["types"], *([] if edge["kind"] == "stream" else [f"({edge['kind']})"])]


def _stage_label(name: str, details: list[str]) -> str:
    rows = [f"<b>{markup.graph_text(name)}</b>"]
    rows += [f'<font point-size="10" color="{_FAINT_INK}">{markup.graph_text(line)}</font>' for line in details]
    cells = "".join(f"<tr><td>{row}</td></tr>" for row in rows)
    return f'<<table border="0" cellspacing="0" cellpadding="1">{cells}</table>>'


def _longest_path(description: Description) -> int:
    depth = dict.fromkeys(description["stages"], 1)
    position = {name: n for n, name in enumerate(depth)}  # Stages are listed in topological order.
    for edge in sorted(description["edges"], key=lambda edge: position[edge["to"]]):
        if edge["kind"] != "feedback":
            depth[edge["to"]] = max(depth[edge["to"]], depth[edge["from"]] + 1)
    return max(depth.values(), default=0)


def _as_table(description: Description) -> str:
    inputs: dict[str, list[str]] = {name: [] for name in description["stages"]}
    for edge in description["edges"]:
        inputs[edge["to"]].append(f"{edge['from']}: {' '.join(_carried(edge))}")
    rows = (
        map(theme.cell, [theme.bold(name), theme.faint(", ".join(_details(stage))), theme.code(inputs[name])])
        for name, stage in description["stages"].items()
    )
    return theme.card(
        theme.line(theme.bold(description["flow"]), theme.faint(_NO_GRAPHVIZ), gap_px=2),
        theme.grid(["stage", "kind", "takes"], rows),
    )
