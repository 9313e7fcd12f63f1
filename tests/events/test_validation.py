import dataclasses
import threading
from collections import OrderedDict, deque
from decimal import Decimal
from types import MappingProxyType
from typing import Any

import numpy as np
import pandas as pd
import pytest
from events.exactness import admitted, admitted_values, assert_same, holder
from pydantic import BaseModel, ConfigDict, Field, create_model, field_validator, model_validator

from notebookflow.events.validation import PROBLEMS_SHOWN_MAX, invalid_input, validator_for


def problems_of(cls, items):
    batch, problems = validator_for(cls).prefix(items)
    assert {problem.row for problem in problems} == {len(batch)}
    return [(problem.row, problem.field) for problem in problems]


@pytest.mark.parametrize("tags", [int, list[int]])
def test_a_validator_runs_once_for_each_input_valid_or_not(tags):
    seen = []

    class Price(BaseModel):
        cents: int
        count: int = Field(0, strict=True)
        other: tags | None = None

        @field_validator("cents")
        @classmethod
        def from_dollars(cls, dollars):
            seen.append(dollars)
            return dollars * 100

    events = admitted(Price, [{"cents": 1}, {"cents": 2, "count": np.int64(1)}, Price(cents=3)])
    assert [event.cents for event in events] == [100, 200, 300]
    assert problems_of(Price, [{"cents": 4}, {"cents": 5, "count": "many"}, {"cents": 6}]) == [(1, "count")]
    assert sorted(seen) == [1, 2, 3, 4, 5]


def test_hooks_and_factories_run_once_when_a_later_input_is_invalid():
    calls = []

    class Hooked(BaseModel):
        value: int

        def model_post_init(self, context):
            calls.append("hook")

    made = create_model(
        "Made", value=(int, ...), default=(int, Field(default_factory=lambda: calls.append("new") or 0))
    )
    for cls in (Hooked, made):
        assert problems_of(cls, [{"value": 1}, {"value": "x", "default": 0}]) == [(1, "value")]
    assert calls == ["hook", "new"]


def test_a_validator_that_edits_its_input_leaves_the_callers_dict_alone():
    class Price(BaseModel):
        cents: int

        @model_validator(mode="before")
        @classmethod
        def from_dollars(cls, row):
            row["cents"] *= 100
            return row

    rows = [{"cents": 1}]
    assert admitted(Price, rows)[0].cents == admitted(Price, rows)[0].cents == 100


@pytest.mark.parametrize("by_name", [False, True])
def test_field_names_stand_for_aliases_only_if_the_model_says_so(by_name):
    cls = create_model("Order", __config__=ConfigDict(populate_by_name=by_name), order_id=(int, Field(alias="id")))
    assert admitted(cls, [{"id": 1}])[0].order_id == 1
    if by_name:
        assert admitted(cls, [{"order_id": 1}])[0].order_id == 1
    else:
        assert problems_of(cls, [{"order_id": 1}]) == [(0, "id")]


@pytest.mark.parametrize(
    ("annotation", "text", "wanted"),
    [
        (Decimal, "0.1234567890123456789012", Decimal("0.1234567890123456789012")),
        (list[Decimal], "[1.10, 3]", [Decimal("1.10"), Decimal(3)]),
        (Decimal | list[str], "1.10", Decimal("1.10")),
        (tuple[Decimal, float, int, Any], "[1.10, 1.10, 2.0, [1.10]]", (Decimal("1.10"), 1.1, 2, [1.1])),
        (int, str(2**70), 2**70),
    ],
)
def test_json_numbers_keep_every_digit(annotation, text, wanted):
    cls = holder(annotation)
    assert_same(admitted(cls, [validator_for(cls).parse_json(f'{{"value": {text}}}')])[0].value, wanted)


def test_numpy_and_pandas_values_are_exact_at_any_depth():
    odd = 2**60 + 1
    assert_same(admitted_values(int | None, [1, np.int64(odd), pd.NA, pd.NaT]), [1, odd, None, None])
    assert_same(admitted_values(dict[int, list[int]], [{np.int64(odd): np.array([odd])}]), [{odd: [odd]}])
    nested = MappingProxyType({"value": OrderedDict(a=deque([np.int64(odd)]))})
    assert admitted(holder(dict[str, list[int]]), [nested])[0].value == {"a": [odd]}


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_generator_may_reuse_what_it_yields(as_dict):
    cls, events = holder(Any), []

    def feed():
        item = {"value": []} if as_dict else cls(value=[])
        for number in range(2):
            dict(item)["value"].append(number)
            yield item

    assert validator_for(cls).fill(events, feed()) == []
    assert [event.value for event in events] == [[0], [0, 1]]


def test_admitted_instances_are_copies():
    cls = holder(int)
    event = cls(value=1)
    batch, _ = validator_for(cls).prefix([event])
    event.value = 2
    assert batch.objects[0].value == 1


def test_a_dataclass_never_has_a_fraction_cut_off():
    cls = dataclasses.make_dataclass("Count", [("value", int)])
    assert problems_of(cls, [cls(1), cls(1.5)]) == problems_of(cls, [{"value": 1}, {"value": 1.5}]) == [(1, "value")]


def test_a_value_that_cannot_even_be_copied_is_a_problem_of_its_field():
    cls, loop = holder(Any), []
    loop.append(loop)
    for value in (threading.Lock(), (each for each in ()), loop):
        assert problems_of(cls, [{"value": 1}, {"value": value}]) == [(1, "value")]
        assert problems_of(cls, [cls(value=value)]) == [(0, "value")]


@pytest.mark.parametrize("item", [None, "text", [1], holder(str)(value="a")])
def test_an_input_of_another_kind_is_a_problem(item):
    assert problems_of(holder(int), [{"value": 1}, item]) == [(1, "")]


def test_the_error_shows_a_few_problems_and_carries_all():
    cls = create_model("Wide", **{f"f{index}": (int, ...) for index in range(PROBLEMS_SHOWN_MAX + 2)})
    error = invalid_input("Row 0", validator_for(cls).prefix([{"f0": "x"}])[1])
    assert str(error).startswith("Row 0: field 'f0': Input should be a valid integer")
    assert str(error).endswith("and 2 more.")
    assert len(error.problems) == PROBLEMS_SHOWN_MAX + 2
