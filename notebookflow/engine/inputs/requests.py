"""What a caller asks to have admitted, and how many small requests become one batch."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from notebookflow.engine.inputs.feeding import Piece
from notebookflow.errors import InvalidInput
from notebookflow.events import tagged
from notebookflow.events.codec import Codec
from notebookflow.events.scalars import TEXT, to_arrow
from notebookflow.events.tagged import Unstorable
from notebookflow.events.validation import invalid_input, unstorable_problem

TIME = pa.timestamp("us", "UTC")
SENDER = ("_actor", "_intent", "_metadata")


def stamp(count: int) -> dict[str, pa.Array]:
    """The envelope that every source event has."""
    return {"_time": pa.Array.from_buffers(TIME, count, [None, pa.py_buffer(np.full(count, time.time_ns() // 1000))])}


def live_envelope(count: int, given: Mapping[str, pa.Array]) -> dict[str, pa.Array]:
    return stamp(count) | dict.fromkeys(SENDER, pa.nulls(count, TEXT)) | dict(given)


def _sender_texts(actor: str | None, intent: str | None, metadata: Sequence[Any]) -> list[str | None]:
    """The actor, the intent, and then each of `metadata` as it is stored."""
    for name, value in (("actor", actor), ("intent", intent)):
        if not isinstance(value, str | None):
            raise InvalidInput(f"{name}= takes text, not a {type(value).__name__}.")
    try:
        texts = [actor, intent, *(None if each is None else tagged.dumps(each, None) for each in metadata)]
        "".join(filter(None, texts)).encode()
    except (Unstorable, UnicodeEncodeError) as error:
        cause = getattr(error, "cause", error)
        raise InvalidInput(f"The actor, intent or metadata cannot be journaled: {cause}.") from None
    return texts


def sender(count: int, actor: str | None, intent: str | None, metadata: Any) -> dict[str, pa.Array]:
    """The envelope that says who sent live events, and why."""
    texts = zip(SENDER, _sender_texts(actor, intent, [metadata]), strict=True)
    return {name: pa.repeat(pa.scalar(text, TEXT), count) for name, text in texts if text is not None}


@dataclass(eq=False, slots=True)
class Request:
    """Events to admit, all or none. Once it is settled, either `admitted` or `error` is set."""

    piece: Piece | None
    key: str | None = None  # An idempotency key: a second request with it admits nothing.
    source: str = ""
    objects: list[Any] = field(default_factory=list)
    sender: list[str | None] | None = None
    admitted: int | None = None
    repeated: bool = False
    error: BaseException | None = None

    def __post_init__(self) -> None:
        self.source = self.piece.source if self.piece else self.source

    @classmethod
    def of(
        cls,
        source: str,
        objects: list[Any],
        key: str | None = None,
        actor: str | None = None,
        intent: str | None = None,
        metadata: Sequence[Any] | None = None,
    ) -> Request:
        """From validated objects, which are encoded together with other requests'. `metadata` has a value for each."""
        request = cls(None, key, source, objects)
        if actor is not None or intent is not None or (metadata and metadata.count(None) < len(metadata)):
            try:
                request.sender = _sender_texts(actor, intent, metadata or [None] * len(objects))
            except InvalidInput as error:
                request.error = error
        return request

    @property
    def is_settled(self) -> bool:
        return self.admitted is not None or self.error is not None


class Offer(NamedTuple):
    """One batch, and the requests whose events it holds end to end, each with its count."""

    piece: Piece
    claims: list[tuple[Request, int]]


def offers(requests: Sequence[Request], codecs: Mapping[str, Codec]) -> list[Offer]:
    """Requests that wait together have no order among them, so those for one source share a batch."""
    found, by_source = [], dict[str, list[Request]]()
    for request in requests:
        if request.piece:
            found.append(Offer(request.piece, [(request, len(request.piece.events))]))
        elif not request.error:
            by_source.setdefault(request.source, []).append(request)
    return found + [_joined(source, codecs[source], each) for source, each in by_source.items()]


def _joined(source: str, codec: Codec, requests: list[Request]) -> Offer:
    try:
        events = codec.encode(list(chain.from_iterable(request.objects for request in requests)))
    except Unstorable:
        for request in requests:
            if refusals := sorted(codec.refusals(request.objects).items()):
                problems = [unstorable_problem(row, error) for row, error in refusals]
                request.error = invalid_input(f"Nothing was sent to {source!r}: row {problems[0].row}", problems)
        return _joined(source, codec, [request for request in requests if not request.error])
    envelope = {}
    if any(request.sender for request in requests):
        columns: list[list[str | None]] = [[], [], []]
        for request in requests:
            count = len(request.objects)
            actor, intent, *metadata = request.sender or [None] * (count + 2)
            for column, values in zip(columns, ([actor] * count, [intent] * count, metadata), strict=True):
                column += values
        envelope = {name: to_arrow(column, TEXT) for name, column in zip(SENDER, columns, strict=True)}
    return Offer(Piece(source, events, envelope), [(request, len(request.objects)) for request in requests])
