"""Python's cyclic collector, while a server is open.

Requests that wait for a sync hold more objects than the collector's first threshold. It would run several times for
each commit, find nothing, and age them until it walked the whole heap.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

YOUNG_OBJECTS_MIN = 20_000

_lock = threading.Lock()
_found: list[int] = []  # The threshold as each server found it, the process's own first.


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """A threshold that is higher already, is 0 for never, or is set meanwhile, is left as it is."""
    with _lock:
        _found.append(gc.get_threshold()[0])
        if 0 < _found[-1] < YOUNG_OBJECTS_MIN:
            gc.set_threshold(YOUNG_OBJECTS_MIN)
    try:
        yield
    finally:
        with _lock:
            found = _found.pop()
            if not _found and gc.get_threshold()[0] == YOUNG_OBJECTS_MIN:
                gc.set_threshold(found)
