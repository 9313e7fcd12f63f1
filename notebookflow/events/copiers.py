"""A copy of one event, led by its columns: parts that cannot change are never visited.

The event has not been checked yet, so anything of an unexpected type goes to the general `copy_value`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from notebookflow.events.columns import Items, Optional, Pairs, Record, Variant
from notebookflow.events.records import copy_value
from notebookflow.events.scalars import Column

Copier = Callable[[Any], Any]


def copier_for(column: Column) -> Copier:
    if isinstance(column, Optional):
        return copier_for(column.inner)
    if isinstance(column, Record) and column.access and column.access.is_model and not column.access.has_extra:
        return column.access.copier([(name, copier_for(each)) for name, each in column.fields.items() if each.mutable])
    if isinstance(column, Variant):
        options = {option.cls: copier_for(option) for option in column.options.values()}
        return lambda value: options.get(type(value), copy_value)(value)
    if isinstance(column, Items) and column.kind is list:
        if not column.item.mutable:
            return lambda items: items.copy() if type(items) is list else copy_value(items)
        item = copier_for(column.item)
        return lambda items: list(map(item, items)) if type(items) is list else copy_value(items)
    if isinstance(column, Pairs) and not column.item.mutable:
        return lambda items: items.copy() if type(items) is dict else copy_value(items)
    return copy_value
