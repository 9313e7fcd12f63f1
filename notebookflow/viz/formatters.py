"""How IPython displays the objects of the lower layers, which know nothing of pictures or HTML."""

from __future__ import annotations

import sys
from types import TracebackType
from typing import TYPE_CHECKING

from notebookflow.archive.archive import Archive
from notebookflow.archive.diffs.diff import Diff
from notebookflow.engine.failures import is_ours
from notebookflow.engine.flow import Flow
from notebookflow.engine.run import Run
from notebookflow.engine.step import Step
from notebookflow.errors import FlowError
from notebookflow.viz.static import archive_html, diff_html, step_html

if TYPE_CHECKING:
    import pandas as pd


def register() -> None:
    """Teach the running IPython shell, if there is one, to display flows, runs, steps, archives, diffs and errors."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return
    shell.display_formatter.mimebundle_formatter.for_type(Flow, _flow_bundle)
    if hasattr(shell, "kernel"):  # A terminal shows no widgets, and its console sinks must go on printing.
        shell.display_formatter.ipython_display_formatter.for_type(Run, _display_run)
    for kind, html in ((Archive, archive_html), (Diff, diff_html), (Step, step_html)):
        shell.display_formatter.formatters["text/html"].for_type(kind, html)
    # By name, because the class needs pandas.
    shell.display_formatter.formatters["text/html"].for_type_by_name(
        "notebookflow.archive.tracing.lineage_frame", "Lineage", _lineage_html
    )
    FlowError._render_traceback_ = _traceback_lines  # type: ignore[attr-defined]


def _traceback_lines(error: FlowError) -> list[str]:
    """The message says what is wrong, so only `%xmode Verbose` shows the package's own frames. `%debug` has them."""
    renderer = sys.modules["IPython"].get_ipython().InteractiveTB
    frames = error.__traceback__ if renderer.mode == "Verbose" else _without_ours(error.__traceback__)
    return list(renderer.structured_traceback(type(error), error, frames))


def _without_ours(frames: TracebackType | None) -> TracebackType | None:
    kept, shorter = [], None
    while frames:
        if not is_ours(frames.tb_frame):
            kept.append(frames)
        frames = frames.tb_next
    for each in reversed(kept):
        shorter = TracebackType(shorter, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return shorter


def _display_run(run: Run) -> None:
    from notebookflow.viz.cells import output_forgetter
    from notebookflow.viz.dashboard import dashboard

    board = dashboard(run)
    board.on_close.callback(output_forgetter(run))  # Or `Out` would keep every run of a re-run cell open.
    board._ipython_display_()


def _lineage_html(trace: pd.DataFrame) -> str:
    from notebookflow.viz.lineage import lineage_html

    return lineage_html(trace)


def _flow_bundle(flow: Flow) -> dict[str, bytes | str]:
    from notebookflow.viz.topology import draw  # Graphviz loads when the first flow is displayed.

    return draw(flow)._repr_mimebundle_()
