import dataclasses
import datetime as dt
import enum
import itertools
from functools import cached_property
from typing import Any

import pyarrow as pa
import pydantic
import pytest
from events.exactness import admitted, assert_same, assert_survive, holder, replayed, without_classes
from pydantic import BaseModel, ConfigDict, Field, computed_field, create_model

from notebookflow.events.codec import codec_for
from notebookflow.events.scalars import WITH_NULLS_ROWS_MIN
from notebookflow.events.tagged import Unstorable


class Cat(BaseModel):
    name: str


class Dog(BaseModel):
    name: str


class Kitten(Cat):
    weeks: int


def test_fields_are_stored_by_name_and_no_factory_runs_again():
    serials = itertools.count()

    class Order(BaseModel):
        model_config = ConfigDict(extra="allow")
        order_id: int = Field(alias="orderId")
        hidden: str = Field("", exclude=True)
        serial: int = Field(default_factory=lambda: next(serials))

        @computed_field
        def double(self) -> int:
            return self.order_id * 2

    orders = [Order(orderId=1, hidden="kept", colour=(1, b"\xff")), Order(orderId=2)]
    assert_survive(*orders)
    assert replayed(*orders)[1].double == 4
    assert next(serials) == 2
    row = without_classes(codec_for(Order).encode(orders))[0]
    assert row == {"order_id": 1, "hidden": "kept", "serial": 0, "colour": (1, b"\xff")}


def test_which_defaults_were_used_is_kept_for_many_fields():
    cls = create_model("Wide", **{f"f{index}": (int, 0) for index in range(19)})
    assert_survive(cls(), *(cls(**{f"f{index}": 0}) for index in range(19)))


def test_union_members_of_one_shape_keep_their_class():
    cls = holder(list[Cat | Dog | Kitten | None])
    assert_survive(cls(value=[Dog(name="a"), None, Cat(name="a"), Kitten(name="a", weeks=3)]))
    (row,) = without_classes(codec_for(cls).encode([cls(value=[Dog(name="a"), Cat(name="a")])]))
    assert row == {"value": [{"_type": "Dog", "name": "a"}, {"_type": "Cat", "name": "a"}]}


@pytest.mark.parametrize("annotation", [Cat, Cat | Dog, Cat | int])
def test_a_subclass_never_loses_its_fields(annotation):
    with pytest.raises(Unstorable, match=r"field 'value'.*Kitten"):
        replayed(holder(annotation)(value=Kitten(name="a", weeks=3)))


@pytest.mark.parametrize("decorate", [dataclasses.dataclass, pydantic.dataclasses.dataclass])
@pytest.mark.parametrize("options", [{}, {"slots": True}, {"frozen": True}, {"slots": True, "frozen": True}])
def test_dataclasses_are_rebuilt_without_their_code(decorate, options):
    calls = []

    @decorate(**options)
    class Reading:
        value: int
        double: int = dataclasses.field(init=False, default=0)

        def __post_init__(self):
            calls.append(self.value)
            object.__setattr__(self, "double", self.value * 2)

    (reading,) = admitted(Reading, [{"value": 2}])
    assert_survive(reading)
    assert_same(admitted(Reading, [reading]), [reading])
    assert (reading.double, calls) == (4, [2])


def test_attributes_that_are_not_fields_are_refused():
    @dataclasses.dataclass
    class Derived:
        def __post_init__(self):
            self.age = 1

    @pydantic.dataclasses.dataclass(config=ConfigDict(extra="allow"))
    class Open:
        name: str

    misspelt = Cat(name="a").model_copy(update={"age": 1})
    for event in (Derived(), Open(name="a", age=1), misspelt, holder(Cat | int)(value=misspelt)):
        with pytest.raises(Unstorable, match=r"'age'.* is not declared"):
            replayed(event)


def test_a_stale_cached_property_does_not_reach_a_consumer():
    class Total(BaseModel):
        cents: int

        @cached_property
        def dollars(self):
            return self.cents / 100

    total = Total(cents=100)
    assert total.dollars == 1
    total.cents = 200
    batch = codec_for(Total).encode([total])
    assert (batch.objects or batch.decode())[0].dollars == 2


def test_a_missing_field_is_refused():
    with pytest.raises(Unstorable, match="lacks a field: 'name'"):
        replayed(Cat.model_construct())


def test_integers_stay_in_an_integer_column_beside_a_big_one():
    cls = holder(int | None)
    column = codec_for(cls).encode([cls(value=value) for value in (2**60 + 1, None, 2**70)]).array.field("value")
    assert (column.type, column[0].as_py()) == (pa.int64(), 2**60 + 1)


def define(members=("RED", "BLUE"), size=int):
    """What running a cell of definitions gives."""
    colour = enum.Enum("Colour", list(members))
    part = create_model("Part", size=(size, ...))
    return create_model("Toy", colour=(colour, ...), parts=(list[part], ...), spare=(Any, None)), part, colour


def toy(cls, part, colour):
    return cls(colour=colour.RED, parts=[part(size=1)], spare=[part(size=2), colour.RED])


@pytest.mark.parametrize("members", [("RED", "BLUE"), ("GREEN", "BLUE", "RED")])
def test_instances_of_an_earlier_definition_are_converted(members):
    old, new = toy(*define()), toy(*define(members))
    assert_same(replayed(old, new, cls=type(new)), [new, new])
    assert_same(admitted(type(new), [old, dict(old)]), [new, new])


def test_an_earlier_definition_that_differs_is_refused():
    cls, part, colour = define()
    with pytest.raises(Unstorable, match="another definition of Toy: field 'parts'"):
        replayed(toy(*define(size=float)), cls=cls)
    wider = create_model("Part", size=(int, ...), weight=(int, ...))(size=1, weight=2)
    gone = define(["RED", "BLUE", "PINK"])[2].PINK
    for update in ({"spare": wider}, {"parts": [wider]}, {"spare": gone}, {"colour": gone}):
        with pytest.raises(Unstorable, match=f"field '{next(iter(update))}'"):
            replayed(toy(cls, part, colour).model_copy(update=update))


@pytest.mark.parametrize("copies", [1, WITH_NULLS_ROWS_MIN])
@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (int, [2**60 + 1, -(2**63)]),
        (int, [1, 2**70]),
        (float, [float("nan"), -0.0]),
        (str, ["", "é"]),
        (bytes, [b"", b"\xff"]),
        (bool, [True, False]),
        (dt.date, [dt.date.min, dt.date.max]),
        (dt.timedelta, [dt.timedelta(microseconds=-1)]),
    ],
)
def test_an_optional_column_is_exact_at_any_length(kind, values, copies):
    cls = holder(kind | None)
    assert_survive(*[cls(value=value) for value in [None, *values]] * copies)


@pytest.mark.parametrize(("kind", "value"), [(int, 1.9), (int, True), (str, b"a"), (str, "\ud800"), (float, 2**60 + 1)])
def test_a_long_optional_column_coerces_nothing(kind, value):
    cls = holder(kind | None)
    with pytest.raises(Unstorable):
        replayed(*[cls(value=None)] * WITH_NULLS_ROWS_MIN, cls.model_construct(value=value))
