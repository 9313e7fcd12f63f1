"""How IPython displays the objects of the lower layers, which know nothing of pictures or HTML."""

from __future__ import annotations

import sys

from notebookflow.engine.flow import Flow
from notebookflow.engine.step import Step
from notebookflow.viz import markup

STEP_EVENTS_MAX = 10  # Per stage. The view says how many it left out.


def register() -> None:
    """Teach the running IPython shell, if there is one, to display flows and steps."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return
    shell.display_formatter.mimebundle_formatter.for_type(Flow, _flow_bundle)
    shell.display_formatter.formatters["text/html"].for_type(Step, step_html)


def _flow_bundle(flow: Flow) -> dict[str, bytes | str]:
    from notebookflow.viz.topology import draw  # Graphviz loads when the first flow is displayed.

    return draw(flow)._repr_mimebundle_()


def step_html(step: Step) -> str:
    """A row for each stage: how many events it emitted, and the first of them."""
    rows = ([stage, f"{step.count(stage):,}", _events(step, stage)] for stage in step.stages)
    return markup.table(step.title(), ["stage", "emitted", "events"], rows)


def _events(step: Step, stage: str) -> list[str]:
    lines = [repr(event) for event in step.head(stage, STEP_EVENTS_MAX)]
    if left_out := step.count(stage) - len(lines):
        lines.append(f"… and {left_out:,} more")
    if remarks := step.remarks(stage):
        lines.append(f"({', '.join(remarks)})")
    return lines
