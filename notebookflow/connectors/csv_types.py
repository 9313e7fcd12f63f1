"""The types of a CSV file's columns, for `nf.model`. A column is text unless every one of its cells says otherwise."""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from notebookflow.connectors import csv_spellings as spellings
from notebookflow.connectors.csv_cells import trimmed

_CODE = r"^(?:\+\d[\d -]*|-?0\d.*|\d+(?: \d+)+|\d+-)$"  # As a number, 007 or +4930123 would lose something.
_WHOLE = r"^-?(?:\d+|\d{1,3}(?:(?:,\d{3}){2,}|(?:\.\d{3}){2,}))$"
_TOO_PRECISE = r"^[^eE]*[1-9](?:[.,]?\d){17}"
_NOT_FINITE = r"^(?i:nan|-?inf(?:inity)?)$"


def _all(mask: pa.Array) -> bool:
    return not spellings.has(pc.invert(mask))


def _are_numbers(cells: pa.Array) -> bool:
    _, with_comma, with_point = spellings.readings(cells)
    return _all(pc.or_(with_comma, with_point)) and not spellings.has(spellings.matches(cells, _CODE))


def _are_floats(cells: pa.Array) -> bool:
    finite = cells.filter(pc.invert(spellings.matches(cells, _NOT_FINITE)))
    return _are_numbers(finite) and not spellings.has(spellings.matches(finite, _TOO_PRECISE))


def _parse_as(kind: type[dt.date], cells: pa.Array) -> bool:
    for day_first in (True, False):
        # The first cell alone rules out most text.
        parts = (spellings.dates(part, day_first, lambda: None).values for part in (cells[:1], cells))
        try:
            if all(text[4:5] == "-" and kind.fromisoformat(text) for part in parts for text in part.to_pylist()):
                return not spellings.has(spellings.matches(cells, r"^\d+$"))
        except ValueError:
            continue
    return False


_TESTS: dict[type, Callable[[pa.Array], bool]] = {  # The first that every cell passes is the column's type.
    bool: lambda cells: _all(spellings.matches(cells, "^(?i:true|false)$")),
    int: lambda cells: _all(spellings.matches(cells, _WHOLE)) and _are_numbers(cells),
    float: _are_floats,
    Decimal: _are_numbers,
    dt.date: lambda cells: _parse_as(dt.date, cells),
    dt.datetime: lambda cells: _parse_as(dt.datetime, cells),
}


def column_types(blocks: Iterable[dict[str, pa.Array]]) -> dict[str, Any]:
    """An annotation for each title. A column with an empty cell, or that some file lacks, is optional."""
    possible: dict[str, list[type]] = {}
    filled: dict[str, int] = {}
    rows = 0
    for block in blocks:
        rows += max(map(len, block.values()), default=0)
        for title, raw in block.items():
            cells = trimmed(raw).drop_null()
            filled[title] = filled.get(title, 0) + len(cells)
            if len(cells) and possible.setdefault(title, list(_TESTS)):
                cells = cells.unique()
                possible[title] = [kind for kind in possible[title] if _TESTS[kind](cells)]
    kinds = {title: next(iter(possible.get(title, ())), str) for title in filled}
    return {title: kind if filled[title] == rows else kind | None for title, kind in kinds.items()}
