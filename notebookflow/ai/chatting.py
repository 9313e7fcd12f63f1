"""The chat effect. A call is keyed by its prompt, model, settings and reply schema, and its text is what is recorded.

The address and the key are no part of a call, so a server can move and a key can be rotated at no cost.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeVar, overload

from notebookflow.ai.endpoint import Completion, Endpoint, InvalidReply, ModelUnavailable, quoted
from notebookflow.ai.replies import ReplyType, reply_type
from notebookflow.engine.effects.asking import note
from notebookflow.errors import InvalidInput, WiringError
from notebookflow.graph.durations import Duration, seconds
from notebookflow.graph.effects import effect
from notebookflow.graph.resilience import retry

T = TypeVar("T")

RESERVED_SETTINGS = ("messages", "response_format", "stream", "n", "tools", "headers", "extra_headers")


class Chat:
    """What `chat` returns."""

    def __init__(
        self, model: str, endpoint: Endpoint, system: str | None, settings: dict[str, Any], reasks: int, **options: Any
    ) -> None:
        self.model = model
        self._endpoint, self._system, self._settings, self._reasks = endpoint, system, settings, reasks
        self._types: dict[str, ReplyType] = {}  # By schema: a class cannot be an argument of a recorded call.
        self.effect = effect(**options)(self._ask)

    @overload
    def __call__(self, prompt: str) -> str: ...
    @overload
    def __call__(self, prompt: str, returns: type[T]) -> T: ...
    @overload
    def __call__(self, prompt: str, returns: Any) -> Any: ...
    def __call__(self, prompt: str, returns: Any = str) -> Any:
        if not isinstance(prompt, str):
            raise InvalidInput(f"A prompt is text, not a {type(prompt).__name__}.")
        if returns is str:
            return self.effect(prompt, self.model, self._system, self._settings, None)
        wanted = reply_type(returns)
        self._types[wanted.schema] = wanted
        return wanted.parse(self.effect(prompt, self.model, self._system, self._settings, wanted.schema))

    def __repr__(self) -> str:
        return f"<chat {self.model!r}>"

    def _ask(self, prompt: str, model: str, system: str | None, settings: dict[str, Any], schema: str | None) -> str:
        # Replies are checked inside the effect: an invalid one, recorded as a result, would fail every resume.
        wanted = self._types[schema] if schema else None
        # Some servers ignore `response_format`, and others enforce it without showing it to the model.
        rules = [each for each in (system, schema and f"Reply only with JSON that fits this schema: {schema}") if each]
        messages = [_message("system", "\n\n".join(rules))] if rules else []
        messages.append(_message("user", prompt))
        body = settings | {"model": model} | ({"response_format": wanted.response_format} if wanted else {})
        usage: Counter[str] = Counter()
        rejected: list[str] = []
        while True:
            reply = self._endpoint.complete(body | {"messages": messages})
            usage.update(reply.usage)
            note(**usage, requests=len(rejected) + 1, rejected=list(rejected))
            _check_whole(model, reply)
            if wanted is None or not (problems := wanted.problems(reply.text)):
                return reply.text
            if len(rejected) == self._reasks:
                raise InvalidReply(
                    f"{model!r} gave no valid {wanted.name} in {len(rejected) + 1} requests: {problems}. "
                    f"Its last reply was {quoted(reply.text)}."
                )
            rejected.append(reply.text)
            again = f"That reply is not valid: {problems}. Reply again, with only the corrected JSON."
            messages += [_message("assistant", reply.text), _message("user", again)]


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _check_whole(model: str, reply: Completion) -> None:
    if reply.refusal or reply.finish_reason == "content_filter":
        raise InvalidReply(f"{model!r} refused to answer: {quoted(reply.refusal or 'content filter')}.")
    if reply.finish_reason == "length":
        raise InvalidReply(
            f"The reply of {model!r} was cut short at its token limit. Raise max_tokens=, or ask for less. "
            f"It began {quoted(reply.text)}."
        )
    if not reply.text.strip():
        raise InvalidReply(f"{model!r} gave an empty reply.")


def chat(
    model: str,
    base_url: str | None = None,
    *,
    api_key: Any = None,
    system: str | None = None,
    reasks: int = 2,
    name: str = "chat",
    version: int = 1,
    concurrency: int = 4,
    timeout: Duration | None = "10min",
    max_calls: int | None = None,
    middleware: Sequence[Any] | None = None,
    **settings: Any,
) -> Chat:
    """An effect that asks a model on any OpenAI-compatible server: `ask(prompt)`, or `ask(prompt, returns=Label)`.

    Other keywords, such as `temperature` and `max_tokens`, go into each request. An invalid typed reply is sent back
    with its faults, up to `reasks` times. Without `middleware`, a busy or unreachable server is tried three times.

    >>> chat("llama3.2", base_url="http://127.0.0.1:11434/v1", temperature=0)
    <chat 'llama3.2'>
    """
    if not isinstance(model, str) or not model:
        raise WiringError(f"nf.ai.chat takes the name of a model, not {model!r}.")
    if not isinstance(reasks, int) or reasks < 0:
        raise WiringError(f"reasks is a whole number from 0, not {reasks!r}.")
    if reserved := [each for each in settings if each in RESERVED_SETTINGS]:
        raise WiringError(f"nf.ai.chat does not take {reserved[0]}=: it sends one prompt and reads one whole reply.")
    try:
        given = {setting: settings[setting] for setting in sorted(settings) if settings[setting] is not None}
        given = json.loads(json.dumps(given, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise WiringError(f"The settings of nf.ai.chat are sent as JSON: {error}.") from None
    return Chat(
        model,
        Endpoint(base_url, api_key, None if timeout is None else seconds("timeout", timeout)),
        system,
        given,
        reasks,
        name=name,
        version=version,
        concurrency=concurrency,
        max_calls=max_calls,
        middleware=[retry(attempts=3, on=ModelUnavailable, backoff="1s")] if middleware is None else middleware,
    )
