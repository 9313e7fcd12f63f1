"""`model`: an event class from a DataFrame, a file or another class. Every row has a say, not just the first few."""

from __future__ import annotations

import datetime as dt
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import make_dataclass
from functools import reduce
from itertools import chain
from operator import or_
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_origin

import numpy as np
from pydantic import BaseModel

from notebookflow.connectors.csv_feed import CsvFeed, read_csv
from notebookflow.connectors.csv_types import column_types
from notebookflow.connectors.files import READ_ERRORS, FileFeed, open_bytes
from notebookflow.connectors.jsonl import JsonLinesFeed, read_jsonl
from notebookflow.connectors.parquet import CHUNK_ROWS_MAX, ParquetFeed, open_parquet, read_parquet
from notebookflow.errors import InvalidInput, WiringError
from notebookflow.events.models import Column, columns_named, field_name, make_model
from notebookflow.events.records import is_record
from notebookflow.events.schema import describe
from notebookflow.events.tables import is_dataframe, values_of, with_named_index
from notebookflow.events.tagged import Unstorable
from notebookflow.events.validation import validator_for
from notebookflow.graph.feeds import FeedContext

if TYPE_CHECKING:
    import pandas as pd

FLOAT_EXACT_MAX = 2**53
_BY_DTYPE_KIND = {"b": bool, "i": int, "u": int, "f": float, "M": dt.datetime, "m": dt.timedelta}
_TYPE_ARGUMENTS: dict[type, int] = {dict: 2, list: 1, set: 1, frozenset: 1}
_BY_SUFFIX = {".parquet": read_parquet, ".pq": read_parquet, ".jsonl": read_jsonl, ".ndjson": read_jsonl}


def model(name: str, like: Any = BaseModel, /, **fields: Any) -> Any:
    """An event class for the rows of a DataFrame, a path or a file feed, or a subclass of an event class.

    Each keyword adds a field to a class, or sets the type of a column. Printing the class gives its source.

    >>> import pandas as pd
    >>> Sale = model("Sale", pd.DataFrame({"shop": ["007"], "cents": [250]}))
    >>> print(str(Sale).split("\\n\\n\\n")[-1])
    class Sale(BaseModel):
        shop: str
        cents: int
    >>> model("Noted", Sale, note=str | None)(shop="007", cents=1)
    Noted(shop='007', cents=1, note=None)
    """
    for field, annotation in fields.items():
        if not isinstance(annotation, type) and get_origin(annotation) is None and not callable(annotation):
            raise WiringError(f"{name}: {field}= takes a type, such as str or int | None, not {annotation!r}.")
    if is_record(like):
        if unfit := [field for field in fields if field_name(field) != field]:
            raise WiringError(f"{name} cannot have a field named {unfit[0]!r}. Try {field_name(unfit[0])!r}.")
        base, columns = like, {field: Column(annotation) for field, annotation in fields.items()}
    else:
        base, columns = BaseModel, columns_named(_retyped(name, _types_of(name, like), fields))
    try:
        describe(make_dataclass("Trial", [(field, column.annotation) for field, column in columns.items()]))
    except Unstorable as error:
        raise WiringError(f"{name}: field {'.'.join(error.path)!r} {error.cause}.") from None
    return make_model(name, columns, base, sys._getframe(1).f_globals.get("__name__", "__main__"))


def _retyped(name: str, found: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    labels = dict(zip(columns_named(found), found, strict=True)) | {label: label for label in found}
    if unknown := [field for field in given if field not in labels]:
        raise WiringError(f"{name}: there is no column {unknown[0]!r} among {', '.join(map(repr, found))}.")
    return found | {labels[field]: annotation for field, annotation in given.items()}


def _types_of(name: str, like: Any) -> dict[str, Any]:
    if isinstance(like, str | os.PathLike):
        suffixes = [suffix.lower() for suffix in Path(like).suffixes[-2:]]
        like = next((_BY_SUFFIX[suffix] for suffix in suffixes if suffix in _BY_SUFFIX), read_csv)(like)
    if is_dataframe(like):
        found = _frame_types(like)
    elif not isinstance(like, CsvFeed | JsonLinesFeed | ParquetFeed):
        wanted = "a DataFrame, a path, a file feed or an event class"
        raise WiringError(f"nf.model makes {name} from {wanted}, not a {type(like).__name__}.")
    elif cause := like.unavailable():
        raise InvalidInput(f"{name} cannot be inferred: {cause}.")
    else:
        try:
            found = column_types(like.text_columns()) if isinstance(like, CsvFeed) else _row_types(like)
        except READ_ERRORS as error:
            raise InvalidInput(f"{name} cannot be inferred from {like.path}: {error}") from error
    if not found:
        raise InvalidInput(f"{name} cannot be inferred from data that has no columns.")
    return found


def _frame_types(frame: pd.DataFrame) -> dict[str, Any]:
    import pandas as pd

    frame = with_named_index(frame, _Anything)  # It refuses a label that is used twice.
    levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
    found = {}
    for label, column in (frame.reset_index(levels) if levels else frame).items():
        dtype = column.dtype
        if isinstance(dtype, pd.CategoricalDtype):
            dtype = dtype.categories.dtype
        kind: Any = str if isinstance(dtype, pd.StringDtype) else _BY_DTYPE_KIND.get(dtype.kind)
        # An Arrow date has the kind of a timestamp.
        if kind is None or (isinstance(dtype, pd.ArrowDtype) and dtype.type is dt.date):
            kind = _Kinds().add(values_of(column.dropna())).annotation()
        is_nullable = getattr(dtype, "na_value", np.nan) is pd.NA and not isinstance(dtype, pd.ArrowDtype)
        found[str(label)] = kind | None if is_nullable or column.hasnans else kind
    return found


def _row_types(feed: FileFeed) -> dict[str, Any]:
    found: dict[str, _Kinds] = {}
    batches = 0
    for columns in _parquet_columns(feed) if isinstance(feed, ParquetFeed) else _json_columns(feed):
        batches += 1
        for label, values in columns.items():
            found.setdefault(label, _Kinds()).add(values)
    return {label: it.annotation() if it.count == batches else it.annotation() | None for label, it in found.items()}


def _parquet_columns(feed: FileFeed) -> Iterator[dict[str, list[Any]]]:
    for path in feed.files().values():
        with open_bytes(path) as stream, open_parquet(stream) as file:
            for batch in file.iter_batches(CHUNK_ROWS_MAX):
                columns = {}
                for label, column in zip(batch.column_names, batch.columns, strict=True):
                    if not label.startswith("__index_level_"):  # pandas' name for an index that has none.
                        # The schema fixes a flat column's type, so one value and any null stand for them all.
                        flat = [*column.drop_null()[:1].to_pylist(), *[None][: column.null_count]]
                        columns[label] = column.to_pylist() if column.type.num_fields else flat
                yield columns


def _json_columns(feed: FileFeed) -> Iterator[dict[str, list[Any]]]:
    for path in feed.files().values():
        with open_bytes(path) as stream:
            for parsed in feed.parse(path, stream, FeedContext(feed.label, "", validator_for(_Anything), 0)):
                labels = dict.fromkeys(chain.from_iterable(parsed.items))
                if parsed.items:
                    yield {label: [row.get(label) for row in parsed.items] for label in labels}


class _Anything(BaseModel):
    """Stands in for the class while its file is first read."""


class _Kinds:
    """The types among some values, and among those inside them."""

    def __init__(self) -> None:
        self.count = 0  # Of the calls to `add`.
        self._seen: dict[type, list[_Kinds]] = {}
        self._has_large_ints = False

    def add(self, values: Iterable[Any]) -> _Kinds:
        values = list(values)
        self.count += 1
        for kind in dict.fromkeys(map(type, values)):
            inner = self._seen.setdefault(kind, [_Kinds() for _ in range(_TYPE_ARGUMENTS.get(kind, 0))])
            alike: list[Any] = [value for value in values if type(value) is kind]
            self._has_large_ints |= kind is int and max(map(abs, alike)) > FLOAT_EXACT_MAX
            contents: list[Iterable[Any]] = [alike, (each.values() for each in alike)]
            for kinds, parts in zip(inner, contents, strict=False):
                kinds.add(chain.from_iterable(parts))
        return self

    def annotation(self) -> Any:
        seen = {kind: inner for kind, inner in self._seen.items() if kind is not type(None)}
        if float in seen and not self._has_large_ints:
            seen.pop(int, None)
        options = [kind[tuple(it.annotation() for it in inner)] if inner else kind for kind, inner in seen.items()]  # type: ignore[index]
        present = reduce(or_, sorted(options, key=repr)) if options else Any
        return present | None if type(None) in self._seen else present
