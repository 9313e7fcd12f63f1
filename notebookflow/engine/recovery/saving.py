"""A stage's state as tagged JSON, only if it would come back exactly: the same types, sharing nothing.

Its classes come from the stage's annotations and initial value. No name in a file is ever imported.
"""

from __future__ import annotations

import contextlib
import datetime as dt
from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Iterable
from enum import Enum
from typing import Any, get_args, get_origin, get_type_hints

from notebookflow.engine.recovery.fingerprints import Fingerprint, fingerprint
from notebookflow.errors import WiringError
from notebookflow.events import tagged
from notebookflow.events.records import IMMUTABLE, Current, is_named_tuple, is_record, record_class
from notebookflow.events.schema import event_type
from notebookflow.events.tagged import TEXTUAL, Unstorable
from notebookflow.events.zones import is_foreign
from notebookflow.graph.ranking import TopN
from notebookflow.graph.topology import Topology
from notebookflow.graph.windows import Window

_PLAIN = frozenset({*IMMUTABLE, *TEXTUAL.values()} - {dt.datetime})
_MAPPINGS = (dict, OrderedDict, Counter)
_SEQUENCES = (list, tuple, deque)
_SETS = (set, frozenset)


class TooLarge(Exception):
    """The states have more parts than there is time to save."""


class Form:
    """How one stage's state is written and read, with its code as it is now. Raises `Unreadable`."""

    def __init__(self, topology: Topology, name: str) -> None:
        stage, edges = topology.stages[name], topology.inputs[name]
        events = [*topology.classes[name], *(cls for edge in edges for cls in edge.classes)]
        hints: list[Any] = [*events]
        for handler in stage.handlers.values():
            with contextlib.suppress(ValueError, WiringError):  # A builtin has no signature, and a key needs no types.
                hints += [handler.hint(name, place) for place in (None, *range(len(handler.parameters)))]
        self._classes: dict[str, type] = {}
        self._gather([*hints, *_types_in(getattr(stage, "initial", None), set()), Window], topology.definitions.current)
        inputs = [(edge.upstream, edge.kind, edge.codec.schemas) for edge in edges]
        schemas = repr([inputs, topology.codecs[name].schemas])
        middleware = topology.middleware.get(name, ())
        upgrades = [topology.upgrades.get(event_type(cls)) for cls in events]
        self.code: Fingerprint = fingerprint([stage, events, self._classes, schemas, middleware, upgrades])
        self._may_share = isinstance(stage, TopN)  # It keeps an event in two places, and never changes one.

    def _gather(self, hints: Iterable[Any], current: Current) -> None:
        for hint in hints:
            self._gather([type(each) if isinstance(each, Enum) else each for each in get_args(hint)], current)
            if isinstance(cls := get_origin(hint) or hint, type) and cls.__name__ not in self._classes:
                cls = current(cls)
                if is_record(cls) or is_named_tuple(cls) or issubclass(cls, Enum):
                    self._classes[cls.__name__] = cls
                    self._gather(_field_hints(cls), current)

    def dump(self, saved: Any, parts_max: float) -> tuple[str, int]:
        """The text, and how many parts it has. Raises `Unstorable` or `TooLarge`."""
        audit = _Audit(self._classes, self.code.reached, self._may_share, parts_max)
        try:
            audit.check_all([saved])
        except RecursionError:
            raise Unstorable("contains itself, or is nested too deeply") from None
        return tagged.dumps(saved, self._classes), audit.parts

    def parse(self, text: str) -> Any:
        return tagged.loads(text, self._classes)


def _field_hints(cls: Any) -> list[Any]:
    if hasattr(cls, "model_fields"):
        return [field.annotation for field in cls.model_fields.values()]
    try:
        return list(get_type_hints(cls).values())
    except (NameError, TypeError):  # A class that stays unknown only means refolding.
        return list(getattr(cls, "__annotations__", {}).values())


def _types_in(value: Any, seen: set[int]) -> list[type]:
    if type(value) in IMMUTABLE or id(value) in seen:
        return []
    seen.add(id(value))
    parts: Iterable[Any] = ()
    if is_record(type(value)):
        parts = [getattr(value, name, None) for name in record_class(type(value)).fields]
    elif isinstance(value, dict):
        parts = [*value, *value.values()]
    elif isinstance(value, _SEQUENCES + _SETS):
        parts = value
    return list(dict.fromkeys([type(value), *(cls for part in parts for cls in _types_in(part, seen))]))


class _Audit:
    """Refuses what tagged JSON would convert or take apart, as it may in an event but not in a state."""

    def __init__(self, classes: dict[str, type], outside: Collection[int], may_share: bool, parts_max: float) -> None:
        self._classes = classes
        self._seen = set(outside)
        self._may_share = may_share
        self._parts_max = parts_max
        self.parts = 0

    def check_all(self, values: Collection[Any]) -> None:
        self.parts += len(values)
        if self.parts > self._parts_max:
            raise TooLarge
        if not _PLAIN.issuperset(map(type, values)):
            for value in values:
                if type(value) not in _PLAIN:
                    self._check(value)

    def _check(self, value: Any) -> None:
        kind = type(value)
        if kind in _SEQUENCES:
            self._claim(value, kind is not tuple)
            self.check_all(value)
        elif kind in _MAPPINGS:
            self._claim(value, True)
            self._check_keys(value)
            self.check_all(value.values())
        elif kind in _SETS:
            self._claim(value, kind is set)
            self._check_keys(value)
            if not any(map(_is_salted, value)) and list(kind(sorted(value, key=repr))) != list(value):
                raise Unstorable("holds a set that would come back in another order")
        elif kind is dt.datetime:
            if is_foreign(value.tzinfo):
                raise Unstorable(f"holds the time zone {value.tzinfo!r}")
        elif self._classes.get(kind.__name__) is kind:
            if not isinstance(value, Enum):
                self._check_record(value)
        elif kind is not tagged.textual_class(kind.__name__):
            raise Unstorable(f"holds a {kind.__name__}, which is not a plain value or a class that the stage names")

    def _claim(self, value: Any, is_mutable: bool) -> None:
        if is_mutable and not self._may_share:
            if id(value) in self._seen:
                raise Unstorable(f"holds a {type(value).__name__} that is in another place too")
            self._seen.add(id(value))

    def _check_keys(self, keys: Collection[Any]) -> None:
        self.check_all(keys)
        if not {str, int}.issuperset(map(type, keys)) and any(map(_is_found_by_identity, keys)):
            raise Unstorable("has a key that equals no copy of itself")

    def _check_record(self, value: Any) -> None:
        kind, own = type(value), getattr(value, "__dict__", {})
        if is_named_tuple(kind) and not own:
            return self.check_all(value)
        if isinstance(value, (*_SEQUENCES, *_SETS, dict)):
            raise Unstorable(f"holds a {kind.__name__}, which is a container as well as a record")
        access = record_class(kind)
        self._claim(value, not access.frozen)
        if own.keys() - access.fields or getattr(value, "__pydantic_private__", None) is not None:
            raise Unstorable(f"holds a {kind.__name__} with attributes beside its fields")
        self.check_all([getattr(value, name, None) for name in access.fields])
        if access.has_extra:
            self.check_all([value.__pydantic_extra__])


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
