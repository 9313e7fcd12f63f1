"""Parsed JSON into validated events, each remembered with its place in the request."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from operator import contains, itemgetter
from typing import Any

from pydantic import ValidationError

from notebookflow.engine.inputs.requests import metadata_texts
from notebookflow.engine.runner import log
from notebookflow.errors import InvalidInput, Problem
from notebookflow.events.schema import event_type
from notebookflow.events.validation import PROBLEMS_SHOWN_MAX, Validator
from notebookflow.service.answers import Refusal

ENVELOPE = ("event_type", "data", "metadata")


@dataclass(slots=True)
class Submission:
    """The valid events of one request, and what is wrong with the others."""

    prefix: str = ""  # Where an event's fields are within its item.
    objects: list[Any] = field(default_factory=list)
    indexes: list[int] = field(default_factory=list)
    metadata: list[Any] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def blame(self, index: int, problems: Sequence[Problem]) -> None:
        for _, name, message in problems[:PROBLEMS_SHOWN_MAX]:
            self.problems.append(Problem(index, f"{self.prefix}{name}" if name else self.prefix[:-1], message))

    def withdraw(self, problems: Sequence[Problem]) -> None:
        """Take out valid events that turned out not to be storable. Each problem's row counts the valid ones."""
        for problem in problems:
            self.blame(self.indexes[problem.row], [problem])
        self._remove({problem.row for problem in problems})

    def withdraw_unstorable_metadata(self) -> None:
        rows = set()
        for row, metadata in enumerate(self.metadata):
            try:
                metadata_texts([metadata])
            except InvalidInput as error:
                self.problems.append(Problem(self.indexes[row], "metadata", str(error)))
                rows.add(row)
        self._remove(rows)

    def _remove(self, rows: set[int]) -> None:
        for column in (self.objects, self.indexes, self.metadata):
            column[:] = [value for row, value in enumerate(column) if row not in rows]


class JsonValidator(Validator):
    """Validates what came as JSON, in which even a strict model must take text for a date."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.event_type = event_type(cls)
        self.keeps_digits = self._has_decimals
        self._takes_lists = self._pure and not self.codec.nested and not self._is_strict
        if self._is_strict:
            self._validate = self._validate_strictly  # type: ignore[assignment]

    def _validate_strictly(self, item: Any) -> Any:
        try:
            text = json.dumps(item)
        except TypeError:  # A webhook's `decode` has already made Python values.
            return self._core.validate_python(item)
        event = self._core.validate_json(text)
        # That settled strictness, but read each fraction as a float, which drops a Decimal's digits.
        return self._core.validate_python(item, strict=False) if self.keeps_digits else event

    def enveloped(self, items: Sequence[Any]) -> Submission:
        """From items of the form {"event_type", "data", "metadata"?}."""
        found, wanted = Submission("data."), self.event_type
        if len(items) > 1 and self._takes_lists:
            with suppress(ValidationError, KeyError, TypeError):  # One by one, below, each fault gets its place.
                return self._all_enveloped(items)
        for index, item in enumerate(items):
            if (
                type(item) is dict
                and item.get("event_type") == wanted
                and type(item.get("data")) is dict
                and len(item) == 2 + ("metadata" in item)
            ):
                self._add(found, index, item["data"], item.get("metadata"))
            else:
                found.problems.append(Problem(index, *self._envelope_fault(item)))
        return found

    def _all_enveloped(self, items: Sequence[Any]) -> Submission:
        """The common case, in a few passes that run no Python for each event. Any fault raises."""
        types, data = (list(map(itemgetter(key), items)) for key in ENVELOPE[:2])
        keys = sum(map(len, items)) - sum(map(contains, items, repeat("metadata")))
        if keys != 2 * len(items) or types.count(self.event_type) != len(items) or set(map(type, data)) != {dict}:
            raise TypeError("not every item is an envelope")
        metadata = list(map(dict.get, items, repeat("metadata")))
        return Submission("data.", self._validate_all(data), list(range(len(items))), metadata)

    def bare(self, items: Sequence[Any]) -> Submission:
        found = Submission()
        for index, item in enumerate(items):
            self._add(found, index, item, None)
        return found

    def _add(self, found: Submission, index: int, data: Any, metadata: Any) -> None:
        try:
            problems = self.fill(found.objects, (data,))
        except Exception as error:  # Pydantic passes on a validator's KeyError, say. It condemns this event alone.
            log.warning("A validator of %s raised %r.", self.cls.__name__, error)
            problems = [Problem(0, "", f"A validator of {self.cls.__name__} raised {type(error).__name__}")]
        if problems:
            found.blame(index, problems)
        else:
            found.indexes.append(index)
            found.metadata.append(metadata)

    def _envelope_fault(self, item: Any) -> tuple[str, str]:
        if type(item) is not dict:
            return "", f'An event is an object with "event_type" and "data", got {reprlib.repr(item)}'
        if item.get("event_type") != self.event_type:
            got = reprlib.repr(item["event_type"]) if "event_type" in item else "none"
            return "event_type", f"This route takes the event_type {self.event_type!r}, got {got}"
        if type(item.get("data")) is not dict:
            return "data", f"data should be an object of the event's fields, got {reprlib.repr(item.get('data'))}"
        return next(key for key in item if key not in ENVELOPE), f"An event has only the keys {', '.join(ENVELOPE)}"


def batch_items(payload: Any) -> list[Any]:
    if type(payload) is not dict or type(payload.get("events")) is not list or len(payload) > 1:
        raise Refusal(400, "invalid", 'A batch is an object with one key: {"events": [...]}.', "events")
    items: list[Any] = payload["events"]
    return items
