"""A duration is a `timedelta` or text such as "5min". Inside, it is a whole number of microseconds."""

from __future__ import annotations

import datetime as dt
import re
from fractions import Fraction

from notebookflow.errors import WiringError

Duration = dt.timedelta | str

SECOND = 1_000_000
_UNITS = {
    name: size
    for names, size in (
        ("w week weeks", 604_800 * SECOND),
        ("d day days", 86_400 * SECOND),
        ("h hr hour hours", 3_600 * SECOND),
        ("min m mins minute minutes", 60 * SECOND),
        ("s sec secs second seconds", SECOND),
        ("ms", 1_000),
        ("us", 1),
    )
    for name in names.split()
}
_PART = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([A-Za-z]+)\s*")


def microseconds(option: str, duration: Duration, may_be_zero: bool = False) -> int:
    """
    >>> microseconds("size", "1h 30min")
    5400000000
    """
    total: Fraction | int | None = None
    if isinstance(duration, dt.timedelta):
        total = duration // dt.timedelta(microseconds=1)
    elif isinstance(duration, str) and duration.strip() and not _PART.sub("", duration):
        # To pandas "M" and "MS" are months, which have no fixed length.
        parts = [(number, unit if unit in ("M", "MS") else unit.lower()) for number, unit in _PART.findall(duration)]
        if all(unit in _UNITS for _, unit in parts):
            total = sum(Fraction(number) * _UNITS[unit] for number, unit in parts)
    if total is None or total != int(total):
        raise WiringError(
            f'{option} takes a timedelta or text such as "250ms", "10s", "5min", "2h", "1d" or "1w", not {duration!r}.'
        )
    if total < (0 if may_be_zero else 1):
        raise WiringError(
            f"{option} must be {'zero or more' if may_be_zero else 'longer than zero'}, not {duration!r}."
        )
    return int(total)


def seconds(option: str, duration: Duration, may_be_zero: bool = False) -> float:
    return microseconds(option, duration, may_be_zero) / SECOND


def duration_text(count: int) -> str:
    """
    >>> duration_text(300_000_000)
    '5min'
    """
    unit = next(name for name, size in _UNITS.items() if count % size == 0)
    return f"{count // _UNITS[unit]}{unit}" if count else "0s"
