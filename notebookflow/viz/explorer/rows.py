"""A stage's rows as text, and the search for those that match a filter. Only the blocks asked for are read."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from notebookflow.archive.reading.fields import Field
from notebookflow.archive.reading.reader import Selection, StageReader, unknown
from notebookflow.archive.reading.tables import stage_fields
from notebookflow.errors import InvalidInput

SCAN_ROWS_MAX = 1_000_000  # A search pauses after this many rows, or
SCAN_MATCHES_MAX = 1_000  # this many matches, and the view offers to go on.
SCAN_STRIDE_ROWS = 16_384

_COMPARISON = re.compile(r"([^\W\d][\w.]*)\s*(==|!=|<=|>=|=|<|>)\s*(.+)", re.DOTALL)
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Page(NamedTuple):
    seqs: list[int]
    columns: dict[str, list[Any]]


def read_page(reader: StageReader, rows: Selection) -> Page:
    seqs, fields = stage_fields(reader, False, None, rows)
    return Page(seqs.tolist(), {name: field.values() for name, field in fields.items()})


class Search:
    """`column > value` compares one column. Any other text, or text in quotes, is looked for in every column."""

    def __init__(self, reader: StageReader, text: str) -> None:
        self.matches: list[int] = []
        self.scanned = 0
        self._text = _unquoted(text.strip())
        self._comparison = found.groups() if (found := _COMPARISON.fullmatch(text.strip())) else None
        if self._comparison and not reader.has_extra:
            known = read_page(reader, range(0)).columns
            if self._comparison[0] not in known:
                raise unknown(f"Stage {reader.name!r}", "column", self._comparison[0], known)

    def scan(self, reader: StageReader, on_progress: Callable[[], None]) -> None:
        """Go on from where it last paused. `on_progress` may raise to give up."""
        stop, enough = min(reader.visible, self.scanned + SCAN_ROWS_MAX), len(self.matches) + SCAN_MATCHES_MAX
        while self.scanned < stop and len(self.matches) < enough:
            rows = range(self.scanned, min(stop, self.scanned + SCAN_STRIDE_ROWS))
            seqs, fields = stage_fields(reader, False, None, rows)
            self.matches += seqs[self._mask(fields, len(seqs))][: enough - len(self.matches)].tolist()
            self.scanned = self.matches[-1] + 1 if len(self.matches) == enough else rows.stop
            on_progress()

    def _mask(self, fields: dict[str, Field], count: int) -> Any:
        mask = np.zeros(count, bool)
        if self._comparison is None:
            for field in fields.values():
                mask |= _contains(field, self._text)
        elif (name := self._comparison[0]) in fields:
            mask |= _compares(name, fields[name], self._comparison[1], _unquoted(self._comparison[2]))
        return mask


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _contains(field: Field, text: str) -> Any:
    if field.array is not None and field.schema["type"] in ("str", "int", "bool"):
        found = pc.match_substring(field.array.cast(pa.large_string()), text, ignore_case=True)
        return found.fill_null(False).to_numpy(zero_copy_only=False)
    wanted = text.casefold()
    return np.array([value is not None and wanted in str(value).casefold() for value in field.values()], bool)


def _compares(name: str, field: Field, sign: str, text: str) -> Any:
    """Numbers compare as numbers, and all else as the text that the table shows, in which dates sort by time."""
    holds = _OPERATORS[sign]
    try:
        number = Decimal(text) if not Decimal(text).is_nan() else None
    except InvalidOperation:
        number = None
    if number is None and field.schema["type"] in ("int", "float") and text not in ("None", "nan"):
        raise InvalidInput(f"The column {name!r} holds numbers, and {text!r} is not one.")

    def test(value: Any) -> Any:
        if number is not None and type(value) in (int, float, Decimal):
            return holds(value, float(number) if type(value) is float else number) if value == value else sign == "!="
        if value is None or type(value) in (int, float, Decimal):  # Neither before nor after any text.
            return sign in ("=", "==", "!=") and holds(str(value), text)
        return holds(str(value).lower(), text.lower()) if type(value) is bool else holds(str(value), text)

    return np.array([test(value) for value in field.values()], bool)
