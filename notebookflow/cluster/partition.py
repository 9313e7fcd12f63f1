"""Which shard a key belongs to. Equal keys get the same one in every process, on every machine, in every run."""

from __future__ import annotations

import datetime as dt
import zlib
from collections.abc import Sequence
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np

from notebookflow.archive.reading.fields import fields_of
from notebookflow.errors import WiringError
from notebookflow.events.codec import Events
from notebookflow.graph.keys import Key

Hashes = np.ndarray[Any, np.dtype[np.uint64]]

_MIXER = np.uint64(0x9E3779B97F4A7C15)  # A CRC alone is linear, so keys with a pattern could crowd one shard.


def key_hashes(key: Key, events: Events) -> Hashes:
    if key.handler:
        columns = [_hashes(list(map(key.of, events.decode())))]
    else:
        columns = [_field_hashes(name, events) for name in key.fields]
    mixed: Hashes = np.zeros(len(events), np.uint64)
    for column in columns:
        mixed = (mixed + column) * _MIXER
    return mixed


def shards_of(hashes: Hashes, count: int) -> Hashes:
    return (hashes >> np.uint64(32)) % np.uint64(count)


def _field_hashes(name: str, events: Events) -> Hashes:
    """A column of text or integers is hashed once for each distinct value, and no event is built."""
    field = fields_of(events).get(name) if events.codec.only else None
    if field is None or field.array is None or field.schema["type"] not in ("str", "int"):
        return _hashes([getattr(event, name) for event in events.decode()])
    encoded = field.array.dictionary_encode(null_encoding="encode")
    hashes: Hashes = _hashes(encoded.dictionary.to_pylist())[encoded.indices.to_numpy()]
    return hashes


def _hashes(values: Sequence[Any]) -> Hashes:
    return np.fromiter((zlib.crc32(_text(value).encode()) for value in values), np.uint64, len(values))


def _text(value: Any) -> str:
    """The same for values that are equal, such as 1, 1.0 and Decimal("1.00"), or one instant in two zones."""
    match value:
        case Enum():
            return _text(value.value)
        case str():
            return value
        case int():
            return f"{value:x}"
        case float() | Decimal():
            if not Decimal(value).is_finite():
                return str(float(value))
            above, below = value.as_integer_ratio()
            return f"{above:x}" if below == 1 else f"{above:x}/{below:x}"
        case tuple():
            return ",".join(map(_text, value))
        case frozenset():
            return ",".join(sorted(map(_text, value)))
        case dt.time() if value.utcoffset() is None:
            return str(value)
        case dt.datetime() if value.utcoffset() is not None:
            return str(value - dt.datetime(1970, 1, 1, tzinfo=dt.UTC))
        case None | bytes() | dt.date() | dt.timedelta() | UUID() | PurePath():
            return str(value)
    raise WiringError(f"partition_by= cannot shard by a {type(value).__name__}. Use text, a number, a date or a UUID.")
