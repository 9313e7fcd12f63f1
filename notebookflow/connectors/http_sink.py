"""`to_http`: a request for each row, in order, under a key that is the same whenever that row is sent again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from notebookflow.connectors.http_client import RESPONSE_BYTES_MAX, Client, Endpoint, HttpError, shown
from notebookflow.connectors.messages import json_messages
from notebookflow.errors import WiringError
from notebookflow.events.codec import Events
from notebookflow.graph.declare import to_destination
from notebookflow.graph.durations import Duration
from notebookflow.graph.middleware import MiddlewareLike
from notebookflow.graph.sinks import Destination, Outlet, RowFailed, SinkContext
from notebookflow.graph.stages import OnError, Sink

_CREDENTIALS_REFUSED = (401, 403, 407)  # Every other row would be refused too.


def to_http(
    name: str,
    event: Any,
    url: str,
    *,
    method: str = "POST",
    params: Mapping[str, Any] | None = None,
    headers: Mapping[str, Any] | None = None,
    token: Any = None,
    timeout: Duration = "30s",
    max_bytes: int = RESPONSE_BYTES_MAX,
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
) -> Sink:
    """A sink that sends each event as JSON, with its delivery id as the `Idempotency-Key`.

    A 4xx is that row's failure, except that refused credentials (401, 403, 407) stop the run. Throttling, a 5xx or
    a timeout is retried, and stops the run if it lasts.

    >>> from dataclasses import make_dataclass
    >>> to_http("posted", make_dataclass("Reading", [("value", int)]), "https://example.com/readings")
    <sink 'posted'>
    """
    if method.upper() not in ("POST", "PUT", "PATCH"):
        raise WiringError(f"{name!r}: method= takes POST, PUT or PATCH, not {method!r}.")
    endpoint = Endpoint(url, params, headers, token, timeout, max_bytes, middleware)
    return to_destination(name, event, _Http(endpoint, method.upper()), on_error=on_error)


class _Http(Destination):
    def __init__(self, endpoint: Endpoint, method: str) -> None:
        self._endpoint, self._method = endpoint, method

    def describe(self) -> str:
        return f"{self._method} {shown(self._endpoint.url)}"

    def open(self, context: SinkContext) -> Outlet:
        return _Sender(self._endpoint, self._method, context)


class _Sender(Outlet):
    def __init__(self, endpoint: Endpoint, method: str, context: SinkContext) -> None:
        self._url, self._method, self._context = endpoint.url, method, context
        self._client = Client(endpoint, context.sink)

    def held(self) -> int:
        return max(self._context.delivered, int(self._context.note or 0))

    def write(self, events: Events, first: int) -> None:
        for seq, body in enumerate(json_messages(events), first):
            key = quote(self._context.delivery_id(seq), safe=":")
            try:
                self._client.request(
                    self._method, self._url, body, {"Content-Type": "application/json", "Idempotency-Key": key}
                )
            except BaseException as error:
                if type(error) is HttpError and (error.status or 0) >= 400 and error.status not in _CREDENTIALS_REFUSED:
                    raise RowFailed(seq, error) from None
                if seq > first:  # The engine counts none of this batch, and a resume need not send those again.
                    self._context.remember(seq)
                raise

    def close(self, status: str) -> None:
        self._client.close()
