"""`read_http`: a JSON API as a feed. Only a page that names no next page is the last."""

from __future__ import annotations

import contextvars
import hashlib
import json
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from notebookflow.connectors.http_client import RESPONSE_BYTES_MAX, Client, Endpoint, HttpError, excerpt, shown
from notebookflow.connectors.messages import whole_chunks
from notebookflow.errors import WiringError
from notebookflow.graph.durations import Duration, seconds
from notebookflow.graph.feeds import Chunk, Feed, FeedContext, Reader
from notebookflow.graph.middleware import WAITER, Interrupted, MiddlewareLike
from notebookflow.secrecy import scrub

if TYPE_CHECKING:
    import httpx

LOOP_PAGES_MAX = 100_000  # How far back a repeated cursor is noticed.
EMPTY_PAGES_MAX = 10  # Some APIs give a new cursor for ever. After so many empty pages, polling waits between them.
IDLE_SECONDS = 0.05


def read_http(
    url: str,
    *,
    items: str | None = None,
    next: str = "next",
    cursor_param: str | None = None,
    poll: Duration | None = None,
    params: Mapping[str, Any] | None = None,
    headers: Mapping[str, Any] | None = None,
    token: Any = None,
    timeout: Duration = "30s",
    max_bytes: int = RESPONSE_BYTES_MAX,
    middleware: MiddlewareLike = None,
) -> Feed:
    """A feed of a JSON API, page by page. `items` and `next` are dotted paths to a page's rows and its next link.

    With `cursor_param`, `next` leads to a cursor, which is sent as that parameter. Otherwise a Link header serves too.
    With `poll` the feed is live: it asks for the last page again at that interval, and gives the rows that are new.

    >>> read_http("https://example.com/orders?api_key=swordfish", items="data", next="links.next")
    <read_http https://example.com/orders>
    """
    if not isinstance(next, str) or not isinstance(items, str | None):
        raise WiringError('items= and next= take a dotted path into the answer, such as "meta.next".')
    endpoint = Endpoint(url, params, headers, token, timeout, max_bytes, middleware)
    return HttpFeed(endpoint, items, next, cursor_param, None if poll is None else seconds("poll=", poll))


@dataclass(eq=False, repr=False)
class HttpFeed(Feed):
    endpoint: Endpoint
    items: str | None
    next: str
    cursor_param: str | None
    poll: float | None

    def __post_init__(self) -> None:
        self.live, self.rereads = self.poll is not None, self.poll is None
        self.label = shown(self.endpoint.url)

    def __repr__(self) -> str:
        return f"<read_http {self.label}>"

    def open(self, context: FeedContext) -> Reader:
        return (_Polled if self.live else _Paged)(self, context)


class _Page(NamedTuple):
    rows: list[Any]
    next: httpx.URL | None
    label: str

    def place(self, row: int) -> str:
        return f"{self.label}, item {row}"


def _at(value: Any, path: str) -> Any:
    if isinstance(value, dict) and path in value:  # A name may have a dot in it, as "@odata.nextLink" does.
        return value[path]
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


class _Paged(Reader):
    """A position is a `link` (None for the first page), and `hops` past it along links that are unfit to journal."""

    def __init__(self, feed: HttpFeed, context: FeedContext) -> None:
        self._feed, self._validator = feed, context.validator
        self._position: dict[str, Any] = context.position or {"link": None, "hops": 0}
        self._url = self._resolve(self._position["link"])
        self._behind: int = self._position["hops"]
        self._visited = OrderedDict[int, None]()
        if not feed.live:
            for link in [None, *(each["link"] for each in context.earlier() if each)]:
                self._visit(self._resolve(link))
        self._client = Client(feed.endpoint, context.source)

    def _resolve(self, link: str | None) -> httpx.URL:
        home = self._feed.endpoint.url
        return home if link is None else home.join(link)

    def _visit(self, url: httpx.URL) -> None:
        self._visited[hash(url)] = None
        if len(self._visited) > LOOP_PAGES_MAX:
            self._visited.popitem(last=False)

    def _fetch(self) -> _Page:
        while self._behind:
            if (url := self._get().next) is None:
                raise HttpError(f"{self._feed.label} now has fewer pages than were recorded.")
            self._url, self._behind = url, self._behind - 1
        page = self._get()
        if self._feed.live and page.next == self._url:
            return page._replace(next=None)
        self._visit(self._url)
        if page.next is not None and hash(page.next) in self._visited:
            raise HttpError(f"{page.label} names a next page that was already read, so its cursor is in a loop.")
        return page

    def _get(self) -> _Page:
        feed, answer = self._feed, self._client.request("GET", self._url)
        label = scrub(str(self._url))
        try:
            body = self._validator.parse_json(answer.body) if answer.body else None
        except (ValueError, RecursionError) as error:
            raise HttpError(f"{label} did not answer with JSON ({error}): {excerpt(answer.body)}") from None
        is_one_row = feed.items is None and isinstance(body, dict)
        rows = [] if not answer.body else [body] if is_one_row else _at(body, feed.items) if feed.items else body
        if not isinstance(rows, list):
            raise HttpError(f"{label} has no list of rows at items={feed.items!r}: {excerpt(answer.body)}")
        mark = None if is_one_row else _at(body, feed.next)
        if mark is None or mark is False or mark == "":
            link = answer.next_link
            return _Page(rows, feed.endpoint.follow(answer.url, link) if link else None, label)
        if feed.cursor_param and not isinstance(mark, bool | dict | list):
            return _Page(rows, feed.endpoint.url.copy_set_param(feed.cursor_param, str(mark)), label)
        if not isinstance(mark, str):
            raise HttpError(f"{label} has no link at next={feed.next!r}, but {mark!r}. A cursor needs cursor_param=.")
        return _Page(rows, feed.endpoint.follow(answer.url, mark), label)

    def _advance(self, url: httpx.URL) -> None:
        home, self._url = self._feed.endpoint.url, url
        is_local = (url.scheme, url.netloc) == (home.scheme, home.netloc) and not url.path.startswith("//")
        link = url.raw_path.decode() if is_local else str(url)
        if scrub(link) == link:
            self._position = {"link": link, "hops": 0}
        else:
            self._position = {"link": self._position["link"], "hops": self._position["hops"] + 1}

    def read(self, limit: int) -> Chunk | None:
        if self._position.get("ended"):
            return None
        page = self._fetch()
        if page.next is None:
            self._position = {"link": None, "hops": 0, "ended": True}
        else:
            self._advance(page.next)
        return Chunk(page.rows, self._position, place=page.place)

    def close(self) -> None:
        self._client.close()


def _digest(row: Any) -> str:
    return hashlib.blake2b(json.dumps(row, sort_keys=True, default=str).encode(), digest_size=8).hexdigest()


class _Polled(_Paged):
    """A position also has `seen`: digests of the rows of its page that have been given."""

    is_live = True

    def __init__(self, feed: HttpFeed, context: FeedContext) -> None:
        super().__init__(feed, context)
        self._stopping = threading.Event()
        self._chunks: Iterator[Chunk] = iter(())
        self._due = 0.0
        self._empty_pages = 0
        run = WAITER.get()
        self.places = run.places if run else {}
        self._waiting = contextvars.copy_context()
        self._waiting.run(WAITER.set, self)

    def wait(self, seconds: float) -> None:
        """A retry's wait, which a stop cuts short."""
        if self._stopping.wait(seconds):
            raise Interrupted

    def stop(self) -> bool:
        self._stopping.set()
        return False

    def read(self, limit: int) -> Chunk:
        while (chunk := next(self._chunks, None)) is None:
            left = self._due - time.monotonic()
            if self._stopping.wait(min(max(left, 0), IDLE_SECONDS)) or left > 0:
                return Chunk([], self._position)
            try:
                self._chunks = self._new_rows(self._waiting.run(self._fetch), limit)
            except Interrupted:
                return Chunk([])
        return chunk

    def _new_rows(self, page: _Page, limit: int) -> Iterator[Chunk]:
        start, unmatched = self._position, Counter(self._position.get("seen", ()))
        digests, old, new = [_digest(row) for row in page.rows], list[str](), list[int]()
        for row, digest in enumerate(digests):
            if unmatched[digest]:
                unmatched[digest] -= 1
                old.append(digest)
            else:
                new.append(row)
        if page.next is not None:
            self._advance(page.next)
        elif digests:  # An empty answer is no reason to forget what was given.
            self._position = start | {"seen": digests}
        end = self._position

        def position(count: int) -> Any:
            return end if count == len(new) else start | {"seen": old + [digests[row] for row in new[:count]]}

        self._empty_pages = 0 if new else self._empty_pages + 1
        if page.next is None or self._empty_pages >= EMPTY_PAGES_MAX:
            self._due = time.monotonic() + (self._feed.poll or 0)
        if page.next is None:
            self._visited.clear()
        rows = [page.rows[row] for row in new]
        return whole_chunks(self._validator, rows, limit, lambda index: page.place(new[index]), position)
