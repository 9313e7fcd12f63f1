import dataclasses
import datetime as dt
import enum
import itertools
import uuid
from decimal import Decimal
from typing import Any, Literal
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest
from events.exactness import assert_same, holder, without_classes
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, create_model

from notebookflow.events.codec import Events, codec_for, concat
from notebookflow.events.records import is_record

Colour = enum.Enum("Colour", {"RED": "r", "BLUE": "b"})
SERIALS = itertools.count()
ZONES = st.sampled_from([None, dt.UTC, ZoneInfo("Europe/Paris"), dt.timezone(dt.timedelta(minutes=-210))])
INTEGERS = st.integers(-5, 5) | st.integers(-(2**70), 2**70)
KEYS = [
    (int, INTEGERS),
    (str, st.text(max_size=3)),
    (bool, st.booleans()),
    (bytes, st.binary(max_size=3)),
    (dt.date, st.dates()),
    (uuid.UUID, st.uuids()),
    (Colour, st.sampled_from(Colour)),
    (Literal["a", "b"], st.sampled_from("ab")),
]
LEAVES = [
    *KEYS,
    (float, st.floats()),
    (Decimal, st.decimals(allow_nan=False, places=2)),
    (dt.datetime, st.datetimes(timezones=ZONES)),
    (dt.timedelta, st.timedeltas(dt.timedelta(-9999), dt.timedelta(9999))),
    (Any, st.none() | st.floats() | st.tuples(INTEGERS, st.binary(max_size=2))),
]


def random_record(random, depth):
    """A new record class, and a strategy for its instances."""
    name = f"Record{next(SERIALS)}"
    fields = {f"f{index}": random_type(random, depth) for index in range(random.randrange(4))}
    if random.random() < 0.4:
        cls = dataclasses.make_dataclass(name, [(key, kind) for key, (kind, _) in fields.items()], slots=depth == 1)
        return cls, st.builds(cls, **{key: values for key, (_, values) in fields.items()})
    cls = create_model(name, note=(str, ""), **{key: (kind, ...) for key, (kind, _) in fields.items()})
    rows = st.fixed_dictionaries({key: values for key, (_, values) in fields.items()}, optional={"note": st.just("n")})
    return cls, rows.map(lambda row: cls.model_construct(**row))


def random_type(random, depth):
    if depth == 0 or random.random() < 0.25:
        return random.choice(LEAVES)
    (item, items), (key, keys) = random_type(random, depth - 1), random.choice(KEYS)
    match random.randrange(7):
        case 0:
            return item | None, st.none() | items
        case 1:
            return list[item], st.lists(items, max_size=3)
        case 2:
            return tuple[item, ...], st.lists(items, max_size=3).map(tuple)
        case 3:
            return dict[key, item], st.dictionaries(keys, items, max_size=2)
        case 4:
            return set[key], st.sets(keys, max_size=2)
        case 5:
            return random_record(random, depth - 1)
    record, records = random_record(random, depth - 1)
    return record | item, records | items


def bare(value):
    """A value as it reads with no classes at hand, less the `_type` that tells union members apart."""
    if is_record(type(value)):
        names = type(value).model_fields if isinstance(value, BaseModel) else value.__dataclass_fields__
        return {name: bare(getattr(value, name)) for name in names}
    if isinstance(value, dict):
        return {bare(key): bare(item) for key, item in value.items() if key != "_type"}
    if isinstance(value, list | tuple | set):
        return type(value)(map(bare, value))
    return value.value if isinstance(value, enum.Enum) else value


def through_a_file(array):
    batch = pa.record_batch([array], names=["events"])
    return pa.ipc.read_record_batch(batch.serialize(), batch.schema).column(0)


@settings(max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.randoms(use_true_random=True), st.data())
def test_any_part_of_any_batch_comes_back_exactly(random, data):
    classes, strategies = zip(*(random_record(random, 3) for _ in range(random.choice([1, 1, 2]))), strict=True)
    events = data.draw(st.lists(st.one_of(strategies), min_size=random.choice([0, 3]), max_size=6))
    codec = codec_for(*classes)
    batch = codec.encode(events)
    batch.array.validate(full=True)
    start, stop = sorted(random.randint(0, len(events)) for _ in range(2))
    picks = [random.randrange(len(events)) for _ in events]
    part = batch.slice(start, stop)
    for found, wanted in [
        (batch, events),
        (part, events[start:stop]),
        (batch.take(np.array(picks, np.int64)), [events[pick] for pick in picks]),
        (concat([part, batch]), events[start:stop] + events),
        (Events(codec, through_a_file(part.array)), events[start:stop]),
        (part.recast(codec_for(Empty, *reversed(classes))), events[start:stop]),
    ]:
        assert_same(found.decode(), wanted)
        assert_same(wanted if found.objects is None else found.objects, wanted)
        assert_same(bare(without_classes(found)), bare(wanted))
    assert_same(codec.copy(events), events)


class Empty(BaseModel):
    pass


class Credit(BaseModel):
    cents: int


@dataclasses.dataclass
class Debit:
    cents: int


def test_events_with_no_fields_keep_their_number():
    batch = codec_for(Empty).encode([Empty()] * 3)
    assert_same(batch.slice(1, 3).decode(), [Empty()] * 2)
    assert without_classes(batch) == [{}] * 3


@pytest.mark.parametrize("wanted", [(Credit,), (Empty,), (Debit, Credit)])
def test_a_mixed_batch_is_routed_by_type(wanted):
    events = [Debit(0), Credit(cents=2**70), Empty(), Debit(2), Credit(cents=3)]
    batch = codec_for(Credit, Debit, Empty).encode(events).slice(1, 5)
    routed = batch.take(batch.select([cls.__name__ for cls in wanted])).recast(codec_for(*wanted))
    assert routed.array.type == codec_for(*wanted).type
    assert_same(routed.decode(), [event for event in events[1:] if type(event) in wanted])
    assert_same(routed.objects, routed.decode())


def test_recasting_to_another_definition_drops_the_old_objects():
    old, new = holder(int), holder(int)
    batch = codec_for(old).encode([old(value=1)]).recast(codec_for(new))
    assert batch.objects is None
    assert_same(batch.decode(), [new(value=1)])


def test_refusals_find_every_bad_event():
    refusals = codec_for(Debit).refusals([Debit(1), Debit(1.5), Debit(2), Credit(cents=1), Debit(3)])
    assert {row: error.path for row, error in refusals.items()} == {1: ("cents",), 3: ()}


def test_later_changes_reach_neither_the_array_nor_a_copy():
    cls = holder(list[Debit])
    event, debit = cls(value=[Debit(1)]), Debit(1)
    batch, copies = codec_for(cls).encode([event]), codec_for(cls).copy([event]) + codec_for(Debit).copy([debit])
    event.value[0].cents = debit.cents = 2
    assert_same(batch.decode() + copies, [cls(value=[Debit(1)]), cls(value=[Debit(1)]), Debit(1)])
