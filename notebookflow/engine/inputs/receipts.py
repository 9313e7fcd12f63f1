"""Idempotency keys. Each is journaled, as a hash, in the commit that admits its events, so the two cannot part."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

import pyarrow as pa
from pydantic import BaseModel

from notebookflow.archive.storage.journal import Journal
from notebookflow.events import tagged
from notebookflow.events.defaults import may_be_generated

KEYS_REMEMBERED_MIN = 1_000_000  # For each inbox. Up to twice as many are held, and the older half then goes.
_SCHEMA = pa.schema([("key", pa.binary(16)), ("first", pa.int64()), ("size", pa.int64()), ("content", pa.int64())])


class Receipt(NamedTuple):
    first: int  # The seq of the first event that was admitted under the key.
    size: int
    content: int


def key_hash(key: str) -> bytes:
    return blake2b(key.encode(errors="backslashreplace"), digest_size=16).digest()


def content_hash(events: Sequence[Any]) -> int:
    """Of what the sender gave. A default factory may fill in something else for a retry."""
    text = tagged.dumps(list(map(_given, events)), None)
    return int.from_bytes(blake2b(text.encode(), digest_size=7).digest())


def _given(value: Any) -> Any:
    if isinstance(value, BaseModel):
        fields = vars(value) | (value.model_extra or {})
        return {name: _given(fields[name]) for name in sorted(value.model_fields_set & fields.keys())}
    if dataclasses.is_dataclass(value):  # It does not know which fields were given, so all that could be generated go.
        kept = (field for field in dataclasses.fields(value) if not may_be_generated(field))
        return {field.name: _given(getattr(value, field.name)) for field in kept}
    return list(map(_given, value)) if type(value) is list else value


def as_batch(receipts: Mapping[bytes, Receipt]) -> pa.RecordBatch:
    return pa.record_batch([list(receipts), *zip(*receipts.values(), strict=True)], schema=_SCHEMA)


class Receipts:
    """The keys of one inbox."""

    def __init__(self) -> None:
        self._newer: dict[bytes, tuple[int, int, int]] = {}
        self._older: dict[bytes, tuple[int, int, int]] = {}

    def get(self, key: bytes) -> Receipt | None:
        found = self._newer.get(key) or self._older.get(key)
        return Receipt(*found) if found else None

    def update(self, receipts: Mapping[bytes, tuple[int, int, int]]) -> None:
        if len(self._newer) >= KEYS_REMEMBERED_MIN:
            self._older, self._newer = self._newer, {}
        self._newer.update(receipts)

    def restore(self, journal: Journal) -> None:
        for batch in journal.batches(max(0, journal.rows - KEYS_REMEMBERED_MIN)):
            keys, *parts = (column.to_pylist() for column in batch.columns)
            self.update(dict(zip(keys, zip(*parts, strict=True), strict=True)))
