"""What a caller asks to have admitted, and how many small requests become one batch."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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


def _storable(actor: str | None, intent: str | None, metadata: Sequence[Any]) -> list[str | None]:
    """The actor, the intent, and then each of `metadata` as it is stored."""
    try:
        texts = [actor, intent, *(None if each is None else tagged.dumps(each, None) for each in metadata)]
        "".join(filter(None, texts)).encode()
    except (Unstorable, UnicodeEncodeError) as error:
        cause = getattr(error, "cause", error)
        raise InvalidInput(f"The actor, intent or metadata cannot be journaled: {cause}.") from None
    return texts


def sender(count: int, actor: str | None, intent: str | None, metadata: Any) -> dict[str, pa.Array]:
    """The envelope that says who sent live events, and why."""
    for name, value in (("actor", actor), ("intent", intent)):
        if value is not None and not isinstance(value, str):
            raise InvalidInput(f"{name}= takes text, not a {type(value).__name__}.")
    texts = zip(SENDER, _storable(actor, intent, [metadata]), strict=True)
    return {name: pa.repeat(pa.scalar(text, TEXT), count) for name, text in texts if text is not None}


def metadata_texts(metadata: Sequence[Any]) -> list[str | None] | None:
    """Each event's own metadata as it is stored, or None if no event has any."""
    return None if metadata.count(None) == len(metadata) else _storable(None, None, metadata)[2:]


@dataclass(eq=False, slots=True)
class Request:
    """Events to admit, all or none. Once it is settled, either `admitted` or `error` is set."""

    source: str
    events: Piece | list[Any]  # A list has validated objects, which are encoded together with other requests'.
    key: str | None = None  # An idempotency key: a second request with it admits nothing.
    metadata: list[str | None] | None = None  # For a list, from `metadata_texts`.
    admitted: int | None = None
    repeated: bool = False
    error: BaseException | None = None

    @property
    def is_settled(self) -> bool:
        return self.admitted is not None or self.error is not None


class Offer(NamedTuple):
    """One batch, and the requests whose events it holds end to end, each with its count."""

    piece: Piece
    claims: list[tuple[Request, int]]


def offers(requests: Sequence[Request], codecs: Mapping[str, Codec]) -> list[Offer]:
    """Requests that wait together have no order among them, so those for one source share a batch."""
    found, by_source = [], defaultdict[str, dict[Request, list[Any]]](dict)
    for request in requests:
        if isinstance(request.events, Piece):
            found.append(Offer(request.events, [(request, len(request.events.events))]))
        else:
            by_source[request.source][request] = request.events
    return found + [_joined(source, codecs[source], each) for source, each in by_source.items()]


def _joined(source: str, codec: Codec, objects: Mapping[Request, list[Any]]) -> Offer:
    try:
        events = codec.encode(list(chain.from_iterable(objects.values())))
    except Unstorable:
        for request, own in objects.items():
            if refusals := sorted(codec.refusals(own).items()):
                problems = [unstorable_problem(row, error) for row, error in refusals]
                request.error = invalid_input(f"Nothing was sent to {source!r}: row {problems[0].row}", problems)
        return _joined(source, codec, {request: own for request, own in objects.items() if not request.error})
    claims, envelope = [(request, len(own)) for request, own in objects.items()], {}
    if any(request.metadata for request in objects):
        texts = chain.from_iterable(request.metadata or [None] * count for request, count in claims)
        envelope["_metadata"] = to_arrow(list(texts), TEXT)
    return Offer(Piece(source, events, envelope), claims)
