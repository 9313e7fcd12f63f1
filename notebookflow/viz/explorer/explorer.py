"""The explorer as a whole: the list of runs, and the views of the chosen one."""

from __future__ import annotations

import os
import threading
from functools import partial
from importlib import resources
from pathlib import Path

import ipywidgets as w

from notebookflow.archive.archive import Archive
from notebookflow.archive.diffs.diff import Diff
from notebookflow.archive.reading.guard import guarded
from notebookflow.archive.reading.summary import plural
from notebookflow.archive.runs import Listing, listings
from notebookflow.engine.flow import Flow
from notebookflow.engine.run import Run
from notebookflow.errors import ArchiveError, FlowError
from notebookflow.viz.explorer.actions import flow_obstacle, is_sharded, obstacle
from notebookflow.viz.explorer.events import EventsView
from notebookflow.viz.explorer.listing import runs_html
from notebookflow.viz.explorer.moment import MomentView
from notebookflow.viz.explorer.picker import Picker
from notebookflow.viz.explorer.toolbar import Toolbar
from notebookflow.viz.markup import escape, without_math
from notebookflow.viz.static import archive_html
from notebookflow.viz.tables import note
from notebookflow.viz.widgets import Panel, error_html, row, styled

PAGE_RUNS = 6
EVENTS, HISTORY, SUMMARY, RESULT = "Events", "History", "Summary", "Result"
CSS = resources.files(__package__).joinpath("explorer.css").read_text(encoding="utf-8")


def explore(flow_or_folder: Flow | str | os.PathLike[str] = "journals") -> Explorer:
    """Browse a flow's runs, trace their rows, and replay, verify, resume or fork them. A folder opens read-only."""
    if not isinstance(flow_or_folder, Flow | str | os.PathLike):
        raise TypeError(
            f"explore() takes a Flow or a folder of journals, not {type(flow_or_folder).__name__}. "
            "For a run, pass run.flow."
        )
    return Explorer(
        flow_or_folder if isinstance(flow_or_folder, Flow) else Path(flow_or_folder).expanduser().absolute()
    )


class Explorer(Panel):
    """Made by `nf.explore`. `archive` is the run on show; `run` and `diff` are what the last action gave."""

    def __init__(self, source: Flow | Path) -> None:
        self._runs = listings(source)  # First, so that a wrong folder leaves no half-made widget.
        self._source, self.flow = source, source if isinstance(source, Flow) else None
        super().__init__(f"Explorer of {source.name!r}" if self.flow else "Explorer", CSS)
        self.archive: Archive | None = None
        self._listing: Listing | None = None
        self._tab = EVENTS
        self._lock = threading.RLock()
        self.runs = Picker(self, PAGE_RUNS, self.show, self._list)
        self.events, self.moment = EventsView(self), MomentView(self, self._moved)
        self.toolbar = Toolbar(self, self._act, self.refresh, partial(self._open_tab, RESULT))
        self.summary, self._heading = w.HTML(), styled(w.HTML(), "nf-fill")
        self._problem = styled(w.HTML(), "nf-alert")
        views = {EVENTS: self.events.widget, HISTORY: self.moment.widget, SUMMARY: self.summary}
        self._views = {name: styled(view, "nf-view") for name, view in (views | {RESULT: self.toolbar.result}).items()}
        self.tabs = {name: self.button(name, partial(self._open_tab, name)) for name in self._views}
        tabs = styled(row(*self.tabs.values()), "nf-switch")
        self._body = styled(w.VBox([self.moment.bar, tabs, *self._views.values()]), "nf-view")
        header = row(self._heading, self.runs.pager, self.button("Refresh", self.refresh, "refresh"))
        runs = styled(self.runs.widget, "nf-runs")
        styled(self, "nf-explorer")
        super().show(header, runs, self.toolbar.widget, self.alert, self._problem, self._body)
        self._open_tab(EVENTS)
        with self.showing_errors():
            self._select(self._default(), None, None)

    @property
    def run(self) -> Run | None:
        return self.toolbar.run

    @property
    def diff(self) -> Diff | None:
        return self.toolbar.diff

    def show(
        self,
        run: Archive | Run | str | os.PathLike[str] | None = None,
        stage: str | None = None,
        page: int | None = None,
    ) -> None:
        """Show a run (an archive, its path or its id), one of its stages, and a page, counted from 0."""
        if page is not None and (type(page) is not int or page < 0):
            raise ValueError(f"page= is a whole number of 0 or more, not {page!r}.")
        with self._lock:
            if run is not None or stage is not None or page is not None:
                self._open_tab(EVENTS if stage or page is not None or self._tab == RESULT else self._tab)
            listing = self._listing if run is None else self._find(run)
            with guarded(Path(listing.path if listing else "")):
                self._select(listing, stage, page)

    def choose(self, seq: int) -> None:
        """Show the trace of a row of the stage on show."""
        self.events.choose(seq)
        self._open_tab(EVENTS)

    def refresh(self) -> None:
        """Read the folder again."""
        with self._lock:
            if not self.is_closed:
                self._runs = listings(self._source)
                same = (each for each in self._runs if self._listing and each.path == self._listing.path)
                self._select(next(same, None) or self._default(), None, None)

    def _default(self) -> Listing | None:
        """The newest run that is not a replay, as for the flow's own methods."""
        name = self.flow.name if self.flow else None
        return max(reversed(self._runs), key=lambda run: (run.flow == name, run.kind != "replay"), default=None)

    def _find(self, run: Archive | Run | str | os.PathLike[str]) -> Listing:
        name = Path(run.archive if isinstance(run, Run) else run).name
        if all(each.run_id != name for each in self._runs):
            self._runs = listings(self._source)
        if found := next((each for each in self._runs if each.run_id == name), None):
            return found
        raise ArchiveError(f"This explorer has no run {name!r}. Give an archive, its path or its id.")

    def _select(self, listing: Listing | None, stage: str | None, page: int | None) -> None:
        is_other = not (listing and self._listing and listing.path == self._listing.path)
        self._listing = listing
        self._list(self._runs[::-1].index(listing) // PAGE_RUNS if listing and is_other else self.runs.page)
        if is_other or listing is None or listing.problem:
            self.archive = None
        self._problem.value = "" if listing else note("No runs yet. flow.run() or flow.start() makes one.")
        if listing and self.archive is None:
            try:
                archive = Archive(listing.path)
                archive.readers()
                self.archive = archive
            except (ArchiveError, OSError) as error:
                self._listing, self._problem.value = listing._replace(problem=str(error)), error_html(error)
        self._body.layout.display = None if self.archive else "none"
        has_order = not is_sharded(listing)  # Shards have no moment in common.
        self.moment.bar.layout.display = self.tabs[HISTORY].layout.display = None if has_order else "none"
        if self.archive and has_order:
            self.moment.show(self.archive, flow_obstacle(self.flow, listing) or self.flow or "")
        elif self.archive and self._tab == HISTORY:
            self._tab = EVENTS
        self.toolbar.offer(self.flow, self._listing, self.moment.upto)
        if self.archive:
            self._open_tab(self._tab)
            self.events.show(self.archive, stage, page)
            if is_other:
                self.toolbar.reattach(self.archive)

    def _list(self, page: int) -> None:
        name = self.flow.name if self.flow else self._source.name
        facts = plural(len(self._runs), "run") + ("" if self.flow else ", read-only")
        self._heading.value = f'<span class="nf-title">{escape(name)}</span>{note(facts)}'
        shown = [self._runs[-1 - place] for place in self.runs.turn(page, len(self._runs))]
        self.runs.fill(runs_html(shown, self._runs) if shown else "", [run.run_id for run in shown], "Show run")
        self.runs.mark(self._listing and self._listing.run_id)
        self.runs.pager.layout.display = None if self.runs.pages > 1 else "none"

    def _open_tab(self, name: str) -> None:
        """A view is read from disk only while it is open."""
        self._tab = name
        for each, view in self._views.items():
            view.layout.display = None if each == name else "none"
            self.tabs[each].button_style = "info" if each == name else ""
        self.tabs[RESULT].layout.display = None if self.run else "none"
        if name == HISTORY:
            self.moment.render()
        else:
            self.moment.cancel()
        if name == SUMMARY and self.archive:
            self.summary.value = archive_html(self.archive)

    def _moved(self) -> None:
        self.toolbar.offer(self.flow, self._listing, self.moment.upto)
        self._open_tab(HISTORY)

    def _act(self, action: str) -> None:
        with self._lock:
            chosen = self.archive
            self.refresh()  # Another process may have changed the run since it was listed.
            if cause := obstacle(action, self.flow, self._listing) or (self.archive is not chosen and "It is gone."):
                raise FlowError(f"{action} does not apply. {cause}")
            assert self.flow and self.archive
            self.toolbar.start(action, self.flow, self.archive, self.moment.upto)

    def static_html(self) -> str:
        newest = self._runs[: -PAGE_RUNS - 1 : -1]
        parts = [self._heading.value, runs_html(newest, self._runs, dated=False)]
        if self.archive:
            parts += [archive_html(self.archive), f"<p><b>{escape(self.events.stage.value)}</b></p>"]
            parts.append(self.events.rows.table.value)
        return without_math(*parts)

    def release(self) -> None:
        self.toolbar.release()
