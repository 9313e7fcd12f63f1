"""A replay, compared with the archive that it was fed from."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from notebookflow.archive.archive import Archive
from notebookflow.archive.diffs.comparison import Comparison
from notebookflow.archive.diffs.diff import Diff
from notebookflow.archive.diffs.difference import UNRECORDED_CALL, Difference
from notebookflow.engine.observers import Quiet
from notebookflow.engine.recovery.upgrading import for_verifying
from notebookflow.engine.run import Run
from notebookflow.engine.runner import Runner
from notebookflow.errors import MissingEffect

if TYPE_CHECKING:
    from notebookflow.engine.flow import Flow


def verify(flow: Flow, original: Archive, replay: Callable[[], Runner]) -> Diff:
    with suppress(MissingEffect):
        return _diff(original, Run(flow, replay()))
    # Again, going past each input that makes an unrecorded call, so that the others are still compared.
    runner, missing = replay(), list[tuple[str, str]]()
    runner.ledger.missing = missing
    for operator in runner.machine.operators.values():
        operator.keep_going = True
    diff = _diff(original, Run(flow, runner))
    diff.differences += [Difference(stage, None, UNRECORDED_CALL, None, call) for stage, call in missing]
    order = list(original.manifest["stages"] | runner.topology.stages)
    diff.differences.sort(key=lambda difference: order.index(difference.stage))
    return diff


def _diff(original: Archive, replay: Run) -> Diff:
    with replay.observed(Quiet()):
        after = replay.finish()
    before = for_verifying(replay.runner.topology, original.snapshot())
    return Diff(original, after, Comparison(before, after.history(), (), 0).differences(None))
