"""A block's cells made ready for the model: each column by its field's type, and by what the whole file says of it."""

from __future__ import annotations

import base64
import reprlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from notebookflow.archive.reading.fields import required
from notebookflow.connectors import csv_spellings as spellings
from notebookflow.connectors.csv_header import Header, Target
from notebookflow.connectors.csv_records import Block, blank_rows
from notebookflow.connectors.csv_spellings import Spelled
from notebookflow.connectors.files import Malformed, Parsed
from notebookflow.events.columnar import table_rows
from notebookflow.events.schema import COLLECTIONS
from notebookflow.events.validation import Validator

_NUMBERS, _DATES = ("int", "float", "Decimal"), ("date", "datetime")
_AS_JSON = ("record", "union", "dict", "any", *COLLECTIONS)
_EVIDENCE = {
    **dict.fromkeys(_NUMBERS, spellings.shows_decimal_comma),
    **dict.fromkeys(_DATES, spellings.shows_day_first),
}


def _kind(target: Target) -> str:
    schema = required(target.schema)
    return str(schema["class"] if schema["type"] == "text" else schema["type"])


def _is_optional(target: Target) -> bool:
    return target.schema["type"] in ("optional", "any")


def _members(target: Target) -> list[Any]:
    """The values of a literal or an enum."""
    return list(target.schema.get("members") or target.schema.get("of", {}).get("members", ()))


def trimmed(cells: pa.Array) -> pa.Array:
    return _empty_as_null(pc.utf8_trim_whitespace(cells))


def _empty_as_null(cells: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(cells, ""), None, cells)


class Conventions:
    """Each column's decimal mark or order of day and month.

    The column's first cell that has only one reading settles it; failing that, the other columns do if they agree.
    `blocks` is a second reading from the top of the file, taken only as far as needed, so that neither the size of a
    batch nor the point of a resume has a say.
    """

    def __init__(self, header: Header, blocks: Iterator[Block]) -> None:
        kinds = {column: _kind(target) for column, target in header.targets.items()}
        self._tests = {column: _EVIDENCE[kind] for column, kind in kinds.items() if kind in _EVIDENCE}
        self._blocks = blocks
        self._found: dict[int, bool] = {}

    def of(self, column: int) -> bool | None:
        while column not in self._found and (block := next(self._blocks, None)):
            for each, test in self._tests.items():
                if each not in self._found and (shown := test(trimmed(_column(block.cells, each)))) is not None:
                    self._found[each] = shown
        others = {shown for each, shown in self._found.items() if self._tests[each] is self._tests[column]}
        return self._found.get(column, others.pop() if len(others) == 1 else None)


def _column(cells: pa.Table, column: int) -> pa.Array:
    return cells.column(column).combine_chunks()


class Cells:
    def __init__(
        self, header: Header, conventions: Conventions, validator: Validator, decimal: str | None, dayfirst: bool | None
    ) -> None:
        self._header, self._conventions, self._validator = header, conventions, validator
        self._comma, self._dayfirst = None if decimal is None else decimal == ",", dayfirst
        self._defaulted = [each.key for each in header.targets.values() if each.has_default and not _is_optional(each)]

    def parsed(self, block: Block) -> Parsed:
        header, (cells, lines, bad, last_line) = self._header, block
        # An exported event whose every field is None is a row with nothing in it.
        keeps_blank = header.like_export and all(map(_is_optional, header.targets.values()))
        blank = blank_rows(cells, len(cells)) & (not keeps_blank)
        if header.like_export and blank.any():
            blank &= np.all([column.is_null().to_numpy() for column in cells.columns], axis=0)
        if blank.any():
            cells, lines = cells.filter(~blank), lines[~blank]
        columns, faults = {}, dict[int, Malformed]()
        for column, target in header.targets.items():
            raw = _column(cells, column)
            columns[target.key], refused = self._spelled(column, target, raw)
            for mask, why in refused:
                for row in pc.indices_nonzero(mask).to_pylist():
                    shown = dict(zip(header.titles, (each[row].as_py() for each in cells.columns), strict=True))
                    message = f"{reprlib.repr(raw[row].as_py())} {why}"
                    faults.setdefault(row, Malformed(int(lines[row]), header.titles[column], message, shown))
        table = pa.table(columns)
        if faults:
            good = np.isin(np.arange(len(table)), list(faults), invert=True)
            table, lines = table.filter(good), lines[good]
        in_order = sorted([*bad, *faults.values()], key=lambda each: each.line)
        return Parsed(self._items(table), lines, in_order, last_line, null_is_unset=self._defaulted)

    def _spelled(self, column: int, target: Target, cells: pa.Array) -> Spelled:
        kind, settle = _kind(target), partial(self._conventions.of, column)
        if self._header.like_export and spellings.has(pc.starts_with(cells, "'")):
            cells = pc.replace_substring_regex(cells, r"^'('*[=+\-@\t\r])", r"\1")
        if kind in ("str", "bytes") or target.takes_text:
            if members := _members(target):
                cells = pc.if_else(pc.is_in(cells, pa.array(members)), cells, trimmed(cells))
            if self._header.quotes_all:
                cells = _empty_as_null(cells)
            may_be_absent = _is_optional(target) or target.has_default
            return Spelled(cells if may_be_absent else cells.fill_null(""), [])
        cells = trimmed(cells)
        if kind in _NUMBERS:
            between_commas = self._header.dialect.delimiter == ","
            return spellings.numbers(cells, kind == "int", between_commas, self._comma, settle)
        if kind in _DATES:
            return spellings.dates(cells, self._dayfirst, settle)
        return Spelled(spellings.booleans(cells) if kind == "bool" else cells, [])

    def _items(self, table: pa.Table) -> Any:
        """The table, unless it has a column that only Python can read."""
        targets = self._header.targets.values()
        readers = {target.key: read for target in targets if (read := self._reader(target))}
        if not readers:
            return table
        rows = table_rows(table, self._defaulted)
        for row in rows:
            for key, read in readers.items():
                if row.get(key) is not None:
                    with suppress(ValueError, KeyError, RecursionError):  # Validation then says what it wanted.
                        row[key] = read(row[key])
        return rows

    def _reader(self, target: Target) -> Callable[[str], Any] | None:
        kind, parse = _kind(target), self._validator.parse_json
        if kind == "any" and target.takes_text:
            return (
                (lambda text: parse(text) if text.startswith(("{", "[")) else text)
                if self._header.like_export
                else None
            )
        if kind in _AS_JSON or (kind in ("int", "bool") and _members(target)):
            return parse
        return base64.urlsafe_b64decode if kind == "bytes" and self._header.like_export else None
