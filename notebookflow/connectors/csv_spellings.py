"""Numbers, dates and booleans as people write them, respelled by Arrow kernels in the one form that validation takes.

What is not recognised is left as it is, for validation to refuse. What has two readings is never guessed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NUMBERS = {name[:size]: str(number) for number, name in enumerate(_MONTHS, 1) for size in (3, 4, 9)}
_BOOLEANS = dict.fromkeys(["true", "t", "yes", "y", "on", "1"], "true")
_BOOLEANS |= dict.fromkeys(["false", "f", "no", "n", "off", "0"], "false")

_GAP = r"[ '\x{a0}\x{2009}\x{202f}\x{2019}]"
_TAIL = r"(?P<rest>(?:[T ,].*)?)$"
_WEEKDAY = r"^(?i:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_EITHER_ORDER = r"^(?P<a>\d\d?)[/.-] ?(?P<b>\d\d?)[/.-] ?(?P<y>\d{4}|\d\d)" + _TAIL
_ONE_ORDER = (
    r"^(?P<y>\d{4})[/.-](?P<m>\d\d?)[/.-](?P<d>\d\d?)" + _TAIL,
    r"^(?P<y>[12]\d{3})(?P<m>\d\d)(?P<d>\d\d)" + _TAIL,
    _WEEKDAY + r"(?P<d>\d\d?)(?:st|nd|rd|th|\.)?[ /-]?(?P<m>[A-Za-z]{3,9})[.,]?[ /-]?(?P<y>\d{4}|\d\d)" + _TAIL,
    _WEEKDAY + r"(?P<m>[A-Za-z]{3,9})\.?[ /-](?P<d>\d\d?)(?:st|nd|rd|th)?,?[ /-](?P<y>\d{4})" + _TAIL,
)
_CLOCK = (
    r"^(?P<day>\d{4}-\d\d-\d\d)(?:T|,? +)(?P<h>\d\d?)(?P<m>:\d\d)(?P<s>(?::\d\d(?:[.,]\d+)?)?)[ \x{202f}]?"
    r"(?P<half>(?i:[ap]m)?) ?(?P<zone>(?:Z|UTC|GMT)?(?:[+-]\d\d(?::?\d\d)?)?)$"
)
_ISO = r"^\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d)?)?$"


class Spelled(NamedTuple):
    values: pa.Array
    refused: list[tuple[pa.Array, str]]  # Masks of cells, each with what is wrong with them.


def matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, pattern).fill_null(False)


def has(mask: pa.Array) -> bool:
    return bool(pc.any(mask).as_py())


def _sub(cells: pa.Array, pattern: str, replacement: str) -> pa.Array:
    return pc.replace_substring_regex(cells, pattern, replacement)


def _lookup(cells: pa.Array, table: dict[str, str]) -> pa.Array:
    return pa.array(table.values()).take(pc.index_in(pc.utf8_lower(cells), pa.array(table)))


def _parts(cells: pa.Array, pattern: str) -> dict[str, pa.Array]:
    found = pc.extract_regex(cells, pattern)
    return dict(zip(found.type.names, found.flatten(), strict=True))


def _first(if_true: pa.Array, if_false: pa.Array) -> bool | None:
    """Which of two masks is the first to be set."""
    row = pc.index(pc.or_(if_true, if_false).fill_null(False), True).as_py()
    return None if row < 0 else bool(if_true[row].as_py())


def booleans(cells: pa.Array) -> pa.Array:
    return pc.coalesce(_lookup(cells, _BOOLEANS), cells)


def _number(comma: bool) -> str:
    mark, group = (",", r"\.") if comma else (r"\.", ",")
    grouped = rf"[1-9]\d{{0,2}}(?:(?:{group}\d{{3}})+|(?:{_GAP}\d{{3}})+)|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"
    return rf"^[+-]?(?:(?:\d+|{grouped})(?:{mark}\d*)?|{mark}\d+)(?:[eE][+-]?\d+)?$"


def readings(cells: pa.Array) -> tuple[pa.Array, pa.Array, pa.Array]:
    """Cells with their signs in front, and which are numbers with a decimal comma and with a decimal point."""
    if has(matches(cells, r"^[(\x{2212}]|-$")):
        cells = _sub(cells, r"^(?:\(([\d.,][^()]*)\)|\x{2212}(.*)|([\d.,][^-]*)-)$", r"-\1\2\3")
    return cells, matches(cells, _number(True)), matches(cells, _number(False))


def shows_decimal_comma(cells: pa.Array) -> bool | None:
    """What the first number that has only one reading says."""
    _, comma, point = readings(cells)
    return _first(pc.and_not(comma, point), pc.and_not(point, comma))


def numbers(
    cells: pa.Array, whole: bool, commas_delimit: bool, stated: bool | None, settle: Callable[[], bool | None]
) -> Spelled:
    """Whether the column has decimal commas is `stated` by the user, or else is for `settle()` to find in the file."""
    if not has(matches(cells, r"[^0-9-]|-$")):
        return Spelled(cells, [])
    comma = settle() if stated is None and has(matches(cells, "[.,]")) else stated
    if comma is False and not has(matches(cells, r"[^0-9.-]|-$")) and not whole:
        return Spelled(cells, [])
    signed, as_comma, as_point = readings(cells)
    fits, other = (as_comma, as_point) if comma else (as_point, as_comma)
    plain = _sub(signed, rf"^\+|{_GAP}|" + (r"\." if comma else ","), "")
    plain = pc.replace_substring(plain, ",", ".") if comma else plain
    plain = _sub(plain, r"\.0*$", "") if whole else plain
    option = 'Pass decimal="," or decimal="."'
    if comma is None:
        # Between commas, 1.234 is how every program writes a fraction, and "1,234" how a spreadsheet writes a count.
        doubtful = "[.,]" if not commas_delimit else r"\." if whole else ","
        refused = pc.and_(pc.and_(fits, other), matches(cells, doubtful))
        why = f"may have a decimal mark or a thousands separator, and nothing in the file says which. {option}"
    else:
        refused = pc.and_not(other, fits)
        if comma and commas_delimit and stated is None:  # One mistyped cell must not turn every 1.234 into 1234.
            refused = pc.and_(other, matches(cells, r"\."))
        why = f"does not fit this column's decimal {'comma' if comma else 'point'}. {option}, or correct the cell"
    return Spelled(pc.if_else(fits, plain, cells), [(refused, why)])


def _orders(parts: dict[str, pa.Array]) -> tuple[pa.Array, pa.Array]:
    """Which dates can only have the day first, and which only the month."""
    first, second = (pc.greater(parts[name].cast(pa.int8()), 12) for name in "ab")
    return pc.and_not(first, second), pc.and_not(second, first)


def shows_day_first(cells: pa.Array) -> bool | None:
    """What the first date that has only one reading says."""
    return _first(*_orders(_parts(cells, _EITHER_ORDER)))


def _iso(year: pa.Array, month: pa.Array, day: pa.Array, rest: pa.Array) -> pa.Array:
    year = _sub(_sub(year, r"^(69|[7-9]\d)$", r"19\1"), r"^(\d\d)$", r"20\1")  # As strptime reads %y.
    month = pc.coalesce(_lookup(month, _MONTH_NUMBERS), month)
    date = pc.binary_join_element_wise(year, pc.utf8_lpad(month, 2, "0"), pc.utf8_lpad(day, 2, "0"), "-")
    real = matches(date, r"^\d{4}-(?:0[1-9]|1[0-2])-")
    return pc.if_else(real, pc.binary_join_element_wise(date, rest, ""), None)


def dates(cells: pa.Array, stated: bool | None, settle: Callable[[], bool | None]) -> Spelled:
    """Whether the day comes first is `stated` by the user, or else is for `settle()` to find in the file."""
    if pc.all(pc.match_substring_regex(cells, _ISO), min_count=0).as_py():
        return Spelled(cells, [])
    found = (_parts(cells, pattern) for pattern in _ONE_ORDER)
    found_dates = [_iso(each["y"], each["m"], each["d"], each["rest"]) for each in found]
    refused: list[tuple[Any, str]] = []
    parts, option = _parts(cells, _EITHER_ORDER), "Pass dayfirst=True or dayfirst=False"
    if parts["a"].null_count < len(cells):
        day_first = settle() if stated is None else stated
        day, month = (parts["a"], parts["b"]) if day_first else (parts["b"], parts["a"])
        found_dates.append(_iso(parts["y"], month, day, parts["rest"]))
        if stated is None:
            why = f"has a two-digit year, which could be its first part or its last. {option} if it is the last"
            refused.append((matches(parts["y"], r"^\d\d$"), why))
        if day_first is None:
            differ = pc.not_equal(day.cast(pa.int8()), month.cast(pa.int8()))
            why = f"may have the day or the month first, and nothing in the file says which. {option}"
            refused.append((differ, why))
        else:
            why = f"does not have the {'day' if day_first else 'month'} first, as this column does"
            refused.append((_orders(parts)[day_first], f"{why}. {option}, or correct the cell"))
    values = _clocks(pc.coalesce(*found_dates, cells))
    # Validation would take a spreadsheet's day number for seconds since 1970.
    why = "is a number, not a date. In a spreadsheet, format the column as dates before saving"
    return Spelled(values, [*refused, (matches(values, r"^[+-]?\d{1,8}(?:[.,]\d*)?(?:[eE].*)?$"), why)])


def _clocks(cells: pa.Array) -> pa.Array:
    parts = _parts(cells, _CLOCK)
    hour, half = parts["h"].cast(pa.int16()), pc.utf8_lower(parts["half"])
    hour = pc.if_else(pc.and_(pc.equal(half, "am"), pc.equal(hour, 12)), 0, hour)
    hour = pc.if_else(pc.and_(pc.equal(half, "pm"), pc.less(hour, 12)), pc.add(hour, 12), hour)
    seconds = pc.replace_substring(pc.if_else(pc.equal(parts["s"], ""), ":00", parts["s"]), ",", ".")
    zone = _sub(_sub(parts["zone"], "^(?:UTC|GMT)$", "Z"), r"^[A-Z]*([+-]\d\d):?(\d\d)$", r"\1:\2")
    zone = _sub(zone, r"^[A-Z]*([+-]\d\d)$", r"\1:00")
    hours = pc.utf8_lpad(hour.cast(pa.string()), 2, "0")
    return pc.coalesce(pc.binary_join_element_wise(parts["day"], "T", hours, parts["m"], seconds, zone, ""), cells)
