"""A Graphviz graph that lays itself out in this process, so that no `dot` program has to be installed."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterable
from typing import Any

import graphviz

from notebookflow.viz import theme

_LAYING_OUT = threading.Lock()  # Graphviz keeps its parser and layout state in globals.


class Picture(graphviz.Digraph):  # type: ignore[misc]
    """A `graphviz.Digraph` whose display and `pipe()` use the Graphviz library inside pygraphviz's wheel."""

    fallback_html = ""  # Displayed where that library cannot load.

    def __repr__(self) -> str:
        return f"<graph of {self.name}>"

    def pipe(self, format: str | None = None, *, engine: str | None = None, encoding: str | None = None) -> bytes | str:
        """The picture as the bytes of an `svg`, `png` or `pdf` file, or as text if `encoding` is given."""
        with _LAYING_OUT:
            data: bytes = (
                _library().AGraph(string=self.source).draw(format=format or self.format, prog=engine or self.engine)
            )
        return data.decode(encoding) if encoding else data

    def inline(self, description: str) -> str:
        """The picture as part of an HTML page."""
        try:
            svg = str(self.pipe("svg", encoding="utf-8"))
        except ImportError:
            return self.fallback_html
        return theme.image(svg, description)

    def _repr_mimebundle_(
        self, include: Iterable[str] | None = None, exclude: Iterable[str] | None = None, **_: object
    ) -> dict[str, bytes | str]:
        try:
            return dict(super()._repr_mimebundle_(include, exclude))
        except ImportError:
            return {"text/html": self.fallback_html}


@functools.cache
def _library() -> Any:
    import pygraphviz

    # The wheel's Fontconfig is older than most systems' font settings. It complains about them once, straight to
    # file descriptor 2, and Jupyter would show that in red under the user's first graph.
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            pygraphviz.AGraph(string="digraph { a }").draw(format="svg", prog="dot")
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
    return pygraphviz
