"""When a stateful stage emits. Whatever is left at the end of input is emitted then."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from notebookflow.graph.durations import Duration, duration_text, microseconds
from notebookflow.graph.options import positive


@dataclass(frozen=True)
class Trigger:
    name: str
    count: int = 0
    microseconds: int = 0

    def __repr__(self) -> str:
        if self.microseconds:
            return f"{self.name}({duration_text(self.microseconds)})"
        return f"{self.name}({self.count})" if self.count else self.name


Emit = Trigger | Callable[[Any, Any], bool]  # Or a predicate of the state and the event.

on_eof = Trigger("on_eof")
always = Trigger("always")


def every(n: int) -> Trigger:
    """After every `n` inputs of the stage, emit the keys that changed.

    >>> every(100)
    every(100)
    """
    return Trigger("every", positive("every(n)", n))


def within(duration: Duration) -> Trigger:
    """Each time the wall clock passes a multiple of `duration` while the run plays, emit the keys that changed.

    >>> within("90s")
    within(90s)
    """
    return Trigger("within", microseconds=microseconds("within(duration)", duration))
