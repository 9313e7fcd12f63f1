"""The statuses of a run, and what moves it between them. A signal that has no entry leaves it as it is."""

from __future__ import annotations

from enum import Enum, StrEnum, auto


class Status(StrEnum):
    PAUSED = auto()
    PLAYING = auto()
    CATCHING_UP = auto()  # Shown in place of the first two while a resume rebuilds its state.
    COMPLETED = auto()
    CANCELLED = auto()
    FAILED = auto()


class Signal(Enum):
    PLAY = auto()
    PAUSE = auto()
    INPUT_ENDED = auto()
    STOP = auto()
    FAIL = auto()


OPEN = (Status.PAUSED, Status.PLAYING)

NEXT = {
    (Status.PAUSED, Signal.PLAY): Status.PLAYING,
    (Status.PLAYING, Signal.PAUSE): Status.PAUSED,
    **{(status, Signal.INPUT_ENDED): Status.COMPLETED for status in OPEN},
    **{(status, Signal.STOP): Status.CANCELLED for status in OPEN},
    **{(status, Signal.FAIL): Status.FAILED for status in OPEN},
}


def after(status: Status, signal: Signal) -> Status:
    return NEXT.get((status, signal), status)
