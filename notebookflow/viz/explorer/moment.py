"""A run as it was after some number of source events: read from its journals, and never written anywhere."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import ipywidgets as w

from notebookflow.archive.archive import Archive
from notebookflow.archive.reading.reader import StageReader
from notebookflow.archive.reading.summary import plural
from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.layout import DROPPED, ERRORS, REPEATS, side
from notebookflow.engine.flow import Flow
from notebookflow.engine.inputs.script import origins_upto
from notebookflow.errors import ResumeError
from notebookflow.viz.dashboard import views
from notebookflow.viz.explorer.latest import Latest
from notebookflow.viz.explorer.rows import read_page
from notebookflow.viz.markup import escape
from notebookflow.viz.tables import cell, grid, note, problem
from notebookflow.viz.widgets import Panel, error_html, row, styled

LATEST_OUTPUTS_MAX = 3  # Of each stage.
STATE_KEYS_MAX = 50  # The view says how many it left out.


class MomentView:
    def __init__(self, panel: Panel, on_move: Callable[[], None]) -> None:
        self._archive: Archive | None = None
        self._flow: Flow | str = ""
        self._is_loading = False
        self._on_move = on_move
        self._counting, self._refolding = Latest(panel), Latest(panel)
        self.slider = styled(w.IntSlider(max=0, readout=False), "nf-fill")
        self.back = panel.button("", partial(self._nudge, -1), "step-backward", "One event back")
        self.forward = panel.button("", partial(self._nudge, 1), "step-forward", "One event on")
        self.position = styled(w.HTML(), "nf-position")
        self.bar = styled(row(self.back, self.slider, self.forward, self.position), "nf-timeline")
        self.counts, self.state = w.HTML(), styled(w.HTML(), "nf-scroll", "nf-past-state")
        self.stage = w.Dropdown(description="State of")
        self.widget = w.VBox([self.counts, row(self.stage), self.state])
        panel.watch(self.slider, self._moved)
        panel.watch(self.stage, self._moved)

    @property
    def upto(self) -> int | None:
        """None at the slider's far end, which takes in whatever the end of input flushed."""
        return None if self.slider.value == self.slider.max else int(self.slider.value)

    def show(self, archive: Archive, flow: Flow | str) -> None:
        """`flow` is a flow, or the reason why there is none to rebuild state with."""
        history, upto = archive.history(), self.upto if archive is self._archive else None
        self._archive, self._flow, self._is_loading = archive, flow, True
        try:
            self.slider.max = history.consumed.total()
            self.slider.value = self.slider.max if upto is None else upto
            kinds = {name: stage["kind"] for name, stage in history.manifest["stages"].items()}
            names = [name for wanted in ("stateful", "join") for name, kind in kinds.items() if kind == wanted]
            self.stage.options = names
            if self.stage.value is None and names:
                self.stage.value = names[0]
            self.stage.layout.display = None if names and isinstance(flow, Flow) else "none"
        finally:
            self._is_loading = False
        self._label()

    def _nudge(self, by: int) -> None:
        self.slider.value += by

    def _label(self) -> None:
        value, total = self.slider.value, self.slider.max
        self.position.value = f"after <b>{value:,}</b> of {plural(total, 'source event')}"
        self.back.disabled, self.forward.disabled = value == 0, value == total

    def _moved(self) -> None:
        if not self._is_loading:
            self._label()
            self._on_move()

    def render(self) -> None:
        if self._archive:
            self._counting.submit(partial(self._count, self._archive.history(), self.upto))
            self._refolding.submit(partial(self._refold, self._archive, self._flow, self.stage.value, self.upto))

    def cancel(self) -> None:
        self._refolding.submit(None)

    def _count(self, history: History, upto: int | None) -> None:
        html = counts_html(history, upto)
        self._counting.check()
        self.counts.value = html

    def _refold(self, archive: Archive, flow: Flow | str, stage: str | None, upto: int | None) -> None:
        if stage is None or isinstance(flow, str):
            self.state.value = note(
                f"State is rebuilt with the flow's code. {flow}" if stage else "No stage keeps any."
            )
            return
        total = max(1, origins_upto(archive.history(), upto))

        def report(origins: int) -> None:
            self._refolding.check()
            self.state.value = note(f"Rebuilding state… {origins / total:.0%}")

        try:
            report(0)
            state = flow.state(archive, stage, upto, report)
            html = _state_html(state, bool(getattr(flow.stages[stage], "key", True)))
        except ResumeError as refusal:
            html = problem(str(refusal))
        except Exception as error:
            self._refolding.check()
            html = error_html(error)
        self._refolding.check()
        self.state.value = html


def counts_html(history: History, upto: int | None) -> str:
    """For each stage, how many rows it had by then, and the last of them."""
    origin, rows = origins_upto(history, upto), []
    for name in history.manifest["stages"]:
        reader = StageReader(history, name)
        count = min(reader.rows_before(origin), reader.visible)
        seqs, columns = read_page(reader, range(max(0, count - LATEST_OUTPUTS_MAX), count))
        lines = [
            f"{note(str(seq))} " + escape(", ".join(f"{key}={values[place]!r}" for key, values in columns.items()))
            for place, seq in enumerate(seqs)
        ]
        meter = f'<div class="nf-meter"><div style="width:{count / max(1, reader.visible):.1%}"></div></div>'
        rows.append(
            [
                f"<td><b>{escape(name)}</b> {note(reader.kind)}</td>",
                f'<td class="nf-number"><b>{count:,}</b> {note(f"of {reader.visible:,}")}{meter}</td>',
                *(_losses(history, name, table, origin) for table in (DROPPED, ERRORS)),
                f'<td class="nf-code nf-latest">{"".join(f"<div>{line}</div>" for line in lines[::-1])}</td>',
            ]
        )
    return grid(["stage", "emitted", "dropped", "failed", "latest outputs"], rows)


def _losses(history: History, stage: str, table: str, origin: int) -> str:
    """An input that was rejected has no origin, and so no place in the history but its end."""
    journal = history.journal(side(stage, table))
    count = journal.rows + (history.journal(side(stage, REPEATS)).rows if table == DROPPED else 0)
    if origin < history.origins:
        origins = (batch["_origin"].fill_null(-1).to_numpy() for batch in journal.batches())
        count = sum(int(((each >= 0) & (each < origin)).sum()) for each in origins)
    return cell(f"{count:,}", True, "nf-problem" if count else "nf-note")


def _state_html(state: Any, is_keyed: bool) -> str:
    if not is_keyed:
        return views.state(None, [(None, state)])
    return views.state(len(state), list(islice(state.items(), STATE_KEYS_MAX)))
