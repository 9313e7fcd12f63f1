"""An effect's arguments as its journal has them: plain values that identify the call, with credentials left out."""

from __future__ import annotations

import json
from collections.abc import Callable
from enum import Enum
from functools import lru_cache
from hashlib import sha256
from typing import Any

from notebookflow.events import tagged
from notebookflow.events.records import extra_fields, is_record, record_class
from notebookflow.events.schema import describe
from notebookflow.secrecy import MASK, SECRET_CHARACTERS_MIN, is_secret_name, is_wrapped, remember, scrub


def masked(value: Any, on_text: Callable[[str], str]) -> Any:
    """`value` with each credential masked and remembered, records as dicts, and other text put through `on_text`."""
    kind = type(value)
    if kind is str:
        return on_text(value)
    if value is None or kind in (int, float, bool):
        return value
    if is_wrapped(kind):
        return _mask(value)
    if isinstance(value, type):
        return _class_label(value)
    if is_record(kind):
        fields = {name: getattr(value, name) for name in record_class(kind).fields}
        value = fields | ((record_class(kind).is_model and extra_fields(value)) or {})
    if isinstance(value, dict):
        return {key: _mask(item) if _is_credential(key, item) else masked(item, on_text) for key, item in value.items()}
    if kind is tuple and len(value) == 2 and _is_credential(*value):  # A header, as a pair.
        return value[0], _mask(value[1])
    return kind(masked(item, on_text) for item in value) if kind in (list, tuple) else value


def _is_credential(name: Any, value: Any) -> bool:
    return not isinstance(value, int | float | None) and isinstance(name, str) and is_secret_name(name)


def _mask(secret: Any) -> str:
    remember(secret)
    for part in secret.values() if isinstance(secret, dict) else secret if isinstance(secret, list | tuple) else ():
        _mask(part)
    return MASK


@lru_cache(maxsize=256)
def _class_label(cls: type) -> str:
    """A class that is given as an argument counts by its name and its shape."""
    if issubclass(cls, Enum):
        shape = repr([member.value for member in cls])
    elif is_record(cls):
        shape = json.dumps(describe(cls)[0], default=str)
    else:
        return cls.__name__
    return f"{cls.__name__}#{sha256(shape.encode()).hexdigest()[:8]}"


def identifying(values: dict[str, Any]) -> str:
    """The text that tells one call from another. It does not depend on which credentials are known so far."""
    return tagged.dumps(masked(values, str), None)


def shown(values: dict[str, Any]) -> str:
    """The text that is written down."""
    return tagged.dumps(masked(values, lambda text: scrub(text) if len(text) >= SECRET_CHARACTERS_MIN else text), None)
