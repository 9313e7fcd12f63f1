"""Map-reduce over text, from ordinary stages. No call is given more text than the budget, and none is dropped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from notebookflow.ai.endpoint import ModelError
from notebookflow.ai.tokens import SEPARATOR, Budget, Count, Filling, Oversized, estimate_tokens
from notebookflow.errors import WiringError
from notebookflow.events.records import record_class
from notebookflow.graph.declare import stateful, transform
from notebookflow.graph.derived import fields_of, output_model
from notebookflow.graph.keys import Key
from notebookflow.graph.options import no_such_field
from notebookflow.graph.paths import Path
from notebookflow.graph.triggers import always

Prompt = str | Callable[[Any], str]

LEVELS_MAX = 16
OWN_FIELDS = ("chunk", "text", "texts", "reply", "levels")


@dataclass
class Placing:
    filling: Filling = field(default_factory=Filling)
    placed: list[tuple[int, str]] = field(default_factory=list)


def map_reduce(
    name: str,
    event: type,
    model: Callable[..., Any],
    *,
    text: str | Callable[[Any], str],
    map: Prompt,
    reduce: Prompt,
    budget: int = 2000,
    key: str | Sequence[str] = (),
    returns: Any = str,
    count: Count = estimate_tokens,
    oversized: Oversized = "split",
) -> Path:
    """Stages that chunk the events' `text`, ask `model` about each chunk, and combine the replies for each `key`.

    `map` and `reduce` are instructions to put before a chunk's text, or functions from a chunk to the whole prompt.
    At the end of input, the stage called `name` emits the key's fields, the `reply`, and the `levels` of reduction.

    >>> from dataclasses import make_dataclass
    >>> from notebookflow.ai import chat
    >>> Note = make_dataclass("Note", [("body", str)])
    >>> path = map_reduce("digest", Note, chat("llama3.2"), text="body", map="Summarize:", reduce="Combine:")
    >>> [stage.name for stage in path.stages]
    ['digest_pieces', 'digest_chunks', 'digest_map', 'digest_partials', 'digest']
    """
    fields = fields_of(name, event)
    keys = [key] if isinstance(key, str) else key
    if callable(keys):
        raise WiringError(f"{name!r}: key= takes a field name or a list of them, not a function.")
    for part in (*keys, *([text] if isinstance(text, str) else [])):
        if part not in fields:
            raise no_such_field(name, "needs the field", part, event, fields)
    if taken := [part for part in keys if part in OWN_FIELDS]:
        raise WiringError(f"{name!r} cannot be keyed by {taken[0]!r}: it makes a field of that name itself.")
    if not callable(model):
        raise WiringError(f"{name!r} takes a model made by nf.ai.chat, not {model!r}.")
    text_of = attrgetter(text) if isinstance(text, str) else text
    for_items, for_replies = Budget(budget, count, oversized), Budget(budget, count, "split")
    key_of: Callable[[Any], Any] = Key(keys).of if keys else _no_key

    def row_class(stage: str, **own: Any) -> type:
        return output_model(stage, {part: fields[part][0] for part in keys} | own, event)

    def row(cls: type, group: Sequence[Any], **own: Any) -> Any:
        # Built without validation: these values have passed their own models' already.
        values = dict(zip(keys, group, strict=True)) | own
        return record_class(cls).build({part: [value] for part, value in values.items()}, 1)[0]

    piece_row, chunk_row, map_row = (
        row_class(f"{name}_{part}", chunk=int, text=str) for part in ("piece", "chunk", "map")
    )
    partials_row, result_row = (
        row_class(f"{name}_partials", texts=list[str]),
        row_class(name, reply=returns, levels=int),
    )

    def place(state: Placing, item: Any) -> None:
        found = text_of(item)
        state.placed = [] if found is None else for_items.place(found, state.filling)

    def pieces(group: Any, state: Placing) -> list[Any]:
        return [row(piece_row, group, chunk=number, text=piece) for number, piece in state.placed]

    def gather(texts: list[str], part: Any) -> None:
        texts.append(part.text)

    def chunk_of(group: Any, texts: list[str]) -> Any:
        return row(chunk_row, group[:-1], chunk=group[-1], text=SEPARATOR.join(texts))

    def ask(chunk: Any) -> Any:
        return row(map_row, key_of(chunk), chunk=chunk.chunk, text=model(_prompt(map, chunk)))

    def partials(group: Any, texts: list[str]) -> Any:
        return row(partials_row, group, texts=texts)

    def combine(gathered: Any) -> Any:
        def prompt(number: int, text: str) -> str:
            return _prompt(reduce, row(chunk_row, key_of(gathered), chunk=number, text=text))

        last, levels = _shrunk(gathered.texts, for_replies, lambda number, text: model(prompt(number, text)))
        reply = model(prompt(0, last)) if returns is str else model(prompt(0, last), returns=returns)
        return row(result_row, key_of(gathered), reply=reply, levels=levels + 1)

    grouping: Any = keys or _no_key
    many_pieces: Any = list[piece_row]  # type: ignore[valid-type]
    placing = stateful(
        name=f"{name}_pieces", initial=Placing(), key=grouping, output=pieces, emit=always, emits=many_pieces
    )
    chunking = stateful(name=f"{name}_chunks", initial=[], key=[*keys, "chunk"], output=chunk_of, emits=chunk_row)
    gathering = stateful(name=f"{name}_partials", initial=[], key=grouping, output=partials, emits=partials_row)
    return (
        replace(placing(place), declared_takes=event)
        >> replace(chunking(gather), declared_takes=piece_row)
        >> replace(transform(ask, name=f"{name}_map", emits=map_row), declared_takes=chunk_row)
        >> replace(gathering(gather), declared_takes=map_row)
        >> replace(transform(combine, name=name, emits=result_row), declared_takes=partials_row)
    )


def _no_key(event: Any) -> tuple[()]:
    return ()


def _prompt(prompt: Prompt, chunk: Any) -> str:
    return f"{prompt}{SEPARATOR}{chunk.text}" if isinstance(prompt, str) else prompt(chunk)


def _shrunk(texts: list[str], budget: Budget, ask: Callable[[int, str], str]) -> tuple[str, int]:
    """The texts reduced until they fit one chunk, and the number of levels that took."""
    chunks, levels = budget.pack(texts), 0
    while len(chunks) > 1:
        before = sum(budget.count(each) for each in chunks)
        chunks, levels = budget.pack([ask(*each) for each in enumerate(chunks)]), levels + 1
        after = sum(budget.count(each) for each in chunks)
        if len(chunks) > 1 and (after >= before or levels == LEVELS_MAX):
            raise ModelError(
                f"The replies do not shrink to the budget of {budget.tokens} tokens: level {levels} turned {before} "
                f"into {after}. Ask for shorter replies in reduce=, or raise budget=."
            )
    return "".join(chunks), levels
