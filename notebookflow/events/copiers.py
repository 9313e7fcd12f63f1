"""A copy of one event, or of the parts that it shares, led by its columns: what cannot change is never visited.

The event has not been checked yet, so anything of an unexpected type goes to the general `copy_value`.
"""

from __future__ import annotations

from collections.abc import Callable
from sys import getrefcount
from typing import Any

from notebookflow.events.columns import Items, Optional, Pairs, Record, Variant
from notebookflow.events.records import copy_value
from notebookflow.events.scalars import Column

Copier = Callable[[Any], Any]


def _count_inside(container: list[Any]) -> int:
    return getrefcount(container[0])


_ONLY_INSIDE = _count_inside([object()])  # The reference count of a part that only its container holds.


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


def detacher_for(column: Column) -> Copier | None:
    """For a value that nothing else holds: the same, with a copy in place of each part that something else does.

    None if it has no part that can change.
    """
    if isinstance(column, Optional):
        return detacher_for(column.inner)
    if isinstance(column, Record):
        is_plain_model = column.access and column.access.is_model and not column.access.has_extra
        return None if not column.nested else _model_detacher(column) if is_plain_model else copy_value
    if isinstance(column, Variant):
        options = {option.cls: detacher_for(option) or _itself for option in column.options.values()}
        is_flat = all(detach is _itself for detach in options.values())
        return None if is_flat else lambda value: options.get(type(value), copy_value)(value)
    if isinstance(column, Items | Pairs) and not column.item.mutable:
        return None
    if isinstance(column, Items) and column.kind is list:
        return _list_detacher(column.item)
    return copier_for(column) if column.mutable else None


def _itself(value: Any) -> Any:
    return value


def _model_detacher(record: Record) -> Copier:
    cls = record.cls
    parts = [(name, copier_for(each), detacher_for(each)) for name, each in record.fields.items() if each.mutable]

    def detach_model(model: Any) -> Any:
        if type(model) is not cls:
            return copy_value(model)
        values = model.__dict__
        for name, copy, detach in parts:
            if values.get(name) is None:
                pass
            elif getrefcount(values[name]) > _ONLY_INSIDE:
                values[name] = copy(values[name])
            elif detach:
                values[name] = detach(values[name])
        return model

    return detach_model


def _list_detacher(item: Column) -> Copier:
    copy, detach = copier_for(item), detacher_for(item)

    def detach_list(items: Any) -> Any:
        if type(items) is not list:
            return copy_value(items)
        for place in range(len(items)):
            if getrefcount(items[place]) > _ONLY_INSIDE:
                items[place] = copy(items[place])
            elif detach:
                items[place] = detach(items[place])
        return items

    return detach_list
