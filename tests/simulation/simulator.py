"""One schedule: play a scenario, restart after each fault, finish, cut the power, and check what is left."""

import json
import random
import threading
import warnings
from collections import Counter
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pyarrow.parquet as pq
from outcomes import assert_same, read_outcome

import notebookflow as nf
from notebookflow.archive.storage import compactor, disk, layout
from notebookflow.archive.storage.cursors import sinks_of
from notebookflow.engine import runner, sinks
from notebookflow.engine.recovery import catching_up, checkpointing
from simulation.fake_disk import FakeDisk
from simulation.faults import Died, FakeClock, Fault, Injector
from simulation.scenario import DRAWN, FILES
from simulation.witness import Witness

TIMER_ODDS = 0.1  # That the sync timer fires while a sink or an effect is at work.
# Small enough that a run of a dozen events reaches them.
SMALL_LIMITS = {
    "notebookflow.archive.storage.lane.SEGMENT_COMMITS_MAX": 3,
    "notebookflow.archive.storage.lane.SEGMENT_BYTES_MAX": 1 << 14,
    "notebookflow.archive.storage.compactor.LOOSE_SEGMENTS_MAX": 2,
    "notebookflow.engine.recovery.checkpointing.SMALL_RUN_ORIGINS": 0,
    "notebookflow.engine.recovery.checkpointing.FIRST_WORK_SECONDS_MIN": 0,
    "notebookflow.engine.recovery.checkpointing.WORK_SECONDS_MIN": 0,
    "notebookflow.engine.recovery.checkpointing.RUNNING_SHARE_MAX": 2,
    "notebookflow.engine.recovery.checkpointing.STOPPING_SHARE_MAX": 4,
}


class Schedule(NamedTuple):
    seed: int
    faults: tuple[Fault, ...] = ()  # One for each process in turn.
    has_small_limits: bool = False
    victims: str = ""  # A power cut harms only the files whose names begin so.


class Simulator:
    def __init__(self, scenario, schedule):
        self.scenario, self.schedule, self.flow = scenario, schedule, scenario.flow
        self.rng, self.timing = random.Random(schedule.seed), random.Random(scenario.seed)
        self.disk = FakeDisk(scenario.root, lambda *call: self.injector.reach(*call))
        self.clock, self.witness = FakeClock(), Witness()
        self.injector = self.run = self.image = None
        self.struck = []
        self.done = self.sent = self.found_sends = 0  # Steps of the script; sends acknowledged; sends on disk.
        self.durable_events = self.calls_before_fault = 0
        self.was_started = self.has_finished = False

    def play(self):
        """The archive that is left in the end."""
        self.scenario.outside = self
        with ExitStack() as stack:
            stack.callback(self.disk.discard)
            stack.enter_context(warnings.catch_warnings(action="ignore", category=nf.FlowWarning))
            stack.enter_context(mock.patch.object(disk, "os", self.disk))
            stack.enter_context(mock.patch.object(disk, "sys", SimpleNamespace(platform="linux")))
            stack.enter_context(mock.patch.object(threading, "Timer", self.clock.timer))
            threads = SimpleNamespace(**vars(threading) | {"Thread": self.clock.thread})
            stack.enter_context(mock.patch.object(compactor, "threading", threads))
            for module in (runner, sinks, checkpointing, catching_up):
                stack.enter_context(mock.patch.object(module, "time", self.clock))
            for name, value in SMALL_LIMITS.items() if self.schedule.has_small_limits else ():
                stack.enter_context(mock.patch(name, value))
            for fault in (*self.schedule.faults, None):
                self._process(fault)
            if self.has_finished:
                self.disk.restart(self.disk.image(self.rng), is_durable=True)
        return self._newest()

    def _process(self, fault):
        self.injector, self.image = Injector(fault, self._die), None
        try:
            if self._recover():
                with self.injector.tracing():
                    self.run = self.flow.resume() if self.was_started else self.flow.start()
                self.was_started, self.sent = True, self.found_sends
                self._follow_script()
        except (Exception, KeyboardInterrupt, Died):
            if not self.injector.has_struck:
                raise
        finally:
            with suppress(Exception, KeyboardInterrupt, Died):
                if self.run:
                    self.run.stop()
            self.run = None
            self.clock.forget()
        if self.injector.has_struck:
            self.struck.append(fault)
            self.witness.broke_off(self.calls_before_fault)
            if fault.kind == "power":
                self.witness.lost_power()
            self.disk.restart(self.image or self.disk.image(), is_durable=fault.kind == "power")

    def _die(self, kind):
        self.image = self.disk.image(self.rng if kind == "power" else None, self.schedule.victims)
        self.disk.is_frozen = True

    def _newest(self):
        paths = layout.run_paths(self.flow.journals / layout.RUNS)
        return nf.Archive(paths[-1]) if paths else None

    def _recover(self):
        """Check that nothing acknowledged is lost, and say whether there is more to do."""
        archive = self._newest()
        if archive is None:
            assert not self.was_started, "the run is gone"
            return True
        self.was_started = True
        history, sends = archive.history(), self.scenario.plan.sends
        assert history.consumed.total() >= self.durable_events, "commits that were synced are lost"
        found = Counter({source: history.journal(source).rows for source, _ in sends})
        # A send that was cut short is there whole or not at all. It is safe only once a resume has taken it over.
        self.found_sends = self.sent + (found != _rows_of(sends[: self.sent]))
        assert found == _rows_of(sends[: self.found_sends]), f"{self.sent} sends were acknowledged, but {found} is left"
        return archive.status != "completed"

    def _follow_script(self):
        while self.run.is_open:
            action, *arguments = self.scenario.script[self.done]
            try:
                with self.injector.tracing():
                    getattr(self, f"_{action}")(*arguments)
            except (Exception, KeyboardInterrupt):
                if not self._carries_on(action):
                    raise
            else:
                self.done += action != "finish"
        self.has_finished = self.run.status == "completed" and not self.image

    def _carries_on(self, action):
        """A user whose run is still open may well try again, but cannot know what became of an interrupted send."""
        injector = self.injector
        if not injector.has_struck or self.image or not self.run.is_open or action == "resume":
            return False
        injector.is_full = False
        return (action, injector.fault.kind) != ("send", "interrupt") and self.rng.random() < 0.5

    def _step(self, count):
        self.run.step(count)

    def _send(self):
        for source, rows in self.scenario.plan.sends[self.sent : self.sent + 1]:
            self.run.send(source, *rows)
            self.sent += not self.image

    def _wait(self):
        self.injector.is_in_timer = True
        try:
            if self.clock.pass_a_second():
                self._synced()
        finally:
            self.injector.is_in_timer = False

    def _pause(self):
        self.run.pause()
        self._synced()

    def _resume(self):
        archive = self.run.stop()
        self._synced()
        self.run = self.flow.resume(archive)

    def _finish(self):
        while self.sent < len(self.scenario.plan.sends) and not self.image:
            self._send()
        self.run.finish()

    def _synced(self):
        if not self.injector.has_struck:
            self.witness.synced()
            self.durable_events = max(self.durable_events, self.run.runner.events)

    def deliver(self, *delivery):
        self._reach_outside(lambda: self.witness.deliver(*delivery))

    def call(self, key):
        return self._reach_outside(lambda: self.witness.call(key))

    def _reach_outside(self, act):
        if self.image:
            raise Died
        if self.timing.random() < TIMER_ODDS:
            self._wait()
        result = act()
        if not self.injector.has_struck:
            self.calls_before_fault = len(self.witness.calls)
        self.injector.reach("outside")
        return result


def _rows_of(sends):
    return Counter(source for source, rows in sends for _ in rows)


def outcome_of(simulator):
    """Play it, check all that needs no other run to compare with, and give the rest."""
    archive, witness = simulator.play(), simulator.witness
    assert witness.objections == []
    assert archive.status == "completed"
    archive.check_integrity()
    outcome, manifest = read_outcome(archive), archive.manifest
    expected = {}
    for sink in sinks_of(manifest):
        events = [row.event for row in outcome.rows[sink]]
        if sink in FILES:
            assert _read(simulator.scenario.root / FILES[sink]) == [event[1:4] for event in events], sink
            continue
        assert witness.reached[sink] == len(events), f"{sink} was not given all its events"
        if sink != "noted":
            expected |= {f"{manifest['identity']}:{sink}:{seq}": event for seq, event in enumerate(events)}
    assert witness.deliveries == expected, "what was delivered is not what the archive has"
    for name in outcome.rows.keys() & DRAWN:
        outcome.rows[name] = [row._replace(event=row.event[:3]) for row in outcome.rows[name]]
    return outcome


def _read(path):
    rows = (
        pq.read_table(path).to_pylist() if path.suffix == ".parquet" else map(json.loads, path.read_text().splitlines())
    )
    return [(row["key"], row["value"], row["hops"]) for row in rows]


def check(scenario, schedule, unbroken):
    """Gives the faults that struck."""
    simulator = Simulator(scenario, schedule)
    try:
        assert_same(outcome_of(simulator), unbroken)
    except Exception as error:
        error.add_note(f"Flow {scenario.seed}, {schedule}")
        raise
    return simulator.struck
