"""Arrays of numbers and text, made from buffers.

`pa.array` and `to_numpy` import pandas when first called, which takes ten times as long as a small run.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

TEXT = pa.large_string()
Indices = np.ndarray[Any, np.dtype[np.int64]]


def packed(code: str, numbers: Sequence[Any]) -> bytes:
    """`struct` fills a buffer two or three times as fast as numpy or Arrow would."""
    return struct.Struct(f"{len(numbers)}{code}").pack(*numbers)


def to_indices(numbers: Sequence[int]) -> Indices:
    """A read-only array."""
    return np.frombuffer(packed("q", numbers), np.int64)


def _bits(flags: Any) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def booleans(flags: bytes) -> pa.Array:
    return pa.Array.from_buffers(pa.bool_(), len(flags), [None, _bits(np.frombuffer(flags, np.bool_))], 0)


def positions(indices: Indices, present: Any = None) -> pa.Array:
    """For `take`. They are null wherever the mask `present` is false."""
    buffers = [None if present is None else _bits(present), pa.py_buffer(np.ascontiguousarray(indices, np.int64))]
    return pa.Array.from_buffers(pa.int64(), len(indices), buffers)


def integers(array: pa.Array) -> Indices:
    """A view of an int64 array. What stands in the place of a null means nothing."""
    return np.frombuffer(array.buffers()[1], np.int64, len(array), array.offset * 8)


def texts(values: Sequence[str]) -> pa.Array:
    joined = "".join(values)
    data, lengths = joined.encode(), [0]
    lengths += map(len, values if joined.isascii() else map(str.encode, values))
    offsets = np.add.accumulate(to_indices(lengths))
    return pa.Array.from_buffers(TEXT, len(values), [None, pa.py_buffer(offsets), pa.py_buffer(data)], 0)
