"""When things go wrong, and when time passes. Nothing here is left to the real clock or to another thread."""

import errno
import linecache
import os
import sys
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import notebookflow as nf

DISK_CALLS = ("create", "write", "sync", "link", "rename", "cut")
TRACED = tuple(os.path.join(os.path.dirname(nf.__file__), part) for part in ("archive", "engine", "connectors"))
# An exception from a trace function at these lines would skip an exit or a handler. A real signal cannot.
UNINTERRUPTIBLE = ("with ", "try:", "finally:", "except", "else:")


class Fault(NamedTuple):
    kind: str  # error, full, power, kill or interrupt.
    site: str  # A disk call; "disk" for any of them; "any", which adds sinks and effects; or "line".
    n: int  # It strikes at the nth of these since the process began, counting from 0.


class Died(BaseException):
    """Unwinds a process whose disk image has been taken. What it does from then on is thrown away."""


class Injector:
    """The faults of one process."""

    def __init__(self, fault, die):
        self.fault, self._die = fault, die
        self.counts = Counter()
        self.has_struck = self.is_full = self.is_in_timer = False

    def reach(self, call, write_half=lambda: None):
        if self.is_full and call in ("create", "write"):
            raise OSError(errno.ENOSPC, "No space left on the simulated device")
        for site in (call, "any", "disk") if call in DISK_CALLS else (call,) if call == "line" else ("any",):
            self.counts[site] += 1
            if self.fault and self.fault.site == site and self.counts[site] > self.fault.n and not self.has_struck:
                self._strike(self.fault.kind, write_half)

    def _strike(self, kind, write_half):
        if kind == "interrupt" and self.is_in_timer:  # Signals go to the main thread.
            return
        self.has_struck, self.is_full = True, kind == "full"
        write_half()
        if kind == "interrupt":
            raise KeyboardInterrupt
        if kind in ("power", "kill"):
            self._die(kind)
            raise Died
        raise OSError(errno.ENOSPC if self.is_full else errno.EIO, "A simulated disk error")

    @contextmanager
    def tracing(self):
        def on_line(frame, event, _):
            text = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            if event == "line" and not text.lstrip().startswith(UNINTERRUPTIBLE):
                self.reach("line")
            return on_line

        def on_call(frame, event, _):
            # Python ignores an exception in a generator that is being collected, so only functions are interrupted.
            is_generator = frame.f_code.co_flags & 0x20
            return on_line if frame.f_code.co_filename.startswith(TRACED) and not is_generator else None

        earlier = sys.gettrace()
        if self.fault and self.fault.site == "line" and not self.has_struck:
            sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(earlier)


class FakeClock:
    """Stands in for the `time` module. Timers and background threads run only when a second is made to pass."""

    def __init__(self):
        self.now, self.timers, self.threads = 0.0, [], []

    def monotonic(self):
        self.now += 0.001
        return self.now

    perf_counter = monotonic

    def timer(self, seconds, function):
        return _Task(self.timers, function)

    def thread(self, target, **options):
        return _Task(self.threads, target)

    def pass_a_second(self):
        """Says whether any timer was due."""
        self.now += 1
        was_due, tasks = bool(self.timers), self.threads + self.timers
        self.forget()
        for task in tasks:
            task.function()
        return was_due

    def forget(self):
        self.timers.clear()
        self.threads.clear()


class _Task:
    ident = None

    def __init__(self, pending, function):
        self._pending, self.function = pending, function

    def start(self):
        self._pending.append(self)

    def cancel(self):
        if self in self._pending:
            self._pending.remove(self)
