"""The Sink protocol: where a sink's events go, a batch at a time.

A destination only writes. The engine gives it rows in order, and only once their commit is on disk, so that nothing
outside can be ahead of the archive. Rows are numbered by `seq`, from 0, across resumes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from notebookflow.events.codec import Codec, Events


def delivery_id(identity: str, sink: str, seq: int) -> str:
    return f"{identity}:{sink}:{seq}"


@dataclass(frozen=True)
class SinkContext:
    sink: str
    identity: str  # The same across resumes.
    codec: Codec
    first: int  # The first seq that is due here: 0, except after a fork's replayed part.
    delivered: int  # The next seq, as far as the engine knows.
    folder: Path  # The archive.
    recorded: Callable[[int, int | None], Iterator[Events]]  # The journal from seq to seq, in the batches written.
    note: Any  # What was last given to `remember` under this identity, or None.
    remember: Callable[[Any], None]  # Keeps JSON in the manifest, durably. Too slow to call for every batch.
    before_change: Callable[[], SinkContext | None] = lambda: None  # The same, under the model before today's.

    def delivery_id(self, seq: int) -> str:
        """The same when a row is written again, and never another row's."""
        return delivery_id(self.identity, self.sink, seq)


class RowFailed(Exception):
    """Raised by `write`: the rows before `seq` are delivered, and that one cannot be. `on_error` decides the rest."""

    def __init__(self, seq: int, cause: Exception) -> None:
        super().__init__(seq, cause)
        self.seq = seq
        self.cause = cause


class Outlet(ABC):
    """An open destination."""

    def held(self) -> int | None:
        """The next seq that the destination lacks, if it knows. It wins over the engine's count, higher or lower."""
        return None

    @abstractmethod
    def write(self, events: Events, first: int) -> None:
        """Deliver the rows from seq `first` on. Any exception but `RowFailed` stops the run, with none counted."""

    def close(self, status: str) -> None:  # noqa: B027
        """The run is `completed`, `cancelled` or `failed`. An exception here fails it, and it can be resumed."""


class Destination(ABC):
    def check(self, context: SinkContext | None) -> None:  # noqa: B027
        """Raise to refuse the run, changing nothing. It precedes every `open`; a new run has no context yet."""

    @abstractmethod
    def open(self, context: SinkContext) -> Outlet: ...

    def describe(self) -> str:
        """Where the rows go, for pictures and the manifest. It must hold no secret."""
        return type(self).__name__
