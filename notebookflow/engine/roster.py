"""The runs that this process has open, so that one can be found and stopped after its variable was given to another.

Beginning a run never stops an earlier one: two of a flow may be meant, and only the user knows.
"""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from notebookflow.engine.lifecycle import Status
from notebookflow.engine.run import Run
from notebookflow.engine.runner import Runner, log

if TYPE_CHECKING:
    from notebookflow.engine.flow import Flow

_lock = threading.RLock()
_runs: WeakValueDictionary[Runner, Run] = WeakValueDictionary()  # Weak, so that a paused run can still be abandoned.


def open_runs(flow: Flow) -> list[Run]:
    with _lock:
        runs = list(_runs.values())
    return [run for run in runs if run.is_open and (run.flow.name, run.flow.journals) == (flow.name, flow.journals)]


def enrol(flow: Flow, runner: Runner) -> Run:
    """A new run. Unless it is a replay, it may repeat the work of one that is still playing, and so says that."""
    playing = [run.archive.path.name for run in open_runs(flow) if run.runner.status == Status.PLAYING]
    if playing and "replay" not in runner.writer.manifest:
        advice = "If that is not meant: for earlier in flow.open_runs[:-1]: earlier.stop()"
        log.warning("Flow %r is still playing as run %s. %s", flow.name, ", ".join(playing), advice)
    run = Run(flow, runner)
    with _lock:
        _runs[runner] = run
    return run
