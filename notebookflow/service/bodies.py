"""A request's bytes, read within limits and parsed as JSON that can mean only one thing."""

from __future__ import annotations

import asyncio
import json
import math
import reprlib
from collections import Counter
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from notebookflow.events.tagged import JsonNumber
from notebookflow.service.answers import Refusal

BODY_BYTES_MAX = 8 * 2**20
BATCH_EVENTS_MAX = 10_000
DEPTH_MAX = 64
BODY_SECONDS_MAX = 60

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


@dataclass(frozen=True)
class Limits:
    max_bytes: int = BODY_BYTES_MAX
    max_events: int = BATCH_EVENTS_MAX
    max_depth: int = DEPTH_MAX

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is not int or value < 1:
                raise ValueError(f"{name}= takes a whole number above 0, not {value!r}.")

    def check_bytes(self, size: int) -> None:
        if size > self.max_bytes:
            raise Refusal(413, "too_large", f"The body is larger than the limit of {self.max_bytes} bytes (max_bytes).")

    def check_events(self, count: int) -> None:
        if count > self.max_events:
            message = f"The batch has {count} events, and the limit is {self.max_events} (max_events)."
            raise Refusal(413, "too_large", message, "events")


async def read(receive: Receive, declared: bytes, limits: Limits) -> bytes:
    """The whole body. Reading ends at the first chunk past the limit, whatever length was declared."""
    if declared.isdigit():
        limits.check_bytes(int(declared.lstrip(b"0")[:20] or 0))
    body, has_more = await _chunk(receive)
    limits.check_bytes(len(body))
    if not has_more:
        return body
    whole = bytearray(body)
    try:
        async with asyncio.timeout(BODY_SECONDS_MAX):
            while has_more:
                body, has_more = await _chunk(receive)
                limits.check_bytes(len(whole) + len(body))
                whole += body
    except TimeoutError:
        raise Refusal(408, "timeout", f"The body did not arrive within {BODY_SECONDS_MAX} seconds.") from None
    return bytes(whole)


async def _chunk(receive: Receive) -> tuple[bytes, bool]:
    message = await receive()
    if message["type"] == "http.disconnect":
        raise ClientDisconnect
    return message.get("body", b""), message.get("more_body", False)


def depth(body: bytes) -> int:
    """How deep arrays and objects nest, found without parsing. Brackets in strings do not count."""
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    steps = b"".join(marks.split(b'"')[::2]).translate(_STEPS)
    return int(np.frombuffer(steps, np.int8).cumsum(dtype=np.int32).max(initial=0))


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise Refusal(400, "bad_json", f"The key {reprlib.repr(key)} appears twice in one object.", key)
    return value


def _constant(text: str) -> NoReturn:
    raise ValueError(f"{text} is not a JSON number")


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{reprlib.repr(text)} is too large for a float")
    return number


def _exact(text: str) -> JsonNumber:
    _finite(text)
    return JsonNumber(text)


_DECODERS = {
    keeps_digits: json.JSONDecoder(object_pairs_hook=_object, parse_constant=_constant, parse_float=number)
    for keeps_digits, number in ((False, _finite), (True, _exact))
}


def parse(body: bytes, max_depth: int, keeps_digits: bool) -> Any:
    """With `keeps_digits`, a fraction remembers its text for the sake of Decimal fields."""
    if body.count(b"{") + body.count(b"[") > max_depth and depth(body) > max_depth:
        raise Refusal(400, "too_deep", f"The JSON nests deeper than the limit of {max_depth} levels (max_depth).")
    try:
        return _DECODERS[keeps_digits].decode(body.decode())
    except (ValueError, RecursionError) as error:
        raise Refusal(400, "bad_json", f"The body is not valid JSON in UTF-8: {error}.") from None
