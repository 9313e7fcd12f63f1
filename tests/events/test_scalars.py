import datetime as dt
import enum
import ipaddress
import math
import pathlib
import uuid
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping, Sequence
from dataclasses import make_dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pydantic
import pytest
from dateutil import tz
from events.exactness import admitted_values, assert_same, assert_survive, holder, replayed

from notebookflow.events.tagged import NESTING_MAX, Unstorable

PARIS = ZoneInfo("Europe/Paris")
Colour = enum.Enum("Colour", {"RED": "r", "BLUE": "b"})
Level = enum.IntEnum("Level", {"LOW": 1, "HIGH": 2})
Huge = enum.Enum("Huge", {"SMALL": 1, "LARGE": 2**70})
Mixed = enum.Enum("Mixed", {"PAIR": (1, 2), "NOTHING": None, "HALF": 0.5})
Access = enum.Flag("Access", ["READ", "WRITE"])

MOMENTS = [
    dt.datetime(2026, 7, 1, 12, 0, 0, 1),
    dt.datetime(2026, 7, 1, fold=1),
    dt.datetime(2026, 7, 1, 12, tzinfo=PARIS),
    dt.datetime(2026, 10, 25, 2, 30, tzinfo=PARIS),
    dt.datetime(2026, 10, 25, 2, 30, tzinfo=PARIS, fold=1),
    dt.datetime(2026, 3, 29, 2, 30, tzinfo=PARIS),  # The clocks skip this time.
    dt.datetime(2026, 3, 29, 2, 30, tzinfo=PARIS, fold=1),
    dt.datetime(1880, 1, 1, tzinfo=PARIS),
    dt.datetime(2026, 1, 1, tzinfo=dt.UTC),
    dt.datetime(2026, 1, 1, tzinfo=ZoneInfo("UTC")),
    dt.datetime(2026, 1, 1, tzinfo=dt.timezone(dt.timedelta(0), "UTC")),
    dt.datetime(2026, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=5, minutes=45), "Nepal")),
    pydantic.TypeAdapter(dt.datetime).validate_python("2026-01-01T00:00:00-03:30"),
    dt.datetime.min,
    dt.datetime.max,
    dt.datetime.min.replace(tzinfo=dt.timezone(dt.timedelta(hours=14))),
    dt.datetime.max.replace(tzinfo=dt.timezone(dt.timedelta(hours=-12))),
]
VALUES = [
    (bool, [True, False]),
    (float, [math.nan, math.inf, -math.inf, -0.0, 5e-324, 0.1]),
    (int, [0, 2**60 + 1, 2**63 - 1, -(2**63)]),
    (int, [1, 2**63, 2**70, -(2**70), 10**5000]),
    (str, ["", "NA", "null", "007", "a\0b", "é😀"]),
    (bytes, [b"", b"\xff\xfe\0"]),
    (Decimal, [Decimal(text) for text in ("1.10", "0.1234567890123456789012", "-0", "1E+30", "NaN")]),
    (uuid.UUID, [uuid.UUID(int=5)]),
    (Fraction, [Fraction(1, 3)]),
    (complex, [1 + 2j, complex(-0.0, math.inf)]),
    (pathlib.Path, [pathlib.Path("a/b")]),
    (ipaddress.IPv4Address, [ipaddress.IPv4Address("192.0.2.1")]),
    (dt.date, [dt.date.min, dt.date.max]),
    (dt.time, [dt.time(1, 2, 3, 4), dt.time(1, tzinfo=dt.UTC), dt.time(1, tzinfo=PARIS, fold=1)]),
    (dt.timedelta, [dt.timedelta(microseconds=-1), dt.timedelta(days=10**8)]),
    (dt.datetime, MOMENTS),
    (dt.datetime, MOMENTS[:2]),
    (Literal["a", "b"], ["b", "a"]),
    (Literal[1, "1", 2**70], [1, "1", 2**70]),
    (Literal[1, 2**70], [1, 2**70]),
    (int | float | str | bool, [1, 1.0, "1", True]),
    (tuple[int, str], [(1, "a")]),
    (Sequence[int], [[1], (1,)]),
    (Mapping[int, str], [{2: "a", 1: "b"}]),
    (deque[int], [deque([1], 3)]),
    (dict, [{"$": "float", "v": "nan"}, {(1, 2): b"\xff"}, OrderedDict(b=1, a=2), Counter("aab")]),
    (set[int], [set(), {1, 2**70, 2**71}]),
    (dict[int, frozenset[int]], [{2**70: frozenset({2**71}), 2**72: frozenset()}, {}]),
]
ENUMS = [(cls, list(cls)) for cls in (Colour, Level, Huge, Mixed)] + [(Access, [Access(0), Access.READ | Access.WRITE])]


def unchecked(annotation, *values):
    cls = make_dataclass("Holder", [("value", annotation)])
    return [cls(value) for value in values]


@pytest.mark.parametrize(("annotation", "values"), VALUES + ENUMS, ids=lambda each: getattr(each, "__name__", ""))
def test_values_come_back_exactly_wherever_they_are(annotation, values):
    assert_survive(*unchecked(annotation, *values))
    assert_survive(*unchecked(annotation | None, None, *values, None))
    assert_survive(*unchecked(list[annotation], [], values))
    assert_survive(*unchecked(dict[str, tuple[annotation | None, ...]], {"a": (*values, None)}))
    assert_survive(*unchecked(annotation | list[bytes], *values))


def test_any_holds_every_plain_value():
    assert_survive(*unchecked(Any, None, *(values for _, values in VALUES)))


def test_date_arithmetic_agrees_after_a_replay():
    (event,) = replayed(*unchecked(dt.datetime, dt.datetime(2026, 3, 28, 12, tzinfo=PARIS)))
    assert (event.value + dt.timedelta(days=1)).isoformat() == "2026-03-29T12:00:00+02:00"


@pytest.mark.parametrize(
    ("annotation", "value", "words"),
    [
        (int, 1.5, "declared int but holds the float 1.5"),
        (int, 1.0, "declared int"),
        (int, True, "declared int"),
        (int, None, "holds None"),
        (int, np.timedelta64(1, "ns"), "declared int"),
        (float, 2**60 + 1, "declared float"),
        (bool, 1, "declared bool"),
        (str, b"a", "declared str"),
        (str, "\ud800", "cannot be stored"),
        (list[str], "abc", "declared list"),
        (list[int], (1,), "declared list"),
        (Decimal, 1.1, "declared Decimal"),
        (dt.date, dt.datetime(2026, 1, 1), "declared date"),
        (dt.timedelta, dt.timedelta.max, "cannot be stored"),
        (dt.datetime, pd.Timestamp("2026-01-01 00:00:00.000000001"), "nanoseconds"),
        (dt.datetime, pd.NaT, "declared datetime"),
        (dt.datetime, dt.datetime(2026, 1, 1, tzinfo=tz.tzstr("EST5EDT")), "time zone"),
        (Any, dt.datetime(2026, 1, 1, tzinfo=tz.tzstr("EST5EDT")), "time zone"),
        (Any, dt.datetime(2026, 1, 1, tzinfo=dt.timezone(dt.timedelta(microseconds=1))), "finer than a second"),
        (Literal["a"], "b", "one of"),
        (Colour, "r", "declared Colour"),
        (Any, object(), "holds a object"),
        (Any, Colour.RED, "no annotation"),
        (Any, [pydantic.SecretStr("hunter2")], "SecretStr"),
    ],
)
def test_a_value_that_would_change_is_refused_by_field(annotation, value, words):
    with pytest.raises(Unstorable, match=f"field 'value'.*{words}"):
        replayed(*unchecked(annotation, value))


def test_a_value_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(Unstorable, match=f"more than {NESTING_MAX} levels"):
        replayed(*unchecked(Any, loop))


@pytest.mark.parametrize(
    ("annotation", "value", "wanted"),
    [
        (float, 3, 3.0),
        (int, np.int64(2**60 + 1), 2**60 + 1),
        (int, np.uint64(2**64 - 1), 2**64 - 1),
        (float, np.float32(0.5), 0.5),
        (bool, np.True_, True),
        (str, np.str_("a"), "a"),
        (dt.date, np.datetime64("2026-01-01"), dt.date(2026, 1, 1)),
        (dt.datetime, np.datetime64("2026-01-01", "ns"), dt.datetime(2026, 1, 1)),
        (dt.datetime, pd.Timestamp("2026-01-01", tz=PARIS), dt.datetime(2026, 1, 1, tzinfo=PARIS)),
        (dt.datetime, MOMENTS[4].replace(tzinfo=tz.gettz("Europe/Paris")), MOMENTS[4]),
        (dt.datetime, dt.datetime(2026, 1, 1, tzinfo=tz.UTC), dt.datetime(2026, 1, 1, tzinfo=dt.UTC)),
        (dt.timedelta, pd.Timedelta("1s"), dt.timedelta(seconds=1)),
        (Any, MOMENTS[2].replace(tzinfo=tz.gettz("Europe/Paris")), MOMENTS[2]),
        (Any, {"a": [np.int8(1)]}, {"a": [1]}),
    ],
)
def test_a_value_with_an_exact_python_equivalent_becomes_it(annotation, value, wanted):
    assert_same(replayed(*unchecked(annotation, value))[0].value, wanted)
    assert_same(admitted_values(annotation, [value]), [wanted])


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (pydantic.NonNegativeInt, 3),
        (pydantic.StrictStr, "a"),
        (pydantic.FiniteFloat, 1.5),
        (pydantic.condecimal(max_digits=5), "1.10"),
        (pydantic.conlist(int, min_length=1), [1]),
        (pydantic.AwareDatetime, "2026-01-01T00:00:00Z"),
        (pydantic.NaiveDatetime, "2026-01-01T00:00:00"),
        (pydantic.PastDate, "2001-01-01"),
        (pydantic.UUID4, "8f14e45f-ceea-467f-a8d3-0123456789ab"),
        (pydantic.HttpUrl, "https://example.com/a?b=é"),
        (pydantic.AnyUrl | None, "thing://example.com"),
        (pydantic.IPvAnyAddress, "2001:db8::1"),
        (pydantic.JsonValue, {"a": [1, 1.0, None]}),
        (pydantic.Json, '{"a": 1}'),
        (pydantic.Json[list[int]], "[1]"),
        (pydantic.Base64Bytes, b"/w=="),
        (pydantic.SerializeAsAny[int], 1),
        (pydantic.SkipValidation[int], 1),
        (pydantic.RootModel[list[int]], [1]),
    ],
)
def test_pydantic_types_come_back_as_pydantic_made_them(annotation, value):
    assert_same(admitted_values(annotation, [value]), [holder(annotation)(value=value).value])


def test_the_setting_that_pyspark_gives_arrow_moves_no_time(monkeypatch):
    monkeypatch.setenv("PYARROW_IGNORE_TIMEZONE", "1")
    cls = holder(dt.datetime)
    assert_survive(*(cls(value=dt.datetime(2026, 7, 1, 12, tzinfo=zone)) for zone in (PARIS, dt.UTC, None)))
