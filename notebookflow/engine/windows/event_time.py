"""The time of each input, in microseconds since 1970: the instant if it is aware, and the wall time if it is naive."""

from __future__ import annotations

import datetime as dt
import numbers
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from notebookflow.engine.batches import Inputs
from notebookflow.engine.operators.emission import Errors
from notebookflow.events.codec import Events, Indices
from notebookflow.events.scalars import Moment
from notebookflow.graph.durations import SECOND
from notebookflow.graph.windows import EPOCH, Window, Windows, since_epoch

Times = Indices
Mask = npt.NDArray[np.bool_]

MICROSECOND = dt.timedelta(microseconds=1)
HOUR = 3600 * SECOND
DAY = 24 * HOUR
# Far enough inside the years of `datetime` for the longest window to have a start and an end.
EARLIEST, LATEST = ((dt.datetime(year, 1, 1) - EPOCH) // MICROSECOND for year in (400, 9700))


class Stamps(NamedTuple):
    times: Times
    aware: Mask
    errors: Errors  # By position, why an input has no time.


class EventTime:
    """Reads times, and holds a stage to the kind, naive or aware, of the first one that it used."""

    def __init__(self, windows: Windows) -> None:
        self._windows = windows
        time = windows.time
        self._of: Callable[[Any], Any] = attrgetter(time) if isinstance(time, str) else time.function
        self.aware: bool | None = True if windows.tz else None

    def read(self, inputs: Inputs) -> Stamps:
        times, aware, is_read = self._from_columns(inputs)
        errors: Errors = {}
        if not is_read.all():
            rows = np.flatnonzero(~is_read)
            times, aware = times.copy(), aware.copy()
            for row, event in zip(rows.tolist(), inputs.take(rows).fresh(), strict=True):
                try:
                    times[row], aware[row] = self._stamp(self._of(event))
                except Exception as error:
                    errors[row] = error
        return Stamps(times, aware, errors)

    def _from_columns(self, inputs: Inputs) -> tuple[Times, Mask, Mask]:
        """Times, which are aware, and which could be read without building the event."""
        if not isinstance(self._windows.time, str):
            return _unread(len(inputs))
        order = inputs.order
        pieces = [_field(part, self._windows.time) for part in inputs.parts]
        times, aware, is_read = pieces[0] if len(pieces) == 1 else map(np.concatenate, zip(*pieces, strict=True))
        is_read = is_read & (times >= EARLIEST) & (times < LATEST)
        return (times, aware, is_read) if order is None else (times[order], aware[order], is_read[order])

    def _stamp(self, value: Any) -> tuple[int, bool]:
        what, hint = f"its time, {self._windows.time_text}, is {value!r}", ""
        if isinstance(value, dt.date) and value == value:  # pandas' NaT is a datetime, and unequal to itself.
            moment = value if isinstance(value, dt.datetime) else dt.datetime.combine(value, dt.time())
            time, aware = since_epoch(moment) // MICROSECOND, moment.utcoffset() is not None
        elif isinstance(value, numbers.Real) and not isinstance(value, bool) and value == value:
            seconds: Any = value
            time, aware = round(min(max(seconds, EARLIEST), LATEST) * SECOND), True
            hint = " A number counts seconds since 1970: give time= a function that converts any other unit."
        else:
            raise ValueError(f"{what}. A window needs a datetime, a date, or a number of seconds since 1970.")
        if not EARLIEST <= time < LATEST:
            raise ValueError(f"{what}, which is outside the years 400 to 9699.{hint}")
        return time, aware

    def mismatch(self, aware: bool) -> ValueError:
        """Why a time of the other kind is refused."""
        what = f"its time, {self._windows.time_text}, has {'a' if aware else 'no'} time zone"
        if self._windows.tz:
            return ValueError(f"{what}, so tz= cannot place it. Give it one, or leave tz= out to use it as it reads.")
        return ValueError(f"{what}, but earlier ones had {'none' if aware else 'one'}. The two cannot be compared.")

    def moment(self, time: int, aware: bool) -> dt.datetime:
        moment = EPOCH + time * MICROSECOND
        return moment.replace(tzinfo=dt.UTC).astimezone(self._windows.tz or dt.UTC) if aware else moment

    def window(self, start: int, end: int, aware: bool) -> Window:
        return Window(self.moment(start, aware), self.moment(end, aware))


def _unread(count: int) -> tuple[Times, Mask, Mask]:
    return np.zeros(count, np.int64), np.zeros(count, np.bool_), np.zeros(count, np.bool_)


def _valid(array: pa.Array) -> Mask:
    if array.null_count in (0, len(array)):
        return np.full(len(array), not array.null_count)
    return np.asarray(array.is_valid().to_numpy(zero_copy_only=False))


def _field(events: Events, name: str) -> tuple[Times, Mask, Mask]:
    if events.codec.only:
        return _column(events.array, name)
    times, aware, is_read = _unread(len(events))
    for event_type in events.codec.events:
        array = events.array.field(event_type)
        rows = _valid(array)
        times[rows], aware[rows], is_read[rows] = (each[rows] for each in _column(array, name))
    return times, aware, is_read


def _column(records: pa.Array, name: str) -> tuple[Times, Mask, Mask]:
    if records.type.get_field_index(name) < 0:
        return _unread(len(records))
    array = records.field(name)
    is_read = _valid(array)
    if array.type == Moment.type:
        return _numbers(array.field("at").view(pa.int64())), _valid(array.field("offset")), is_read
    if array.type == pa.date32():
        return _numbers(array.view(pa.int32())).astype(np.int64) * DAY, np.zeros(len(array), np.bool_), is_read
    if array.type not in (pa.int64(), pa.float64()):
        return _unread(len(records))
    seconds = _numbers(array)
    is_read = is_read & (seconds >= EARLIEST // SECOND) & (seconds < LATEST // SECOND)
    times = np.where(is_read, seconds, 0) * SECOND
    return times if array.type == pa.int64() else times.round().astype(np.int64), np.ones(len(array), np.bool_), is_read


def _numbers(array: pa.Array) -> Any:
    return (array.fill_null(0) if array.null_count else array).to_numpy()
