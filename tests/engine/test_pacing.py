"""A tick grows until it is slow or large."""

import pytest

from notebookflow.engine import pacing
from notebookflow.events.columnar import COLUMNAR_ROWS_MAX, OBJECT_ROWS_MAX


def settled(row_bytes, row_seconds=1e-8, **kind):
    pace = pacing.Pace(None, **kind)
    for _ in range(10):
        pace.observe(pace.size, pace.size * row_seconds, pace.size * row_bytes)
    return pace.size


@pytest.mark.parametrize(
    ("row_bytes", "rows"),
    [
        (64, OBJECT_ROWS_MAX),
        (512, pacing.CACHED_BYTES_MAX // 512),
        (8192, pacing.CACHED_ROWS_MIN),
        (2**20, 32),
        (2**30, 1),
    ],
)
def test_larger_events_get_smaller_ticks(row_bytes, rows):
    assert settled(row_bytes) == rows


def test_columns_are_limited_only_by_the_bytes_of_a_tick():
    assert [settled(size, is_columnar=True) for size in (64, 1024)] == [
        COLUMNAR_ROWS_MAX,
        pacing.TICK_BYTES_MAX // 1024,
    ]


def test_slow_handlers_get_short_ticks():
    assert settled(64, row_seconds=pacing.TICK_SECONDS_MAX / 8) == 8
