"""When a run saves its states, and which saved states a refold may start from.

A checkpoint only ever saves time. Whatever is in doubt is left out or passed over, and is refolded.
"""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Mapping

import pyarrow as pa

from notebookflow.archive.storage import checkpoints
from notebookflow.archive.storage.checkpoints import CHECKPOINTS_KEPT_MAX, Checkpoint
from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.writer import Writer
from notebookflow.engine.assembly import operator_for
from notebookflow.engine.batches import Operator
from notebookflow.engine.recovery.fingerprints import Unreadable
from notebookflow.engine.recovery.saving import Form
from notebookflow.engine.recovery.tabulating import TooLarge
from notebookflow.engine.tick import Machine
from notebookflow.events.collector import collector_paused
from notebookflow.events.tagged import Unstorable
from notebookflow.graph.stages import Join
from notebookflow.graph.stateful import Stateful
from notebookflow.graph.topology import Topology

# A run below both of these is small: it is refolded whole, which checks every recorded output.
SMALL_RUN_ORIGINS = 10_000
SMALL_RUN_SECONDS = 10.0
# While running, the least work before the first checkpoint, so that a short run pays for none, and between later ones.
FIRST_WORK_SECONDS_MIN = 3.0
WORK_SECONDS_MIN = 0.5
# The most that a checkpoint may cost, as a share of the work that it spares a resume.
RUNNING_SHARE_MAX = 0.02
STOPPING_SHARE_MAX = 0.25
# Guesses, until a checkpoint has been timed.
FIRST_COST_SECONDS = 0.005
PART_SECONDS = 3e-7

START = Checkpoint(0, {}, [], {}, {})

log = logging.getLogger("notebookflow")


def keepers(topology: Topology) -> list[str]:
    """The stages that have a state."""
    return [name for name, stage in topology.stages.items() if isinstance(stage, Stateful | Join)]


def _forms(topology: Topology, names: list[str]) -> dict[str, Form]:
    forms = {}
    for name in names:
        try:
            forms[name] = Form(topology, name)
        except Unreadable as cause:
            log.info("%r is left out of checkpoints: its code %s.", name, cause)
    return forms


def restored(topology: Topology, history: History, origins: int) -> tuple[Checkpoint, dict[str, Operator]]:
    """The newest checkpoint of use within the first `origins` origins, and the operators that today's code can load."""
    for checkpoint in checkpoints.sound(history.folder, history.manifest, origins):
        operators = {}
        for name, form in _forms(topology, [each for each in keepers(topology) if each in checkpoint.states]).items():
            if form.code.digest != checkpoint.fingerprints[name]:
                log.info("%r is refolded: its code is not that of the checkpoint.", name)
                continue
            operator = operator_for(topology, name)
            try:
                with collector_paused(True):
                    operator.load(form.parse(checkpoint.states[name]))
                operators[name] = operator
            except Exception as error:
                log.info("%r is refolded: its checkpoint cannot be loaded (%r).", name, error)
        if operators:
            return checkpoint, operators
    return START, {}


class Checkpointer:
    def __init__(self, machine: Machine, writer: Writer) -> None:
        self._machine = machine
        self._writer = writer
        self._digests: dict[str, str] | None = None
        self._cost = FIRST_COST_SECONDS
        self._writing = 0.0  # The disk's part of that cost.
        self._rows: Counter[str] = Counter()  # By journal.
        self.work = 0.0  # Seconds since the last checkpoint.
        self._work_min = FIRST_WORK_SECONDS_MIN

    def begin(self) -> None:
        """Note the code before any of it runs. A state is saved only while that is still the code."""
        if self._digests is None:
            topology = self._machine.topology
            forms = _forms(topology, [] if "replay" in self._writer.manifest else keepers(topology))
            self._digests = {name: form.code.digest for name, form in forms.items()}

    def caught_up(self, history: History, seconds: float) -> None:
        """A resume has refolded for this long, as the next one would have to."""
        self._rows, self.work = Counter({name: journal.rows for name, journal in history.journals.items()}), seconds

    def count(self, committed: Mapping[str, pa.RecordBatch]) -> None:
        for name, batch in committed.items():
            self._rows[name] += batch.num_rows

    def consider(self, emitted: Mapping[str, int], is_stopping: bool = False) -> None:
        """Take one if it is worth its cost. The operators must stand exactly at the last commit."""
        allowed = self.work * (STOPPING_SHARE_MAX if is_stopping else RUNNING_SHARE_MAX)
        is_small = self._machine.origins < SMALL_RUN_ORIGINS and self.work < SMALL_RUN_SECONDS
        if self._digests and not is_small and allowed >= self._cost and (is_stopping or self.work >= self._work_min):
            try:
                self.take(emitted, allowed / PART_SECONDS)
            except TooLarge:
                self._cost = 2 * allowed

    def take(self, emitted: Mapping[str, int], parts_max: float = float("inf")) -> None:
        machine, writer, started = self._machine, self._writer, time.perf_counter()
        if any(each["origins"] == machine.origins for each in checkpoints.listed(writer.folder, writer.manifest)):
            return  # A file that the manifest lists is never written again.
        with collector_paused(True):
            states = self._states(parts_max)
        seconds = time.perf_counter() - started
        if states:
            writer.sync()  # A checkpoint must never be ahead of what a crash leaves.
            started = time.perf_counter()  # That sync was due within a second anyway.
            fingerprints = {name: digest for name, digest in (self._digests or {}).items() if name in states}
            rows = dict(self._rows) | {name: emitted.get(name, 0) for name in machine.topology.stages}
            try:
                self._publish(Checkpoint(machine.origins, rows, sorted(machine.ended), fingerprints, states))
            except OSError as error:
                log.warning("A checkpoint could not be written, so a resume will take longer: %s", error)
            # One stall of the disk must not put the next checkpoint off by fifty times as long.
            self._writing = min(time.perf_counter() - started, 2 * max(self._writing, FIRST_COST_SECONDS))
        self.work, self._work_min = 0.0, WORK_SECONDS_MIN
        self._cost = max(FIRST_COST_SECONDS, seconds + self._writing)

    def _states(self, parts_max: float) -> dict[str, str]:
        states, digests = {}, self._digests or {}
        for name, form in _forms(self._machine.topology, list(digests)).items():
            if form.code.digest != digests[name]:
                log.info("%r is left out of checkpoints: something that its code names changed during the run.", name)
                del digests[name]
                continue
            try:
                states[name], parts = form.dump(self._machine.operators[name].save(), parts_max)
                parts_max -= parts
            except TooLarge:
                raise
            except Exception as error:  # Such as a key whose own comparison raises. It must not stop the run.
                cause = error.cause if isinstance(error, Unstorable) else f"cannot be read ({error!r})"
                log.info("%r is left out of a checkpoint: its state %s.", name, cause)
        return states

    def _publish(self, checkpoint: Checkpoint) -> None:
        folder = self._writer.folder
        listing = [*checkpoints.listed(folder, self._writer.manifest), checkpoints.write(folder, checkpoint)]
        self._writer.note(checkpoints=listing[-CHECKPOINTS_KEPT_MAX:])
        checkpoints.remove(folder, listing[:-CHECKPOINTS_KEPT_MAX])
