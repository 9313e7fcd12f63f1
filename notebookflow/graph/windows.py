"""How a stateful stage divides its inputs by event time. Every length is a whole number of microseconds."""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable
from dataclasses import dataclass
from functools import total_ordering
from typing import Any, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from notebookflow.errors import WiringError
from notebookflow.events.schema import describe, type_text
from notebookflow.graph.durations import Duration, duration_text, microseconds
from notebookflow.graph.handlers import Handler
from notebookflow.graph.options import no_such_field

Time = str | Callable[[Any], Any]

EPOCH = dt.datetime(1970, 1, 1)
OVERLAP_WINDOWS_MAX = 3600  # Each event is folded into this many sliding windows at most.
LENGTH_DAYS_MAX = 36_600
_TIME_TYPES = ("datetime", "date", "int", "float", "any")


def since_epoch(moment: dt.datetime) -> dt.timedelta:
    return moment.replace(tzinfo=None) - EPOCH - (moment.utcoffset() or dt.timedelta())


@total_ordering
@dataclass(frozen=True, eq=False, repr=False)
class Window:
    """From `start` up to, and not including, `end`. Windows compare as instants, so a repeated hour is two windows.

    >>> Window(dt.datetime(2024, 5, 1, 9), dt.datetime(2024, 5, 1, 10))
    Window(2024-05-01 09:00:00, 2024-05-01 10:00:00)
    """

    start: dt.datetime
    end: dt.datetime

    @property
    def duration(self) -> dt.timedelta:
        """The time that really passes. Python's `end - start` leaves out a change of the clocks."""
        return since_epoch(self.end) - since_epoch(self.start)

    def _instants(self) -> tuple[dt.timedelta, dt.timedelta]:
        return since_epoch(self.start), since_epoch(self.end)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Window) and self._instants() == other._instants()

    def __lt__(self, other: Window) -> bool:
        return self._instants() < other._instants()

    def __hash__(self) -> int:
        return hash(self._instants())

    def __repr__(self) -> str:
        return f"Window({self.start}, {self.end})"


@dataclass(frozen=True, repr=False)
class Windows:
    """What `window=` takes. A session's gap is its `size`."""

    kind: Literal["tumbling", "sliding", "session"]
    size: int
    step: int
    time: str | Handler
    tz: dt.tzinfo | None
    lateness: int | None

    @property
    def time_text(self) -> str:
        return self.time if isinstance(self.time, str) else f"{self.time.name}()"

    def check_time(self, stage: str, cls: type) -> None:
        """Refuse a `time=` that events of this class could never give."""
        if isinstance(self.time, Handler):
            return self.time.expect(stage, "event")
        fields = describe(cls)[0]["fields"]
        if schema := fields.get(self.time):
            if (schema["of"] if schema["type"] == "optional" else schema)["type"] not in _TIME_TYPES:
                raise WiringError(
                    f"{stage!r} takes its time from {self.time!r}, which is {type_text(schema)} in {cls.__name__}. "
                    "A time is a datetime, a date, or a number of seconds since 1970."
                )
        elif not hasattr(cls, self.time):
            raise no_such_field(stage, "takes its time from", self.time, cls, fields)

    def __repr__(self) -> str:
        parts = [duration_text(self.size), *[duration_text(self.step)] * (self.kind == "sliding")]
        parts += [f"time={self.time_text}", *[f"tz={self.tz}"] * (self.tz is not None)]
        parts += [] if self.lateness is None else [f"lateness={duration_text(self.lateness)}"]
        return f"{self.kind}({', '.join(parts)})"


def tumbling(
    size: Duration, time: Time, tz: str | dt.tzinfo | None = None, lateness: Duration | None = None
) -> Windows:
    """Windows of one `size`, end to end. `time` is a field name or a function of the event.

    They follow the clock of `tz`, or of UTC. A window closes once an event is `lateness` past its end or, without
    `lateness`, at the end of input.

    >>> tumbling("1d", time="at", tz="Europe/Berlin", lateness="5min")
    tumbling(1d, time=at, tz=Europe/Berlin, lateness=5min)
    """
    length = _length("size", size)
    return Windows("tumbling", length, length, *_clock(time, tz, lateness))


def sliding(
    size: Duration, step: Duration, time: Time, tz: str | dt.tzinfo | None = None, lateness: Duration | None = None
) -> Windows:
    """Windows of one `size` that start every `step`, so that they overlap. Otherwise like `tumbling`.

    >>> sliding("10s", "2s", time="at")
    sliding(10s, 2s, time=at)
    """
    length, stride = _length("size", size), _length("step", step)
    if stride > length:
        raise WiringError(f"A step of {step} is longer than the size, {size}: events between windows would be in none.")
    if length > stride * OVERLAP_WINDOWS_MAX:
        raise WiringError(
            f"A size of {size} with a step of {step} puts each event in {-(-length // stride):,} windows. "
            f"The limit is {OVERLAP_WINDOWS_MAX:,}: take a longer step."
        )
    return Windows("sliding", length, stride, *_clock(time, tz, lateness))


def session(gap: Duration, time: Time, tz: str | dt.tzinfo | None = None, lateness: Duration | None = None) -> Windows:
    """For each key, runs of events that are less than `gap` apart. A session ends `gap` after its last event.

    >>> session("30min", time="at")
    session(30min, time=at)
    """
    length = _length("gap", gap)
    return Windows("session", length, length, *_clock(time, tz, lateness))


def _length(option: str, duration: Duration, may_be_zero: bool = False) -> int:
    length = microseconds(option, duration, may_be_zero)
    if dt.timedelta(days=LENGTH_DAYS_MAX) // dt.timedelta.resolution < length:
        raise WiringError(f"{option} is {duration}, and the limit is {LENGTH_DAYS_MAX:,} days.")
    return length


def _clock(
    time: Time, tz: str | dt.tzinfo | None, lateness: Duration | None
) -> tuple[str | Handler, dt.tzinfo | None, int | None]:
    if not isinstance(time, str) and not callable(time):
        raise WiringError(f"time= is a field name or a function of the event, not {time!r}.")
    allowed = None if lateness is None else _length("lateness", lateness, may_be_zero=True)
    return time if isinstance(time, str) else Handler(time), _zone(tz), allowed


def _zone(tz: str | dt.tzinfo | None) -> dt.tzinfo | None:
    if tz is None or isinstance(tz, ZoneInfo | dt.timezone):
        return tz
    try:
        return ZoneInfo(str(tz))  # A pytz zone prints as its name.
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise WiringError(f'tz= takes a ZoneInfo or a name such as "Europe/Berlin", not {tz!r}.') from None
