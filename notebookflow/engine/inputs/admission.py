"""Live events, from the caller to the disk to the queue. Nothing is acknowledged, or processed, before it is synced.

Callers that arrive while a sync is under way are committed together by the first of them to get the lock.
"""

from __future__ import annotations

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from notebookflow.archive.storage.history import EVENTS, History
from notebookflow.archive.storage.journal import Cursor, payload, to_batch
from notebookflow.archive.storage.lane import Lane
from notebookflow.archive.storage.layout import ERRORS, RECEIPTS, REPEATS, count_key, side
from notebookflow.archive.storage.leases import Lease
from notebookflow.engine.batches import OWN
from notebookflow.engine.failures import as_rows
from notebookflow.engine.inputs.backpressure import Backpressure
from notebookflow.engine.inputs.feeding import End, Fault, Piece
from notebookflow.engine.inputs.receipts import Receipt, Receipts, as_batch, content_hash, key_hash
from notebookflow.engine.inputs.requests import Offer, Request, live_envelope, offers
from notebookflow.engine.operators.grouping import keys_of
from notebookflow.engine.pacing import GATHERED_EVENTS, GATHERING_CAPACITY_MIN
from notebookflow.errors import CapacityExceeded, FlowError, InvalidInput
from notebookflow.events.codec import Events
from notebookflow.graph.feeds import Inbox
from notebookflow.graph.topology import Topology

# Behind this many, events wait as columns alone. As objects they take ten times the memory, and the collector's time.
WAITING_OBJECTS_MAX = 8192


@dataclass
class _Group:
    """The requests of one commit."""

    leases: list[Lease]
    pieces: list[Piece] = field(default_factory=list)
    added: Counter[str] = field(default_factory=Counter)
    keys: defaultdict[str, dict[Any, int]] = field(default_factory=lambda: defaultdict(dict))
    repeats: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    receipts: defaultdict[str, dict[bytes, Receipt]] = field(default_factory=lambda: defaultdict(dict))
    accepted: dict[Request, int] = field(default_factory=dict)


class Admissions:
    def __init__(self, topology: Topology, lane: Lane, on_arrival: Callable[[], None], followers: Backpressure) -> None:
        self._followers = followers
        self._topology = topology
        self._lane = lane
        self._on_arrival = on_arrival
        self._inboxes = {name: each.feed for name, each in topology.sources.items() if isinstance(each.feed, Inbox)}
        self._requests: deque[Request] = deque()
        self._writing = threading.Lock()
        self._seen: dict[str, dict[Any, int]] = {name: {} for name, inbox in self._inboxes.items() if inbox.unique}
        self._receipts = {name: Receipts() for name in self._inboxes}
        self.refusal: str | None = None
        self.queue: deque[Piece | Fault | End] = deque()
        # Each counter has one writer, so their difference needs no lock.
        self.admitted: Counter[str] = Counter()
        self.taken: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()

    def waiting(self, source: str) -> int:
        return self.admitted[source] - self.taken[source]

    @property
    def is_trickling(self) -> bool:
        """Events are on their way, and no inbox is anywhere near full."""
        return bool(self.queue or self._writing.locked()) and all(
            self.waiting(name) < GATHERED_EVENTS.stop and inbox.capacity >= GATHERING_CAPACITY_MIN
            for name, inbox in self._inboxes.items()
        )

    def restore(self, history: History, taken: Counter[str]) -> None:
        """Queue what a recorded run had admitted beyond `taken`, and remember its keys."""
        live = [name for name, source in self._topology.sources.items() if source.live]
        cursors = {name: Cursor(history.journal(name), taken[name]) for name in live}
        for source, count in history.waiting(taken):
            self.queue.append(Piece(source, payload(self._topology.codecs[source], cursors[source].read(count))))
        self.admitted = Counter({name: history.journal(name).rows for name in live})
        self.taken = Counter({name: history.consumed[name] for name in live})
        for source, receipts in self._receipts.items():
            receipts.restore(history.journal(side(source, RECEIPTS)))
        for source, seen in self._seen.items():
            unique, seq = self._inboxes[source].unique, 0
            assert unique is not None
            for batch in history.journal(source).batches():
                events = payload(self._topology.codecs[source], [batch])
                seen.update(zip(keys_of(events, unique), range(seq, seq + len(events)), strict=True))
                seq += len(events)

    def close(self, refusal: str) -> None:
        """Admit nothing more. An admission that is under way finishes first."""
        with self._writing:
            self.refusal = self.refusal or refusal

    def announce(self, item: Fault | End) -> None:
        self.queue.append(item)
        self._on_arrival()

    def reject(self, fault: Fault, is_recorded: bool) -> None:
        """An invalid row is on disk before any event or position that passes it; or else the run stops there."""
        if not is_recorded:
            return self.announce(fault._replace(is_row=False))
        counts = {count_key(fault.source, OWN, "failed"): 1}
        with self._writing:
            self._lane.commit({side(fault.source, ERRORS): as_rows([fault.failure])}, {"counts": counts})
            self._lane.sync()
            self.counts.update(counts)
        self._on_arrival()

    def admit(self, piece: Piece) -> None:
        """Durably admit all of these events or none."""
        request = Request(piece.source, piece)
        self.admit_all([request])
        if request.error:
            raise request.error

    def admit_all(self, requests: list[Request]) -> None:
        """Settle each request on its own, in as few commits as can be."""
        self._requests += requests
        with self._writing:
            if all(each.is_settled for each in requests):
                return
            group = _Group(self._followers.leases())
            batch = [self._requests.popleft() for _ in range(len(self._requests))]
            try:
                for offer in offers(batch, self._topology.codecs):
                    self._consider(offer, group)
                self._commit(group)
            except BaseException as error:
                for request in batch:
                    request.error = request.error or FlowError(f"The events were not acknowledged: {error!r}")
                    request.error.__cause__ = request.error.__cause__ or error
                if not isinstance(error, OSError):
                    raise
            else:
                for request, count in group.accepted.items():
                    request.admitted = count
        self._on_arrival()

    def _consider(self, offer: Offer, group: _Group) -> None:
        piece, kept, start = offer.piece, list[Sequence[int]](), 0
        needs_objects = piece.source in self._seen or any(request.key is not None for request, _ in offer.claims)
        objects = (piece.events.objects or piece.events.decode()) if needs_objects else []
        for request, count in offer.claims:
            try:
                kept.append(self._accept(request, range(start, start + count), objects, group))
            except Exception as error:
                request.error = error
            start += count
        if sum(map(len, kept)) < start:
            rows = np.fromiter(chain.from_iterable(kept), np.int64)
            envelope = {name: column.take(rows) for name, column in (piece.envelope or {}).items()}
            piece = Piece(piece.source, piece.events.take(rows), envelope)
        if kept:
            group.pieces.append(piece)

    def _accept(self, request: Request, rows: range, objects: list[Any], group: _Group) -> Sequence[int]:
        """The rows of one request that are new."""
        source, inbox = request.source, self._inboxes.get(request.source)
        if self.refusal:
            raise FlowError(f"{source!r} admits nothing more: {self.refusal}.")
        first = self.admitted[source] + group.added[source]
        if request.key is not None:
            key, content = key_hash(request.key), content_hash(objects[rows.start : rows.stop])
            if receipt := group.receipts[source].get(key) or self._receipts[source].get(key):
                if receipt.content != content:
                    raise InvalidInput("This idempotency key was used before, for other events. Nothing was admitted.")
                group.repeats[source] += range(receipt.first, receipt.first + receipt.size)
                request.repeated, group.accepted[request] = True, receipt.size
                return ()
        new, keys, repeats = self._sift(source, rows, objects, first, group) if source in self._seen else (rows, {}, [])
        waiting = first - self.taken[source]
        if inbox and new and waiting + len(new) > inbox.capacity:
            raise CapacityExceeded(
                f"{source!r} has {waiting} unprocessed events and a capacity of {inbox.capacity}, so these {len(new)} "
                "were not admitted. Step or play the run, and send them again."
            )
        if inbox and new and group.leases:
            self._followers.check(group.leases, source, len(new), self.admitted + group.added)
        group.added[source] += len(new)
        group.accepted[request] = len(new)
        if keys or repeats:
            group.keys[source] |= keys
            group.repeats[source] += repeats
        if request.key is not None:
            group.receipts[source][key] = Receipt(first, len(new), content)
        return new

    def _sift(
        self, source: str, rows: range, objects: list[Any], first: int, group: _Group
    ) -> tuple[Sequence[int], dict[Any, int], list[int]]:
        """Under `unique=`: the new rows, their keys' seqs, and the seqs that the other rows repeat."""
        unique, new, keys, repeats = self._inboxes[source].unique, list[int](), dict[Any, int](), list[int]()
        assert unique is not None
        for row in rows:
            key = unique.of(objects[row])
            seq = self._seen[source].get(key, group.keys[source].get(key, keys.get(key)))
            if seq is None:
                keys[key] = first + len(new)
                new.append(row)
            else:
                repeats.append(seq)
        return new, keys, repeats

    def _commit(self, group: _Group) -> None:
        pieces = [piece for piece in group.pieces if len(piece.events)]
        rows: defaultdict[str, list[pa.RecordBatch]] = defaultdict(list)
        for piece in pieces:
            rows[piece.source].append(to_batch(piece.events, live_envelope(len(piece.events), piece.envelope or {})))
        batches = {source: parts[0] if len(parts) == 1 else pa.concat_batches(parts) for source, parts in rows.items()}
        repeats = {source: seqs for source, seqs in group.repeats.items() if seqs}
        batches |= {side(source, REPEATS): pa.record_batch({"_parent": seqs}) for source, seqs in repeats.items()}
        batches |= {side(source, RECEIPTS): as_batch(each) for source, each in group.receipts.items() if each}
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
            for source, receipts in group.receipts.items():
                self._receipts[source].update(receipts)
            self.admitted.update(group.added)
            self.counts.update(counts)
            self.queue.extend(Piece(piece.source, self._as_queued(piece)) for piece in pieces)
        except BaseException:
            # The journal may now have events that the queue lacks, and later ones would take their numbers.
            self.refusal = "an admission was cut short. Stop the run and resume it"
            raise

    def _as_queued(self, piece: Piece) -> Events:
        is_next = self.waiting(piece.source) - len(piece.events) < WAITING_OBJECTS_MAX
        return piece.events if is_next else Events(piece.events.codec, piece.events.array)
