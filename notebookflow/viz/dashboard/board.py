"""The dashboard. It reads the run's journals and never moves the run: only its controls do."""

from __future__ import annotations

import threading
import time
from contextlib import ExitStack
from importlib import resources

import ipywidgets as w

from notebookflow.archive.archive import Archive
from notebookflow.archive.reading.summary import history_counts, plural
from notebookflow.engine.run import Run
from notebookflow.graph.stages import Join, Sink
from notebookflow.graph.stateful import Stateful
from notebookflow.viz.dashboard import views
from notebookflow.viz.dashboard.controls import Controls
from notebookflow.viz.dashboard.form import Form
from notebookflow.viz.dashboard.refreshing import Rates, Refresher, Watcher
from notebookflow.viz.markup import escape, without_math
from notebookflow.viz.tables import note
from notebookflow.viz.widgets import Panel, badge, row, styled

CSS = resources.files(__package__).joinpath("dashboard.css").read_text(encoding="utf-8")


def dashboard(run: Run) -> Dashboard:
    """A live view of a run, with controls. It is also what a run displays as.

    >>> import dataclasses, notebookflow as nf
    >>> Tick = dataclasses.make_dataclass("Tick", [("n", int)])
    >>> with nf.Flow("clock", nf.source("ticks", Tick, nf.inbox()) >> nf.console("printer", Tick)).start() as run:
    ...     nf.dashboard(run)
    <Dashboard of 'clock'>
    """
    if not isinstance(run, Run):
        raise TypeError(
            f"dashboard() takes a Run, such as flow.start(), not {type(run).__name__}. "
            "For runs that have ended, use nf.explore(flow)."
        )
    return Dashboard(run)


class Dashboard(Panel):
    def __init__(self, run: Run) -> None:
        self.run = run
        self.on_close = ExitStack()
        self._archive = Archive(run.archive.path) if run.archive.path.exists() else None  # Read by `refresh` alone.
        self._drawing = threading.RLock()
        self._rates = Rates()
        self._watcher = Watcher(self.wake)
        # State is read between ticks. On a thread of its own, a slow handler holds up nothing else.
        self._refreshers = Refresher(self._refresh), Refresher(self._draw_state)
        super().__init__(f"Dashboard of {run.flow.name!r}", CSS)
        stages = run.stages
        self._stateful = [name for name, stage in stages.items() if isinstance(stage, Stateful | Join)]
        self._consoles = [name for name, stage in stages.items() if isinstance(stage, Sink) and stage.is_console]
        self._events_shown: object = None

        self.controls = Controls(self, list(stages))
        self.forms = {name: Form(self, name, cls) for name, cls in run.inboxes.items()}
        self.header = styled(w.HTML(), "nf-header")
        self.failure = styled(w.HTML(), "nf-alert", "nf-failure")
        self.graph = styled(w.HTML(), "nf-graph")
        self.counts = styled(w.HTML(), "nf-counts", "nf-scroll")
        self.stage = styled(w.ToggleButtons(options=list(stages), value=(self._stateful or [*stages])[-1]), "nf-tabs")
        self.events = styled(w.HTML(), "nf-events", "nf-scroll")
        self.state = styled(w.HTML(), "nf-state", "nf-scroll", "nf-alert")
        self.recorded = styled(w.HTML(), "nf-alert")
        self.plot = w.HTML()
        self.console = styled(w.HTML(), "nf-console")
        self.watch(self.stage, self.hurry)
        self._lay_out()

        self.on_close.enter_context(run.observed(self._watcher))
        if self._refresh():  # A tick that is waiting on middleware sends no news.
            self._refreshers[0].wake()
        self._refreshers[1].wake()

    def _lay_out(self) -> None:
        def card(*parts: w.Widget) -> w.VBox:
            return styled(w.VBox(parts), "nf-card")

        details = card(self.stage, self.plot, self.recorded, styled(row(self.events, self.state), "nf-pair"))
        side = styled(w.VBox([card(self.counts), details]), "nf-side")
        console = card(w.HTML(views.heading("Console")), self.console)
        cards = [*(form.widget for form in self.forms.values()), styled(console, *["nf-hidden"] * (not self._consoles))]
        self.show(
            row(self.header, self.controls.endings),
            self.controls.widget,
            self.alert,
            self.failure,
            styled(row(self.graph, side), "nf-body"),
            styled(row(*cards), "nf-body" if self.forms or self._consoles else "nf-hidden"),
        )

    def wake(self) -> None:
        for refresher in self._refreshers:
            refresher.wake()

    def hurry(self) -> None:
        """The user has done something, and is waiting to see it."""
        for refresher in self._refreshers:
            refresher.wake(at_once=True)

    def refresh(self) -> None:
        """Draw everything now. The dashboard does this by itself, a few times a second, while anything changes."""
        self._refresh()
        self._draw_state()

    def _refresh(self) -> bool:
        """Says whether the picture will go on changing without further news from the run."""
        with self._drawing, self.showing_errors():
            if not self.is_closed:
                return self._draw(self.run)
        return False

    def _draw(self, run: Run) -> bool:
        is_busy = run.is_busy  # Sinks deliver after the step that was announced.
        status = "stepping" if self.controls.is_stepping and run.status == "paused" else run.status
        title = f'<span class="nf-title">{escape(run.flow.name)}</span>{badge(status)}'
        self.controls.draw(run)
        for form in self.forms.values():
            form.send.disabled = not run.is_open
        self.failure.value = views.failure(run.failure)
        self.console.value = views.console(run.console, len(self._consoles) > 1)
        if self._archive is None or not self._archive.path.exists():  # A resume that was refused leaves none.
            self.header.value = title
            return False

        history, stage = self._archive.history(), self.stage.value
        counts, lit = history_counts(history), self._watcher.path()
        rates = self._rates.note(time.monotonic(), {row.stage: views.passed_on(row) for row in counts})
        chosen = next(row for row in counts if row.stage == stage)
        if fatal := history.manifest.get("failure"):
            counts = [row._replace(failed=max(row.failed, row.stage == fatal["stage"])) for row in counts]
        self.graph.value = views.themed(views.picture(history.manifest, counts, rates, lit))
        self.counts.value = views.counts_table(counts, rates, lit) + views.middleware_table(run.middleware())
        self.plot.value = views.throughput([sample[stage] for sample in self._rates.samples])
        if self._events_shown != chosen:
            self.events.value = views.latest_events(history, chosen)
            self.recorded.value = views.recorded_failure(history, stage)
            self._events_shown = chosen
        remarks = [plural(history.consumed.total(), "source event"), self.controls.remark]
        if status == "playing":
            remarks.append(f"up to {views.per_second(run.rate)}" if run.rate else "full speed")
        elif status in ("cancelled", "failed") and "replay" not in history.manifest:
            remarks.append("flow.resume() carries it on")
        self.header.value = title + note(" · ".join(filter(None, remarks)))
        return is_busy or any(rates.values())

    def _draw_state(self) -> None:
        with self.showing_errors():
            run, stage = vars(self).get("run"), self.stage.value
            if run is None or stage not in self._stateful:
                self.state.value = ""
                return
            with run.peek(stage, views.STATE_KEYS_MAX) as found:
                if found:
                    page = views.state(*found)
                else:
                    when = "once the run has caught up" if run.is_open else f"by run.state({stage!r})"
                    page = views.heading("State") + note(f"It is rebuilt from the journals {when}.")
            self.state.value = page

    def static_html(self) -> str:
        with self._drawing:
            if self.is_closed or self._archive is None or not self._archive.path.exists():
                return self.failure.value or note(repr(self))
            history = self._archive.history()
            counts = history_counts(history)
            parts = [
                f"<p><b>{escape(self.run.flow.name)}</b>: {self.run.status}. Run this cell for the live dashboard.</p>",
                views.picture(history.manifest, counts, {}, ()).inline("The stages and their counts"),
                views.counts_table(counts, {}, ()),
                *(views.latest_events(history, row) for row in counts if row.stage == self.stage.value and row.emitted),
                self.failure.value,
            ]
        return without_math(*parts)

    def release(self) -> None:
        for refresher in self._refreshers:
            refresher.close()
        self.controls.interrupt()
        with self._drawing:
            self.on_close.close()
            self._watcher.last_step = self._archive = None
            del self.run  # IPython may keep this widget, and a run is stopped once nothing refers to it.
