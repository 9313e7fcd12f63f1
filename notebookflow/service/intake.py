"""One route's way from a POST to its inbox. A 200 is given only for what is on disk."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from starlette.datastructures import Headers as TextHeaders
from starlette.types import Receive

from notebookflow.engine.inputs.requests import Request, metadata_texts
from notebookflow.engine.run import Run
from notebookflow.engine.runner import log
from notebookflow.errors import (
    InvalidInput,
)
from notebookflow.events.collector import collector_paused
from notebookflow.graph.middleware import Call, through_async
from notebookflow.service import bodies, refusals
from notebookflow.service.admitter import Admitter
from notebookflow.service.answers import Answer, Refusal, acknowledgement, outcome, unavailable
from notebookflow.service.guard import Headers, check_content
from notebookflow.service.metrics import Metrics
from notebookflow.service.routes import Route
from notebookflow.service.status import why_not_ready
from notebookflow.service.submissions import JsonValidator, Submission, batch_items

KEY_BYTES_MAX = 255
INLINE_BYTES_MAX = 256 * 2**10  # A larger body is validated on another thread, so that probes are still answered.


class Intake:
    def __init__(self, run: Run, route: Route, limits: bodies.Limits, admitter: Admitter, metrics: Metrics) -> None:
        self._run = run
        self._route = route
        self._limits = limits
        self._admitter = admitter
        self._metrics = metrics
        self._validator = JsonValidator(run.inboxes[route.source])

    def event(self, headers: Headers, receive: Receive) -> Awaitable[Answer]:
        return self._take(headers, receive, self._one)

    def batch(self, headers: Headers, receive: Receive) -> Awaitable[Answer]:
        return self._take(headers, receive, self._many)

    def webhook(self, headers: Headers, receive: Receive) -> Awaitable[Answer]:
        return self._take(headers, receive, partial(self._provided, headers))

    def _parse(self, body: bytes) -> Any:
        return bodies.parse(body, self._limits.max_depth, self._validator.keeps_digits)

    def _one(self, body: bytes) -> Submission:
        return self._validator.enveloped((self._parse(body),))

    def _many(self, body: bytes) -> Submission:
        with collector_paused(True):
            items = batch_items(self._parse(body))
            self._limits.check_events(len(items))
            found = self._validator.enveloped(items)
            del items  # Freed before the collector is back, so that it does not walk them.
        return found

    def _provided(self, headers: Headers, body: bytes) -> Submission:
        self._check_signature(headers, body)
        payload = self._parse(body)
        if decode := self._route.decode:
            try:
                payload = decode(payload)
                payload = [] if payload is None else list(payload) if isinstance(payload, Iterator) else payload
            except Exception as error:
                log.warning("The decode= of the webhook for %r raised %r.", self._route.source, error)
                raise Refusal(400, "invalid", f"Decoding the payload raised {type(error).__name__}.") from None
        items = payload if isinstance(payload, list | tuple) else [payload]
        self._limits.check_events(len(items))
        return self._validator.bare(items)

    def _check_signature(self, headers: Headers, body: bytes) -> None:
        if verify := self._route.verify:
            try:
                is_signed = verify(body, TextHeaders(raw=list(headers.items()))) is True
            except Exception as error:  # Its message may hold the secret, or the signature that was expected.
                log.warning("The verify= of the webhook for %r raised %s.", self._route.source, type(error).__name__)
                is_signed = False
            if not is_signed:
                raise Refusal(401, "bad_signature", "The signature is missing or wrong.")

    async def _take(self, headers: Headers, receive: Receive, validate: Callable[[bytes], Submission]) -> Answer:
        started = time.perf_counter()
        check_content(headers)
        key = _idempotency_key(headers)
        if reason := why_not_ready(self._run):
            raise unavailable(reason, f"The run is {reason.replace('_', ' ')}, so nothing was admitted.")
        body = await bodies.read(receive, headers.get(b"content-length", b""), self._limits)
        is_quick = len(body) <= INLINE_BYTES_MAX and not self._route.is_webhook
        found = validate(body) if is_quick else await asyncio.to_thread(validate, body)
        request = await (self._admit_guarded if self._route.middleware else self._admit)(found, key)
        if request and not request.repeated:
            self._metrics.admitted(request.source, request.admitted or 0, time.perf_counter() - started)
        if found.problems:
            self._metrics.refused("invalid")
            answer = outcome(200 if request else 400, len(found.objects) if request else 0, found.problems)
        else:
            answer = acknowledgement(len(found.objects))
        return answer._replace(headers=[(b"idempotent-replayed", b"true")]) if request and request.repeated else answer

    async def _admit_guarded(self, found: Submission, key: str | None) -> Request | None:
        source, admitted = self._route.source, list[Request | None]()

        async def admit() -> None:
            if not admitted:  # However often middleware proceeds, the events go in once.
                admitted.append(await self._admit(found, key))

        call = Call(source, tuple(found.objects), events=len(found.objects), may_wait=False)
        try:
            await through_async(self._route.middleware, call, admit)
        except Exception as error:
            if not admitted:
                raise refusals.of_middleware(source, error) from None
            log.error("Middleware for %r raised %s after the events were admitted.", source, type(error).__name__)
        if not admitted:
            raise Refusal(403, "middleware", "The route's middleware did not admit the events.")
        return admitted[0]

    async def _admit(self, found: Submission, key: str | None) -> Request | None:
        """Admit what is valid and can be stored. A provider reads only the status, so a webhook's is all or none."""
        while found.objects and not (found.problems and self._route.is_webhook):
            try:
                request = Request(self._route.source, found.objects, key, metadata_texts(found.metadata))
            except InvalidInput:
                found.withdraw_unstorable_metadata()
                continue
            await self._admitter.settle(request)
            if request.admitted is not None:
                return request
            if not (isinstance(request.error, InvalidInput) and request.error.problems):
                raise refusals.of_admission(self._run, request.source, len(found.objects), request.error)
            found.withdraw(request.error.problems)
        return None


def _idempotency_key(headers: Headers) -> str | None:
    key = headers.get(b"idempotency-key")
    if key is not None and not 0 < len(key) <= KEY_BYTES_MAX:
        raise Refusal(400, "invalid", f"An Idempotency-Key has 1 to {KEY_BYTES_MAX} bytes.", "Idempotency-Key")
    return None if key is None else key.decode("latin-1")
