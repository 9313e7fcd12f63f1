"""Text to a token budget. Chunks keep the order of their texts, and splitting a text loses no character."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from notebookflow.errors import InvalidInput
from notebookflow.graph.options import check_choice, positive

Count = Callable[[str], int]
Oversized = Literal["split", "refuse"]

SEPARATOR = "\n\n"


def estimate_tokens(text: str) -> int:
    """A rough count that needs no tokenizer: a token for four ASCII characters, or for two bytes of any others.

    >>> estimate_tokens("The quick brown fox."), estimate_tokens("東京")
    (5, 3)
    """
    weight = 2 * len(text.encode(errors="surrogatepass")) - len(text.encode("ascii", "ignore"))
    return (weight + 3) // 4


@dataclass
class Filling:
    """The chunk that is being filled. Chunks are numbered from 0."""

    number: int = -1
    tokens: int = 0


class Budget:
    def __init__(self, tokens: int, count: Count, oversized: Oversized) -> None:
        check_choice("oversized", oversized, "split", "refuse")
        self.tokens, self.count, self.oversized = positive("budget", tokens), count, oversized
        self._gap = count(SEPARATOR)

    def place(self, text: str, filling: Filling) -> list[tuple[int, str]]:
        """The pieces of the next text, each with the number of its chunk."""
        if not isinstance(text, str):
            raise InvalidInput(f"Only text can be chunked, not a {type(text).__name__}.")
        placed: list[tuple[int, str]] = []
        for piece in self._pieces(text):
            tokens = self.count(piece)
            if placed or filling.number < 0 or filling.tokens + self._gap + tokens > self.tokens:
                filling.number, filling.tokens = filling.number + 1, tokens
            else:
                filling.tokens += self._gap + tokens
            placed.append((filling.number, piece))
        return placed

    def pack(self, texts: Iterable[str]) -> list[str]:
        filling = Filling()
        chunks: dict[int, list[str]] = {}
        for text in texts:
            for number, piece in self.place(text, filling):
                chunks.setdefault(number, []).append(piece)
        return [SEPARATOR.join(pieces) for pieces in chunks.values()]

    def _pieces(self, text: str) -> Iterator[str]:
        if self.oversized == "refuse" and (tokens := self.count(text)) > self.tokens:
            raise InvalidInput(
                f"The text that starts {text[:40]!r} has about {tokens} tokens, and the budget is {self.tokens}. "
                "Raise the budget, or give oversized='split'."
            )
        start = 0
        while start < len(text):
            end = self._cut(text, start)
            yield text[start:end]
            start = end

    def _cut(self, text: str, start: int) -> int:
        """Where the piece from `start` ends: after a line, a sentence or a word, if one ends in its second half."""
        reach = 4 * self.tokens  # Doubled until it is too far, so that a long text is not counted again for each piece.
        while self.count(text[start : start + reach]) <= self.tokens:
            if start + reach >= len(text):
                return len(text)
            reach *= 2
        fits = bisect_right(range(1, reach), self.tokens, key=lambda size: self.count(text[start : start + size]))
        if not fits:
            raise InvalidInput(f"A budget of {self.tokens} is too small even for the character {text[start]!r}.")
        for mark in ("\n", ". ", " "):
            if (found := text.rfind(mark, start + fits // 2, start + fits)) >= 0:
                return found + len(mark)
        return start + fits


def chunk(
    texts: str | Iterable[str], budget: int, *, count: Count = estimate_tokens, oversized: Oversized = "split"
) -> list[str]:
    r"""Join texts, in order and with blank lines between them, into chunks of at most `budget` tokens.

    A text that is over the budget by itself is split, or with `oversized="refuse"` is an `InvalidInput`.

    >>> chunk(["one", "two", "three is a longer text"], budget=4)
    ['one\n\ntwo', 'three is a ', 'longer text']
    """
    return Budget(budget, count, oversized).pack([texts] if isinstance(texts, str) else texts)
