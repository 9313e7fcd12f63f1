import contextlib
import dataclasses
import datetime as dt
import enum
import math
import random
from decimal import Decimal
from typing import Annotated, Literal
from uuid import UUID

import pandas as pd
import pyarrow as pa
import pydantic
import pytest
from events.exactness import assert_same, holder
from pydantic import BaseModel, ConfigDict, Field, create_model

from notebookflow.events.columnar import OBJECT_ROWS_MAX, table_events, table_rows, table_runs
from notebookflow.events.tables import frame_events, rows_of
from notebookflow.events.validation import validator_for


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 0
    HIGH = 1


HOUR = 3600 * 10**6
FOLD = 1_792_890_000 * 10**6  # Paris turns its clocks back.
INSTANTS = [0, -1, 24 * HOUR, FOLD - 1, FOLD, FOLD + HOUR - 1, FOLD + HOUR, FOLD + 438_000 * HOUR, -900_000 * HOUR]
# An Arrow type, values that kernels should mostly take, and awkward ones.
INTS = (pa.int64(), [0, 1, 7, -3], [2**53 + 1, -(2**63), 2**63 - 1])
BITS = (pa.uint64(), [0, 1], [2, 2**64 - 1])
FLOATS = (pa.float64(), [0.0, -0.0, 1.0, 6.0], [0.1, math.nan, math.inf, 1e19, 2.0**63, -2.5])
INT_TEXT = (pa.string(), ["0", "1", "007", "-12"], ["-0", "-07", "+1", " 1", "1_0", "0x1f", "1.0", "٣", "9" * 19, ""])
REAL_TEXT = (
    pa.large_string(),
    ["1.10", "-0.0", "0.1", "3", "0.000001", "0.000000", "0E-8", "0.1234567890123456789012"],
    [
        "1e5",
        "1E400",
        "nan",
        ".5",
        "5.",
        "1,5",
        "0.0000001",
        "0.0000000",
        "00.1",
        "1\n",
        "-1E-30",
        "6." + "0" * 30 + "1",
    ],
)
WORDS = (pa.string(), ["red", "blue"], ["", "NA", "RED", " red", "ééé", "a\0"])
FLAGS = (pa.string(), ["true", "False", "1", "0", "YES", "n", "Off"], ["2", " true", "", "tRuE"])
DATE_TEXT = (pa.string(), ["2026-01-31", "1969-12-31"], ["2026-02-30", "0000-01-01", "0001-01-01", "20260131", "1"])
NAIVE_TEXT = (
    pa.string(),
    ["2026-01-31T01:02:03", "2026-01-31 01:02", "1900-01-31 01:02:03.25", "2026-01-31"],
    ["2026-01-31T24:00:00", "2026-01-31T01:02:60", "2026-01-31T01:02:03.1234567", "2026-01-31T01", "2026-01-31T01:02Z"],
)
ZONED_TEXT = (
    pa.string(),
    ["2026-01-31T01:02:03Z", "2026-01-31 01:02+05:30", "2026-01-31T01:02:03.5-00:30", "2026-01-31T01:02:03-00:00"],
    ["2026-01-31T01:02:03+24:00", "2026-01-31T01:02:03+0100", "0001-01-01T00:00:00+01:00", "2026-01-31"],
)
STAMPS = [(pa.timestamp("us", zone), INSTANTS, [2**62]) for zone in (None, "UTC", "Europe/Paris", "-03:30")]
STAMPS += [(pa.timestamp("ns"), [0, 86_400 * 10**9], [1, 1000]), (pa.timestamp("s"), [0, -86_400], [5, 2**60])]
DATES = (pa.date32(), [0, -5, 20_000], [2**31 - 1, -719_162])
DECIMALS = (pa.decimal128(20, 2), [Decimal("1.10"), Decimal(0), Decimal("-3")], [Decimal("123456789012345678.91")])
TINY = (pa.decimal128(20, 9), [Decimal(0), Decimal("1.5")], [Decimal("1e-9")])
SPANS = [(pa.duration("ns"), [0, -1000, 10**15], [1]), (pa.duration("s"), [0, 5], [2**62])]
BYTES = (pa.binary(), [b"", b"red"], [b"\xff"])
BOOLS = (pa.bool_(), [True, False], [True])
CODED = (pa.dictionary(pa.int8(), pa.string()), *WORDS[1:])
IDS = (pa.string(), [str(UUID(int=5)), UUID(int=255).hex.upper()], ["5"])
NUMBERS = [INTS, BITS, FLOATS, INT_TEXT, REAL_TEXT, (pa.float32(), [1.0, 3.0], [0.1])]
TIMES = [*STAMPS, DATES, DATE_TEXT, NAIVE_TEXT, ZONED_TEXT]
ANY_SOURCE = [*NUMBERS, *TIMES, *SPANS, WORDS, FLAGS, DECIMALS, BYTES, BOOLS, CODED]


def ruled(kind, **rules):
    return Annotated[kind, Field(**rules)]


# An annotation, a default, and the columns that usually give it.
FIELDS = [
    *((each, 2, NUMBERS) for each in (int, pydantic.NonNegativeInt, ruled(int, lt=7), ruled(int, multiple_of=7))),
    *((each, 2, NUMBERS) for each in (float, pydantic.FiniteFloat, ruled(float, gt=0), pydantic.StrictInt)),
    *((each, "x", [WORDS, CODED]) for each in (str, ruled(str, min_length=3, max_length=3), ruled(str, pattern="^r"))),
    (Annotated[str, pydantic.StringConstraints(to_upper=True)], "x", [WORDS]),
    (Annotated[str, pydantic.StringConstraints(strip_whitespace=True)], "x", [WORDS]),
    (Annotated[int, pydantic.AfterValidator(lambda value: value * 100)], 2, [INTS]),
    *((each, True, [BOOLS, FLAGS, BITS]) for each in (bool, Literal[True])),
    (Literal["red", "blue"], "red", [WORDS, CODED]),
    (Literal[0, 1], 1, [BITS, INT_TEXT, BOOLS]),
    (Literal["red", 1], 1, [WORDS, BITS]),
    (Colour, Colour.RED, [WORDS, CODED]),
    (Level, Level.LOW, [BITS, INT_TEXT]),
    *(
        (each, Decimal("1.0"), [DECIMALS, TINY, REAL_TEXT, INT_TEXT, INTS])
        for each in (Decimal, ruled(Decimal, ge=0, le=6), ruled(Decimal, max_digits=4, decimal_places=2))
    ),
    *((each, dt.date(2020, 1, 1), TIMES) for each in (dt.date, ruled(dt.date, ge=dt.date(1970, 1, 1)))),
    *((each, dt.datetime(2020, 1, 1), TIMES) for each in (dt.datetime, pydantic.AwareDatetime, pydantic.NaiveDatetime)),
    *((each, dt.timedelta(1), SPANS) for each in (dt.timedelta, ruled(dt.timedelta, ge=dt.timedelta(0)))),
    *((each, b"x", [BYTES]) for each in (bytes, ruled(bytes, min_length=1))),
    (UUID, UUID(int=1), [IDS]),
    (list[int], [1], [(pa.list_(pa.int64()), [[1], []], [[None]])]),
]
CONFIGS = [{}] * 8 + [{"strict": True}, {"extra": "forbid"}, {"extra": "allow"}, {"str_to_upper": True}]
CONFIGS += [{"populate_by_name": True}, {"frozen": True}, {"use_enum_values": True}, {"validate_default": True}]


def random_column(rng, sources, count):
    kind, plain, awkward = rng.choice(sources if rng.random() < 0.9 else ANY_SOURCE)
    values = [rng.choice(plain) for _ in range(count)]
    for chance, value in [(0.3, rng.choice(awkward)), (0.25, None)]:
        if rng.random() < chance:
            values[rng.randrange(count)] = value
    array = pa.array([plain[0], *values], kind)[1:]
    return pa.chunked_array([array[:1], array[1:]]) if rng.random() < 0.2 else array


def random_class(rng, chosen):
    fields = {}
    for name, (annotation, default, _) in chosen.items():
        optional = rng.random() < 0.5
        fields[name] = (annotation | None if optional else annotation, rng.choice([..., default, None]))
    if rng.random() < 0.2:
        plain = [
            (name, kind, dataclasses.field(default=dataclasses.MISSING if default in (..., [1]) else default))
            for name, (kind, default) in fields.items()
        ]
        return dataclasses.make_dataclass("Row", plain, kw_only=True)
    aliased = {
        name: (kind, Field(default, alias=name.upper() if rng.random() < 0.1 else None))
        for name, (kind, default) in fields.items()
    }
    return create_model("Row", __config__=ConfigDict(**rng.choice(CONFIGS)), **aliased)


@pytest.mark.parametrize("seed", range(4))
def test_kernels_give_what_the_validator_gives_or_stand_aside(seed):
    rng, taken, refused = random.Random(seed), 0, 0
    for _ in range(80):
        chosen = {name: rng.choice(FIELDS) for name in "ab"[: rng.choice([1, 1, 2])]}
        cls = random_class(rng, chosen)
        for _ in range(12):
            count = rng.randint(1, 4)
            columns = {
                name.upper() if rng.random() < 0.1 else name: random_column(rng, sources, count)
                for name, (_, _, sources) in chosen.items()
            }
            table, unset = pa.table(columns), rng.choice([(), (), ("a", "b")])
            wanted, problems = validator_for(cls).prefix(table_rows(table, unset))
            refused += bool(problems)
            if (found := table_events(cls, table, unset)) is not None:
                taken += 1
                assert not problems, table
                assert found.objects is None
                found.array.validate(full=True)
                assert_same(found.decode(), wanted.decode())
                assert repr(found.array.to_pylist()) == repr(wanted.array.to_pylist())
    assert taken > 200 and refused > 200


@pytest.mark.parametrize(
    ("annotation", "source"),
    [
        *((int, each) for each in (INTS, FLOATS, INT_TEXT)),
        *((float, each) for each in (INTS, FLOATS, REAL_TEXT)),
        *((Decimal, each) for each in (DECIMALS, TINY, REAL_TEXT)),
        *((dt.datetime, each) for each in TIMES),
        (dt.date, DATES),
        (dt.date, DATE_TEXT),
        (dt.timedelta, SPANS[0]),
        (bool, FLAGS),
        (Colour, CODED),
        (ruled(str, max_length=4), WORDS),
    ],
)
def test_ordinary_columns_need_no_objects(annotation, source):
    cls, table = holder(annotation | None), pa.table({"value": pa.array([*source[1], None], source[0])})
    assert_same(table_events(cls, table).decode(), validator_for(cls).prefix(table_rows(table))[0].decode())


def test_validators_and_factories_run_once_for_each_row():
    numbers = iter(range(10))

    class Priced(BaseModel):
        cents: Annotated[int, pydantic.AfterValidator(lambda dollars: dollars * 100)]
        number: int = Field(default_factory=lambda: next(numbers))

    ((events, _, _),) = table_runs(validator_for(Priced), pa.table({"cents": [1, 2]}))
    assert [(each.cents, each.number) for each in events.decode()] == [(100, 0), (200, 1)]


def test_an_invalid_row_is_named_and_slows_only_its_neighbours():
    values = [1] * (3 * OBJECT_ROWS_MAX)
    values[OBJECT_ROWS_MAX + 5] = -1
    found = list(table_runs(validator_for(holder(pydantic.PositiveInt)), pa.table({"value": values})))
    assert sum(len(events) for events, _, _ in found) == len(values) - 1
    assert [len(events) for events, _, _ in found if events.objects is None] == [OBJECT_ROWS_MAX] * 2
    assert len(found[1][0]) == 5
    _, (problem,), row = found[1]
    assert (problem.field, row) == ("value", {"value": -1})


def pandas_forms(column):
    """The ways in which a DataFrame may hold these values."""
    with contextlib.suppress(pa.ArrowException, OverflowError, ValueError, NotImplementedError):
        yield column.to_pandas(types_mapper=pd.ArrowDtype)
        series = column.to_pandas()
        yield from (series, series.astype(object), series.convert_dtypes())
        if not pa.types.is_list(column.type):
            yield series.astype("category")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_dataframe_gives_the_same_by_columns_as_by_rows():
    rng, taken = random.Random(0), 0
    for _ in range(250):
        field = rng.choice(FIELDS)
        cls = random_class(rng, {"a": field})
        for series in pandas_forms(random_column(rng, field[2], 3)):
            frame = pd.DataFrame({"a": series})
            if (found := frame_events(cls, frame)) is not None:
                taken += 1
                wanted, problems = validator_for(cls).prefix(rows_of(frame))
                assert not problems, frame
                assert_same(found.decode(), wanted.decode())
    assert taken > 200
