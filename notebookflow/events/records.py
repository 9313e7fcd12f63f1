"""Pydantic models and dataclasses, read, rebuilt and copied without running any of their code.

The batch methods chain `map` over C functions, which keeps the interpreter out of the loop.
"""

from __future__ import annotations

import copy
import dataclasses
import datetime as dt
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from enum import Enum
from functools import cached_property, lru_cache
from itertools import repeat
from operator import attrgetter, itemgetter, setitem
from typing import Any, TypeVar, cast
from uuid import UUID

from pydantic import BaseModel

CLASSES_CACHED_MAX = 1024

IMMUTABLE = frozenset(
    {type(None), bool, int, float, str, bytes, Decimal, UUID, dt.date, dt.time, dt.datetime, dt.timedelta}
)

_new = object.__new__
_set_values = vars(BaseModel)["__dict__"].__set__
_set_given = vars(BaseModel)["__pydantic_fields_set__"].__set__
_set_extra = vars(BaseModel)["__pydantic_extra__"].__set__
_set_private = vars(BaseModel)["__pydantic_private__"].__set__
given_fields = attrgetter("__pydantic_fields_set__")
extra_fields = attrgetter("__pydantic_extra__")


_Function = TypeVar("_Function", bound=Callable[..., Any])


def per_class(function: _Function) -> _Function:
    """Cache a function of classes. Unlike a bare `lru_cache`, this keeps its signature for type checkers."""
    return cast(_Function, lru_cache(CLASSES_CACHED_MAX)(function))


def _exhaust(calls: Iterable[object]) -> None:
    deque(calls, 0)


def is_record(cls: object) -> bool:
    """Whether `cls` can be an event type."""
    return isinstance(cls, type) and (issubclass(cls, BaseModel) or dataclasses.is_dataclass(cls))


def is_named_tuple(cls: object) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


class RecordClass:
    """Field access for one model or dataclass."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.is_model = issubclass(cls, BaseModel)
        if self.is_model:
            self.fields = list(cls.model_fields)
            self.frozen = bool(cls.model_config.get("frozen"))
            self.has_extra = cls.model_config.get("extra") == "allow"
        else:
            self.fields = [field.name for field in dataclasses.fields(cls)]
            self.frozen = cls.__dataclass_params__.frozen
            self.has_extra = False

    def getter(self, name: str) -> Callable[[Any], Any]:
        """What reads a field from one of `rows`."""
        return itemgetter(name) if self.is_model else attrgetter(name)

    def read(self, records: Sequence[Any]) -> list[list[Any]]:
        """One list of values for each field."""
        rows = self.rows(records)
        return [list(map(self.getter(name), rows)) for name in self.fields]

    def rows(self, records: Sequence[Any]) -> Sequence[Any]:
        """What holds each record's fields: a model's dict, or a dataclass itself."""
        return [record.__dict__ for record in records] if self.is_model else records

    def build(
        self,
        columns: Mapping[str, Iterable[Any]],
        count: int,
        given: Iterable[set[str]] | None = None,
        extra: Iterable[Any] | None = None,
    ) -> list[Any]:
        """Records from columns. No validator, default factory or `__post_init__` runs."""
        if self.is_model:
            given = given or map(set.copy, repeat(set(columns)))
            return self._models(count, to_dicts(columns, count), given, extra)
        records = list(map(_new, repeat(self.cls, count)))
        for name, values in columns.items():
            _exhaust(map(object.__setattr__, records, repeat(name), values))
        return records

    def copy_all(self, records: Sequence[Any]) -> list[Any]:
        """Shallow copies of records that have no extra fields."""
        if not self.is_model:
            return self.build(dict(zip(self.fields, self.read(records), strict=True)), len(records))
        values = map(dict.copy, self.rows(records))
        return self._models(len(records), values, map(set.copy, map(given_fields, records)), None)

    def copier(self, parts: Sequence[tuple[str, Callable[[Any], Any]]]) -> Callable[[Any], Any]:
        """A function that copies one model without extra fields, given how to copy each field that can change."""
        cls = self.cls

        def copy_model(model: Any) -> Any:
            if type(model) is not cls:
                return copy_value(model)
            values = model.__dict__.copy()
            for name, copy_part in parts:
                if name in values:
                    values[name] = copy_part(values[name])
            twin = _new(cls)
            _set_values(twin, values)
            _set_given(twin, model.__pydantic_fields_set__.copy())
            _set_extra(twin, None)
            _set_private(twin, None)
            return twin

        return copy_model

    def _models(
        self, count: int, values: Iterable[Any], given: Iterable[Any], extra: Iterable[Any] | None
    ) -> list[Any]:
        models: list[Any] = list(map(_new, repeat(self.cls, count)))
        _exhaust(map(_set_values, models, values))
        _exhaust(map(_set_given, models, given))
        _exhaust(map(_set_extra, models, extra or repeat(None)))
        _exhaust(map(_set_private, models, repeat(None)))
        return models


@per_class
def record_class(cls: type) -> RecordClass:
    return RecordClass(cls)


def undeclared(cls: type, records: Sequence[Any]) -> str | None:
    """An attribute that one of the records has beside its fields, and that a journal would therefore lose."""
    names = set().union(*(getattr(record, "__dict__", ()) for record in records)) - set(record_class(cls).fields)
    lost = (name for name in names if not isinstance(getattr(cls, name, None), cached_property))
    return min((name for name in lost if not name.startswith("__")), default=None)


def to_dicts(columns: Mapping[str, Iterable[Any]], count: int) -> list[dict[str, Any]]:
    rows = list(map(dict.copy, repeat(dict.fromkeys(columns), count)))
    for name, values in columns.items():
        _exhaust(map(setitem, rows, repeat(name), values))
    return rows


def guard_model(model: BaseModel, values: dict[str, Any]) -> None:
    """Make `values` the mapping that holds a model's fields."""
    _set_values(model, values)


Current = Callable[[type], type]


def copy_value(value: Any, memo: dict[int, Any] | None = None, current: Current | None = None) -> Any:
    """A deep copy, several times faster than `copy.deepcopy` on records and plain containers.

    With `memo`, parts that the value shares with itself stay shared, as a state needs. Without it they
    come apart, as they do in a journal. `current` maps each record and enum class to the one to use.
    """
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    if memo is not None and id(value) in memo:
        return memo[id(value)]
    return _copier(kind)(value, memo, current)


@per_class
def _copier(kind: type) -> Callable[[Any, Any, Any], Any]:
    if issubclass(kind, Enum):
        return _copy_member
    if issubclass(kind, BaseModel):
        return _copy_model
    if dataclasses.is_dataclass(kind):
        return _copy_dataclass
    return _copy_named_tuple if is_named_tuple(kind) else _CONTAINERS.get(kind, _copy_other)


def _copy_named_tuple(items: Any, memo: Any, current: Any) -> Any:
    kind = current(type(items)) if current else type(items)
    kind = kind if getattr(kind, "_fields", None) == items._fields else type(items)
    return tuple.__new__(kind, [copy_value(item, memo, current) for item in items])


def _copy_member(member: Any, memo: Any, current: Any) -> Any:
    return same_member(member, current(type(member))) if current else member


def same_member(member: Enum, enum: type[Enum]) -> Enum:
    """The member of `enum` with this member's name, or else its value. Failing both, the member itself."""
    if member.name in enum.__members__:
        return enum[member.name]
    try:
        return enum(member.value)
    except ValueError:
        return member


def _copy_other(value: Any, memo: Any, current: Any) -> Any:
    return copy.deepcopy(value, memo)


def _copy_list(items: Any, memo: Any, current: Any) -> Any:
    twin: list[Any] = []
    if memo is not None:
        memo[id(items)] = twin
    plain = IMMUTABLE.issuperset(map(type, items))
    twin += items if plain else [copy_value(item, memo, current) for item in items]
    return twin


def _copy_deque(items: Any, memo: Any, current: Any) -> Any:
    twin: deque[Any] = deque(maxlen=items.maxlen)
    if memo is not None:
        memo[id(items)] = twin
    twin.extend([copy_value(item, memo, current) for item in items])
    return twin


def _copy_collection(items: Any, memo: Any, current: Any) -> Any:
    twin = type(items)([copy_value(item, memo, current) for item in items])
    if memo is not None:
        memo[id(items)] = twin
    return twin


def _copy_dict(items: Any, memo: Any, current: Any) -> Any:
    twin = items.copy()
    if current:
        twin.clear()
        for key, item in items.items():
            twin[copy_value(key, None, current)] = item
    if memo is not None:
        memo[id(items)] = twin
    return _copy_values(twin, memo, current)


def _copy_values(values: dict[Any, Any], memo: Any, current: Any) -> dict[Any, Any]:
    if not IMMUTABLE.issuperset(map(type, values.values())):
        for name, value in values.items():
            if type(value) not in IMMUTABLE:
                values[name] = copy_value(value, memo, current)
    return values


def _blank(record: Any, memo: Any, current: Any) -> Any:
    twin = _new(current(type(record)) if current else type(record))
    if memo is not None:
        memo[id(record)] = twin
    return twin


def _copy_model(model: Any, memo: Any, current: Any) -> Any:
    twin = _blank(model, memo, current)
    extra, private = model.__pydantic_extra__, model.__pydantic_private__
    _set_values(twin, _copy_values(dict.copy(model.__dict__), memo, current))
    _set_given(twin, model.__pydantic_fields_set__.copy())
    _set_extra(twin, None if extra is None else _copy_dict(extra, memo, current))
    _set_private(twin, None if private is None else _copy_dict(private, memo, current))
    return twin


def _copy_dataclass(record: Any, memo: Any, current: Any) -> Any:
    twin = _blank(record, memo, current)
    values = {name: getattr(record, name) for name in record_class(type(record)).fields if hasattr(record, name)}
    for name, value in _copy_values(values | getattr(record, "__dict__", {}), memo, current).items():
        object.__setattr__(twin, name, value)
    return twin


_CONTAINERS: dict[type, Callable[[Any, Any, Any], Any]] = {
    list: _copy_list,
    deque: _copy_deque,
    dict: _copy_dict,
    defaultdict: _copy_dict,
    OrderedDict: _copy_dict,
    Counter: _copy_dict,
    tuple: _copy_collection,
    set: _copy_collection,
    frozenset: _copy_collection,
}
