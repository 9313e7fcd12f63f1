"""Live events, from the caller to the disk to the queue. Nothing is acknowledged, or processed, before it is synced.

Callers that arrive while a sync is under way are committed together by the first of them to get the lock.
"""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from notebookflow.archive.history import EVENTS, History
from notebookflow.archive.journal import Cursor, payload, to_batch
from notebookflow.archive.lane import Lane
from notebookflow.archive.layout import REPEATS, count_key, side
from notebookflow.engine.batches import OWN
from notebookflow.engine.feeding import End, Fault, Piece
from notebookflow.errors import CapacityExceeded, FlowError, InvalidInput
from notebookflow.events import tagged
from notebookflow.events.scalars import TEXT
from notebookflow.graph.feeds import Inbox
from notebookflow.graph.topology import Topology

TIME = pa.timestamp("us", "UTC")
SENDER = ("_actor", "_intent", "_metadata")


def stamp(count: int) -> dict[str, pa.Array]:
    """The envelope that every source event has."""
    return {"_time": pa.Array.from_buffers(TIME, count, [None, pa.py_buffer(np.full(count, time.time_ns() // 1000))])}


def sender(count: int, actor: str | None, intent: str | None, metadata: Any) -> dict[str, pa.Array]:
    """The envelope that says who sent live events, and why."""
    for name, value in (("actor", actor), ("intent", intent)):
        if not isinstance(value, str | None):
            raise InvalidInput(f"{name}= takes text, not a {type(value).__name__}.")
    try:
        texts = (actor, intent, None if metadata is None else tagged.dumps(metadata, None))
        return {name: pa.repeat(pa.scalar(text, TEXT), count) for name, text in zip(SENDER, texts, strict=True)}
    except (tagged.Unstorable, UnicodeEncodeError) as error:
        raise InvalidInput(
            f"actor=, intent= or metadata= cannot be journaled: {getattr(error, 'cause', error)}."
        ) from None


@dataclass(eq=False)
class Request:
    piece: Piece
    admitted: int | None = None
    error: BaseException | None = None


@dataclass
class _Group:
    """The requests of one commit."""

    pieces: list[Piece] = field(default_factory=list)
    added: Counter[str] = field(default_factory=Counter)
    keys: defaultdict[str, dict[Any, int]] = field(default_factory=lambda: defaultdict(dict))
    repeats: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))


class Admissions:
    def __init__(self, topology: Topology, lane: Lane, on_arrival: Callable[[], None]) -> None:
        self._topology = topology
        self._lane = lane
        self._on_arrival = on_arrival
        self._inboxes = {name: each.feed for name, each in topology.sources.items() if isinstance(each.feed, Inbox)}
        self._requests: deque[Request] = deque()
        self._writing = threading.Lock()
        self._seen: dict[str, dict[Any, int]] = {name: {} for name, inbox in self._inboxes.items() if inbox.unique}
        self._refusal: str | None = None
        self.queue: deque[Piece | Fault | End] = deque()
        # Each counter has one writer, so their difference needs no lock.
        self.admitted: Counter[str] = Counter()
        self.taken: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()

    def waiting(self, source: str) -> int:
        return self.admitted[source] - self.taken[source]

    def restore(self, history: History, taken: Counter[str]) -> None:
        """Queue what a recorded run had admitted beyond `taken`, and remember its unique keys."""
        live = [name for name, source in self._topology.sources.items() if source.live]
        cursors = {name: Cursor(history.journal(name), taken[name]) for name in live}
        for source, count in history.waiting(taken):
            self.queue.append(Piece(source, payload(self._topology.codecs[source], cursors[source].read(count))))
        self.admitted = Counter({name: history.journal(name).rows for name in live})
        self.taken = Counter({name: history.consumed[name] for name in live})
        for source, seen in self._seen.items():
            unique, seq = self._inboxes[source].unique, 0
            assert unique is not None
            for batch in history.journal(source).batches():
                events = payload(self._topology.codecs[source], [batch]).decode()
                seen.update(zip(map(unique.of, events), range(seq, seq + len(events)), strict=True))
                seq += len(events)

    def close(self, refusal: str) -> None:
        """Admit nothing more. An admission that is under way finishes first."""
        with self._writing:
            self._refusal = self._refusal or refusal

    def announce(self, item: Fault | End) -> None:
        self.queue.append(item)
        self._on_arrival()

    def admit(self, piece: Piece) -> int:
        """Durably admit all of these events or none, and say how many were not repeats."""
        request = Request(piece)
        self.admit_all([request])
        if request.error:
            raise request.error
        assert request.admitted is not None
        return request.admitted

    def admit_all(self, requests: list[Request]) -> None:
        """Settle each request on its own, in as few commits as can be."""
        self._requests += requests
        with self._writing:
            if all(each.admitted is not None or each.error for each in requests):
                return
            group, accepted = _Group(), {}
            batch = [self._requests.popleft() for _ in range(len(self._requests))]
            try:
                for request in batch:
                    try:
                        accepted[request] = self._accept(request.piece, group)
                    except Exception as error:
                        request.error = error
                self._commit(group)
            except BaseException as error:
                for request in batch:
                    request.error = request.error or FlowError(f"The events were not acknowledged: {error!r}")
                    request.error.__cause__ = request.error.__cause__ or error
                if not isinstance(error, OSError):
                    raise
            else:
                for request, count in accepted.items():
                    request.admitted = count
        self._on_arrival()

    def _accept(self, piece: Piece, group: _Group) -> int:
        source, events = piece.source, piece.events
        if self._refusal:
            raise FlowError(f"{source!r} admits nothing more: {self._refusal}.")
        keys: dict[Any, int] = {}
        repeats: list[int] = []
        inbox = self._inboxes.get(source)
        if inbox and inbox.unique:
            first, new = self.admitted[source] + group.added[source], list[int]()
            for row, key in enumerate(map(inbox.unique.of, events.objects or events.decode())):
                seq = self._seen[source].get(key, group.keys[source].get(key, keys.get(key)))
                if seq is None:
                    keys[key] = first + len(new)
                    new.append(row)
                else:
                    repeats.append(seq)
            if repeats:
                rows = np.array(new, np.int64)
                envelope = {name: column.take(rows) for name, column in (piece.envelope or {}).items()}
                piece = Piece(source, events.take(rows), envelope)
        count, waiting = len(piece.events), self.waiting(source) + group.added[source]
        if inbox and count and waiting + count > inbox.capacity:
            raise CapacityExceeded(
                f"{source!r} has {waiting} unprocessed events and a capacity of {inbox.capacity}, so these {count} "
                "were not admitted. Step or play the run, and send them again."
            )
        group.pieces.append(piece)
        group.added[source] += count
        group.keys[source] |= keys
        group.repeats[source] += repeats
        return count

    def _commit(self, group: _Group) -> None:
        pieces = [piece for piece in group.pieces if len(piece.events)]
        rows: defaultdict[str, list[pa.RecordBatch]] = defaultdict(list)
        for piece in pieces:
            rows[piece.source].append(to_batch(piece.events, _whole_envelope(len(piece.events), piece.envelope or {})))
        batches = {source: parts[0] if len(parts) == 1 else pa.concat_batches(parts) for source, parts in rows.items()}
        repeats = {source: seqs for source, seqs in group.repeats.items() if seqs}
        batches |= {side(source, REPEATS): pa.record_batch({"_parent": seqs}) for source, seqs in repeats.items()}
        counts = {count_key(source, OWN, "duplicate"): len(seqs) for source, seqs in repeats.items()}
        positions = {piece.source: piece.position for piece in group.pieces if piece.position}
        if not batches and not positions:
            return
        inputs = [(EVENTS, piece.source, len(piece.events)) for piece in pieces]
        self._lane.commit(batches, {"inputs": inputs, "counts": counts, "positions": positions})
        try:
            # Sync first: an acknowledgement for an entry that we then lose cannot be taken back.
            self._lane.sync()
            for source, keys in group.keys.items():
                self._seen.get(source, {}).update(keys)
            self.admitted += group.added
            self.counts.update(counts)
            self.queue.extend(Piece(piece.source, piece.events) for piece in pieces)
        except BaseException:
            # The journal may now have events that the queue lacks, and later ones would take their numbers.
            self._refusal = "an admission was cut short. Stop the run and resume it"
            raise


def _whole_envelope(count: int, given: Mapping[str, pa.Array]) -> dict[str, pa.Array]:
    return stamp(count) | dict.fromkeys(SENDER, pa.nulls(count, TEXT)) | dict(given)
