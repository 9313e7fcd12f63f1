"""What a command leaves behind: text that a terminal shows and does not obey, and an exit code."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from enum import IntEnum

import typer

from notebookflow.viz.markup import inert

SIGNAL_BASE = 128  # As in a shell, 128 + n says that signal n cut the work short.


class Code(IntEnum):
    OK = 0
    TRY_AGAIN = 1  # Python's own code for an uncaught exception, so it cannot stand for a difference.
    NEEDS_FIXING = 2  # Also the code of a usage error.
    DIFFERS = 3


def plain_app() -> typer.Typer:
    """Rich would read brackets as markup, and would put local variables, such as a token, in tracebacks."""
    return typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def say(text: object) -> None:
    print(*map(inert, str(text).split("\n")), sep="\n", flush=True)


def complain(text: object) -> None:
    print(*map(inert, str(text).split("\n")), sep="\n", file=sys.stderr, flush=True)


def say_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    lines = [["" if cell is None else inert(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
