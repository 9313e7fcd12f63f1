"""The Feed protocol: where a source's events come from.

A feed only reads. The engine validates what it gives, journals it with the feed's position, and on a resume opens the
feed at the last such position and passes over the rows that it already has.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from notebookflow.errors import Problem
from notebookflow.events.codec import Events
from notebookflow.events.validation import Validator
from notebookflow.graph.keys import Key, KeyLike
from notebookflow.graph.options import positive

INBOX_CAPACITY_EVENTS = 1_000_000


class Rejected(NamedTuple):
    """A row that the feed itself could make nothing of. It is treated like one that fails validation."""

    place: str
    problems: Sequence[Problem]
    item: Any = None
    row: int | None = None  # Its number among the source's rows, if the feed gives only some of those.


@dataclass(frozen=True)
class Chunk:
    """Some rows of a feed."""

    items: Iterable[Any] | pa.Table | Events  # Dicts or instances, a table or DataFrame, or a batch known to be valid.
    position: Any = None  # JSON that opens the feed just after these rows.
    envelope: Mapping[str, pa.Array] = field(default_factory=dict)  # More columns, named `_...`, a value to a row.
    place: Callable[[int], str] | None = None  # Where a row of this chunk is, for an error.
    null_is_unset: Collection[str] = ()  # A table's columns in which a null is a value left out, rather than None.
    file: str | None = None  # The file that the rows are from.
    rejected: Rejected | None = None  # A row that follows the items.


@dataclass(frozen=True)
class FeedContext:
    source: str
    identity: str  # The same across resumes.
    validator: Validator
    position: Any = None
    last: Any = None  # The last journaled event.
    earlier: Callable[[], Sequence[Any]] = tuple  # Reads the positions that were journaled before this one.
    processed: Callable[[], int] = int  # How many events of a live source have been through the whole flow by now.


class Reader(ABC):
    """An open feed."""

    @abstractmethod
    def read(self, limit: int) -> Chunk | None:
        """About `limit` rows, or None at the end. A live feed waits briefly, and may give an empty chunk."""

    def acknowledge(self, position: Any) -> None:  # noqa: B027
        """Everything before `position` of a live feed is now on disk."""

    def stop(self) -> bool:
        """Take in nothing new. True while rows that could not be read again are still to be given."""
        return False

    def close(self) -> None:  # noqa: B027
        """Release whatever `open` took."""


class Feed(ABC):
    live = False  # It need not end, and its events are admitted as they arrive.
    rereads = True  # Opened at the same position, it gives the same rows.
    is_standing = False  # It is part of a pipeline, so a script that is started again resumes, as a service does.
    label = ""  # What it reads, for an error.
    columns = pa.schema([])  # Envelope columns that its source's rows have even if they were replayed from elsewhere.

    @abstractmethod
    def open(self, context: FeedContext) -> Reader: ...

    def size(self) -> int | None:
        """How many rows there are, if that is cheap to know."""
        return None

    def unavailable(self) -> str | None:
        """Why the feed cannot be opened, if it cannot."""
        return None


@dataclass(frozen=True)
class Inbox:
    capacity: int
    unique: Key | None


def inbox(capacity: int = INBOX_CAPACITY_EVENTS, unique: KeyLike | None = None) -> Inbox:
    """A feed that `run.send` fills. At most `capacity` events wait unprocessed.

    An event whose `unique` key has been admitted before is acknowledged, and recorded as a duplicate.

    >>> inbox(capacity=100).capacity
    100
    """
    return Inbox(positive("capacity=", capacity), None if unique is None else Key(unique))
