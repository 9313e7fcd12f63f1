import dataclasses
import enum
from collections.abc import Callable, Iterable
from typing import Annotated, ClassVar, Generic, NewType, TypeVar, Union

import pydantic
import pytest
from events.exactness import admitted, admitted_values, assert_same, holder, replayed
from pydantic import BaseModel, ConfigDict, create_model
from typing_extensions import TypeAliasType, TypedDict

from notebookflow.events.codec import codec_for
from notebookflow.events.schema import describe, event_type, first_difference
from notebookflow.events.tagged import Unstorable

T = TypeVar("T")
Colour = enum.Enum("Colour", {"RED": "r"})


class Point(BaseModel):
    event_type: ClassVar[str] = "plane.point"
    x: int


class Box(BaseModel, Generic[T]):
    item: T


@dataclasses.dataclass
class Crate(Generic[T]):
    item: T


class Node(BaseModel):
    weight: int = 0
    children: list["Node"] = []
    parent: "Node | None" = None


@dataclasses.dataclass
class Link:
    next: "Link | None"


class Entry(TypedDict):
    at: Point


Tree = TypeAliasType("Tree", Union[Point, int, list["Tree"], dict[str, "Tree"]])  # noqa: UP007
Nest = TypeAliasType("Nest", "list[Nest]")
Many = TypeAliasType("Many", list[T], type_params=(T,))


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Box[int], Box[int](item=2**70)),
        (Box[Box[Point]], Box[Box[Point]](item=Box[Point](item=Point(x=1)))),
        (Box, Box(item=(1, b"a"))),
        (Crate[Point], Crate(Point(x=1))),
        (TypeVar("Bound", bound=Point), Point(x=1)),
        (Node, Node(children=[Node(weight=2**70, parent=Node())])),
        (Link, Link(Link(None))),
        (Tree, {"a": [1, Point(x=2), {"b": []}]}),
        (Nest, [[], [[]]]),
        (Many[Point], [Point(x=1)]),
        (NewType("Id", int), 3),
        (Entry, {"at": Point(x=1)}),
    ],
)
def test_generics_recursion_and_aliases(annotation, value):
    assert_same(admitted_values(annotation, [value]), [value])


def test_an_alias_has_the_typed_column_of_what_it_stands_for():
    assert describe(holder(Many[Annotated[int, "cents"]]))[0] == describe(holder(list[int]))[0]


def test_an_instance_made_without_type_arguments_fits_if_its_values_do():
    assert_same(replayed(Box(item=1), cls=Box[int]), [Box[int](item=1)])
    with pytest.raises(Unstorable, match="'item' is declared int"):
        replayed(Box(item="a"), cls=Box[int])


def test_use_enum_values_reaches_a_nested_dataclass():
    inner = dataclasses.make_dataclass("Inner", [("colour", Colour)])
    cls = holder(inner, __config__=ConfigDict(use_enum_values=True))
    assert_same(admitted(cls, [{"value": {"colour": "r"}}])[0].value, inner("r"))


@pytest.mark.parametrize(
    "secret",
    [pydantic.SecretStr, pydantic.SecretBytes | None, dict[str, pydantic.Secret[int]], tuple[int, pydantic.SecretStr]],
)
def test_secrets_are_refused_by_their_type(secret):
    with pytest.raises(Unstorable, match=r"field 'login\.value'.*would leak it"):
        describe(create_model("Outer", login=(holder(secret), ...)))


@pytest.mark.parametrize("annotation", [Callable[[], int], Iterable[int], type[int], bytearray, "Missing"])
def test_other_types_that_cannot_be_stored_are_refused(annotation):
    with pytest.raises(Unstorable, match=r"cannot be (stored|resolved)"):
        describe(dataclasses.make_dataclass("Event", [("value", annotation)]))


def test_private_attributes_are_refused():
    class Cached(BaseModel):
        _seen: int = 0

    with pytest.raises(Unstorable, match="_seen"):
        describe(Cached)


def test_two_different_classes_of_one_name_are_refused():
    first, second = holder(int), holder(str)
    with pytest.raises(Unstorable, match="second definition of Holder"):
        describe(create_model("Outer", a=(first, ...), b=(second, ...)))
    with pytest.raises(Unstorable, match="names both"):
        codec_for(first, second)


def test_a_subclass_does_not_inherit_its_event_type():
    class Corner(Point):
        pass

    assert (event_type(Point), event_type(Corner)) == ("plane.point", "Corner")
    assert_same(codec_for(Point, Corner).encode([Corner(x=1), Point(x=1)]).decode(), [Corner(x=1), Point(x=1)])
    with pytest.raises(Unstorable, match="its subclass Corner"):
        replayed(Corner(x=1), cls=Point)


def test_the_first_difference_names_the_nested_field():
    before, after = (describe(create_model("Outer", inner=(holder(kind), ...)))[0] for kind in (int, list[str] | None))
    assert first_difference(before, after) == "field 'inner.value' is int in one and list[str] | None in the other"
