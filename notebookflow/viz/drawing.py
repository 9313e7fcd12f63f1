"""`nf.draw`. Graphviz is imported on the first call, not with the package."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from notebookflow.engine.flow import Flow

from notebookflow.archive.archive import Archive

if TYPE_CHECKING:
    from notebookflow.viz.picture import Picture


def draw(flow_or_archive: Flow | Archive | str | os.PathLike[str]) -> Picture:
    """The stages and edges of a flow, or of the flow that wrote an archive, as a `graphviz.Digraph`.

    It displays in Jupyter, and `.pipe("svg")` gives a file's bytes, with no Graphviz installed on the system.

    >>> import dataclasses, notebookflow as nf
    >>> Tick = dataclasses.make_dataclass("Tick", [("n", int)])
    >>> flow = nf.Flow("clock", nf.source("ticks", Tick) >> nf.console("printer", Tick))
    >>> "ticks -> printer" in nf.draw(flow).source
    True
    """
    from notebookflow.viz.topology import topology

    if isinstance(flow_or_archive, Flow):
        return topology(flow_or_archive.describe())
    if isinstance(flow_or_archive, str | os.PathLike):
        return topology(Archive(flow_or_archive).manifest)
    raise TypeError(
        f"draw() takes a Flow, an Archive or an archive's path, not {type(flow_or_archive).__name__}. "
        "Wrap stages in nf.Flow(name, ...), and for a run pass run.archive."
    )
