"""The four actions as buttons, their progress, and the run that they hand over."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ipywidgets as w

from notebookflow.archive.archive import Archive
from notebookflow.archive.diffs.diff import Diff
from notebookflow.archive.reading.summary import plural
from notebookflow.archive.runs import Listing
from notebookflow.engine.flow import Flow
from notebookflow.engine.observers import Observer
from notebookflow.engine.run import Run
from notebookflow.errors import FlowError
from notebookflow.viz.dashboard import dashboard
from notebookflow.viz.explorer import actions
from notebookflow.viz.explorer.actions import ACTIONS, FORK, REPLAY, RESUME, VERIFY
from notebookflow.viz.static import diff_html
from notebookflow.viz.tables import note, problem
from notebookflow.viz.widgets import Panel, row, styled

_ICONS = {REPLAY: "repeat", VERIFY: "check", RESUME: "play", FORK: "code-fork"}
_PURPOSES = {
    REPLAY: "Run today's code on these inputs.",
    VERIFY: "Replay, and compare the outputs.",
    RESUME: "Carry on from where it stopped.",
}

# A playing run outlives the explorer that started it. The next one finds it here, so that it can still be stopped.
_handed_over: weakref.WeakValueDictionary[Path, Run] = weakref.WeakValueDictionary()


class _Ending(Observer):
    def __init__(self, run: Run, then: Callable[[], None]) -> None:
        self._runner, self._then = run.runner, then

    def on_status(self) -> None:
        if not self._runner.is_open:
            self._then()


class Toolbar:
    def __init__(
        self,
        panel: Panel,
        on_click: Callable[[str], None],
        on_change: Callable[[], None],
        on_result: Callable[[], None],
    ) -> None:
        self.run: Run | None = None
        self.diff: Diff | None = None
        self._panel, self._on_change, self._on_result = panel, on_change, on_result
        self._busy_with: str | None = None
        self._working: Run | None = None
        self._held = contextlib.ExitStack()
        self.buttons = {name: panel.button(name, partial(on_click, name), _ICONS[name]) for name in ACTIONS}
        self.reasons = {name: w.HTML() for name in ACTIONS}
        cards = [styled(w.VBox([self.buttons[name], self.reasons[name]]), "nf-action") for name in ACTIONS]
        self.bar, self.doing = styled(w.FloatProgress(max=1), "nf-fill"), w.HTML()
        self.cancel = panel.button("Cancel", self.stop, "times")
        self.progress = styled(row(self.doing, self.bar, self.cancel), "nf-hidden")
        self.message = styled(w.HTML(), "nf-alert", "nf-message")
        self.widget = w.VBox([styled(w.Box(cards), "nf-actions"), self.progress, self.message])
        self.verdict, self._frame = styled(w.HTML(), "nf-alert", "nf-verdict"), w.VBox()
        self.result = w.VBox([self.verdict, self._frame])

    def offer(self, flow: Flow | None, run: Listing | None, upto: int | None) -> None:
        point = "all" if upto is None else plural(upto, "event")
        purposes = _PURPOSES | {FORK: f"Replay {point}, then go live."}
        for name, button in self.buttons.items():
            cause = actions.obstacle(name, flow, run) or (self._busy_with and f"{self._busy_with} is under way.")
            button.disabled, button.tooltip = bool(cause), cause or purposes[name]
            self.reasons[name].value = note(cause or purposes[name])

    def start(self, action: str, flow: Flow, archive: Archive, upto: int | None) -> None:
        if self._busy_with:
            return
        # Begun on the caller's thread, because warnings cannot safely be caught on another.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run = actions.begin(action, flow, archive, upto)
        self.message.value = "".join(problem(str(each.message), "div") for each in caught)
        self._busy_with, self._working = action, run
        self._report("Starting", 0, 1)
        self.progress.remove_class("nf-hidden")
        self._on_change()
        self._panel.in_background(partial(self._work, action, run, archive), self._done)

    def _report(self, doing: str, done: int, total: int) -> None:
        self.doing.value, self.bar.value = f"{doing}… {done / max(1, total):.0%}", done / max(1, total)

    def _work(self, action: str, run: Run, archive: Archive) -> None:
        diff = None
        try:
            actions.carry_out(action, run, archive, self._report)
        except FlowError:
            if run.status != "cancelled":
                if run.archive.path.exists():  # A resume that is refused leaves no run behind.
                    self._hand_over(run, None)
                raise
        if action == VERIFY and run.status == "completed":
            self._report("Comparing", 1, 1)
            diff = archive.diff(run.archive)
        if run.status == "cancelled":
            self.message.value += note(f"{action} was cancelled.")
        self._hand_over(run, diff)
        if action == RESUME and run.status == "paused" and self.run is run:
            run.play()

    def _done(self) -> None:
        self._busy_with = self._working = None
        self.progress.add_class("nf-hidden")
        self._on_change()

    def stop(self) -> None:
        if run := self._working:
            self._panel.in_background(run.stop)

    def reattach(self, archive: Archive) -> None:
        """Show the dashboard of this archive's run, if an explorer started it and it is still going."""
        if (run := _handed_over.get(archive.path)) and run is not self.run and run.is_open:
            self._hand_over(run, None)

    def _hand_over(self, run: Run, diff: Diff | None) -> None:
        if self._panel.is_closed:
            return
        self._held.close()
        self.run, self.diff, _handed_over[run.archive.path] = run, diff, run
        handle = "The new run is this explorer's .run" + ("." if diff is None else ", and the comparison its .diff.")
        self.verdict.value = ("" if diff is None else diff_html(diff)) + f'<div class="nf-note">{handle}</div>'
        self._frame.children = ()
        if diff is None:
            board = dashboard(run)
            self._held.callback(board.close)
            self._held.enter_context(run.observed(_Ending(run, partial(self._panel.in_background, self._on_change))))
            self._frame.children = (board,)
        self._on_result()

    def release(self) -> None:
        self.stop()
        self._held.close()
        self.run = self.diff = self._working = None
