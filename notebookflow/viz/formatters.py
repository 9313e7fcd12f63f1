"""How IPython displays the objects of the lower layers, which know nothing of pictures or HTML."""

from __future__ import annotations

import sys

from notebookflow.engine.flow import Flow
from notebookflow.engine.step import Step

from notebookflow.viz import markup
from notebookflow.viz.drawing import draw

STEP_EVENTS_MAX = 10  # Per stage. The view says how many it left out.


def register() -> None:
    """Teach the running IPython shell, if there is one, to display flows and steps."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return
    shell.display_formatter.mimebundle_formatter.for_type(Flow, lambda flow: draw(flow)._repr_mimebundle_())
    shell.display_formatter.formatters["text/html"].for_type(Step, step_html)


def step_html(step: Step) -> str:
    """A row for each stage: how many events it emitted, and the first of them."""
    caption = f"Took {step.events:,} source event{'' if step.events == 1 else 's'}."
    if step.done:
        caption += " The input has ended."
    rows = ([stage, _counts(step, stage), _events(step, stage)] for stage in step.stages)
    return markup.table(caption, ["stage", "emitted", "events"], rows)


def _counts(step: Step, stage: str) -> list[str]:
    lost = {"dropped": step.dropped.get(stage), "failed": step.failed.get(stage)}
    return [f"{step.count(stage):,}", *(f"{count:,} {what}" for what, count in lost.items() if count)]


def _events(step: Step, stage: str) -> list[str]:
    lines = [repr(event) for event in step.head(stage, STEP_EVENTS_MAX)]
    if left_out := step.count(stage) - len(lines):
        lines.append(f"… and {left_out:,} more")
    if stage in step.placeholders:
        lines.append("(placeholder)")
    return lines
