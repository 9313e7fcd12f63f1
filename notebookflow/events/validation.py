"""The way in. Each input is validated once, here, and shares nothing with the caller afterwards."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from notebookflow.errors import InvalidInput, Problem
from notebookflow.events.codec import Events, codec_for
from notebookflow.events.records import CLASSES_CACHED_MAX, copy_value, is_record
from notebookflow.events.scalars import all_of
from notebookflow.events.schema import describe
from notebookflow.events.tagged import JsonNumber, Unstorable, as_python

PROBLEMS_SHOWN_MAX = 5


class Validator:
    """Turns dicts and instances into events of one class."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.codec = codec_for(cls)
        schema, self._classes = describe(cls)
        self._validate = TypeAdapter(cls).validator.validate_python
        self._has_decimals = '"Decimal"' in json.dumps(schema)

    def parse_json(self, text: str | bytes) -> Any:
        """JSON as Python values, ready to validate. A number bound for a Decimal field keeps every digit."""
        return json.loads(text, parse_float=JsonNumber if self._has_decimals else None)

    def fill(self, events: list[Any], items: Iterable[Any]) -> list[Problem]:
        """Append an event for each item up to the first that is invalid, and return what is wrong with that one.

        Each item is taken in as it comes, because a generator may change it before yielding the next.
        """
        validate, append, flat = self._validate, events.append, not self.codec.nested
        for item in items:
            try:
                if type(item) is dict:
                    append(validate(item) if flat else copy_value(validate(item)))
                else:
                    append(self._adopt(item))
            except ValidationError as error:
                if problems := self._retry(events, item, error):
                    return problems
        return []

    def _adopt(self, item: Any) -> Any:
        # An instance was validated when it was made. Whether its class belongs here is the codec's to say.
        return copy_value(item if is_record(type(item)) else self._validate(item))

    def _retry(self, events: list[Any], item: Any, error: ValidationError) -> list[Problem]:
        """Try again with numpy scalars as Python's, and instances of earlier definitions of a class as today's."""
        if type(item) is dict:
            try:
                plain = {name: as_python(value) for name, value in item.items()}
                events.append(self._validate(copy_value(plain, None, lambda cls: self._classes.get(cls.__name__, cls))))
                return []
            except ValidationError:
                pass
        return [
            Problem(len(events), ".".join(map(str, fault["loc"])), _explain(fault))
            for fault in error.errors(include_url=False)
        ]

    def prefix(self, items: Sequence[Any]) -> tuple[Events, list[Problem]]:
        """The events before the first invalid item, and what is wrong with that item."""
        if items and not self.codec.nested and type(items[0]) is self.cls and all_of(self.cls, items):
            events, problems = self.store(list(items))
            events.objects = events.objects and self.codec.copy(events.objects)
            return events, problems
        objects: list[Any] = []
        invalid = self.fill(objects, items)
        events, unstorable = self.store(objects)
        return events, unstorable or invalid

    def store(self, objects: list[Any]) -> tuple[Events, list[Problem]]:
        """The events before the first that cannot be stored, and why that one cannot."""
        try:
            return self.codec.encode(objects), []
        except Unstorable:
            row, error = min(self.codec.refusals(objects).items())
            return self.codec.encode(objects[:row]), [unstorable_problem(row, error)]


def unstorable_problem(row: int, error: Unstorable) -> Problem:
    return Problem(row, ".".join(error.path), error.cause)


def _explain(fault: Any) -> str:
    return str(fault["msg"]) if fault["type"] == "missing" else f"{fault['msg']}, got {reprlib.repr(fault['input'])}"


@lru_cache(CLASSES_CACHED_MAX)
def validator_for(cls: type) -> Validator:
    return Validator(cls)


def invalid_input(place: str, problems: Sequence[Problem]) -> InvalidInput:
    """The error for what is wrong with one input. `place` says where that input is."""
    shown = [f"field {field!r}: {message}" if field else message for _, field, message in problems[:PROBLEMS_SHOWN_MAX]]
    more = f"; and {len(problems) - len(shown)} more" if len(problems) > len(shown) else ""
    return InvalidInput(f"{place}: {'; '.join(shown)}{more}.", problems)
