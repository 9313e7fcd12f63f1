"""The kernels of an aggregate. Each keeps one value for every slot, and folds a batch into them in order of arrival.

So a sum of floats is the same however the rows were batched. None and NaN are skipped, as in pandas.
"""

from __future__ import annotations

import datetime as dt
import decimal
from collections.abc import Callable
from functools import cached_property
from math import isqrt, nan
from typing import Any

import numpy as np
import pyarrow as pa

from notebookflow.engine.operators.grouping import Rows, Values, distinct, take
from notebookflow.events import kernels as pc
from notebookflow.events.codec import Indices
from notebookflow.events.columns import Event, Optional
from notebookflow.events.scalars import Notes
from notebookflow.graph.aggregates import kind_of

Array = np.ndarray[Any, Any]

SUM_DIGITS_MAX = 1000  # A sum of Decimals is exact up to this many digits, and fails past them.
_SUMS = decimal.Context(SUM_DIGITS_MAX, traps=[decimal.Inexact, decimal.InvalidOperation])
_MEANS = decimal.Context(28, decimal.ROUND_HALF_EVEN)
_EXACT_IN_FLOAT = 2**53
_BLANK = {"count": 0, "sum": 0, "held": None}


class Batch:
    """Rows, and for each its place among the distinct slots that they fall in."""

    def __init__(self, rows: Rows, codes: Indices, slots: Indices) -> None:
        self.rows = rows
        self.codes = codes
        self.slots = slots

    @cached_property
    def sizes(self) -> Indices:
        return np.bincount(self.codes, minlength=len(self.slots))

    @cached_property
    def order(self) -> Indices:
        """The rows by slot, then by arrival. Narrow integers sort faster."""
        return np.argsort(self.codes.astype(np.min_scalar_type(len(self.slots))), kind="stable")

    def scan(self, combine: np.ufunc, before: Array, values: Array) -> Array:
        """For each row, what its slot had before, combined with the slot's values up to that row one at a time."""
        sizes, running = self.sizes, values[self.order]
        starts = np.cumsum(sizes) - sizes
        running[starts] = combine(before, running[starts])
        # Long groups one by one and short ones side by side, so that neither loop is long.
        is_long = sizes > isqrt(len(values))
        for start, size in zip(starts[is_long].tolist(), sizes[is_long].tolist(), strict=True):
            running[start : start + size] = combine.accumulate(running[start : start + size])
        places, left = starts[~is_long], sizes[~is_long]
        while len(places := places[left > 1] + 1):
            left = left[left > 1] - 1
            running[places] = combine(running[places - 1], running[places])
        result = np.empty_like(running)
        result[self.order] = running
        return result


class Measure:
    def __init__(self, record: Event, field: str, function: str) -> None:
        self._field = field
        self._function = function
        column = record.fields[field]
        self._column = column if isinstance(column, Optional) else Optional(column)  # `every` adds rows of Nones.
        self._kind = kind_of(record.schema["fields"][field])
        self._cells: dict[str, Array] = {}

    def grow(self, slots: int) -> None:
        for name, cells in self._cells.items():
            if len(cells) < slots:
                self._cells[name] = np.concatenate([cells, np.full(slots, _BLANK[name], cells.dtype)])

    def cells(self, slots: int) -> dict[str, tuple[bool, list[Any]]]:
        """For a checkpoint: whether each kind of cell holds Python objects, and its values."""
        return {name: (cells.dtype == object, cells[:slots].tolist()) for name, cells in self._cells.items()}

    def fill(self, saved: dict[str, tuple[bool, list[Any]]]) -> None:
        for name, (has_objects, values) in saved.items():
            self._cells[name] = np.fromiter(values, object if has_objects else self._cells[name].dtype, len(values))

    def save(self, slots: Indices, known: int) -> Callable[[], None]:
        """What would put these slots back as they are, and clear those from `known` on."""
        slots = slots[slots < known]
        saved = {name: cells[slots] for name, cells in self._cells.items()}

        def restore() -> None:
            for name, cells in saved.items():
                self._cells[name][slots], self._cells[name][known:] = cells, _BLANK[name]

        return restore

    def fold(self, batch: Batch, shown: Indices | None) -> Values:
        """Take in a batch, and give the values as they stood after each of the rows `shown`."""
        raise NotImplementedError

    def values(self, slots: Indices) -> Values:
        raise NotImplementedError

    def _present(self, values: Values) -> Array:
        if isinstance(values, list):
            return np.array([value is not None for value in values], np.bool_)
        missing = values.is_null(nan_is_null=True)
        return np.logical_not(missing.to_numpy(zero_copy_only=False))  # type: ignore[no-any-return]


class Count(Measure):
    def __init__(self, record: Event, field: str, function: str) -> None:
        super().__init__(record, field, function)
        self._cells["count"] = np.zeros(0, np.int64)

    def fold(self, batch: Batch, shown: Indices | None) -> Values:
        return pa.array(self._count(batch, self._present(batch.rows.column(self._field)), shown))

    def _count(self, batch: Batch, present: Array, shown: Indices | None) -> Array:
        counts = self._cells["count"]
        before = counts[batch.slots]
        counts[batch.slots] += batch.sizes - np.bincount(batch.codes[~present], minlength=len(before))
        return before[:0] if shown is None else batch.scan(np.add, before, present.astype(np.int64))[shown]

    def values(self, slots: Indices) -> Values:
        return pa.array(self._cells["count"][slots])


class Sum(Count):
    """Also the mean. Integers are added in 64 bits until that could overflow, and as Python's from then on."""

    def __init__(self, record: Event, field: str, function: str) -> None:
        super().__init__(record, field, function)
        self._cells["sum"] = np.zeros(0, {"float": np.float64, "Decimal": object}.get(self._kind, np.int64))

    def fold(self, batch: Batch, shown: Indices | None) -> Values:
        column = batch.rows.column(self._field)
        present = self._present(column)
        terms, sums = self._terms(column, present), self._cells["sum"][batch.slots]
        if terms.dtype == sums.dtype == np.int64 and _largest(sums) + _largest(terms) * len(terms) >= 2**63:
            terms = terms.astype(object)
        if terms.dtype != sums.dtype:
            self._cells["sum"] = self._cells["sum"].astype(object, copy=False)
            terms, sums = terms.astype(object), sums.astype(object)
        with decimal.localcontext(_SUMS), np.errstate(all="ignore"):
            running = sums[:0] if shown is None else batch.scan(np.add, sums, terms)[shown]
            np.add.at(sums, batch.codes, terms)
        self._cells["sum"][batch.slots] = sums
        return self._finish(running, self._count(batch, present, shown))

    def _terms(self, column: Values, present: Array) -> Array:
        if isinstance(column, list) or self._kind == "Decimal":
            terms = np.array(column if isinstance(column, list) else self._column.decode(column), object)
        else:
            numbers = column if self._kind == "float" else column.cast(pa.int64())
            terms = (numbers.fill_null(0) if numbers.null_count else numbers).to_numpy()
        return terms if present.all() else np.where(present, terms, 0)

    def values(self, slots: Indices) -> Values:
        return self._finish(self._cells["sum"][slots], self._cells["count"][slots])

    def _finish(self, sums: Array, counts: Array) -> Values:
        is_mean, empty = self._function == "mean", counts == 0
        too_wide = is_mean and sums.dtype == np.int64 and _largest(sums) > _EXACT_IN_FLOAT
        if sums.dtype == object or too_wide:
            return list(map(self._exactly, sums.tolist(), counts.tolist()))
        if self._kind == "timedelta":
            return pa.array(_rounded(sums, np.maximum(counts, 1)) if is_mean else sums, pa.duration("us"), mask=empty)
        return pa.array(sums / np.maximum(counts, 1) if is_mean else sums, mask=empty)

    def _exactly(self, total: Any, count: int) -> Any:
        if not count:
            return None
        if self._kind == "timedelta":
            return dt.timedelta(microseconds=_rounded(total, count) if self._function == "mean" else total)
        if self._function == "sum":
            return total
        return _MEANS.divide(total, count) if self._kind == "Decimal" else total / count


def _rounded(total: Any, count: Any) -> Any:
    """The nearest whole quotient, halves to even, as when a timedelta is divided."""
    whole, rest = divmod(total, count)
    return whole + (2 * rest + whole % 2 > count)


def _largest(numbers: Array) -> int:
    return max(-int(numbers.min(initial=0)), int(numbers.max(initial=0)))


class Pick(Measure):
    """Min, max, first and last: the value with the lowest score, and of those the earliest."""

    def __init__(self, record: Event, field: str, function: str) -> None:
        super().__init__(record, field, function)
        self._cells["held"] = np.zeros(0, object)

    def values(self, slots: Indices) -> Values:
        return self._cells["held"][slots].tolist()

    def fold(self, batch: Batch, shown: Indices | None) -> Values:
        held = len(batch.slots)
        pool = self._pool(self._cells["held"][batch.slots].tolist(), batch.rows.column(self._field))
        codes = np.concatenate([np.arange(held), batch.codes])
        places = np.flatnonzero(self._present(pool))
        winners, picks = np.arange(held), batch.codes  # Where nothing is present, the None that was held.
        if len(places):
            scores, groups = self._scores(pool, places), codes[places]
            if self._kind == "datetime" and self._function in ("min", "max"):
                self._check_comparable(take(pool, places), groups)
            best = np.full(held, scores.max())
            np.minimum.at(best, groups, scores)
            tied = np.flatnonzero(scores == best[groups])
            winners[groups[tied]] = len(pool)
            np.minimum.at(winners, groups[tied], places[tied])
            if shown is not None:
                ranked = places[np.argsort(scores, kind="stable")]
                ranks = np.full(len(pool), len(ranked))
                ranks[ranked] = np.arange(len(ranked))
                running = batch.scan(np.minimum, ranks[:held], ranks[held:])
                picks = np.where(running < len(ranked), ranked.take(running, mode="clip"), picks)
        changed = np.flatnonzero(winners >= held)
        won = take(pool, winners[changed])
        won = won if isinstance(won, list) else self._column.decode(won)
        self._cells["held"][batch.slots[changed]] = np.fromiter(won, object, len(won))
        return [] if shown is None else take(pool, picks[shown])

    def _pool(self, held: list[Any], column: Values) -> Values:
        """What the slots hold, then the batch's values."""
        if isinstance(column, list):
            return held + column
        notes = Notes()
        array = self._column.encode(held, notes)
        return held + self._column.decode(column) if notes.overflowed else pa.concat_arrays([array, column])

    def _check_comparable(self, moments: pa.Array, groups: Indices) -> None:
        is_naive = moments.field("zone").is_null().to_numpy(zero_copy_only=False)
        if 0 < is_naive.sum() < len(moments) and np.isin(groups[is_naive], groups[~is_naive]).any():
            raise TypeError(f"{self._field!r} has datetimes with a time zone and without, which cannot be compared")

    def _scores(self, pool: Values, places: Indices) -> Array:
        if self._function in ("first", "last"):
            return places if self._function == "first" else -places
        scores = self._ascending(pool if len(places) == len(pool) else take(pool, places))
        return scores if self._function == "min" else -scores if self._kind == "float" else ~scores

    def _ascending(self, values: Values) -> Array:
        """Numbers that are in the same order as the values."""
        if isinstance(values, list):
            return np.unique(np.array(values, object), return_inverse=True)[1]
        if self._kind in ("str", "bytes", "Decimal"):
            codes, firsts = distinct([values])
            sample = values.take(firsts)
            if self._kind == "Decimal":
                return self._ascending(self._column.decode(sample))[codes]
            return pc.rank(sample).to_numpy().astype(np.int64)[codes]  # type: ignore[no-any-return]
        if self._kind == "datetime":
            values = values.field("at")
        numbers: Array = values.to_numpy(zero_copy_only=False)
        return numbers if self._kind == "float" else numbers.astype(np.int64)


def measure_for(record: Event, field: str, function: str) -> Measure:
    return {"count": Count, "sum": Sum, "mean": Sum}.get(function, Pick)(record, field, function)


def or_nan(values: Values) -> Values:
    """For a float field that cannot be None: a slot that has met only NaN."""
    return [nan if value is None else value for value in values] if isinstance(values, list) else values.fill_null(nan)
