"""What an operator is given and what it gives back.

Lineage travels as an integer matrix with a column for each event: the origin, the input edge, the seq in that
edge's upstream stage and, where there is one, a link (a join's catalog row, or a fold's slot).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from notebookflow.archive.storage.layout import OWN as OWN
from notebookflow.events.codec import Codec, Events, Indices, concat

Refs = np.ndarray[Any, np.dtype[np.int64]]
ORIGIN, EDGE, SEQ, LINK = range(4)
NO_REFS: Refs = np.empty((3, 0), np.int64)


def stack(pieces: Sequence[Refs]) -> Refs:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)


def with_link(refs: Refs, link: Any) -> Refs:
    linked = np.empty((4, refs.shape[1]), np.int64)
    linked[:LINK], linked[LINK] = refs[:LINK], link
    return linked


class Inputs:
    """The events that reach a stage, in the order in which it takes them."""

    __slots__ = ("order", "parts", "refs")

    def __init__(self, parts: Sequence[Events], refs: Refs, order: Indices | None = None) -> None:
        self.parts = parts
        self.refs = refs
        self.order = order  # Positions in the parts laid end to end; None takes the only part as it lies.

    @classmethod
    def merge(cls, pieces: list[tuple[Events, Refs]]) -> Inputs:
        """By origin, then by edge."""
        if len(pieces) == 1:
            return cls([pieces[0][0]], pieces[0][1])
        pieces.sort(key=lambda piece: piece[1][EDGE, 0])
        refs = stack([refs for _, refs in pieces])
        order = np.argsort(refs[ORIGIN], kind="stable")
        return cls([events for events, _ in pieces], refs.take(order, axis=1), order)

    def __len__(self) -> int:
        return int(self.refs.shape[1])

    def take(self, indices: Indices) -> Inputs:
        return Inputs(
            self.parts, self.refs.take(indices, axis=1), indices if self.order is None else self.order[indices]
        )

    def objects(self) -> list[Any]:
        """The events as objects that are this stage's own."""
        return self._gather(fresh=False)

    def release(self) -> list[Any]:
        """As `objects`, in a list that is the caller's to use up. If they are all, nothing else keeps them alive."""
        objects = self.objects()
        if len(objects) == sum(map(len, self.parts)):
            for part in self.parts:
                part.objects = None
        return objects

    def fresh(self) -> list[Any]:
        """New objects, untouched by any handler."""
        return self._gather(fresh=True)

    def _gather(self, fresh: bool) -> list[Any]:
        order = self.order
        if order is None or len(self.parts) == 1:
            part = self.parts[0] if order is None else self.parts[0].take(order)
            return part.decode() if fresh or part.objects is None else part.objects
        gathered = np.empty(len(order), object)
        start = 0
        for whole in self.parts:
            places = np.flatnonzero((order >= start) & (order < start + len(whole)))
            part = whole.take(order[places] - start)
            objects = part.decode() if fresh or part.objects is None else part.objects
            gathered[places] = np.fromiter(objects, object, len(objects))
            start += len(whole)
        merged: list[Any] = gathered.tolist()
        return merged

    def events(self, codec: Codec) -> Events:
        """The events as one batch."""
        whole = concat([part.recast(codec) for part in self.parts])
        return whole if self.order is None else whole.take(self.order)


class Failure(NamedTuple):
    origin: int
    edge: int
    seq: int
    error: BaseException
    event: Any = None


def failure_at(refs: Refs, index: int, error: BaseException, event: Any = None) -> Failure:
    origin, edge, seq = refs[:LINK, index].tolist()
    return Failure(origin, edge, seq, error, event)


def with_events(failures: list[Failure], inputs: Inputs) -> list[Failure]:
    """Each with its event as it arrived, whatever the handler did to it, if that is among these inputs."""
    if not failures:
        return []
    places = {ref: place for place, ref in enumerate(zip(*inputs.refs[EDGE:].tolist(), strict=True))}
    found = [places[ref] for each in failures if (ref := each[1:3]) in places]
    events = iter(inputs.take(np.array(found, np.int64)).fresh() if found else ())
    return [each._replace(event=next(events)) if each[1:3] in places else each for each in failures]


@dataclass(slots=True)
class Outcome:
    """What became of some inputs. Each one is in exactly one of processed, dropped and failures, or is still held."""

    events: Events | None = None
    lineage: Refs = field(default_factory=lambda: NO_REFS)
    processed: Refs = field(default_factory=lambda: NO_REFS)
    dropped: list[tuple[str, Refs]] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    folded: Refs | None = None
    received: Refs = field(default_factory=lambda: NO_REFS)

    def before(self, origin: int) -> Outcome:
        """The part that belongs to earlier origins."""

        def cut(refs: Refs) -> Refs:
            return refs.compress(refs[ORIGIN] < origin, axis=1)

        lineage = cut(self.lineage)
        return Outcome(
            self.events and self.events.slice(0, lineage.shape[1]),
            lineage,
            cut(self.processed),
            [(reason, cut(refs)) for reason, refs in self.dropped],
            [failure for failure in self.failures if failure.origin < origin],
            None if self.folded is None else cut(self.folded),
            cut(self.received),
        )


class Operator:
    """One kind of stage at work: a batch in, a batch out, with no file, clock or thread."""

    keep_going = False  # Past a failure, as on_error="record" asks. Otherwise what follows it will be discarded.
    is_columnar = False  # It builds no object for each event, so it does best on large batches.
    workers = 0  # How many of an executor's workers share its batches, if it has one.

    def advance(self, inputs: Inputs) -> list[Outcome]:
        raise NotImplementedError

    def only_reads(self, codec: Codec) -> bool:
        """Whether it is sure neither to change nor to keep such events, and so needs no copies of them."""
        return False

    def end(self, origin: int) -> list[Outcome]:
        """Every source upstream has ended."""
        return []

    def flush(self, origin: int) -> list[Outcome]:
        """The stage's timer has fired."""
        return []

    def save(self) -> Any:
        """All that it remembers, uncopied, as plain containers around the user's values."""
        return None

    def load(self, saved: Any) -> None:
        """Take up what `save` gave. The operator is new, and of the same stage."""

    def state(self) -> Any:
        raise NotImplementedError

    def peek(self, limit: int) -> tuple[int | None, list[tuple[Any, Any]]]:
        """How many keys the state has (None if it is not keyed), and the first of them with their values, uncopied."""
        raise NotImplementedError
