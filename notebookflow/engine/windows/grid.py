"""Where tumbling and sliding windows lie. They are numbered: window n starts n steps after midnight, 1 January 1970.

Weeks start on Monday. In a time zone, steps of up to an hour keep their length, so a repeated hour has windows of its
own; longer ones follow the wall clock, so a day lasts from midnight to midnight.
"""

from __future__ import annotations

import datetime as dt
from functools import lru_cache

import numpy as np

from notebookflow.engine.windows.event_time import DAY, HOUR, MICROSECOND, Times
from notebookflow.events.codec import Indices
from notebookflow.graph.windows import EPOCH, Windows, since_epoch

WALL_TIMES_CACHED_MAX = 4096
_FIRST_MONDAY = 4 * DAY
_OFFSET_TAKEN_ON = dt.datetime(2025, 1, 1)  # Short windows start on the local hour, as the zone had it then.


@lru_cache(WALL_TIMES_CACHED_MAX)
def _instant(wall: int, zone: dt.tzinfo) -> int:
    """When the zone's clocks first show this time, or would have if they had not skipped it."""
    return since_epoch((EPOCH + wall * MICROSECOND).replace(tzinfo=zone)) // MICROSECOND


class Grid:
    def __init__(self, windows: Windows) -> None:
        self._size, self._step = windows.size, windows.step
        self._zone = windows.tz if windows.step > HOUR else None
        self._shift = 0 if windows.step % (7 * DAY) else _FIRST_MONDAY
        if windows.tz and not self._zone:
            self._shift = -((windows.tz.utcoffset(_OFFSET_TAKEN_ON) or dt.timedelta()) // MICROSECOND)

    def bounds(self, number: int) -> tuple[int, int]:
        return self._edge(number, 0), self._edge(number, self._size)

    def last_started(self, times: Times) -> Indices:
        """For each time, the last window that starts at or before it."""
        return self._last_past(times, 0)

    def first_unended(self, times: Times) -> Indices:
        """For each time, the first window that ends after it."""
        return self._last_past(times, self._size) + 1

    def _edge(self, number: int, into: int) -> int:
        time = number * self._step + self._shift + into
        return _instant(time, self._zone) if self._zone else time

    def _last_past(self, times: Times, into: int) -> Indices:
        numbers = (times - (self._shift + into)) // self._step
        if not self._zone:
            return numbers
        reach = DAY // self._step + 1  # No zone is a whole day from UTC.
        near = np.unique(np.unique(numbers)[:, None] + np.arange(-reach, reach + 1))
        edges = np.maximum.accumulate([self._edge(number, into) for number in near.tolist()])
        found: Indices = near[np.searchsorted(edges, times, side="right") - 1]
        return found
