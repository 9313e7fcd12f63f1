"""Every error says where, what, and what to do next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class FlowError(Exception):
    """The base of every error that notebookflow raises."""


class WiringError(FlowError):
    """The flow could never work as it is declared."""


class Problem(NamedTuple):
    """One thing wrong with one input."""

    row: int
    field: str
    message: str


class InvalidInput(FlowError):
    """An input does not fit its source's event type. `problems` has the row and field of each fault."""

    def __init__(self, message: str, problems: Sequence[Problem] = ()) -> None:
        super().__init__(message)
        self.problems = list(problems)


class HandlerError(FlowError):
    """The user's code failed. `__cause__` is the original exception and `traceback` its text."""

    def __init__(
        self, message: str, stage: str = "", event: object = None, origin: int | None = None, traceback: str = ""
    ) -> None:
        super().__init__(message)
        self.stage = stage
        self.event = event
        self.origin = origin
        self.traceback = traceback


class CapacityExceeded(FlowError):
    """An inbox is full, and nothing was admitted."""


class FollowerBehind(CapacityExceeded):
    """A follower's lease leaves no room, and nothing was admitted."""


class MissingEffect(FlowError):
    """A replay met a call of an effect that the archive has no record of."""


class CallLimitReached(FlowError):
    """An effect has been called `max_calls` times in this run, which stops here and can be resumed."""


class ArchiveError(FlowError):
    """An archive is missing, damaged, or of a format that this release cannot read."""


class ResumeError(FlowError):
    """A run cannot be continued without rewriting its history. `difference` is what stands in the way."""

    def __init__(self, message: str, difference: str = "") -> None:
        super().__init__(message)
        self.difference = difference


class FlowWarning(UserWarning):
    """The run goes ahead, but perhaps not with the code that the user has in mind."""


class OutputExists(FlowError, FileExistsError):
    """A file sink found a file that is not as its run left it, and did not touch it."""


class TryLater(FlowError):
    """Middleware did not make the call. `retry_after` is the number of seconds until it might."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class CircuitOpen(TryLater):
    """A circuit breaker is open."""


class RateLimited(TryLater):
    """A rate limit has no room, and the caller cannot wait."""
