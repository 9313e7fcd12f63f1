"""The shell around the tick: take input, commit, deliver, and close the archive when anything goes wrong."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

from notebookflow.archive.storage.history import END, TIMER
from notebookflow.archive.storage.layout import ADMISSIONS, count_key
from notebookflow.archive.storage.writer import Writer
from notebookflow.engine import failures
from notebookflow.engine.batches import Failure
from notebookflow.engine.delivering import BatchDeliverer
from notebookflow.engine.effects.ledger import Ledger
from notebookflow.engine.guarding import call_at, guards_reading
from notebookflow.engine.inputs.admission import Admissions
from notebookflow.engine.inputs.backpressure import Backpressure
from notebookflow.engine.inputs.feeding import End, Fault, Piece
from notebookflow.engine.inputs.schedule import Schedule
from notebookflow.engine.inputs.timers import Firing, Timers
from notebookflow.engine.lifecycle import OPEN, Signal, Status, after
from notebookflow.engine.observers import Observer
from notebookflow.engine.pacing import COLLECTED_BATCH_MAX, Pace
from notebookflow.engine.recording import Commit, Recorder, check_balance
from notebookflow.engine.recovery.checkpointing import Checkpointer
from notebookflow.engine.sinks import Sinks
from notebookflow.engine.step import Step
from notebookflow.engine.tick import Machine
from notebookflow.engine.turns import Turns
from notebookflow.engine.waiting import Waits
from notebookflow.errors import FlowError, ResumeError
from notebookflow.events.collector import collector_paused
from notebookflow.graph.middleware import Interrupted, through
from notebookflow.graph.stages import OnError
from notebookflow.graph.topology import Topology

CONSOLE_LINES_MAX = 1000
BULK_EVENTS_MIN = 256
REPLAYED = "[replayed] "

log = logging.getLogger("notebookflow")


class _Stopping(Exception):
    pass


class Runner:
    def __init__(
        self, topology: Topology, writer: Writer, max_batch: int | None, max_rounds: int, on_error: OnError
    ) -> None:
        manifest = writer.manifest
        self.topology = topology
        self.writer = writer
        self.max_rounds = max_rounds
        self.machine = Machine(topology, max_rounds)
        self.ledger = self.machine.ledger = Ledger(topology, writer)
        self.checkpointer = Checkpointer(self.machine, writer)
        self.changed = threading.Condition()  # Input has arrived, a tick is done, or the status has changed.
        self.followers = Backpressure(topology, writer, lambda: self.emitted)
        self.admissions = Admissions(topology, writer.lanes[ADMISSIONS], self._on_arrival, self.followers)
        self.schedule = Schedule(topology, self.admissions, manifest["identity"], self.records)
        replay = manifest.get("replay") or manifest.get("fork") or {}
        self.replayed_origins: int = replay.get("origins", 0)
        self._recorder = Recorder(topology, self.schedule, self.admissions)
        self.sinks = Sinks(topology, writer, self.ledger, self._show, self._settle, self._stop)
        self.timers = Timers(topology)
        self.status = Status.PAUSED
        self.failure: BaseException | None = None
        self.catch_up: Callable[[Runner], None] | None = None  # What a resume or a fork has yet to do first.
        self.is_catching_up = False
        self.is_stopping = False
        self.is_state_stale = False  # Operators ran ahead of the last commit, or never reached it.
        self.counts: Counter[str] = Counter()
        self.emitted: Counter[str] = Counter()
        self.events = 0
        self.observers: tuple[Observer, ...] = ()
        self.console: deque[tuple[str, str]] = deque(maxlen=CONSOLE_LINES_MAX)
        self._spread = [operator for operator in self.machine.operators.values() if operator.workers]
        self._pace = Pace(max_batch, self.machine.is_columnar, bool(self._spread))
        self._written_bytes = 0  # By the last tick.
        self._is_guarded = False
        self._stopped_by: dict[str, Any] | None = None
        self.waits = Waits(self.changed, lambda: self.is_stopping, lambda: self.status == Status.PAUSED)
        self.turns = Turns(self.changed, self.waits, self.ledger)
        self.turn = self.turns.take
        self._gates = {
            name: gate
            for name in topology.sources
            if (gate := [each for each in topology.middleware.get(name, ()) if not guards_reading(each)])
        }
        for name, feeder in self.schedule.feeders.items():
            feeder.middleware = list(filter(guards_reading, topology.middleware.get(name, ())))
            feeder.waiter = self.waits
        self.set_policy(on_error)

    def set_policy(self, on_error: OnError) -> None:
        self.on_error = on_error
        self.machine.set_policy(on_error)
        if on_error == "record" and not self.writer.manifest.get("records_errors"):
            self.writer.note(records_errors=True)

    def records(self, stage: str) -> bool:
        return (self.topology.stages[stage].on_error or self.on_error) == "record"

    @property
    def is_open(self) -> bool:
        return self.status in OPEN

    @property
    def has_work(self) -> bool:
        return bool(self.catch_up or self.schedule.has_input or self.schedule.is_over)

    def _on_arrival(self) -> None:
        self.notify()
        self._tell(Observer.on_input)

    def notify(self) -> None:
        with self.changed:
            self.changed.notify_all()

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        was_guarded, self._is_guarded = self._is_guarded, True
        try:
            yield
        except BaseException as error:
            is_failure = isinstance(error, Exception)
            self.failure = error if is_failure else None
            self.is_state_stale = True
            with contextlib.suppress(OSError):  # The archive is then as a crash would leave it.
                self.close(Signal.FAIL if is_failure else Signal.STOP)
            if was_guarded or not isinstance(error, Interrupted):  # Whoever asked for the stop expects no error.
                raise
        finally:
            self._is_guarded = was_guarded

    def prepare(self) -> None:
        """Catch up, if that is still to do. The caller has the turn."""
        self.checkpointer.begin()
        if self.catch_up and self.is_open:
            with self._closing_on_error():
                self.is_catching_up = True
                self._tell(Observer.on_status)
                try:
                    self.catch_up(self)
                except _Stopping:
                    self.close(Signal.STOP)
                finally:
                    self.is_catching_up = False
            self._tell(Observer.on_status)

    def check_stop(self, origins: int) -> None:
        """Reports on a long catch-up, and lets `stop` cut it short."""
        self._tell(Observer.on_catch_up, origins)
        if self.is_stopping:
            raise _Stopping

    def advance(self, limit: int, by_clock: bool = False) -> Step | None:
        """One tick of at most `limit` source events; None if there is no input now. The caller has the turn."""
        self.prepare()
        if not self.is_open:
            return None
        wanted, status, step = limit, self.status, None
        self.waits.is_playing = status == Status.PLAYING
        self._pace.widen(self.ledger.concurrency)
        for operator in self._spread:
            self._pace.widen(operator.workers)
        limit, started = min(limit, self._pace.size), time.perf_counter()
        with self._closing_on_error():
            with collector_paused(limit > COLLECTED_BATCH_MAX):
                step = self._tick(limit, by_clock)
            is_bulk = step is not None and BULK_EVENTS_MIN <= step.events < wanted and self.status == status
            if self.sinks.batched and not (is_bulk and self.schedule.has_input and self.sinks.may_queue_more):
                self.flush(step)
            if step is not None and step.events:
                self.schedule.note_processed()
                seconds = time.perf_counter() - started
                self._pace.observe(step.events, seconds, self._written_bytes)
                self._tell(Observer.on_tick, seconds)
            if self.schedule.is_over:
                has_ended = len(self.machine.ended) == len(self.topology.sources)
                check_balance(self.topology, self.counts, self.emitted, has_ended)
                self.close(Signal.INPUT_ENDED)
            elif step is not None and self.is_open:
                self.checkpointer.work += time.perf_counter() - started
                if not step.ended:  # The run may be about to complete.
                    self.checkpointer.consider(self.emitted)
        return step

    def wait_for_followers(self) -> None:
        """Pause briefly if a lease kept the last tick from its input. The caller does not have the turn."""
        if seconds := self.followers.held_seconds:
            time.sleep(seconds)

    def _tick(self, limit: int, by_clock: bool) -> Step | None:
        replayed = self.schedule.is_replaying
        self.waits.is_live = not replayed
        limit = 1 if self._gates and not replayed else limit
        firing = self.timers.take() if by_clock and not replayed and not self.schedule.is_over else None
        leases = self.followers.leases()
        rooms = self.followers.rooms(leases) if leases else {}
        intake = firing or self.schedule.next(limit, rooms)
        self.followers.note(is_held=intake is None and 0 in rooms.values() and self.schedule.has_input)
        if intake is None:
            return None
        step, commit = Step(self.topology), Commit()
        self.ledger.begin(self.machine.origins)
        if isinstance(intake, list):
            arrivals = [(piece.source, piece.events) for piece in intake if piece.events]
            if self.sinks.batched and arrivals and not replayed:
                self._open([each for each in self.sinks.batched if not each.is_open])  # A fork has gone live.
            if self._gates:
                self._pass_gates(intake)
            tick = self.machine.take(arrivals)
            step.events = tick.limit - tick.first
            self._recorder.add_sources(commit, intake, step.events)
        elif isinstance(intake, End):
            tick = self.machine.end(intake.source)
            step.ended = [] if tick.stop else [intake.source]
            commit.inputs = [[END, source, 1] for source in step.ended]
            self._pace.reset()
        elif isinstance(intake, Firing):
            tick = self.machine.fire(intake.stage)
            step.fired = [] if tick.stop else [intake.stage]
            commit.inputs = [[TIMER, stage, 1] for stage in step.fired]
        else:
            return self._reject(intake, commit, step)
        for stage, outcomes in tick.outcomes.items():
            self._recorder.add(commit, stage, outcomes)
        self._commit(commit, step)
        if leases and any(lease.stage in commit.emitted for lease in leases):
            self.writer.sync()  # A follower reads only what is synced.
        self.timers.note(self.emitted)
        for name in self.sinks.deliverers:
            if name in commit.emitted:
                self.sinks.deliver(name, *commit.emitted[name], replayed, step)
        if tick.stop:
            raise self._stop(*tick.stop)
        return step

    def _reject(self, fault: Fault, commit: Commit, step: Step) -> Step:
        if not (fault.is_row and self.records(fault.source)):
            raise self._stop(fault.source, fault.failure)
        commit.add_failures(fault.source, [fault.failure])
        self._commit(commit, step)
        return step

    def _pass_gates(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if gate := self._gates.get(piece.source):
                for event in piece.events.decode():
                    through(gate, call_at(piece.source, (event,)), lambda: None)

    def _commit(self, commit: Commit, step: Step) -> None:
        if record := commit.record():
            self._written_bytes = self.writer.commit(commit.batches, record)
            self.checkpointer.count(commit.batches)
            with self.followers.counting:
                for stage, (events, _) in commit.emitted.items():
                    self.emitted[stage] += len(events)
                    step.note(stage, events)
            self._count(commit, step)
            self.events += step.events
            self._tell(Observer.on_step, step)

    def _count(self, commit: Commit, step: Step | None) -> None:
        for counts in (self.counts, step.counts) if step is not None else (self.counts,):
            for key, count in commit.counts.items():
                counts[key] = counts.get(key, 0) + count

    def open_destinations(self) -> None:
        """The last part of catching up. A fork that delivers no replayed rows opens its own when it goes live."""
        with self._closing_on_error():
            self._open([deliverer for deliverer in self.sinks.batched if deliverer.is_due])

    def _open(self, deliverers: list[BatchDeliverer]) -> None:
        for deliverer in deliverers:
            deliverer.check()
        self.catch_up = None  # From here on a failure is the run's own, and no longer a refusal.
        for deliverer in deliverers:
            deliverer.open()

    def flush(self, step: Step | None = None) -> None:
        """Write what is queued for destinations. The caller has the turn."""
        with self._closing_on_error():
            self.sinks.flush(step)

    def _settle(self, sink: str, failure: Failure, step: Step | None) -> None:
        """Record a failed delivery and pass over it, if that is the sink's policy."""
        if not self.records(sink):
            self.ledger.retry_later(sink, failure.origin)
            raise self._stop(sink, failure)
        commit = Commit()
        commit.add_failures(sink, [failure])
        commit.counts[count_key(sink, failure.edge, "processed")] -= 1
        self.writer.commit(commit.batches, commit.record(), passed_over=sink)
        self._count(commit, step)

    def _stop(self, stage: str, failure: Failure) -> FlowError:
        self._stopped_by = {"stage": stage, "origin": failure.origin} | failures.details(failure)
        if self.ledger.halt and failure.error is self.ledger.halt.error:
            return self.ledger.halt.error
        is_replay = "replay" in self.writer.manifest
        return failures.as_error(
            stage, failure, "" if is_replay else "Fix it, and flow.resume() carries on from there."
        )

    def signal(self, signal: Signal) -> None:
        """Play or pause."""
        with self.changed:
            self.status = after(self.status, signal)
            self.changed.notify_all()
        self._tell(Observer.on_status)

    def close(self, signal: Signal) -> None:
        """End the run and seal its archive. The caller has the turn."""
        if not self.is_open:
            return
        if self.sinks.batched and not self.is_state_stale:
            self.flush()
            if not self.is_open:  # A stop cut short a wait of the flush.
                return
        if signal == Signal.STOP and not self.is_state_stale and not self.catch_up:
            with self._closing_on_error():
                self.checkpointer.consider(self.emitted, is_stopping=True)
        self.is_stopping = True  # Nothing is left waiting on middleware.
        self.notify()
        status = after(self.status, signal)
        stopped_by = self._stopped_by
        failed = self.sinks.close(str(status))
        self._stopped_by = stopped_by
        if unclosed := self._stop(*failed[0]) if failed and not self.failure else None:
            status, self.failure = Status.FAILED, unclosed
        more: dict[str, Any] = {} if self.catch_up else {"events": self.events}
        self.is_state_stale |= self.catch_up is not None
        if self.failure:
            whole_run = {"stage": None, "origin": -1} | failures.details(Failure(-1, -1, -1, self.failure))
            more["failure"] = self._stopped_by or whole_run
        try:
            try:
                self.schedule.close(f"the run is {status}")
            finally:
                if isinstance(self.failure, ResumeError) and "resume" in self.writer.manifest and self.catch_up:
                    self.writer.withdraw()
                else:
                    self.writer.close(str(status), **more)
        except Exception as error:
            status, self.failure = Status.FAILED, self.failure or error
            raise
        finally:
            with self.changed:
                self.status = status
                self.changed.notify_all()
            self._tell(Observer.on_status)
        if unclosed:
            raise unclosed

    def _show(self, stage: str, text: str, replayed: bool) -> None:
        if replayed:
            text = "\n".join(REPLAYED + line for line in text.split("\n"))
        self.console.append((stage, text))
        self._tell(Observer.on_console, stage, text)
        if not any(observer.shows_console for observer in self.observers):
            print(text)

    def _tell(self, event: Callable[..., None], *arguments: Any) -> None:
        for observer in self.observers:
            try:
                getattr(observer, event.__name__)(*arguments)
            except Exception:  # Watching a run must not be able to harm it.
                log.exception("An observer of the run failed.")
