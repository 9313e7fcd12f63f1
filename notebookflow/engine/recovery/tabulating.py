"""A state as columns, so that saving it costs a few calls for each field, not for each value.

Values of one type that lie at one place are taken together. Each step of the table says how to build such a column
from the columns of the steps before it, and the last gives the state. What would not come back exactly is refused.
"""

from __future__ import annotations

import datetime as dt
from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator
from enum import Enum
from itertools import chain, compress, islice, repeat
from operator import attrgetter, methodcaller
from typing import Any

from notebookflow.events.records import IMMUTABLE, extra_fields, given_fields, is_named_tuple, is_record, record_class
from notebookflow.events.tagged import TEXTUAL, Classes, Unstorable, textual_class
from notebookflow.events.zones import is_foreign

Table = list[list[Any]]

_PLAIN = frozenset({*IMMUTABLE, *TEXTUAL.values()})
_MAPPINGS = (dict, OrderedDict, Counter)
_SETS = (set, frozenset)
CONTAINERS = (list, tuple, deque, *_SETS, *_MAPPINGS)
_CONTAINERS_BY_NAME: dict[str, Any] = {kind.__name__: kind for kind in CONTAINERS}


class TooLarge(Exception):
    """The states have more parts than there is time to save."""


class Tabulator:
    """`outside` has the ids of objects that a state must not hold, since a copy would no longer be that object."""

    def __init__(self, classes: Classes, outside: Collection[int], may_share: bool, parts_max: float) -> None:
        self._classes = classes
        self._seen = set(outside)
        self._may_share = may_share
        self._parts_max = parts_max
        self.parts = 0
        self.table: Table = []

    def add(self, values: list[Any]) -> None:
        """Add the steps that leave these values as one column."""
        self.parts += len(values)
        kinds = dict.fromkeys(map(type, values))
        if dt.datetime in kinds:
            for value in values:
                if type(value) is dt.datetime and is_foreign(value.tzinfo):
                    raise Unstorable(f"holds the time zone {value.tzinfo!r}")
        nested = [kind for kind in kinds if not self._is_plain(kind)]
        if not nested:
            self.table.append(["values", values])
        elif len(kinds) > 1:
            self._add_mixed(values, nested)
        elif nested[0] in CONTAINERS:
            self._add_containers(nested[0], values)
        else:
            self._add_records(nested[0], values)

    def _is_plain(self, kind: type) -> bool:
        if kind in _PLAIN or kind in CONTAINERS:
            return kind in _PLAIN
        if self._classes.get(kind.__name__) is kind:
            return issubclass(kind, Enum)
        if kind is not textual_class(kind.__name__):
            raise Unstorable(f"holds a {kind.__name__}, which is not a plain value or a class that the stage names")
        return True

    def _add_mixed(self, values: list[Any], nested: list[type]) -> None:
        numbers = {kind: number for number, kind in enumerate(nested, 1)}
        codes = list(map(numbers.get, map(type, values), repeat(0)))
        for number in range(len(nested) + 1):
            self.add(list(compress(values, map(number.__eq__, codes))))
        self.table.append(["mixed", len(nested) + 1, codes])

    def _add_containers(self, kind: type, values: list[Any]) -> None:
        sizes = list(map(len, values))
        self._allow(sum(sizes))
        if kind not in (tuple, frozenset):
            self._claim(values)
        items = list(chain.from_iterable(map(_in_saved_order, values) if kind in _SETS else values))
        self.add(items)
        is_keyed = kind in _SETS or kind in _MAPPINGS
        if is_keyed and not {str, int}.issuperset(map(type, items)) and any(map(_is_found_by_identity, items)):
            raise Unstorable("has a key that equals no copy of itself")
        if kind in _MAPPINGS:
            self.add(list(chain.from_iterable(map(methodcaller("values"), values))))
        if kind is deque:
            self.add(list(map(attrgetter("maxlen"), values)))
        self.table.append([kind.__name__, sizes])

    def _add_records(self, kind: Any, values: list[Any]) -> None:
        own = set().union(*map(getattr, values, repeat("__dict__"), repeat(())))
        if is_named_tuple(kind) and not own:
            self._add_containers(tuple, values)
            return self.table.append(["named", kind.__name__])
        if issubclass(kind, CONTAINERS):
            raise Unstorable(f"holds a {kind.__name__}, which is a container as well as a record")
        access = record_class(kind)
        self._allow(len(values) * len(access.fields))
        if not access.frozen:
            self._claim(values)
        privates = map(attrgetter("__pydantic_private__"), values if access.is_model else ())
        if own.difference(access.fields) or set(map(type, privates)) - {type(None)}:
            raise Unstorable(f"holds a {kind.__name__} with attributes beside its fields")
        for column in access.read(values):
            self.add(column)
        if access.has_extra:
            self.add(list(map(extra_fields, values)))
        given = list(map(frozenset, map(given_fields, values if access.is_model else ())))
        numbers = {names: number for number, names in enumerate(dict.fromkeys(given))}
        codes = list(map(numbers.__getitem__, given))
        self.table.append(["record", kind.__name__, len(values), list(map(sorted, numbers)), codes])

    def _allow(self, parts: int) -> None:
        if self.parts + parts > self._parts_max:
            raise TooLarge

    def _claim(self, values: list[Any]) -> None:
        if not self._may_share:
            expected = len(self._seen) + len(values)
            self._seen.update(map(id, values))
            if len(self._seen) < expected:
                raise Unstorable(f"holds a {type(values[0]).__name__} that is in another place too")


def _in_saved_order(members: Any) -> list[Any]:
    ordered = sorted(members, key=repr)
    if not any(map(_is_salted, members)) and list(type(members)(ordered)) != list(members):
        raise Unstorable("holds a set that would come back in another order")
    return ordered


def _is_salted(member: Any) -> bool:
    """Its hash, and so the order of its set, differs from one process to the next anyway."""
    return any(map(_is_salted, member)) if isinstance(member, tuple) else isinstance(member, str | bytes | Enum)


def _is_found_by_identity(key: Any) -> bool:
    kind: Any = type(key)
    if isinstance(key, tuple | frozenset):
        return any(map(_is_found_by_identity, key))
    if is_record(kind):
        fields = (getattr(key, name, None) for name in record_class(kind).fields)
        return kind.__eq__ is object.__eq__ or any(map(_is_found_by_identity, fields))
    return bool(key != key)


def rebuilt(table: Table, classes: Classes) -> list[Any]:
    """The values that `Tabulator.add` was given."""
    columns: list[list[Any]] = []
    for step, *details in table:
        columns.append(list(_column(step, details, columns, classes)))
    (values,) = columns
    return values


def _column(step: str, details: list[Any], columns: list[list[Any]], classes: Classes) -> Iterable[Any]:
    def taken(count: int) -> list[Iterator[Any]]:
        return [iter(columns.pop()) for _ in range(count)][::-1]

    if step == "values":
        return list(details[0])
    if step == "mixed":
        return map(next, map(taken(details[0]).__getitem__, details[1]))
    if step == "named":
        return map(tuple.__new__, repeat(classes[details[0]]), columns.pop())
    if step == "record":
        name, count, given, codes = details
        access = record_class(classes[name])
        extra = columns.pop() if access.has_extra else None
        fields = dict(zip(access.fields, taken(len(access.fields)), strict=True))
        return access.build(fields, count, map(set, map(given.__getitem__, codes)), extra)
    kind, (sizes,) = _CONTAINERS_BY_NAME[step], details
    if kind in _MAPPINGS:
        mappings: Iterator[Any] = map(dict, map(islice, repeat(zip(*taken(2), strict=True)), sizes))
        return mappings if kind is dict else map(kind, mappings)
    items, *limits = taken(2 if kind is deque else 1)
    return map(kind, map(islice, repeat(items), sizes), *limits)
