"""A stage's state as text, only if it would come back exactly: the same types, sharing nothing.

Its classes come from the stage's annotations and initial value. No name in a file is ever imported.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from enum import Enum
from typing import Any, get_args, get_origin, get_type_hints

from notebookflow.engine.recovery.fingerprints import Fingerprint, fingerprint
from notebookflow.engine.recovery.tabulating import CONTAINERS, Tabulator, rebuilt
from notebookflow.errors import WiringError
from notebookflow.events import tagged
from notebookflow.events.records import IMMUTABLE, Current, is_named_tuple, is_record, record_class
from notebookflow.events.schema import event_type
from notebookflow.events.tagged import Unstorable
from notebookflow.graph.ranking import TopN
from notebookflow.graph.topology import Topology
from notebookflow.graph.windows import Window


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
        tabulator = Tabulator(self._classes, self.code.reached, self._may_share, parts_max)
        try:
            tabulator.add([saved])
        except RecursionError:
            raise Unstorable("contains itself, or is nested too deeply") from None
        return tagged.dumps(tabulator.table, self._classes), tabulator.parts

    def parse(self, text: str) -> Any:
        (saved,) = rebuilt(tagged.loads(text, self._classes), self._classes)
        return saved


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
    elif isinstance(value, CONTAINERS):
        parts = value
    return list(dict.fromkeys([type(value), *(cls for part in parts for cls in _types_in(part, seen))]))
