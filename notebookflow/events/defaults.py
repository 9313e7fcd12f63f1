"""What a field holds in a row that was written before it existed. It must be the same in every replay."""

from __future__ import annotations

import dataclasses
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from typing import Any

from notebookflow.events.records import copy_value, is_record, record_class

_CONSTANT_FACTORIES = (list, dict, set, frozenset, tuple, deque, Counter, OrderedDict, str, bytes, int, float, bool)


class Incompatible(ValueError):
    """Rows of an earlier model cannot be read as today's. The message names the field."""


def _declared(field: Any) -> tuple[Any, Any]:
    """The default factory and the default of a model's or a dataclass's field."""
    if isinstance(field, dataclasses.Field):
        if not hasattr(field.default, "is_required"):
            return field.default_factory, field.default
        field = field.default  # A pydantic dataclass, whose default is a `Field(...)`.
    return field.default_factory, dataclasses.MISSING if field.is_required() else field.default


def may_be_generated(field: dataclasses.Field[Any]) -> bool:
    """Whether its default can differ each time. A dataclass does not know whether that default was used."""
    return _declared(field)[0] not in (None, dataclasses.MISSING, *_CONSTANT_FACTORIES)


def default_of(cls: Any, name: str, path: str) -> Any:
    """A new copy of the field's default. No factory of the user's is called: it could give another value next time."""
    factory, value = _declared((cls.model_fields if record_class(cls).is_model else cls.__dataclass_fields__)[name])
    if factory in _CONSTANT_FACTORIES:
        return factory()
    if is_record(factory):
        return filled(factory, {}, f"{path}.")
    if factory not in (None, dataclasses.MISSING):
        raise Incompatible(f"field {path!r} is new, and its default factory could give each replay another value")
    if value is dataclasses.MISSING:
        raise Incompatible(f"field {path!r} is new and has no default")
    return copy_value(value)


def filled(cls: Any, values: Mapping[str, Any], prefix: str = "", given: Any = None, extra: Any = None) -> Any:
    """A record of those values that it has fields for, and defaults for the rest. No validator runs."""
    access = record_class(cls)
    columns = {
        name: [values[name] if name in values else default_of(cls, name, prefix + name)] for name in access.fields
    }
    extra = (extra or {}) if access.has_extra else None
    names = set(values if given is None else given) & {*access.fields, *(extra or ())}
    return access.build(columns, 1, [names], [extra])[0]
