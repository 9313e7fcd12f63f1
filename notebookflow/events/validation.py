"""The way in. Each input is validated once, here, and shares nothing with the caller afterwards."""

from __future__ import annotations

import json
import reprlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from itertools import chain, compress, repeat
from operator import is_
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from notebookflow.errors import InvalidInput, Problem
from notebookflow.events.buffers import integers
from notebookflow.events.codec import Events, codec_for
from notebookflow.events.columns import BIG
from notebookflow.events.records import IMMUTABLE, copy_value, is_named_tuple, is_record, per_class
from notebookflow.events.scalars import all_of
from notebookflow.events.schema import describe, is_definition_of, types_in_scope
from notebookflow.events.tagged import JsonNumber, Unstorable, as_python

PROBLEMS_SHOWN_MAX = 5
LOOK_AFTER_ROWS_MIN = 128  # From here, looking at a few rows after validating beats looking at all before.
PLAIN_DEPTH_MAX = 8  # Deeper data is validated an item at a time.
_CALLS_USER_CODE = ("function", "post_init", "custom_init", "default_factory", "discriminator", "missing")


class Validator:
    """Turns dicts and instances into events of one class."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.codec = codec_for(cls)
        self._classes = describe(cls)[1]
        adapter, of_list = TypeAdapter(cls), TypeAdapter(list[cls])
        for each in (adapter, of_list):  # A local dataclass's string annotations may name other local classes.
            each.rebuild(_types_namespace=types_in_scope(cls) | self._classes)
        self._core = adapter.validator
        self._validate = self._core.validate_python
        self._validate_all = of_list.validator.validate_python
        nodes = list(_nodes(adapter.core_schema))
        self._is_strict = any(node.get("strict") is True for node in nodes)
        self._has_decimals = any(node.get("type") == "decimal" for node in nodes)
        # Only where none of the user's code runs may an input be validated again, or be passed without a copy.
        self._pure = not any(node.get(key) for node in nodes for key in _CALLS_USER_CODE)
        enums = (known for known in self._classes.values() if issubclass(known, Enum))
        self._plain_types = IMMUTABLE.union([JsonNumber], enums)
        # Pydantic builds typed containers anew, but passes an untyped value through as it is.
        self._keeps_containers = any(word in json.dumps(self.codec.schemas) for word in ('"any"', '"extra"'))
        kinds = {name: _bare(field) for name, field in self.codec.schemas[0]["fields"].items()}
        self._ints = [name for name, kind in kinds.items() if kind == "int"]
        self._is_simple = not self.codec.nested and set(kinds.values()) <= {"str", "int", "float"}
        self._are_plain = self._plain_types.issuperset

    def parse_json(self, text: str | bytes) -> Any:
        """JSON as Python values, ready to validate. A number bound for a Decimal field keeps every digit."""
        return json.loads(text, parse_float=JsonNumber if self._has_decimals else None)

    def fill(self, events: list[Any], items: Iterable[Any], invalid: list[Any] | None = None) -> list[Problem]:
        """Append an event for each item up to the first that is invalid, and return what is wrong with that one.

        Each item is taken in as it comes, because a generator may change it before yielding the next.
        The invalid item is appended to `invalid`.
        """
        validate, append, plain_types = self._validate, events.append, self._plain_types
        pure, flat = self._pure, not self.codec.nested
        for item in items:
            try:
                if flat and type(item) is dict:
                    for value in item.values():  # For one small dict, a loop beats `_are_plain`.
                        if type(value) not in plain_types:
                            break
                    else:
                        append(validate(item if pure else item.copy()))
                        continue
                append(self._adopt(item))
            except ValidationError as error:
                if invalid is not None:
                    invalid.append(item)
                return [
                    Problem(len(events), ".".join(map(str, fault["loc"])), _explain(fault))
                    for fault in error.errors(include_url=False)
                ]
        return []

    def _adopt(self, item: Any) -> Any:
        # An instance was validated when it was made. Whether its class belongs here is the codec's to say.
        if type(item) is dict or not is_record(type(item)):
            with suppress(RecursionError):
                item = self._plain(dict(item) if isinstance(item, Mapping) else item)
            item = self._validate(item)
            if not self.codec.nested:
                return item
        try:
            return self.codec.copy_one(item)
        except (TypeError, RecursionError):
            return item  # What cannot be copied cannot be stored either, and the codec names the field.

    def _plain(self, value: Any) -> Any:
        """`value` in new containers, with numpy's and pandas' values as Python's and old instances as today's.

        This comes before validation because pydantic reads a numpy integer through a float, which rounds it.
        """
        kind = type(value)
        if kind in IMMUTABLE or kind is JsonNumber:
            return value
        if kind in (dict, OrderedDict, defaultdict):
            twin = value.copy()
            if not self._are_plain(map(type, chain(value, value.values()))):
                twin.clear()
                twin.update(zip(map(self._plain, value), map(self._plain, value.values()), strict=True))
            return twin
        if kind is deque:
            return deque(map(self._plain, value), value.maxlen)
        if kind in (list, tuple, set, frozenset):
            return kind(value if self._are_plain(map(type, value)) else map(self._plain, value))
        if is_named_tuple(kind):
            return tuple.__new__(kind, map(self._plain, value))
        if kind is np.ndarray and value.ndim:
            return self._plain(list(value))
        if isinstance(value, Enum) or is_record(kind):
            with suppress(TypeError):
                return copy_value(value, None, self._current)
        return None if kind.__name__ in ("NAType", "NaTType") else as_python(value)

    def _current(self, cls: type) -> type:
        known = self._classes.get(cls.__name__, cls)
        return known if is_definition_of(cls, known) else cls

    def prefix(self, items: Sequence[Any]) -> tuple[Events, list[Problem]]:
        """The events before the first invalid item, and what is wrong with that item."""
        if items and type(items[0]) is self.cls and all_of(self.cls, items):
            return self._detached(*self.store(list(items)))
        looks_after = self._is_simple and len(items) >= LOOK_AFTER_ROWS_MIN
        if items and self._pure and all_of(dict, items) and (looks_after or self._hold_plain_data(items)):
            with suppress(ValidationError):
                stored = self.store(self._validate_all(items))
                if not looks_after or (
                    not stored[1] and self._hold_plain_data(self._with_large_ints(items, stored[0]))
                ):
                    return self._detached(*stored, is_new=True) if self._keeps_containers else stored
        objects: list[Any] = []
        invalid = self.fill(objects, items)
        events, unstorable = self.store(objects)
        return events, unstorable or invalid

    def _detached(self, events: Events, problems: list[Problem], is_new: bool = False) -> tuple[Events, list[Problem]]:
        """An event that is new can share only its parts with the caller."""
        if objects := events.objects:
            detach = self.codec.detach
            events.objects = list(map(detach, objects)) if is_new and detach else self.codec.copy(objects)
        return events, problems

    def _with_large_ints(self, items: Sequence[Any], events: Events) -> Sequence[Any]:
        """The rows where pydantic may have rounded a numpy integer: all that it can get wrong in a simple model."""
        if not self._ints:
            return []
        if events.array.field(BIG).null_count < len(events):
            return items
        large = np.zeros(len(events), np.bool_)
        for name in self._ints:
            values = integers(events.array.field(name))
            large |= (values >= 2**53) | (values <= -(2**53))
        return [items[row] for row in np.flatnonzero(large).tolist()]

    def _hold_plain_data(self, rows: Sequence[dict[str, Any]]) -> bool:
        """Whether there is nothing in these rows but lists, dicts and plain values. It looks a level at a time."""
        values: Iterable[Any] = chain.from_iterable(map(dict.values, rows))
        if not self.codec.nested:
            return self._are_plain(map(type, values))
        for _ in range(PLAIN_DEPTH_MAX):
            level = list(values)
            kinds = list(map(type, level))
            if (containers := set(kinds) - self._plain_types) - {list, dict} or not containers:
                return not containers
            lists, dicts = (list(compress(level, map(is_, kinds, repeat(kind)))) for kind in (list, dict))
            values = chain.from_iterable(chain(lists, dicts, map(dict.values, dicts)))
        return False

    def store(self, objects: list[Any]) -> tuple[Events, list[Problem]]:
        """The events before the first that cannot be stored, and why that one cannot."""
        try:
            return self.codec.encode(objects), []
        except Unstorable:
            row, error = min(self.codec.refusals(objects).items())
            return self.codec.encode(objects[:row]), [unstorable_problem(row, error)]


def _bare(schema: dict[str, Any]) -> str:
    """The type of a field's values, less `| None`. A literal counts only if it is of text."""
    if schema["type"] == "optional" or (schema["type"] == "literal" and schema["of"]["type"] == "str"):
        return _bare(schema["of"])
    return str(schema["type"])


def _nodes(part: Any) -> Iterator[dict[str, Any]]:
    """Every dict in a pydantic core schema that bears on validation."""
    if isinstance(part, dict):
        yield part
        aside = ("metadata", "serialization", "default") if isinstance(part.get("type"), str) else ()
        part = [child for key, child in part.items() if key not in aside]
    if isinstance(part, list | tuple):
        for child in part:
            yield from _nodes(child)


def unstorable_problem(row: int, error: Unstorable) -> Problem:
    return Problem(row, ".".join(error.path), error.cause)


def _explain(fault: Any) -> str:
    return str(fault["msg"]) if fault["type"] == "missing" else f"{fault['msg']}, got {reprlib.repr(fault['input'])}"


@per_class
def validator_for(cls: type) -> Validator:
    return Validator(cls)


def invalid_input(place: str, problems: Sequence[Problem]) -> InvalidInput:
    """The error for what is wrong with one input. `place` says where that input is."""
    shown = [f"field {field!r}: {message}" if field else message for _, field, message in problems[:PROBLEMS_SHOWN_MAX]]
    more = f"; and {len(problems) - len(shown)} more" if len(problems) > len(shown) else ""
    return InvalidInput(f"{place}: {'; '.join(shown)}{more}.", problems)
