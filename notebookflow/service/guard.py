"""Who may ask. Without a token, that is programs on this machine, and no web page.

A page can post a form anywhere, but JSON to another origin only after a CORS preflight, which is never granted. It can
make its own name resolve to this machine, but the Host header then still carries that name.
"""

from __future__ import annotations

import hmac
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from hashlib import sha256
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.types import Scope

from notebookflow.service.answers import Refusal

Headers = Mapping[bytes, bytes]

_HOST = re.compile(rb"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]*)?")
_JSON = re.compile(rb"application/([a-z0-9._-]+\+)?json\s*(;.*)?", re.IGNORECASE)
_is_json = lru_cache(maxsize=16)(_JSON.fullmatch)


@lru_cache(maxsize=256)
def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


@lru_cache(maxsize=256)
def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.lower() == "localhost"


@lru_cache(maxsize=16)
def _name_in(host: bytes) -> str:
    match = _HOST.fullmatch(host.lower())
    return (match[1] or match[2]).decode() if match else ""


class Guard:
    def __init__(self, token: str | None, hosts: Iterable[str]) -> None:
        if token is not None and not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token)):
            raise ValueError("token= takes ASCII text without spaces, such as secrets.token_urlsafe() gives.")
        # Digests are of one length, so comparing them does not tell the token's.
        self._digest = None if token is None else sha256(token.encode()).digest()
        self._hosts = {host.lower() for host in ([hosts] if isinstance(hosts, str) else hosts)}

    def check(self, scope: Scope, headers: Headers, is_probe: bool) -> None:
        """A probe needs no token where it names the server in a way that no web page's own name can be."""
        if self._digest is None:
            self._check_local(scope, headers)
        elif not (is_probe and (self._knows(name := _name_in(headers.get(b"host", b""))) or _address(name))):
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if not hmac.compare_digest(sha256(token.strip()).digest(), self._digest) or scheme.lower() != b"bearer":
                message = "This service needs its token, as the header 'Authorization: Bearer <token>'."
                raise Refusal(401, "unauthorized", message, headers=[(b"www-authenticate", b"Bearer")])

    def _knows(self, name: str) -> bool:
        return is_loopback(name) or name in self._hosts

    def _check_local(self, scope: Scope, headers: Headers) -> None:
        if not self._knows(_name_in(headers.get(b"host", b""))):
            raise Refusal(403, "bad_host", "The Host header is not a loopback name. Serve with token= or hosts=.")
        client = scope.get("client")  # A mounted app does not choose where its server listens.
        if client and not is_loopback(client[0]) and _address(client[0]):
            raise Refusal(403, "unauthorized", "Without token=, this service answers only its own machine.")
        if b"origin" in headers:
            raise Refusal(403, "bad_origin", "This service does not answer web pages.")


def check_content(headers: Headers) -> None:
    if not _is_json(headers.get(b"content-type", b"")):
        raise Refusal(415, "content_type", "The Content-Type must be application/json.")
    if headers.get(b"content-encoding", b"identity").lower() != b"identity":
        raise Refusal(415, "content_type", "A Content-Encoding is not supported. Send the JSON uncompressed.")
