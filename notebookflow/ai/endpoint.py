"""One request to an OpenAI-compatible server. Credentials go only to the server that they were given for."""

from __future__ import annotations

import os
import threading
from typing import Any, NamedTuple

from notebookflow.errors import FlowError, WiringError
from notebookflow.secrecy import MASK, SECRET_CHARACTERS_MIN, remember, scrub, unwrapped

OPENAI_URL = "https://api.openai.com/v1"
QUOTED_CHARACTERS_MAX = 500
TRANSIENT_STATUSES = (408, 409, 429)
# What local servers tell their users to give as a key. Masking these would garble ordinary text.
PLACEHOLDER_KEYS = ("ollama", "empty", "none", "lm-studio", "not-needed")


class ModelError(FlowError):
    """A model gave no usable reply."""


class ModelUnavailable(ModelError):
    """The server is unreachable, busy or failing, so another attempt may work."""

    response: Any = None  # For its Retry-After header.


class InvalidReply(ModelError):
    """The reply was cut short, refused, or not of the type asked for."""


class Completion(NamedTuple):
    text: str
    refusal: str
    finish_reason: str
    usage: dict[str, int]


def quoted(text: str) -> str:
    return repr(scrub(text)[:QUOTED_CHARACTERS_MAX])


class Endpoint:
    """It connects on first use, so a replay needs no key, no server and no client library."""

    def __init__(self, base_url: str | None, api_key: Any, seconds: float | None) -> None:
        if base_url is not None and not str(base_url).startswith(("http://", "https://")):
            raise WiringError(f"base_url is an address such as 'http://127.0.0.1:11434/v1', not {quoted(base_url)}.")
        self._base_url, self._seconds = base_url, seconds
        self._key = _as_key(api_key)
        self._client: Any = None
        self._headers: dict[str, Any] = {}
        self._lock = threading.Lock()

    def complete(self, body: dict[str, Any]) -> Completion:
        try:
            import openai
        except ImportError:
            raise ModelError("nf.ai.chat needs the openai package. Install notebookflow's `ai` extra.") from None
        with self._lock:
            self._client = self._client or self._connect(openai)
        where = scrub(f"{body['model']!r} at {self._client.base_url}")
        create = self._client.chat.completions.with_raw_response.create
        # The library's errors are not chained: they hold the request, and with it the key.
        try:
            raw = create(model=body["model"], messages=body["messages"], extra_body=body, extra_headers=self._headers)
        except openai.APIConnectionError as error:
            raise ModelUnavailable(scrub(f"{where} did not answer: {error.__cause__ or error}")) from None
        except openai.APIStatusError as error:
            message = f"{where} answered {error.status_code}: {quoted(error.response.text)}"
            if error.status_code == 401 and not self._key:
                message += ". No key was sent: give api_key=."
            if error.status_code < 500 and error.status_code not in TRANSIENT_STATUSES:
                raise ModelError(message) from None
            unavailable = ModelUnavailable(message)
            unavailable.response = error.response
            raise unavailable from None
        try:
            return self._completion(raw.http_response.json())
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ModelError(f"{where} did not answer with a chat completion: {quoted(raw.text)}") from None

    def _connect(self, openai: Any) -> Any:
        home = os.environ.get("OPENAI_BASE_URL") or OPENAI_URL
        url = str(self._base_url or home)
        if url.rstrip("/") == home.rstrip("/"):
            self._key = self._key or _as_key(os.environ.get("OPENAI_API_KEY"))
            if not self._key and home == OPENAI_URL:
                raise ModelError("There is no key for OpenAI. Set OPENAI_API_KEY, or give api_key= or base_url=.")
        else:  # The library would add these from the environment, whatever the server.
            custom = [
                line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
            ]
            names = ["OpenAI-Organization", "OpenAI-Project", *custom]
            self._headers = {name: openai.Omit() for name in names if name and name.lower() != "authorization"}
        authorization = {"Authorization": f"Bearer {self._key}" if self._key else openai.Omit()}
        self._headers |= authorization
        # Retries are left to middleware, where they are counted.
        return openai.OpenAI(
            base_url=url, api_key="unused", default_headers=authorization, max_retries=0, timeout=self._seconds
        )

    def _completion(self, answer: Any) -> Completion:
        choice, usage = answer["choices"][0], answer.get("usage") or {}
        text, refusal = (self._masked(choice["message"].get(part) or "") for part in ("content", "refusal"))
        counts = {name: int(usage[name]) for name in ("prompt_tokens", "completion_tokens") if usage.get(name)}
        return Completion(text, refusal, choice.get("finish_reason") or "", counts)

    def _masked(self, text: str) -> str:
        return str.replace(text, self._key if _is_secret(self._key) else MASK, MASK)


def _is_secret(key: str) -> bool:
    return len(key) >= SECRET_CHARACTERS_MIN and key.lower() not in PLACEHOLDER_KEYS


def _as_key(given: Any) -> str:
    key = str(unwrapped(given) or "").strip()
    if _is_secret(key):
        remember(key)
    if not (key.isascii() and key.isprintable()):
        raise WiringError("The API key holds a character that an HTTP header cannot carry.")
    return key
