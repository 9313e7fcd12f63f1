"""What every connector must do, as pytest classes. Subclass one under a name that starts with `Test`.

The built-in connectors pass the same suites. This module needs pytest.
"""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
from pydantic import BaseModel

from notebookflow.engine.flow import Flow
from notebookflow.engine.inputs.feeding import End, Fault, Feeder, Piece
from notebookflow.errors import FlowError
from notebookflow.events.codec import Events
from notebookflow.events.validation import validator_for
from notebookflow.graph.declare import source, to_destination
from notebookflow.graph.feeds import Feed, FeedContext, Reader
from notebookflow.graph.sinks import Destination, Outlet, SinkContext
from notebookflow.graph.stages import Sink

__all__ = ["DestinationContract", "FeedContract", "Sample"]

_TEXTS = ["plain", "O'Brien; --", 'a "quoted", comma', "naïve 雪", "007", "NA", "100% :sure"]


class Sample(BaseModel):
    """The event that the suites use unless `events` is overridden."""

    id: int
    text: str


class _Contract:
    @pytest.fixture
    def events(self) -> list[Any]:
        """At least four different events of one class."""
        return [Sample(id=number, text=_TEXTS[number % len(_TEXTS)]) for number in range(12)]


def _same(found: list[Any], expected: list[Any], rule: str) -> None:
    assert found == expected, f"{rule}.\nExpected: {expected}\nFound: {found}"


class FeedContract(_Contract):
    """Define the fixture `feed`: a feed, finite or live, that gives `events` in order and nothing else."""

    patience_seconds = 20.0

    @pytest.fixture
    def feed(self, events: list[Any]) -> Feed:
        raise NotImplementedError("Define a fixture `feed` that gives `events`.")

    def _pieces(self, feed: Feed, events: list[Any], count: int, limit: int, identity: str = "") -> Iterator[Piece]:
        """To the end of a finite feed, or to the first empty read after `count` events of a live one."""
        deadline = time.monotonic() + self.patience_seconds
        feeder = Feeder("contract", feed, validator_for(type(events[0])), identity or uuid.uuid4().hex)
        with closing(feeder):
            while time.monotonic() < deadline:
                was_in_chunk, item = feeder.in_chunk, feeder.take(limit)
                if isinstance(item, Fault):
                    raise AssertionError(f"The feed failed: {item.failure.error!r}") from item.failure.error
                if isinstance(item, End):
                    return
                yield item
                count -= len(item.events)
                if count < 0 or (feed.live and not (count or was_in_chunk or len(item.events))):
                    return
        raise AssertionError(f"The feed neither ended nor caught up in {self.patience_seconds} s.")

    @pytest.mark.parametrize("limit", [1, 5, 1000])
    def test_it_gives_every_event_in_order_whatever_the_limit(self, feed: Feed, events: list[Any], limit: int) -> None:
        _same(_decoded(self._pieces(feed, events, len(events), limit)), events, "A feed gives each event once")

    def test_it_can_be_opened_again(self, feed: Feed, events: list[Any]) -> None:
        assert feed.unavailable() is None, "A feed that has not been read is available."
        assert feed.size() in (None, len(events)), "`size` is the number of events, or None."
        first = _decoded(self._pieces(feed, events, len(events), 5))
        if feed.rereads:
            _same(_decoded(self._pieces(feed, events, len(events), 5)), first, "With `rereads`, two readings agree")

    def test_a_position_opens_it_just_after_its_rows(self, feed: Feed, events: list[Any]) -> None:
        identity, marks = uuid.uuid4().hex, list[tuple[int, Any]]()
        for piece in self._pieces(feed, events, len(events), 3, identity):
            if piece.position and (mark := (piece.position.rows, piece.position.token)) not in marks:
                marks.append(mark)
        for index in {0, len(marks) // 2, len(marks) - 1} if marks else ():
            try:
                *earlier, token = json.loads(json.dumps([token for _, token in marks[: index + 1]]))
            except TypeError as error:
                raise AssertionError(f"A position is JSON: {error}") from None
            rows = marks[index][0]
            last = events[rows - 1] if rows and feed.live else None
            moved = _Moved(feed, position=token, earlier=earlier.copy, last=last)
            rest = _decoded(self._pieces(moved, events, len(events) - rows, 3, identity))
            _same(rest, events[rows:], f"Position {token!r} opens the feed after {rows} events")

    def test_a_stopped_run_resumes_and_replays(self, feed: Feed, events: list[Any], tmp_path: Path) -> None:
        flow = Flow("contract", source("fed", type(events[0]), feed), journals=tmp_path / "journals")
        deadline, taken = time.monotonic() + self.patience_seconds, list[Any]()
        for begin, count in ((flow.start, len(events) // 2), (flow.resume, len(events))):
            with begin() as run:
                while len(taken) < count and time.monotonic() < deadline:
                    if not (stepped := run.step()["fed"]):
                        time.sleep(0.005)
                    taken += stepped
        _same(taken, events, "A resume neither loses nor repeats an event")
        assert flow.verify().matches, "A replay gives what the run gave."


def _decoded(pieces: Iterator[Piece]) -> list[Any]:
    return [event for piece in pieces for event in piece.events.decode()]


class _Moved(Feed):
    """A feed, opened as a resume would open it."""

    def __init__(self, feed: Feed, **context: Any) -> None:
        self._feed, self._context, self.live = feed, context, feed.live

    def open(self, context: FeedContext) -> Reader:
        return self._feed.open(replace(context, **self._context))


class DestinationContract(_Contract):
    """Define the fixtures `destination`, a Destination or a sink made of one, and `written`, which reads it back."""

    exactly_once = True  # False where a crash may repeat rows.

    @pytest.fixture
    def destination(self) -> Destination | Sink:
        raise NotImplementedError("Define a fixture `destination` that starts out empty.")

    @pytest.fixture
    def written(self) -> Callable[[], list[Any]]:
        raise NotImplementedError("Define a fixture `written`: a function that lists the events delivered so far.")

    @pytest.fixture
    def watched(self, destination: Destination | Sink) -> _Watched:
        inner = destination.destination if isinstance(destination, Sink) else destination
        assert isinstance(inner, Destination), "`destination` gives a Destination, or a sink made of one."
        return _Watched(inner)

    @pytest.fixture
    def flow(self, watched: _Watched, events: list[Any], tmp_path: Path) -> Flow:
        event = type(events[0])
        path = source("fed", event, events) >> to_destination("out", event, watched)
        return Flow("contract", path, journals=tmp_path / "journals", max_batch=3)

    def test_it_gets_every_event_in_order(self, flow: Flow, events: list[Any], written: Any) -> None:
        flow.run()
        _same(written(), events, "A destination writes each event once")

    def test_a_stopped_run_delivers_the_rest(self, flow: Flow, events: list[Any], written: Any) -> None:
        with flow.start() as run:
            run.step(2)
        _same(written(), events[:2], "What was written is there once the run has stopped")
        flow.resume().finish()
        _same(written(), events, "A resume neither loses nor repeats an event")

    def test_a_replay_delivers_nothing(self, flow: Flow, events: list[Any], written: Any) -> None:
        assert flow.verify(flow.run()).matches, "A replay gives what the run gave."
        _same(written(), events, "Only `write` delivers")

    @pytest.mark.parametrize("is_written", [False, True], ids=["before", "after"])
    def test_a_crash_around_a_write_loses_nothing(
        self, flow: Flow, watched: _Watched, events: list[Any], written: Any, is_written: bool
    ) -> None:
        run = flow.start()
        run.step(2)
        watched.crash = is_written
        with pytest.raises(FlowError, match="a simulated crash"):
            run.finish()
        watched.crash = None
        flow.resume().finish()
        found = written()
        if not self.exactly_once:
            found = [event for place, event in enumerate(found) if event not in found[:place]]
        _same(found, events, "After a crash, `held` is the next seq that the destination lacks")

    def test_it_describes_itself(self, watched: _Watched) -> None:
        text = watched.describe()
        assert isinstance(text, str) and text, "`describe` gives some text."


class _Watched(Destination, Outlet):
    """A destination whose next write can fail just before or just after it is done, so that it is not counted."""

    def __init__(self, inner: Destination) -> None:
        self._inner = inner
        self.crash: bool | None = None

    def check(self, context: SinkContext | None) -> None:
        self._inner.check(context)

    def describe(self) -> str:
        return self._inner.describe()

    def open(self, context: SinkContext) -> Outlet:
        self._outlet = self._inner.open(context)
        return self

    def held(self) -> int | None:
        return self._outlet.held()

    def write(self, events: Events, first: int) -> None:
        if self.crash is not False:
            self._outlet.write(events, first)
        if self.crash is not None:
            raise OSError("a simulated crash")

    def close(self, status: str) -> None:
        self._outlet.close(status)
