"""The shell around the tick: take input, commit, deliver, and close the archive when anything goes wrong."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from notebookflow.archive.storage.history import END, EVENTS, TIMER
from notebookflow.archive.storage.journal import to_batch
from notebookflow.archive.storage.layout import ADMISSIONS, count_key
from notebookflow.archive.storage.writer import Writer
from notebookflow.engine import failures
from notebookflow.engine.batches import ORIGIN, SEQ, Failure, Refs
from notebookflow.engine.delivering import BatchDeliverer, Deliverer, Outage
from notebookflow.engine.effects.ledger import Halted, Ledger
from notebookflow.engine.effects.sites import Site, here
from notebookflow.engine.guarding import call_at, guarded, guards_reading
from notebookflow.engine.inputs.admission import Admissions
from notebookflow.engine.inputs.backpressure import Backpressure
from notebookflow.engine.inputs.feeding import End, Fault, Piece
from notebookflow.engine.inputs.requests import stamp
from notebookflow.engine.inputs.schedule import Schedule
from notebookflow.engine.inputs.timers import Firing, Timers
from notebookflow.engine.lifecycle import OPEN, Signal, Status, after
from notebookflow.engine.observers import Observer
from notebookflow.engine.operators.slots import lineage_of
from notebookflow.engine.pacing import COLLECTED_BATCH_MAX, Pace, default_batch
from notebookflow.engine.recording import Recording, check_balance
from notebookflow.engine.recovery.checkpointing import Checkpointer
from notebookflow.engine.step import Step
from notebookflow.engine.tick import Machine, Tick
from notebookflow.engine.waiting import Waits
from notebookflow.errors import FlowError, ResumeError
from notebookflow.events.codec import Events
from notebookflow.events.collector import collector_paused
from notebookflow.graph.middleware import WAITER, Interrupted, through
from notebookflow.graph.stages import OnError, Sink
from notebookflow.graph.topology import Topology

CONSOLE_LINES_MAX = 1000
# In a bulk run, destinations wait this long, or for this much, so that several ticks share one sync.
QUEUED_SECONDS_MAX = 0.2
QUEUED_BYTES_MAX = 32 * 2**20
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
        self._envelopes: dict[str, dict[str, pa.DataType]] = {}
        self.schedule = Schedule(topology, self.admissions, manifest["identity"], self.records)
        replay = manifest.get("replay") or manifest.get("fork") or {}
        self.replayed_origins: int = replay.get("origins", 0)
        delivers = replay.get("deliver", False)
        self.deliverers = {
            name: BatchDeliverer(stage, writer, self._show, delivers, topology)
            if stage.destination
            else Deliverer(guarded(stage, topology.middleware.get(name, ())), writer, self._show, delivers)
            for name, stage in topology.stages.items()
            if isinstance(stage, Sink)
        }
        self.batched = [each for each in self.deliverers.values() if isinstance(each, BatchDeliverer)]
        self._flush_by = 0.0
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
        is_spread = bool(self._spread)
        self._pace = Pace(max_batch or default_batch(self.machine.is_columnar, is_spread), is_spread)
        self._turn = threading.Lock()
        self._next_in_line = threading.Lock()
        self._holder: int | None = None
        self._is_guarded = False
        self._stopped_by: dict[str, Any] | None = None
        self.waits = Waits(self.changed, lambda: self.is_stopping, lambda: self.status == Status.PAUSED)
        self._gates = {
            name: gate
            for name in topology.sources
            if (gate := [each for each in topology.middleware.get(name, ()) if not guards_reading(each)])
        }
        for name, feeder in self.schedule.feeders.items():
            feeder.middleware = list(filter(guards_reading, topology.middleware.get(name, ())))
            feeder.waiter = self.waits
        for deliverer in self.batched:
            deliverer.middleware = topology.middleware.get(deliverer.sink.name, ())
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
    def is_inside(self) -> bool:
        """The caller is a handler or a sink of this run."""
        return self._holder == threading.get_ident() or (self.is_busy and here().keeper is self.ledger)

    @property
    def is_busy(self) -> bool:
        return self._holder is not None

    def _on_arrival(self) -> None:
        self.notify()
        self._tell(Observer.on_input)

    def notify(self) -> None:
        with self.changed:
            self.changed.notify_all()

    @contextlib.contextmanager
    def turn(self, only_looks: bool = False) -> Iterator[None]:
        """Sole use of the run. Queuing on a second lock keeps a playing thread from taking every turn."""
        if self.is_inside:
            raise FlowError("A handler or sink can send to its own run or pause it, but not step, stop or inspect it.")
        with self.waits.wanted(not only_looks), self._next_in_line:
            self._turn.acquire()
        token = WAITER.set(self.waits)
        try:
            self._holder = threading.get_ident()
            yield
        finally:
            WAITER.reset(token)
            self.waits.is_live = self.waits.is_playing = False
            self._holder = None
            self._turn.release()
            self.notify()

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
            if self.batched and not (is_bulk and self.schedule.has_input and self.may_queue_more()):
                self.flush(step)
            if step is not None and step.events:
                self.schedule.note_processed()
                seconds = time.perf_counter() - started
                self._pace.observe(step.events, seconds)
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
        step, recording = Step(self.topology), Recording(self.topology)
        self.ledger.begin(self.machine.origins)
        if isinstance(intake, Fault):
            if not (intake.is_row and self.records(intake.source)):
                raise self._stop(intake.source, intake.failure)
            recording.add_failures(intake.source, [intake.failure])
            self._commit(recording, {}, step)
            if intake.on_disk:
                self.writer.sync()
                intake.on_disk.set()
            return step
        if isinstance(intake, End):
            tick = self.machine.end(intake.source)
            step.ended = [] if tick.stop else [intake.source]
            record: dict[str, Any] = {"inputs": [(END, source, 1) for source in step.ended]}
            self._pace.reset()
        elif isinstance(intake, Firing):
            tick = self.machine.fire(intake.stage)
            step.fired = [] if tick.stop else [intake.stage]
            record = {"inputs": [(TIMER, stage, 1) for stage in step.fired]}
        else:
            if not replayed and any(len(piece.events) for piece in intake):
                self._open([each for each in self.batched if not each.is_open])  # A fork has gone live.
            self._pass_gates(intake)
            tick = self.machine.take([(piece.source, piece.events) for piece in intake if len(piece.events)])
            record = self._record_sources(intake, tick, recording)
            step.events = tick.limit - tick.first
        for stage, outcomes in tick.outcomes.items():
            recording.add(stage, outcomes)
        self._commit(recording, record, step)
        if leases and any(lease.stage in recording.emitted for lease in leases):
            self.writer.sync()  # A follower reads only what is synced.
        self.timers.note(self.emitted)
        for name, deliverer in self.deliverers.items():
            if name in recording.emitted:
                self.deliver(deliverer, *recording.emitted[name], replayed, step)
        if tick.stop:
            raise self._stop(*tick.stop)
        return step

    def _pass_gates(self, pieces: list[Piece]) -> None:
        for piece in pieces if self._gates else ():
            if gate := self._gates.get(piece.source):
                for event in piece.events.decode():
                    through(gate, call_at(piece.source, (event,)), lambda: None)

    def _record_sources(self, pieces: list[Piece], tick: Tick, recording: Recording) -> dict[str, Any]:
        inputs: list[list[Any]] = []
        rows: defaultdict[str, list[pa.RecordBatch]] = defaultdict(list)
        positions, left = {}, tick.limit - tick.first
        for whole in pieces:
            (source, events, envelope, position), _ = whole.split(left)
            left -= len(events)
            if position and position != self.schedule.feeders[source].recorded:
                positions[source] = self.schedule.feeders[source].recorded = position
            if not len(events):
                continue
            if inputs and inputs[-1][1] == source:
                inputs[-1][2] += len(events)
            else:
                inputs.append([EVENTS, source, len(events)])
            if envelope is None:
                self.admissions.taken[source] += len(events)
            else:
                rows[source].append(to_batch(events, self._envelope(source, len(events), envelope)))
        for source, parts in rows.items():
            recording.batches[source] = parts[0] if len(parts) == 1 else pa.concat_batches(parts)
        return {"inputs": inputs, "positions": positions}

    def _envelope(self, source: str, count: int, given: Mapping[str, pa.Array]) -> dict[str, pa.Array]:
        """A segment has one set of columns, though a fork's replayed rows may be from another kind of feed."""
        columns = stamp(count) | dict(given)
        if source not in self._envelopes:
            feeder = self.schedule.feeders.get(source)
            declared = {field.name: field.type for field in feeder.feed.columns} if feeder else {}
            self._envelopes[source] = {name: column.type for name, column in columns.items()} | declared
        kinds = self._envelopes[source]
        return {name: columns[name] if name in columns else pa.nulls(count, kind) for name, kind in kinds.items()}

    def _commit(self, recording: Recording, record: dict[str, Any], step: Step) -> Step:
        record = {key: value for key, value in (record | {"counts": recording.counts}).items() if value}
        if record:
            self.writer.commit(recording.batches, record)
            self.checkpointer.count(recording.batches)
            with self.followers.counting:
                for stage, (events, _) in recording.emitted.items():
                    self.emitted[stage] += len(events)
                    step.note(stage, events)
            self.counts.update(recording.counts)
            step.counts.update(recording.counts)
            self.events += step.events
            self._tell(Observer.on_step, step)
        return step

    def deliver(self, deliverer: Deliverer, events: Events, lineage: Refs, replayed: bool, step: Step) -> None:
        name, first = deliverer.sink.name, deliverer.delivered
        with Site(self.ledger, name, lambda stage, edge, origin: 0) as site, contextlib.suppress(Halted):
            if not deliverer.sink.is_console and not deliverer.sink.destination:
                site.refs = lineage_of(lineage[ORIGIN], np.zeros(len(events), np.int64), 0)
                site.refs[SEQ] = np.arange(first, first + len(events))
                site.follow(lambda: deliverer.delivered - first)
            self._settle(name, deliverer.deliver(events, lineage, replayed), step)
        if (halt := self.ledger.halt) and halt.stage == name:
            raise self._stop(name, Failure(halt.origin, -1, -1, halt.error))

    def open_destinations(self) -> None:
        """The last part of catching up. A fork that delivers no replayed rows opens its own when it goes live."""
        with self._closing_on_error():
            self._open([deliverer for deliverer in self.batched if deliverer.is_due])

    def _open(self, deliverers: list[BatchDeliverer]) -> None:
        for deliverer in deliverers:
            deliverer.check()
        self.catch_up = None  # From here on a failure is the run's own, and no longer a refusal.
        for deliverer in deliverers:
            deliverer.open()

    def may_queue_more(self) -> bool:
        queued_bytes = sum(deliverer.queued_bytes for deliverer in self.batched)
        return queued_bytes < QUEUED_BYTES_MAX and time.monotonic() < self._flush_by

    def flush(self, step: Step | None = None) -> None:
        """Write what is queued for destinations. The caller has the turn."""
        with self._closing_on_error():
            for deliverer in self.batched:
                try:
                    self._settle(deliverer.sink.name, deliverer.flush(), step or Step(self.topology))
                except Outage as outage:
                    error = self._stop(deliverer.sink.name, outage.failure)
                    raise error from error.__cause__
        self._flush_by = time.monotonic() + QUEUED_SECONDS_MAX

    def _close_destinations(self, status: Status) -> Exception | None:
        """Close them all, and give the first error."""
        errors, stopped_by = [], self._stopped_by
        for deliverer in self.batched:
            name = deliverer.sink.name
            # Rows are queued only after an earlier error; a resume has the rest.
            with contextlib.suppress(Exception, Interrupted):
                self._settle(name, deliverer.flush(), Step(self.topology))
            self._stopped_by = stopped_by
            try:
                deliverer.close(str(status))
            except Exception as error:
                errors.append((name, Failure(-1, -1, -1, error)))
        return self._stop(*errors[0]) if errors and not self.failure else None

    def _settle(self, name: str, failed: Iterable[Failure], step: Step) -> None:
        for failure in failed:
            if not self.records(name):
                self.ledger.retry_later(name, failure.origin)
                raise self._stop(name, failure)
            recording = Recording(self.topology)
            recording.add_failures(name, [failure])
            recording.counts[count_key(name, failure.edge, "processed")] -= 1
            self.writer.commit(recording.batches, {"counts": recording.counts}, passed_over=name)
            self.counts.update(recording.counts)
            step.counts.update(recording.counts)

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
        if self.batched and not self.is_state_stale:
            self.flush()
            if not self.is_open:  # A stop cut short a wait of the flush.
                return
        if signal == Signal.STOP and not self.is_state_stale and not self.catch_up:
            with self._closing_on_error():
                self.checkpointer.consider(self.emitted, is_stopping=True)
        self.is_stopping = True  # Nothing is left waiting on middleware.
        self.notify()
        status = after(self.status, signal)
        if unclosed := self._close_destinations(status):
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
