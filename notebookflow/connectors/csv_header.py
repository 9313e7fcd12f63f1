"""Where a CSV file's rows start, and which field a column is. The model's names find the header and the delimiter."""

from __future__ import annotations

import dataclasses
import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median_high
from typing import Any, NamedTuple

from pydantic import AliasChoices

from notebookflow.archive.reading.fields import required
from notebookflow.connectors.csv_records import LINE_END, QUOTED, Dialect
from notebookflow.connectors.spans import count_lines
from notebookflow.errors import InvalidInput
from notebookflow.events.schema import Schema, alternatives, describe, field_annotations

DELIMITERS = ",;\t|"
TITLE_ROWS_MAX = 100
HEAD_BYTES = 1 << 20  # The header is looked for in this much of the file.

_SEP_LINE = re.compile(rf'"?sep=([ -~\t])"?[,;\t]*(?:{LINE_END})', re.IGNORECASE)
_DATUM = re.compile(r"[\d\s.,/:+-]+")
_EXPORTED = re.compile(rf"{QUOTED}(?:,{QUOTED})*\n")
_ALL_QUOTED = re.compile(rf"{QUOTED}(?:[^\r\n\"] *{QUOTED})*+(?:{LINE_END}|\Z)")


class Target(NamedTuple):
    """A field of the model."""

    key: str  # The name that validation takes it by.
    names: list[str]
    schema: Schema
    has_default: bool
    takes_text: bool


class Header(NamedTuple):
    dialect: Dialect
    titles: list[str]
    targets: dict[int, Target]  # By the column's position.
    end: int  # Where in the text the rows start.
    like_export: bool  # Written as `to_csv` and `export` write one.
    quotes_all: bool  # Every cell has quotes, so `""` is just an empty cell.


def targets_of(cls: Any) -> list[Target]:
    infos, annotations = getattr(cls, "__pydantic_fields__", {}), field_annotations(cls)
    by_alias = _config(cls).get("validate_by_alias", True)
    targets = []
    for name, schema in describe(cls)[0]["fields"].items():
        if info := infos.get(name):
            alias = info.validation_alias or info.alias
            choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
            aliases, has_default = [each for each in choices if isinstance(each, str)], not info.is_required()
        else:
            field = cls.__dataclass_fields__[name]
            aliases, has_default = [], not (field.default is field.default_factory is dataclasses.MISSING)
        key = aliases[0] if aliases and by_alias else name
        takes_text = any(option in (str, Any, object) for option in alternatives(annotations[name]))
        targets.append(Target(key, [*aliases, name], schema, has_default, takes_text))
    return targets


def guess_titles(text: str, delimiter: str | None, known: Sequence[str]) -> list[str]:
    """`known`, and the other titles of a file that has no model yet. Its header is the first row of full width."""
    declared = _SEP_LINE.match(text)
    delimiters = delimiter or (declared[1] if declared else DELIMITERS)
    tables = [list(_rows(text, declared.end() if declared else 0, mark)) for mark in delimiters]
    if not (rows := max(tables, key=lambda rows: _regularity([row.cells for row in rows]))):
        return list(known)
    header = _likeliest_header(rows).cells
    folded = set(map(_folded, known))
    return [*known, *(title for title in map(str.strip, header) if title and _folded(title) not in folded)]


def _likeliest_header(rows: list[_Row]) -> _Row:
    """In doubt it is the earlier row: rows too wide for that are reported, but one taken for a header would be lost."""
    widths = [max(at for at, cell in enumerate(row.cells) if cell.strip()) + 1 for row in rows]
    full = next(at for at, width in enumerate(widths) if width >= median_high(widths))
    has_data = [any(_DATUM.fullmatch(cell) for cell in row.cells if cell.strip()) for row in rows]
    if not full or all(map(_DATUM.fullmatch, rows[full].cells)):
        return rows[0]
    stands_apart = rows[full].start > rows[full - 1].end or any(has_data[full + 1 :])
    return rows[full if widths[full - 1] == 1 or (stands_apart and not has_data[full]) else full - 1]


def _regularity(rows: list[list[str]]) -> tuple[int, int]:
    """How many rows a delimiter splits to the same width, and that width. The first such row must not be data."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    width = max(widths, key=widths.__getitem__, default=0)
    first = next((row for row in rows if len(row) == width), None)
    is_data = first is not None and first is not rows[0] and all(map(_DATUM.fullmatch, first))
    return (-1, 0) if is_data else (widths[width], width)


def _config(cls: Any) -> Any:
    return getattr(cls, "model_config", getattr(cls, "__pydantic_config__", {}))


def find_header(
    file: str, text: str, cls: Any, delimiter: str | None, header: bool, names: Sequence[str] | None
) -> Header | None:
    """The layout of the file that starts with `text`, or None if the file is blank."""
    declared = _SEP_LINE.match(text)
    start = declared.end() if declared else 0
    delimiters = delimiter or (declared[1] if declared else DELIMITERS)
    targets = targets_of(cls)
    rows = [row for mark in delimiters for row in _rows(text, start, mark)]
    if not rows:
        if text[start:].strip(f'{delimiters}" \t\r\n'):
            raise InvalidInput(f"{file}: its first TITLE_ROWS_MAX ({TITLE_ROWS_MAX}) rows are blank. Remove them.")
        return None
    if names is not None or not header:
        titles = list(names or (target.key for target in targets))
        row = _first_row(file, rows, len(titles))
        is_header = header or list(map(_folded, row.cells)) == list(map(_folded, titles))
        dialect, end = Dialect(row.dialect.delimiter), row.end if is_header else row.start
        like_export = False
    else:
        known = {_folded(name) for target in targets for name in target.names}
        row = max(rows, key=lambda row: (len(known.intersection(map(_folded, row.cells))), -row.start))
        if known.isdisjoint(map(_folded, row.cells)):  # It is about to be refused, and a title is no header to show.
            row = max(rows, key=lambda row: (sum(map(bool, row.cells)), -row.start))
        titles, dialect, end = [cell.strip() for cell in row.cells], row.dialect, row.end
        like_export = row.start == 0 and bool(_EXPORTED.fullmatch(text, 0, end))
    place = f"{file}, line {count_lines(text[: row.start]) + 1}"
    found = _matched(place, titles, targets)
    missing = [target.key for target in targets if not target.has_default and target not in found.values()]
    if missing or (targets and not found):
        advice = "Name the columns with names=[...]"
        if "\0" in text[: row.end]:
            advice = 'If the file is not UTF-8, pass its encoding=, such as "utf-16"'
        elif not found:
            advice = "Pass header=False or names=[...] if the file has no header, or delimiter= if it has another one"
        wanted = ", ".join(map(repr, missing or [target.key for target in targets]))
        shown = ", ".join(map(reprlib.repr, titles[:TITLE_ROWS_MAX]))
        raise InvalidInput(f"{place}: {cls.__name__} finds no column for {wanted} among {shown}. {advice}.")
    if _config(cls).get("extra") in ("allow", "forbid"):
        for column, title in enumerate(titles):
            if title and column not in found:
                if titles.count(title) > 1:
                    raise _twice(place, title, title, title)
                found[column] = Target(title, [title], {"type": "optional", "of": {"type": "str"}}, True, True)
    quotes_all = bool(_ALL_QUOTED.match(text, row.start) and _ALL_QUOTED.match(text, end))
    if like_export:  # An export quotes all but numbers and booleans.
        quotes_all &= any(required(each.schema)["type"] in ("int", "float", "bool") for each in found.values())
    return Header(dialect, titles, found, end, like_export and not quotes_all, quotes_all)


class _Row(NamedTuple):
    dialect: Dialect
    cells: list[str]
    start: int
    end: int


def _rows(text: str, start: int, delimiter: str) -> Iterator[_Row]:
    """The first rows that are not blank, were this the delimiter."""
    plain, padded = Dialect(delimiter), Dialect(delimiter, padded=delimiter != " ")
    text += "" if text.endswith("\n") else "\n"
    for _ in range(TITLE_ROWS_MAX):
        record = plain.first(text, start)
        later = [cell for cell in plain.split(record)[1:] if cell]
        dialect = padded if later and all(cell.startswith(" ") for cell in later) else plain
        if "".join(cells := dialect.split(record)).strip():
            yield _Row(dialect, cells, start, start + len(record))
        start += len(record)


def _first_row(file: str, rows: list[_Row], width: int) -> _Row:
    """The first row, split by the one delimiter that gives it `width` cells."""
    first = [row for row in rows if row.start == min(each.start for each in rows)]
    fitting = [row for row in first if len(row.cells) >= width and not "".join(row.cells[width:]).strip()]
    if len(first) == 1 or (fitting and width == 1) or len(fitting) == 1:
        return (fitting or first)[0]
    how = "more than one delimiter" if fitting else "no usual delimiter"
    shown = reprlib.repr(first[0].dialect.delimiter.join(first[0].cells))
    raise InvalidInput(
        f"{file}: {how} splits the first row {shown} into {width} cells. Pass delimiter=, and names= for all columns."
    )


def _folded(name: str) -> str:
    return re.sub(r"[\s_.\-'()\ufeff\u200b]", "", unicodedata.normalize("NFKC", name).casefold())


def _matched(place: str, titles: list[str], targets: list[Target]) -> dict[int, Target]:
    """Exact names first, and then those that differ only in case and spacing."""
    found: dict[int, Target] = {}
    for spell in (str, _folded):
        for target in targets:
            names = set(map(spell, target.names))
            columns = [at for at, title in enumerate(titles) if at not in found and spell(title) in names]
            if columns and target not in found.values():
                if len(columns) > 1:
                    raise _twice(place, titles[columns[0]], titles[columns[1]], target.key)
                found[columns[0]] = target
    return found


def _twice(place: str, one: str, other: str, field: str) -> InvalidInput:
    return InvalidInput(
        f"{place}: columns {one!r} and {other!r} both stand for {field!r}. Rename them with names=[...], header=True."
    )
