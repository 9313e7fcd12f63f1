"""What the explorer's buttons do to a run, and why one of them may not apply."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from notebookflow.archive.archive import Archive
from notebookflow.archive.runs import Listing
from notebookflow.archive.storage.layout import SHARDS
from notebookflow.engine.flow import Flow
from notebookflow.engine.inputs.script import consumed_before
from notebookflow.engine.observers import Observer
from notebookflow.engine.run import Run

REPLAY, VERIFY, RESUME, FORK = ACTIONS = ("Replay", "Verify", "Resume", "Fork from here")
STRIDE_EVENTS = 8192  # Between two reports of progress.
_WHEN_SHARDED = {VERIFY: "Sharded: call flow.verify(archive).", RESUME: "Sharded: call flow.resume(archive).finish()."}

Report = Callable[[str, int, int], None]  # What is going on, how much is done, and of how much.


def is_sharded(run: Listing | None) -> bool:
    return run is not None and Path(run.path, SHARDS).is_dir()


def flow_obstacle(flow: Flow | None, run: Listing | None) -> str | None:
    """Why the flow's code cannot be used on this run, or None if it can."""
    if flow is None:
        return "No flow given: use nf.explore(flow)."
    if run is None:
        return "There is no run yet."
    if run.problem:
        return "This run cannot be read."
    return None if run.flow == flow.name else f"This is a run of another flow, {run.flow!r}."


def obstacle(action: str, flow: Flow | None, run: Listing | None) -> str | None:
    """Why the action does not apply to this run, or None if it does."""
    if (cause := flow_obstacle(flow, run)) or run is None:
        return cause
    if action == RESUME and run.kind == "replay":
        return "This run is a replay."
    if action == RESUME and run.successor:
        return "This run was already resumed."
    if action == RESUME and run.status == "completed":
        return "This run completed."
    if is_sharded(run):
        return _WHEN_SHARDED.get(action, "This run is sharded.")
    return "This run is still running." if action in (VERIFY, RESUME) and run.status == "running" else None


def begin(action: str, flow: Flow, archive: Archive, upto: int | None) -> Run:
    """The paused run that the action starts with."""
    if action == RESUME:
        return flow.resume(archive)
    return flow.fork(archive, upto) if action == FORK else flow.replay(archive)


class _Watcher(Observer):
    shows_console = True  # The run keeps the lines for its dashboard. From a thread they would land in any cell.

    def __init__(self, report: Report, origins: int) -> None:
        self._report, self._origins = report, origins

    def on_catch_up(self, origins: int) -> None:
        self._report("Rebuilding state", origins, self._origins)


def carry_out(action: str, run: Run, archive: Archive, report: Report) -> None:
    """Take the run through the archive's history: a resume and a fork are then paused, and a replay has ended."""
    runner, history = run.runner, archive.history()
    events = 0 if action == RESUME else consumed_before(history, runner.replayed_origins).total()
    with run.observed(_Watcher(report, history.origins)):
        with runner.turn():
            runner.prepare()
        while runner.events < events and run.step(min(STRIDE_EVENTS, events - runner.events)).events:
            report("Replaying", runner.events, events)
        if action in (REPLAY, VERIFY):
            run.wait_idle()
