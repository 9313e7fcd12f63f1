"""When two outputs are the same: in type and in every digit, with nan equal to nan."""

from __future__ import annotations

import math
from collections import OrderedDict
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from notebookflow.events import kernels as pc
from notebookflow.events.columns import UNSET

Mask = npt.NDArray[np.bool_]


def same_value(before: Any, after: Any, rtol: float) -> bool:
    """`rtol` applies to floats alone, however deeply nested."""
    kind = type(before)
    if kind is not type(after):
        return False
    if kind is int or kind is str:
        return bool(before == after)
    if kind is float and rtol and math.isclose(before, after, rel_tol=rtol):
        return True
    if isinstance(before, dict) and kind is not OrderedDict:
        olds, news = ({repr(key): value for key, value in side.items()} for side in (before, after))
        return olds.keys() == news.keys() and all(same_value(olds[key], news[key], rtol) for key in olds)
    if kind in (list, tuple):
        return len(before) == len(after) and all(same_value(*pair, rtol) for pair in zip(before, after, strict=True))
    if kind in (set, frozenset):
        return set(map(repr, before)) == set(map(repr, after))
    return repr(before) == repr(after)


def stored_apart(before: pa.Array, after: pa.Array) -> Mask:
    """Which rows of two arrays of one type are stored differently. The others are certain to be the same."""
    bits = _as_bits(before.type)
    return _apart(before.view(bits), after.view(bits))


def _apart(before: pa.Array, after: pa.Array) -> Mask:
    if before.equals(after):
        return np.zeros(len(before), np.bool_)
    apart = _mask(before.is_null()) != _mask(after.is_null())
    if pa.types.is_struct(before.type):
        for name, old, new in zip(before.type.names, before.flatten(), after.flatten(), strict=True):
            if name != UNSET:
                apart |= _apart(old, new)
    elif pa.types.is_list(before.type):
        old, new = (side.value_lengths().fill_null(0).to_numpy() for side in (before, after))
        apart |= old != new
        rows = np.flatnonzero(~apart)
        apart[np.repeat(rows, old[rows])[_apart(before.take(rows).flatten(), after.take(rows).flatten())]] = True
    else:
        apart |= _mask(pc.not_equal(before, after).fill_null(False))
    return np.asarray(apart)


def _mask(flags: pa.Array) -> Mask:
    return np.asarray(flags.to_numpy(zero_copy_only=False))


def _as_bits(kind: pa.DataType) -> pa.DataType:
    """The same layout with integers for floats, because to Arrow nan differs from nan and -0.0 equals 0.0."""
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _as_bits(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_as_bits(kind.value_type))
    return pa.int64() if kind == pa.float64() else kind
