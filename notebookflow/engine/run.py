"""A run, as its user drives it. Every method is safe from any thread."""

from __future__ import annotations

import os
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

from notebookflow.archive.archive import Archive
from notebookflow.archive.storage.layout import REASONS
from notebookflow.engine.guarding import Standing, standings
from notebookflow.engine.inputs.feeding import Piece
from notebookflow.engine.inputs.requests import sender
from notebookflow.engine.lifecycle import Signal, Status
from notebookflow.engine.observers import Observer, Progress
from notebookflow.engine.playing import ALL, Player
from notebookflow.engine.runner import Runner
from notebookflow.engine.step import Step, stage_named
from notebookflow.errors import FlowError, InvalidInput
from notebookflow.events.tables import sent_events
from notebookflow.events.tagged import as_python
from notebookflow.events.validation import invalid_input, validator_for
from notebookflow.graph.feeds import Inbox
from notebookflow.graph.stages import Stage

if TYPE_CHECKING:
    import pandas as pd

    from notebookflow.engine.flow import Flow

POLL_SECONDS = 0.05


class Run:
    """Made by `flow.start()`, `replay`, `resume` and `fork`. It begins paused."""

    def __init__(self, flow: Flow, runner: Runner) -> None:
        self.flow = flow
        self.runner = runner
        self.archive = Archive(runner.writer.folder)
        self._player = Player(runner, flow.name)
        self._failure_was_raised = False
        weakref.finalize(self, _abandon, runner, os.getpid())
        if "ipykernel" in sys.modules:
            # Arrow would load it on one of the run's threads. Between cells, it would take the kernel for a terminal.
            import pandas  # noqa: F401

    @property
    def status(self) -> str:
        """`paused`, `playing`, `catching_up`, `completed`, `cancelled` or `failed`."""
        return str(Status.CATCHING_UP if self.runner.is_catching_up and self.runner.is_open else self.runner.status)

    @property
    def failure(self) -> BaseException | None:
        """The error that stopped the run, if one did."""
        return self.runner.failure

    @property
    def changed_handlers(self) -> list[str]:
        """In a resume, the stages whose code is not what it was."""
        return list(self.runner.writer.manifest.get("resume", {}).get("changed_handlers", []))

    @property
    def is_open(self) -> bool:
        """It has not completed, failed or been stopped."""
        return self.runner.is_open

    @property
    def is_busy(self) -> bool:
        """Some thread is at work in it."""
        return self.runner.turns.is_taken

    @property
    def rate(self) -> float | None:
        """The `rate` that it was last played at."""
        return self._player.rate

    @property
    def stages(self) -> dict[str, Stage]:
        return dict(self.runner.topology.stages)

    @property
    def inboxes(self) -> dict[str, type]:
        """The event class of each source that `send` can admit to. A replay has none."""
        topology = self.runner.topology
        sources = {} if "replay" in self.runner.writer.manifest else topology.sources
        return {name: topology.classes[name][0] for name, stage in sources.items() if isinstance(stage.feed, Inbox)}

    @property
    def console(self) -> list[tuple[str, str]]:
        """The latest of what its console sinks printed, each as the sink's name and the text."""
        return list(self.runner.console.copy())

    def step(self, n: int = 1) -> Step:
        """Take up to `n` source events through the whole flow, pausing first. It waits for no input or follower."""
        if type(n := as_python(n)) is not int or n < 0:
            raise ValueError(f"step takes a whole number of events, not {n!r}.")
        self._hold()
        total = Step(self.runner.topology)
        while total.events < n and (step := self._advance(n - total.events)) is not None:
            total.add(step)
        total.done = self.runner.status == Status.COMPLETED
        return total

    def until(self, stage: str, predicate: Callable[[Any], object] | None = None) -> Step:
        """Step until `stage` emits a match, and give that step; or an empty one, if the input runs out first."""
        name = stage_named(self.runner.topology.stages, stage)
        while step := self.step():
            if any(map(predicate, step[name])) if predicate else step.count(name):
                break
        return step

    def play(self, rate: float | None = None) -> Self:
        """Run in the background: at full speed, or at `rate` source events a second."""
        if rate is not None and not (isinstance(rate, Real) and rate > 0):
            raise ValueError(f"rate= is a number of events a second above 0, not {rate!r}.")
        self._check_usable()
        self._player.play(rate, keeping=self)
        return self

    def pause(self) -> None:
        """Stop playing, once the tick under way is delivered and on disk, or is held where middleware waits."""
        self.runner.signal(Signal.PAUSE)
        if not self.runner.turns.is_inside:
            with self.runner.changed:
                waits = self.runner.waits
                self.runner.changed.wait_for(lambda: not waits.is_playing or waits.is_held or self.status != "paused")
                if waits.is_held:
                    self.runner.writer.sync()
                    return
            with self.runner.turn(only_looks=True):
                if self.runner.is_open:
                    self.runner.flush()
                    self.runner.writer.sync()

    def wait_idle(self, timeout: float | None = None) -> None:
        """Block until all available input is processed and delivered. A paused run does that work here."""
        runner, deadline = self.runner, None if timeout is None else time.monotonic() + timeout
        if runner.turns.is_inside:
            raise FlowError("A handler or sink cannot wait for its own run to be idle: it would be waiting for itself.")
        while runner.is_open:
            if runner.status == Status.PAUSED and (runner.has_work or runner.waits.is_held):
                self._advance(ALL)
                runner.wait_for_followers()
            else:
                with runner.changed:
                    # In this order: a feed hands on to the queue, and the queue to a tick.
                    if not (runner.schedule.is_reading or runner.has_work or runner.turns.is_taken):
                        break
                    runner.changed.wait(POLL_SECONDS)
            if deadline is not None and time.monotonic() > deadline and runner.is_open:
                raise TimeoutError(f"Flow {self.flow.name!r} was still busy after {timeout} seconds.")
        self._raise_failure()

    def send(
        self, source: str, *events: Any, actor: str | None = None, intent: str | None = None, metadata: Any = None
    ) -> None:
        """Admit events, dicts or a DataFrame to an inbox, all or none. They are on disk when this returns."""
        name = self.inbox_named(source)
        validator = validator_for(self.runner.topology.classes[name][0])
        valid, problems = sent_events(validator, events)
        if problems:
            raise invalid_input(f"Nothing was sent to {name!r}: row {problems[0].row}", problems)
        envelope = sender(len(valid), actor, intent, metadata)
        if self.runner.catch_up:
            with self.runner.turn():
                self.runner.prepare()
        self.runner.admissions.admit(Piece(name, valid, envelope))

    def resend(self, errors: pd.DataFrame | None = None) -> int:
        """Send again the inbox events behind these rows of `errors()`, or behind all of them, and say how many.

        Each goes through the whole flow as a new event. One that has been sent again already is left out.
        """
        from notebookflow.engine.resending import resend

        return resend(self, errors)

    def middleware(self) -> list[Standing]:
        """The `state()` of each piece of middleware on its stages, its effects and the routes that serve it."""
        places = [*self.runner.topology.middleware.items(), *self.runner.waits.places.copy().items()]
        return [standing for place, chain in places for standing in standings(place, chain)]

    def inbox_named(self, source: Any) -> str:
        """The name of an inbox that this run can admit to."""
        sources, name = self.runner.topology.sources, getattr(source, "name", source)
        inboxes = [each for each, stage in sources.items() if isinstance(stage.feed, Inbox)]
        if name not in inboxes:
            known = f"The inboxes are {', '.join(inboxes)}." if inboxes else "Give a source the feed nf.inbox()."
            raise InvalidInput(f"{name!r} is not an inbox of flow {self.flow.name!r}. {known}")
        if "replay" in self.runner.writer.manifest:
            raise FlowError("A replay takes no new events. flow.fork(archive) replays and then goes live.")
        return str(name)

    def state(self, stage: str) -> Any:
        """A copy of a stage's state: a dict when it is keyed, and for a join its catalog."""
        from notebookflow.engine.recovery.refolding import keeping_state, refold

        runner, name = self.runner, keeping_state(self.runner.topology, stage)
        if runner.waits.is_held:
            history = self.archive.history()
            return refold(runner.topology, history, runner.max_rounds, history.origins)[name].state()
        with runner.turn():
            runner.prepare()
            if runner.is_state_stale:
                history = self.archive.history()
                runner.machine.operators |= refold(runner.topology, history, runner.max_rounds, history.origins)
                runner.is_state_stale = False
            return runner.machine.operators[name].state()

    @contextmanager
    def peek(self, stage: str, limit: int) -> Iterator[tuple[int | None, list[tuple[Any, Any]]] | None]:
        """Hold the run between ticks, and lend a stage's number of keys and its first `limit` keys and states.

        Nothing is copied, so change and keep none of it. Where `state` would have to rebuild it, this gives None.
        """
        from notebookflow.engine.recovery.refolding import keeping_state

        runner, name = self.runner, keeping_state(self.runner.topology, stage)
        if runner.catch_up or runner.waits.is_held:
            yield None
            return
        with runner.turn(only_looks=True):
            yield None if runner.is_state_stale else runner.machine.operators[name].peek(limit)

    def end_input(self) -> None:
        """Admit no more. Stepping or playing through what is left then completes the run."""
        with self.runner.turn():
            self.runner.prepare()
            self.runner.schedule.end_input("the run is finishing")

    def finish(self) -> Archive:
        """End the input and drain it. The run is then `completed`."""
        return self.drain(wait_for_feeds=False)

    def drain(self, wait_for_feeds: bool = True, shows_progress: bool = True) -> Archive:
        """As `finish`; with `wait_for_feeds`, live feeds are first read until they end by themselves."""
        runner = self.runner
        self._hold()
        with runner.turn():
            runner.prepare()
        taken = Counter({name: runner.emitted[name] for name in runner.topology.sources})
        progress = Progress(self.flow.name, runner.schedule.size(taken), runner.events)
        try:
            with self.observed(progress if shows_progress else Observer()):
                while wait_for_feeds and runner.is_open and runner.schedule.has_open_feeds:
                    if self._advance(ALL, by_clock=True) is None:
                        runner.wait_for_followers()
                        with runner.changed:
                            runner.changed.wait_for(lambda: runner.has_work or not runner.is_open, POLL_SECONDS)
                self.end_input()
                while runner.is_open:
                    self._advance(ALL)
                    runner.wait_for_followers()
        except KeyboardInterrupt:
            self.stop()
            raise
        finally:
            progress.close()
        self._raise_failure()
        return self.archive

    def stop(self) -> Archive:
        """Stop here, flushing nothing. The run is then `cancelled`, and can be resumed."""
        _stop(self.runner)
        return self.archive

    @contextmanager
    def observed(self, observer: Observer) -> Iterator[None]:
        """Tell `observer` what the run does, for the length of a `with` block."""
        with self.runner.changed:
            self.runner.observers += (observer,)
        try:
            yield
        finally:
            with self.runner.changed:
                self.runner.observers = tuple(each for each in self.runner.observers if each is not observer)

    def _advance(self, limit: int, by_clock: bool = False) -> Step | None:
        with self.runner.turn():
            try:
                return self.runner.advance(limit, by_clock)
            except Exception:
                self._failure_was_raised = True
                raise

    def _hold(self) -> None:
        """Take the run out of the background, to drive it here."""
        if self.runner.status == Status.PLAYING:
            self.pause()
        self._check_usable()

    def _check_usable(self) -> None:
        self._raise_failure()
        if self.runner.status == Status.CANCELLED:
            raise FlowError(f"This run of {self.flow.name!r} was stopped. flow.resume(run.archive) carries it on.")

    def _raise_failure(self) -> None:
        if self.runner.failure:
            self._failure_was_raised = True
            raise self.runner.failure

    def __fspath__(self) -> str:
        """A run stands for its archive, wherever one is taken."""
        return str(self.archive.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.stop()
        if kind is None and not self._failure_was_raised:
            self._raise_failure()

    def __repr__(self) -> str:
        runner, notes = self.runner, Counter[str]()
        for key, count in (runner.counts.copy() + runner.admissions.counts.copy()).items():
            stage, _, what = key.split("/")
            if what in (*REASONS, "failed") and what != "placeholder":
                notes[f"{what} at {stage}"] += count
        parts = [self.status, f"{runner.events} source events", *(f"{count} {what}" for what, count in notes.items())]
        parts += [f"{name} is a placeholder" for name, stage in runner.topology.stages.items() if stage.is_placeholder]
        return f"<Run of {self.flow.name!r}: {', '.join(parts)}>"


def _stop(runner: Runner) -> None:
    runner.is_stopping = True
    runner.notify()
    with runner.turn():
        runner.close(Signal.STOP)


def _abandon(runner: Runner, process: int) -> None:
    """A run that nothing refers to any more, or whose process is exiting, is stopped so that it can be resumed."""
    if runner.is_open and os.getpid() == process and runner.writer.folder.exists():
        if threading.current_thread() is threading.main_thread():
            _stop(runner)
        else:  # The collector may have interrupted one of the run's own threads.
            threading.Thread(target=_stop, args=(runner,), name="notebookflow-stop").start()
