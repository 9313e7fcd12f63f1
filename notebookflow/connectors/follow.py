"""`nf.follow`: a stage of another flow's journal as a live feed.

The position, which is the producer's identity and a seq, is committed with the events that it follows. That alone
makes the feed exactly once; the lease only paces the producer.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from pathlib import Path

from notebookflow.archive.runs import HasJournals
from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.journal import Cursor, payload
from notebookflow.archive.storage.layout import MANIFEST, RUNS, escape
from notebookflow.archive.storage.leases import Holder, Lease
from notebookflow.archive.storage.manifest import read_manifest
from notebookflow.archive.storage.versions import present_version
from notebookflow.archive.tailing import Tail
from notebookflow.errors import ArchiveError, WiringError
from notebookflow.events.codec import Codec, Events, concat
from notebookflow.events.schema import first_difference
from notebookflow.graph.durations import Duration, seconds
from notebookflow.graph.feeds import Chunk, Feed, FeedContext, Reader
from notebookflow.graph.options import positive
from notebookflow.graph.stages import Stage

CONSUMER_BYTES_MAX = 200  # Once escaped. It is part of a file's name.
RENEWALS_PER_LEASE = 4
# The pause between two looks doubles while the producer is quiet.
POLL_SECONDS_MIN = 0.0005
POLL_SECONDS_MAX = 0.025
READ_ATTEMPTS = 3


def follow(
    folder: str | os.PathLike[str] | HasJournals,
    stage: str | Stage,
    consumer: str | None = None,
    capacity: int | None = None,
    lease: Duration = "30s",
) -> Feed:
    """A live feed of what `stage` emits in another flow: in order, and exactly once across either side's resumes.

    `folder` holds that flow's journals, or is one of its archives. With a `capacity`, the producer stays within that
    many events of this follower, until the follower stops or has been dead for `lease`. One `consumer` name can be in
    use by one follower at a time.

    >>> follow("journals/orders", "priced", consumer="billing", capacity=1000).live
    True
    """
    name = stage.name if isinstance(stage, Stage) else stage
    if not isinstance(name, str) or not name:
        raise WiringError(f"follow takes the name of one of the producer's stages, not {stage!r}.")
    if consumer is not None and not (
        isinstance(consumer, str) and 0 < len(escape(consumer).encode()) <= CONSUMER_BYTES_MAX
    ):
        raise WiringError(f"consumer= takes a name of 1 to {CONSUMER_BYTES_MAX} bytes once escaped, not {consumer!r}.")
    path = Path(folder if isinstance(folder, str | os.PathLike) else folder.journals).expanduser().absolute()
    return Follow(
        path, name, consumer, None if capacity is None else positive("capacity=", capacity), seconds("lease=", lease)
    )


class Follow(Feed):
    live = True
    is_standing = True

    def __init__(self, folder: Path, stage: str, consumer: str | None, capacity: int | None, lease: float) -> None:
        self.folder = folder
        self.stage = stage
        self.consumer = consumer
        self.capacity = capacity
        self.lease_seconds = lease
        self.label = f"{stage!r} in {folder}"

    def open(self, context: FeedContext) -> Reader:
        return _Follower(self, context)

    def producer(self) -> tuple[Path, str | None]:
        """The producer's journals folder, and its identity if the user named one run."""
        folder = self.folder
        if (folder / MANIFEST).exists():
            if "replay" in (manifest := read_manifest(folder)):
                raise WiringError(f"{folder} is a replay. Follow the folder that holds the flow's journals.")
            return folder.parent.parent, manifest["identity"]
        if folder.name == RUNS and any(folder.glob(f"*/{MANIFEST}")):
            return folder.parent, None
        if not (folder / RUNS).is_dir() and (inner := next(folder.glob(f"*/{RUNS}"), None)):
            raise WiringError(f"{folder} holds the journals of whole flows. Follow one, such as {inner.parent}.")
        return folder, None


class _Follower(Reader):
    def __init__(self, feed: Follow, context: FeedContext) -> None:
        self._feed = feed
        self._context = context
        journals, identity = feed.producer()
        position = context.position or {"identity": identity, "seq": 0, "given": 0}
        self._tail = Tail(journals, feed.stage, position["identity"])
        self._seq: int = position["seq"]
        self._given: int = position["given"]  # Fewer than `seq` if the stage also emits other types.
        self._passed_over = self._seq - self._given
        self._fitted: tuple[History, Codec] | None = None
        self._cursor: Cursor | None = None  # Over the rows that the last look found.
        self._pause = POLL_SECONDS_MIN
        # The run's own lock keeps a name that is made from its identity to one process.
        self._consumer = feed.consumer or f"{context.identity}-{context.source}"
        self._renewing = threading.Lock()
        self._published: Lease | None = None
        self._closed = threading.Event()
        self._holder: Holder | None = None
        self._has_finished = False
        try:
            self._holder = Holder(journals, self._consumer, is_shared_name=feed.consumer is not None)
            self._renew(if_moved=False)
        except OSError:
            self.close()
            if feed.consumer or feed.capacity:  # Otherwise it can do without, in a folder that it may only read.
                raise
        else:
            threading.Thread(target=self._keep_lease, name="notebookflow-lease", daemon=True).start()

    def _renew(self, if_moved: bool) -> None:
        feed = self._feed
        with self._renewing:
            # Events of other types count as processed once they are passed over.
            processed = self._context.processed() + self._passed_over
            lease = Lease(
                self._consumer, feed.stage, self._tail.identity, processed if feed.capacity else 0, feed.capacity
            )
            if self._holder and not (if_moved and lease == self._published):
                self._holder.renew(lease, feed.lease_seconds)
                self._published, self._pause = lease, POLL_SECONDS_MIN if if_moved else self._pause

    def _keep_lease(self) -> None:
        """On a thread of its own, since a follower that is slow, paused or full is still alive."""
        while not self._closed.wait(self._feed.lease_seconds / RENEWALS_PER_LEASE):
            with contextlib.suppress(OSError):  # It may expire meanwhile, which loses nothing.
                self._renew(if_moved=False)

    def read(self, limit: int) -> Chunk | None:
        events = self._next(limit)
        if events is None:
            if self._tail.has_completed:
                self._has_finished = True
                return None
            time.sleep(self._pause)
            self._pause = min(2 * self._pause, POLL_SECONDS_MAX)
        else:
            self._pause = POLL_SECONDS_MIN
        with contextlib.suppress(OSError):
            self._renew(if_moved=True)
        identity = self._tail.identity
        position = {"identity": identity, "seq": self._seq, "given": self._given} if identity else None
        return Chunk([] if events is None else events, position)

    def _next(self, limit: int) -> Events | None:
        """An archive's files can be swapped or withdrawn under a reader. Damage is still there at the last attempt."""
        for _ in range(READ_ATTEMPTS - 1):
            try:
                return self._attempt(limit)
            except (ArchiveError, FileNotFoundError):
                self._tail.forget()
                self._cursor = None
                time.sleep(POLL_SECONDS_MAX)
        return self._attempt(limit)

    def _attempt(self, limit: int) -> Events | None:
        tail, stage, own = self._tail, self._feed.stage, self._context.validator.codec
        if self._seq >= tail.rows:
            tail.look()
            self._cursor = None
        if (history := tail.history) is None:
            return None
        if self._fitted is None or self._fitted[0] is not history:
            theirs = Codec(history.manifest["stages"][stage]["schemas"])
            self._check_fit(theirs, own)
            self._fitted = history, theirs
        theirs = self._fitted[1]
        if self._seq > tail.rows and history.manifest["status"] != "running":
            raise ArchiveError(
                f"{self._feed.label} has {tail.rows} events, but this follower has read {self._seq}. "
                "Restore the producer's newest archive."
            )
        while (count := min(limit, tail.rows - self._seq)) > 0:
            cursor = self._cursor = self._cursor or Cursor(present_version(history, stage), self._seq)
            events = concat([payload(theirs, [batch]) for batch in cursor.read(count)])
            if not theirs.only:
                events = events.take(events.select(list(own.events)))
            self._seq, self._given = cursor.position, self._given + len(events)
            self._passed_over = self._seq - self._given
            if len(events):
                return events.recast(own)
        self._cursor = None
        tail.check_not_abandoned()
        return self._attempt(limit) if self._seq < tail.rows else None

    def _check_fit(self, theirs: Codec, own: Codec) -> None:
        ((name, shape),), source = own.shapes, self._context.source
        if name not in theirs.events:
            raise WiringError(
                f"{source!r} takes {name}, but {self._feed.label} emits {' | '.join(theirs.events)}. "
                "Give the class the same name or event_type."
            )
        if dict(theirs.shapes)[name] != shape:
            difference = first_difference(theirs.events[name].schema, own.events[name].schema)
            raise WiringError(f"The {name} of {source!r} is not that of {self._feed.label}: {difference}.")

    def close(self) -> None:
        self._closed.set()
        with self._renewing:
            if self._holder:
                self._holder.release(self._has_finished)
                self._holder = None
