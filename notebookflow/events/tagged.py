"""Exact JSON for values that have no typed column. A tag names the type where JSON alone would lose it.

Reading builds only the types listed here and the classes that the caller passes: no name is ever imported.
"""

from __future__ import annotations

import base64
import datetime as dt
import ipaddress
import json
import math
import pathlib
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pydantic
from pydantic_core import TzInfo

from notebookflow.events.defaults import Incompatible, filled
from notebookflow.events.records import (
    extra_fields,
    given_fields,
    is_named_tuple,
    is_record,
    record_class,
    same_member,
    undeclared,
)
from notebookflow.events.zones import is_foreign, with_standard_zone

Classes = Mapping[str, type]
TAG = "$"
NESTING_MAX = 200  # Levels of containers and records in one untyped value.
_DECIMAL_BITS_MAX = 2048
_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode
_MICROSECOND = dt.timedelta(microseconds=1)

# Types that `str` writes exactly and their constructor reads back.
TEXTUAL: dict[str, type] = {
    cls.__name__: cls
    for cls in (
        Decimal, UUID, Fraction, complex, type(pathlib.Path()), pathlib.PurePosixPath, pathlib.PureWindowsPath,
        ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv6Network,
        ipaddress.IPv4Interface, ipaddress.IPv6Interface,
    )
}  # fmt: skip
URL_CLASSES = ("AnyUrl", "AnyHttpUrl", "HttpUrl", "FileUrl", "FtpUrl", "WebsocketUrl", "AnyWebsocketUrl")
_COLLECTIONS: dict[str, type] = {cls.__name__: cls for cls in (tuple, set, frozenset)}
_MAPPINGS: dict[str, type] = {cls.__name__: cls for cls in (dict, OrderedDict, Counter)}


class Unstorable(ValueError):
    """A value or type that a journal cannot hold exactly. `path` leads to it from the event."""

    def __init__(self, cause: str, path: tuple[str, ...] = ()) -> None:
        super().__init__(cause, path)
        self.cause = cause
        self.path = path

    def under(self, field: str) -> Unstorable:
        return Unstorable(self.cause, (field, *self.path))

    def __str__(self) -> str:
        return f"field {'.'.join(self.path)!r} {self.cause}" if self.path else f"the event {self.cause}"


class JsonNumber(float):
    """A JSON fraction that keeps its text, so that a Decimal field gets every digit."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> JsonNumber:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number

    def __str__(self) -> str:
        return self.text


def textual_class(name: str) -> type | None:
    return getattr(pydantic, name) if name in URL_CLASSES else TEXTUAL.get(name)


def as_python(value: Any) -> Any:
    """The Python value that a numpy or pandas scalar stands for, where nothing is lost; otherwise `value`."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        coarse = value.astype("M8[us]" if isinstance(value, np.datetime64) else "m8[us]")
        if value.dtype == "M8[D]":
            coarse = value
        exact = coarse == value and not isinstance(coarse.item(), int)
        return coarse.item() if exact or np.isnat(value) else value
    if isinstance(value, np.bool_ | np.integer | np.str_ | np.bytes_ | np.float64 | np.float32 | np.float16):
        return value.item()
    if isinstance(value, JsonNumber):
        return float(value)
    if hasattr(type(value), "to_pydatetime") and getattr(value, "nanosecond", None) == 0:
        value = value.to_pydatetime()
    if type(value) is dt.datetime:
        return with_standard_zone(value)
    if hasattr(type(value), "to_pytimedelta") and getattr(value, "nanoseconds", None) == 0:
        return value.to_pytimedelta()
    return value


def zone_label(zone: dt.tzinfo) -> str:
    """With the UTC offset, all that is needed to build `zone` again."""
    if type(zone) is ZoneInfo and zone.key:
        return zone.key
    if type(zone) is TzInfo:
        return "(parsed)"
    if type(zone) is dt.timezone:
        if zone.utcoffset(None).microseconds:
            raise Unstorable("has a UTC offset finer than a second")
        return "(fixed)" if repr(zone) == repr(dt.timezone(zone.utcoffset(None))) else f"(fixed){zone.tzname(None)}"
    raise Unstorable(f"has the time zone {zone!r}, which cannot be stored. Use zoneinfo.ZoneInfo or datetime.timezone")


def zone_of(label: str, offset_seconds: int) -> dt.tzinfo:
    if label == "(parsed)":
        return TzInfo(offset_seconds)
    if label.startswith("(fixed)"):
        offset, name = dt.timedelta(seconds=offset_seconds), label.removeprefix("(fixed)")
        return dt.timezone(offset, name) if name else dt.timezone(offset)
    return ZoneInfo(label)


def dumps(value: Any, classes: Classes | None, on_convert: Callable[[], None] = lambda: None) -> str:
    """`value` as tagged JSON. Records and enums must be among `classes`; None allows any."""
    if type(value) is str:
        return _to_json(value)
    if type(value) is int and value.bit_length() <= _DECIMAL_BITS_MAX:
        return str(value)
    try:
        return _to_json(_Tagger(classes, on_convert).tag(value))
    except Unstorable:
        raise
    except (RecursionError, ValueError) as error:
        raise Unstorable(f"cannot be stored: {error}") from None


def loads(text: str, classes: Classes) -> Any:
    """The value that `dumps` wrote. Without its class a record reads as a dict, and an enum as its value."""
    return json.loads(text, object_hook=lambda node: _untag(node, classes) if TAG in node else node)


def _needs_no_tags(items: list[Any]) -> bool:
    kinds = set(map(type, items))
    if kinds == {int}:
        return max(map(int.bit_length, items)) <= _DECIMAL_BITS_MAX
    return all(map(math.isfinite, items)) if kinds == {float} else kinds <= {str, bool, type(None)}


class _Tagger:
    def __init__(self, classes: Classes | None, on_convert: Callable[[], None]) -> None:
        self._classes = classes
        self._on_convert = on_convert
        self._depth = 0

    def tag(self, value: Any) -> Any:
        kind, name = type(value), type(value).__name__
        if value is None or kind in (bool, str):
            return value
        if kind is int:
            # Python refuses to write or read thousands of decimal digits.
            return value if value.bit_length() <= _DECIMAL_BITS_MAX else {TAG: name, "v": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {TAG: name, "v": repr(value)}
        self._depth += 1
        try:
            if self._depth > NESTING_MAX:
                raise Unstorable(f"contains itself, or is nested more than {NESTING_MAX} levels deep")
            if kind is list:
                return value if _needs_no_tags(value) else list(map(self.tag, value))
            if kind is dict and TAG not in value and all(type(key) is str for key in value):
                return {key: self.tag(item) for key, item in value.items()}
            if isinstance(value, Enum) or is_record(kind) or is_named_tuple(kind):
                return self._instance(value)
            if not (kind is dt.datetime and is_foreign(value.tzinfo)) and (parts := self._parts(value)) is not None:
                return {TAG: name, "v": parts}
        finally:
            self._depth -= 1
        if (plain := as_python(value)) is not value:
            self._on_convert()
            return self.tag(plain)
        if kind is dt.datetime:
            zone_label(value.tzinfo)
        raise Unstorable(f"holds a {name}, which cannot be stored exactly")

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if kind is textual_class(kind.__name__):
            return str(value)
        if kind in _MAPPINGS.values():
            return [[self.tag(key), self.tag(item)] for key, item in value.items()]
        if kind in _COLLECTIONS.values():
            items = [self.tag(item) for item in value]
            if kind is tuple:
                return items
            self._on_convert()  # A handler must meet the members in the order that a replay would.
            return sorted(items, key=repr)
        if kind is deque:
            return [self.tag(list(value)), value.maxlen]
        if kind is bytes:
            return base64.b64encode(value).decode()
        if kind is dt.date:
            return value.isoformat()
        if kind is dt.timedelta:
            return value // _MICROSECOND
        if kind in (dt.datetime, dt.time):
            zone = None if value.tzinfo is None else zone_label(value.tzinfo)
            return [value.isoformat(), zone, value.fold]
        return None

    def _instance(self, value: Any) -> Any:
        name = type(value).__name__
        if self._classes is not None and self._classes.get(name) is not type(value):
            value = self._converted(value, self._classes.get(name))
        if isinstance(value, Enum):
            return {TAG: "enum", "class": name, "v": self.tag(value.value)}
        if is_named_tuple(type(value)):
            return {TAG: "record", "class": name, "v": dict(zip(value._fields, map(self.tag, value), strict=True))}
        access = record_class(type(value))
        if self._classes is not None and (stray := undeclared(type(value), [value])):
            raise Unstorable(f"holds a {name} with the attribute {stray!r}, which is not declared")
        if missing := [field for field in access.fields if not hasattr(value, field)]:
            raise Unstorable(f"holds a {name} that lacks the field {missing[0]!r}")
        fields = {field: self.tag(getattr(value, field)) for field in access.fields}
        node = {TAG: "record", "class": name, "v": fields}
        if access.is_model:
            node["given"] = sorted(given_fields(value))
            node["extra"] = self.tag(extra_fields(value))
        return node

    def _converted(self, value: Any, known: Any) -> Any:
        """`value`, whose class is not the one known by its name, if it can be read back as that one."""
        kind, name = type(value), type(value).__name__
        if known is None:
            raise Unstorable(f"holds a {name}, which no annotation of the event names. Annotate the field with it")
        self._on_convert()
        if isinstance(value, Enum):
            if issubclass(known, Enum) and type(member := same_member(value, known)) is known:
                return member
        elif is_named_tuple(kind):
            if is_named_tuple(known) and known._fields == value._fields:
                return value
        elif is_record(known) and not issubclass(kind, known):
            old, new = record_class(kind), record_class(known)
            if (old.fields, old.is_model, old.has_extra) == (new.fields, new.is_model, new.has_extra):
                return value
        raise Unstorable(f"holds a {name} from another definition of that class. Run the cell that made it again")


def _untag(node: dict[str, Any], classes: Classes) -> Any:
    name, parts = node[TAG], node["v"]
    if name in ("enum", "record"):
        return _instance(node, classes.get(node["class"]))
    if name in ("datetime", "time"):
        moment = getattr(dt, name).fromisoformat(parts[0])
        seconds = int((moment.utcoffset() or dt.timedelta()).total_seconds())
        return moment.replace(tzinfo=parts[1] and zone_of(parts[1], seconds), fold=parts[2])
    if name in _MAPPINGS:
        return _MAPPINGS[name]({hashable(key): item for key, item in parts})
    if name in ("set", "frozenset"):
        parts = map(hashable, parts)
    return (textual_class(name) or _READERS[name])(parts)


def hashable(value: Any) -> Any:
    """A record read without its class is a dict; as a set member or a key it becomes a tuple of pairs."""
    if type(value) is dict:
        return tuple((name, hashable(item)) for name, item in value.items())
    return tuple(map(hashable, value)) if type(value) is tuple else value


def _instance(node: dict[str, Any], cls: Any) -> Any:
    if node[TAG] == "enum":
        return cls(node["v"]) if cls else node["v"]
    if cls is None:
        return node["v"] | (node.get("extra") or {})
    if is_named_tuple(cls):
        if tuple(node["v"]) != cls._fields:
            raise Unstorable(f"holds a {cls.__name__} recorded with other fields: {', '.join(node['v'])}")
        return tuple.__new__(cls, node["v"].values())
    if list(node["v"]) != record_class(cls).fields:  # The class has changed since, and no schema says so.
        try:
            return filled(cls, node["v"], "", node.get("given"), node.get("extra"))
        except Incompatible as error:
            raise Unstorable(f"holds a {cls.__name__} recorded with other fields: {error}") from None
    columns = {name: [value] for name, value in node["v"].items()}
    return record_class(cls).build(columns, 1, [set(node.get("given", ()))], [node.get("extra")])[0]


_READERS: dict[str, Callable[[Any], Any]] = {
    **_COLLECTIONS,
    "int": lambda digits: int(digits, 16),
    "float": float,
    "bytes": base64.b64decode,
    "date": dt.date.fromisoformat,
    "timedelta": lambda microseconds: microseconds * _MICROSECOND,
    "deque": lambda parts: deque(*parts),
}
