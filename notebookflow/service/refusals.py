"""The status and the words for an error on the way in. An unexpected one is logged, and is not told to the caller."""

from __future__ import annotations

import errno
import math

from notebookflow.engine.run import Run
from notebookflow.engine.runner import log
from notebookflow.errors import CapacityExceeded, FlowError, FollowerBehind, InvalidInput, RateLimited, TryLater
from notebookflow.graph.feeds import Inbox
from notebookflow.service.answers import Refusal, retry_after, unavailable


def of_admission(run: Run, source: str, count: int, error: BaseException | None) -> Refusal:
    if isinstance(error, CapacityExceeded):
        inbox = run.runner.topology.sources[source].feed
        assert isinstance(inbox, Inbox)
        if count > inbox.capacity:
            return Refusal(413, "too_large", f"{source!r} holds {inbox.capacity} events. Send smaller batches.")
        if isinstance(error, FollowerBehind):
            return unavailable("full", str(error))
        return unavailable("full", f"The inbox {source!r} is full, so nothing was admitted.")
    if isinstance(error, InvalidInput):
        return Refusal(422, "key_reused", str(error), "Idempotency-Key")
    cause = error.__cause__ if error else None
    if isinstance(cause, OSError):
        log.error("Events for %r could not be written: %s", source, cause)
        status = 507 if cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else 500
        return Refusal(status, "disk", f"The events could not be written to disk: {cause.strerror}.")
    if type(error) is FlowError and cause is None:
        return unavailable("closed", str(error))
    log.error("Events for %r could not be admitted: %r", source, error)
    return Refusal(500, "internal", "The events were not acknowledged. The service's log has the cause.")


def of_middleware(source: str, error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if not isinstance(error, TryLater):
        log.error("Middleware for %r raised %s.", source, type(error).__name__)
        return Refusal(500, "internal", "The route's middleware failed, so nothing was admitted.")
    if math.isinf(error.retry_after):
        return Refusal(413, "too_large", f"{error} Send smaller batches.")
    status, reason = (429, "rate_limited") if isinstance(error, RateLimited) else (503, "circuit_open")
    return Refusal(status, reason, str(error), headers=retry_after(max(1, math.ceil(error.retry_after))))
