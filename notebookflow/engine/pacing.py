"""How much a tick takes on. Batches grow while they are quick, so a slow handler still commits and pauses promptly."""

from __future__ import annotations

from notebookflow.events.columnar import COLUMNAR_ROWS_MAX, OBJECT_ROWS_MAX

TICK_SECONDS_MAX = 0.1
TICK_BYTES_MAX = 1 << 25  # As journaled.
# Objects take about ten times the room of their rows, and are quickest while they fit the processor's cache.
CACHED_BYTES_MAX = 1 << 20
CACHED_ROWS_MIN = 1024  # With fewer, a tick's fixed cost outweighs that.
# With an executor, workers idle between ticks and each task has a fixed cost, so ticks are longer and larger.
SPREAD_TICK_SECONDS_MAX = 1.0
SPREAD_ROWS_MAX = 2**16
GROWTH_MAX = 16
CONCURRENT_ROUNDS = 4  # A tick ends with its slowest call, so it takes enough to keep every thread busy several times.
COLLECTED_BATCH_MAX = 64
# While many small admissions keep coming, a playing run lets them gather, so that they share a tick's fixed cost.
GATHER_SECONDS = 0.01
GATHERED_EVENTS = range(8, 1024)
GATHERING_CAPACITY_MIN = 10_000  # A smaller inbox could fill meanwhile.


class Pace:
    def __init__(self, max_batch: int | None, is_columnar: bool = False, is_spread: bool = False) -> None:
        """Columns are quickest when a tick's fixed cost is spread thin."""
        self._seconds_max = SPREAD_TICK_SECONDS_MAX if is_spread else TICK_SECONDS_MAX
        self._minds_cache = not (is_columnar or is_spread)
        default = COLUMNAR_ROWS_MAX if is_columnar else SPREAD_ROWS_MAX if is_spread else OBJECT_ROWS_MAX
        self._max_batch = max_batch or default
        self.size = 1

    def observe(self, events: int, seconds: float, written_bytes: int = 0) -> None:
        fullness = max(seconds / self._seconds_max, written_bytes / TICK_BYTES_MAX, 1e-6)
        if self._minds_cache:
            fullness = max(fullness, min(written_bytes / CACHED_BYTES_MAX, events / CACHED_ROWS_MIN))
        if events >= self.size or fullness > 1:
            self.size = max(1, min(int(events / fullness), self.size * GROWTH_MAX, self._max_batch))

    def widen(self, concurrency: int) -> None:
        """Slow calls that overlap are no reason for a small batch."""
        if concurrency > 1:
            self.size = max(self.size, min(concurrency * CONCURRENT_ROUNDS, self._max_batch))

    def reset(self) -> None:
        """Another source begins, and its events may take other paths."""
        self.size = 1
