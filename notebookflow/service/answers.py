"""What the service says. Every refusal has the shape of an acknowledgement, with the reasons in `errors`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from starlette.types import Send

from notebookflow.errors import Problem

RETRY_AFTER_SECONDS = 1

Header = tuple[bytes, bytes]


class Answer(NamedTuple):
    status: int
    body: bytes
    headers: Sequence[Header] = ()
    content_type: bytes = b"application/json"

    async def send(self, send: Send) -> None:
        headers = [
            (b"content-type", self.content_type),
            (b"content-length", b"%d" % len(self.body)),
            (b"x-content-type-options", b"nosniff"),
            *self.headers,
        ]
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        await send({"type": "http.response.body", "body": self.body})


def as_json(status: int, value: Any, headers: Sequence[Header] = ()) -> Answer:
    return Answer(status, json.dumps(value, separators=(",", ":")).encode(), headers)


def outcome(status: int, accepted: int, problems: Sequence[Problem]) -> Answer:
    errors = [{"index": row, "field": field or None, "message": message} for row, field, message in sorted(problems)]
    return as_json(status, {"accepted": accepted, "rejected": len({each.row for each in problems}), "errors": errors})


@lru_cache(maxsize=256)
def acknowledgement(accepted: int) -> Answer:
    return outcome(200, accepted, ())


def retry_after(seconds: int = RETRY_AFTER_SECONDS) -> list[Header]:
    return [(b"retry-after", b"%d" % seconds)]


class Refusal(Exception):
    """Nothing of a request is admitted. `reason` is one of a fixed few words, under which the metrics count it."""

    def __init__(
        self, status: int, reason: str, message: str, field: str | None = None, headers: Sequence[Header] = ()
    ) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason
        self.field = field
        self.headers = headers

    def answer(self) -> Answer:
        error = {"index": None, "field": self.field, "message": str(self)}
        return as_json(self.status, {"accepted": 0, "rejected": 1, "errors": [error]}, self.headers)


def unavailable(reason: str, message: str) -> Refusal:
    return Refusal(503, reason, message, headers=retry_after())
