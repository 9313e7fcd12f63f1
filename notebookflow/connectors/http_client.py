"""Requests that are bounded in time and size, and that show credentials only to the origin they were given for."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote_plus

from notebookflow.errors import FlowError, WiringError
from notebookflow.graph.durations import Duration, seconds
from notebookflow.graph.middleware import MiddlewareLike, as_middleware, wrap
from notebookflow.graph.options import positive
from notebookflow.graph.resilience import Retry, retry
from notebookflow.secrecy import is_secret_name, is_wrapped, remember, scrub, unwrapped

if TYPE_CHECKING:
    import httpx

RESPONSE_BYTES_MAX = 64 << 20
REDIRECTS_MAX = 10
ATTEMPTS = 5
EXCERPT_CHARACTERS = 200
_SCRUBBED_BYTES_MAX = 1 << 16
_SECRET_NAMES = ("key", "sig", "signature", "auth", "appid", "cookie")


class HttpError(FlowError):
    """A request failed. `status` is None if there was no answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(scrub(message))
        self.status = status


class HttpUnavailable(HttpError):
    """It may work later. `retry_after` is what tells `nf.retry` and `nf.circuit_breaker` so."""

    def __init__(self, message: str, status: int | None = None, retry_after: str = "0") -> None:
        super().__init__(message, status)
        self.retry_after = retry_after


class Answer(NamedTuple):
    url: httpx.URL  # After any redirect.
    body: bytes
    next_link: str | None


def _is_secret(name: str) -> bool:
    return is_secret_name(name) or name.lower() in _SECRET_NAMES or name.lower().endswith(("-key", "-auth"))


def _plain(value: Any) -> Any:
    if is_wrapped(value):
        remember(value)
    return unwrapped(value)


def _pairs(url: httpx.URL) -> list[tuple[str, str]]:
    """Each parameter's name and whole text. A server's link is sent back as it was spelled."""
    return [(unquote_plus(pair.partition("=")[0]), pair) for pair in url.query.decode().split("&") if pair]


def _with_pairs(url: httpx.URL, pairs: list[str]) -> httpx.URL:
    return url.copy_with(query="&".join(pairs).encode() or None)


def excerpt(body: bytes) -> str:
    # Scrubbed first, for half of a secret would not be recognised.
    return repr(scrub(body[:_SCRUBBED_BYTES_MAX].decode(errors="replace"))[:EXCERPT_CHARACTERS])


def shown(url: httpx.URL) -> str:
    return scrub(f"{url.scheme}://{url.netloc.decode()}{url.path}")


class Endpoint:
    """A URL and how to call it. `url` holds no credential: they are added to each request."""

    def __init__(
        self,
        url: str,
        params: Mapping[str, Any] | None,
        headers: Mapping[str, Any] | None,
        token: Any,
        timeout: Duration,
        max_bytes: int,
        middleware: MiddlewareLike,
    ) -> None:
        import httpx

        try:
            whole = httpx.URL(str(url))
        except httpx.InvalidURL:
            whole = httpx.URL()
        if whole.scheme not in ("http", "https") or not whole.host:
            raise WiringError("The URL must start with http:// or https:// and a host, with a number for any port.")
        if params:
            whole = whole.copy_merge_params({name: _plain(value) for name, value in params.items()})
        marked = [name for name, value in (params or {}).items() if is_wrapped(value)]
        self._secret_pairs = [(name, pair) for name, pair in _pairs(whole) if _is_secret(name) or name in marked]
        self._headers = {name: str(_plain(value)) for name, value in (headers or {}).items()}
        if token is not None:
            self._headers["Authorization"] = f"Bearer {str(_plain(token)).strip()}"
        self._auth = httpx.BasicAuth(whole.username, whole.password) if whole.userinfo else None
        remember(whole.password or whole.username)
        for _, pair in self._secret_pairs:
            remember(pair.partition("=")[2])
            remember(unquote_plus(pair.partition("=")[2]))
        for name, value in self._headers.items():
            if _is_secret(name):
                remember(value)
            if not (value.isascii() and value.isprintable() and value == value.strip()):
                raise WiringError(f"The header {name!r} must be printable ASCII, with no space at either end.")
        self.url = self.stripped(whole)
        self.timeout = seconds("timeout=", timeout)
        self.max_bytes = positive("max_bytes=", max_bytes)
        self.middleware = as_middleware(middleware)
        if not any(isinstance(each, Retry) for each in self.middleware):
            self.middleware = (retry(ATTEMPTS, backoff="500ms"), *self.middleware)

    def stripped(self, url: httpx.URL) -> httpx.URL:
        """Without our credentials, which a server may repeat in its links."""
        ours = {unquote_plus(pair) for _, pair in self._secret_pairs}
        kept = [pair for _, pair in _pairs(url) if unquote_plus(pair) not in ours]
        return _with_pairs(url, kept).copy_with(userinfo=b"", fragment=None)

    def is_home(self, url: httpx.URL) -> bool:
        home = self.url
        is_upgrade = (home.scheme, url.scheme, home.port) == ("http", "https", None)
        return (url.host, url.port) == (home.host, home.port) and (url.scheme == home.scheme or is_upgrade)

    def follow(self, base: httpx.URL, link: str) -> httpx.URL:
        import httpx

        try:
            url = base.join(link)
        except (httpx.InvalidURL, ValueError):
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise HttpError(f"{shown(base)} gave a link that is not an HTTP URL: {excerpt(link.encode())}.")
        return self.stripped(url)

    def credentials(self, url: httpx.URL) -> dict[str, Any]:
        """The `url`, `headers` and `auth` of a request. Any header may be a credential, so all stay at home."""
        if not self.is_home(url):
            return {"url": url, "headers": {}, "auth": None}
        given = dict(_pairs(url))
        pairs = [pair for _, pair in _pairs(url)] + [pair for name, pair in self._secret_pairs if name not in given]
        return {"url": _with_pairs(url, pairs), "headers": self._headers, "auth": self._auth}


class Client:
    def __init__(self, endpoint: Endpoint, place: str) -> None:
        import httpx

        self._endpoint = endpoint
        self._client = httpx.Client(timeout=endpoint.timeout, headers={"Accept": "application/json"})
        self._place = place

    def request(
        self, method: str, url: httpx.URL, body: bytes | None = None, headers: Mapping[str, str] | None = None
    ) -> Answer:
        answer: Answer = wrap(self._attempt, self._endpoint.middleware, self._place)(method, url, body, headers or {})
        return answer

    def close(self) -> None:
        self._client.close()

    def _attempt(self, method: str, url: httpx.URL, body: bytes | None, headers: Mapping[str, str]) -> Answer:
        import httpx

        endpoint = self._endpoint
        deadline = time.monotonic() + endpoint.timeout
        for _ in range(REDIRECTS_MAX + 1):
            what, options = f"{method} {shown(url)}", endpoint.credentials(url)
            options["headers"] = httpx.Headers(options["headers"])
            options["headers"].update(headers)
            self._client.cookies.clear()  # A jar does not tell one port from another.
            try:
                with self._client.stream(method, content=body, **options) as response:
                    content = self._content(response, what, deadline)
            except httpx.TimeoutException:
                raise HttpUnavailable(f"{what} timed out after {endpoint.timeout:g} s.") from None
            except httpx.RequestError as error:
                raise HttpUnavailable(f"{what} failed: {type(error).__name__}: {error}") from None
            status = response.status_code
            # After any other redirect a client sends GET, which would drop the row and look like success.
            if response.has_redirect_location and (method == "GET" or status in (307, 308)):
                url = endpoint.follow(url, response.headers["Location"])
                continue
            if response.is_success:
                return Answer(url, content, _next_link(response))
            message = f"{what} was answered {status} {response.reason_phrase}: {excerpt(content)}"
            if status in (408, 425, 429) or status >= 500:
                raise HttpUnavailable(message, status, response.headers.get("Retry-After", "0"))
            raise HttpError(message, status)
        raise HttpError(f"{what} was redirected more than {REDIRECTS_MAX} times.")

    def _content(self, response: httpx.Response, what: str, deadline: float) -> bytes:
        import httpx

        content, limit = bytearray(), self._endpoint.max_bytes
        for part in response.iter_bytes():
            content += part
            if len(content) > limit:
                raise HttpError(f"The answer to {what} is longer than max_bytes={limit:,}.")
            if time.monotonic() > deadline:  # httpx times each read, so a trickle would never time out.
                raise httpx.ReadTimeout("")
        return bytes(content)


def _next_link(response: httpx.Response) -> str | None:
    return next((link["url"] for link in response.links.values() if "next" in link.get("rel", "").split()), None)
