"""Old rows through the user's upgrade function. What it returns is checked for its types, and no validator runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import pyarrow as pa

from notebookflow.events.columns import TYPE, Event, Items, Optional, Pairs, Record, Variant
from notebookflow.events.defaults import Incompatible, default_of, filled
from notebookflow.events.records import given_fields
from notebookflow.events.scalars import Choice, Column, Notes
from notebookflow.events.schema import Schema
from notebookflow.events.tagged import Unstorable

Upgrade = Callable[[dict[str, Any]], Any]


def upgraded(old: Schema, new: Event, upgrade: Upgrade, array: pa.Array) -> pa.Array:
    rows = Event(old, {}).decode(array)
    for name, schema in old["fields"].items():
        # Read as dicts, the records in an untyped field could not be told from dicts again.
        if schema == new.schema["fields"].get(name) and "'any'" in repr(schema):
            for row, value in zip(rows, new.fields[name].decode(array.field(name)), strict=True):
                row[name] = value
    results = []
    for row in rows:
        try:
            results.append(upgrade(row))
        except Exception as error:
            raise Incompatible(f"its upgrade function raised {error!r}") from error
    try:
        return new.encode([_built(new, result, "") for result in results], Notes())
    except (Unstorable, Incompatible) as error:
        raise Incompatible(f"in what its upgrade function returned, {error}") from None


def _built(column: Column, value: Any, prefix: str) -> Any:
    """`value` with records for dicts and enum members for their values. What does not fit is left to the codec."""
    match column:
        case Optional() if value is not None:
            return _built(column.inner, value, prefix)
        case Choice() if column.enum and not isinstance(value, Enum):
            return next((member for member in column.enum if member.value == value), value)
        case Items() if isinstance(value, list | tuple | set | frozenset):
            return column.kind(_built(column.item, item, prefix) for item in value)
        case Pairs() if isinstance(value, Mapping):
            return {_built(column.key, key, prefix): _built(column.item, item, prefix) for key, item in value.items()}
        case Variant() if isinstance(value, Mapping) and value.get(TYPE) in column.options:
            return _built(column.options[value[TYPE]], value, prefix)
        case Record() if isinstance(value, Mapping):
            values = {
                name: _built(field, value[name], f"{prefix}{name}.")
                for name, field in column.fields.items()
                if name in value
            }
            extra = {name: item for name, item in value.items() if name not in values and name != TYPE}
            return filled(column.cls, values, prefix, value, extra)
        case Record() if column.defaults and isinstance(value, column.cls):
            for name in set(column.defaults) - given_fields(value):
                default_of(column.cls, name, prefix + name)  # Refuses a value that a factory made up.
    return value
