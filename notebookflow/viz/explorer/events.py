"""One stage's rows, a page at a time, with a filter and the trace of a chosen row."""

from __future__ import annotations

import threading
from functools import partial

import ipywidgets as w

from notebookflow.archive.archive import Archive
from notebookflow.archive.reading.reader import StageReader
from notebookflow.archive.reading.summary import plural
from notebookflow.errors import FlowError, InvalidInput
from notebookflow.viz.explorer.latest import Latest
from notebookflow.viz.explorer.picker import Picker
from notebookflow.viz.explorer.rows import Search, read_page
from notebookflow.viz.lineage import lineage_html
from notebookflow.viz.tables import cell, grid, note, problem, value_cell
from notebookflow.viz.widgets import Panel, row, styled

PAGE_ROWS = 10
TRACE_FOLDED_MAX = 50  # Of a fold's inputs, a trace follows only the latest.


class EventsView:
    def __init__(self, panel: Panel) -> None:
        self._archive: Archive | None = None
        self._name = ""
        self._search: Search | None = None
        self._chosen: int | None = None
        self._lock = threading.RLock()
        self._searching, self._tracing = Latest(panel), Latest(panel)
        self.stage = w.Dropdown(tooltip="Stage")
        self.filter = styled(
            w.Text(placeholder="Filter: any text, or column > value", continuous_update=False), "nf-fill"
        )
        self.more = styled(panel.button("Search on", self._scan, "search"), "nf-hidden")
        self.rows = Picker(panel, PAGE_ROWS, self._clicked, self.turn)
        self.status, self.trace = styled(w.HTML(), "nf-fill"), styled(w.HTML(), "nf-trace")
        panel.watch(self.stage, self._stage_picked)
        panel.watch(self.filter, self._filtered)
        footer = row(self.status, self.more, self.rows.pager)
        self.widget = w.VBox([row(self.stage, self.filter), self.rows.widget, footer, self.trace])

    def _reader(self) -> StageReader:
        if self._archive is None:
            raise FlowError("The explorer has no run to show.")
        return self._archive.readers()(self._name)

    def show(self, archive: Archive, stage: str | None, page: int | None) -> None:
        """What is left out stays as it was, as far as the run allows."""
        with self._lock:
            names = list(archive.manifest["stages"])
            name = archive.readers()(stage).name if stage else self._name if self._name in names else names[0]
            is_other_stage, is_other_run = name != self._name, archive is not self._archive
            self._archive, self._name = archive, ""  # New options reset the dropdown, which is not the user's pick.
            self.stage.options = names
            self.stage.value = name
            self._name = name
            if is_other_stage or is_other_run:
                self._tracing.submit(None)
                self._chosen, self.trace.value = None, ""
                if is_other_stage:
                    self.filter.value = ""
                self._filtered(page or 0)
            else:
                self.turn(self.rows.page if page is None else page)

    def _stage_picked(self) -> None:
        if self._archive and self._name and self.stage.value != self._name:
            self.show(self._archive, self.stage.value, None)

    def turn(self, page: int) -> None:
        with self._lock:
            reader, search = self._reader(), self._search
            places = self.rows.turn(page, len(search.matches) if search else reader.visible)
            seqs, columns = read_page(
                reader, search.matches[places.start : places.stop] if search and places else places
            )
            cells = [
                [cell(str(seq), True, "nf-note"), *map(value_cell, values)]
                for seq, *values in zip(seqs, *columns.values(), strict=True)
            ]
            self.rows.fill(grid(["seq", *columns], cells), seqs, "Trace row")
            self.rows.mark(self._chosen)
            text = plural(reader.visible, "row")
            if search:
                text = f"{len(search.matches):,} of {text} match"
                if search.scanned < reader.visible:
                    text = f"{len(search.matches):,} found in the first {search.scanned:,} of {reader.visible:,} rows"
            self.status.value = note(f"{text}. Choose one to trace it." if seqs else f"{text}.")

    def _filtered(self, page: int = 0) -> None:
        with self._lock:
            self._searching.submit(None)
            self._search = None
            self.more.add_class("nf-hidden")
            try:
                self._search = Search(self._reader(), self.filter.value) if self.filter.value.strip() else None
            except FlowError as error:
                self._refuse(error)
                return
            self.turn(page)
            self._scan()

    def _refuse(self, error: FlowError) -> None:
        self._search = None
        self.turn(0)
        self.status.value = problem(f"Not filtered. {error}")

    def _scan(self) -> None:
        if self._search:
            self.more.add_class("nf-hidden")
            self._searching.submit(partial(self._scan_now, self._search, self._reader()))

    def _scan_now(self, search: Search, reader: StageReader) -> None:
        def report() -> None:
            with self._lock:
                self._searching.check()
                self.turn(self.rows.page)

        try:
            search.scan(reader, report)
        except InvalidInput as error:
            with self._lock:
                self._searching.check()
                self._refuse(error)
            return
        with self._lock:
            self._searching.check()
            if search.scanned < reader.visible:
                self.more.remove_class("nf-hidden")

    def _clicked(self, seq: int) -> None:
        self.rows.mark(seq)
        self.trace.value = note(f"Tracing row {seq}…")
        self._tracing.submit(partial(self._trace, seq, self._tracing))

    def choose(self, seq: int) -> None:
        self._tracing.submit(None)
        self._trace(seq, None)
        if seq not in self.rows.keys and not self._search:
            self.turn(seq // PAGE_ROWS)

    def _trace(self, seq: int, job: Latest | None) -> None:
        html = ""
        try:
            name = self._reader().name
            assert self._archive is not None
            html = lineage_html(self._archive.trace(name, seq, limit=TRACE_FOLDED_MAX))
        finally:
            with self._lock:
                if job:
                    job.check()
                self._chosen, self.trace.value = seq if html else None, html
                self.rows.mark(self._chosen)
