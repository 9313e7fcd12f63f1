"""A state comes back from its table as it was, and the table has a step for each field, not for each value."""

import datetime as dt
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from notebookflow.engine.recovery.tabulating import Tabulator, TooLarge, rebuilt
from notebookflow.events import tagged


class Colour(Enum):
    RED = 1


class Pair(NamedTuple):
    left: Any
    right: Any


@dataclass(slots=True)
class Box:
    held: Any


@dataclass
class Empty:
    pass


class Open(BaseModel, extra="allow"):
    held: Any = None
    count: int = 0


CLASSES = {cls.__name__: cls for cls in (Colour, Pair, Box, Empty, Open)}
KEYS = [None, True, 1.5, 2, 2**3000, "", "$", "\ud800", b"\xff", Colour.RED, (1, "a"), Pair(1, 2), Decimal("1.10")]
keys = st.sampled_from(KEYS)
leaves = keys | st.floats() | st.datetimes(timezones=st.sampled_from([None, dt.UTC])) | st.builds(Empty)


def around(inner):
    items, mappings = st.lists(inner, max_size=4), st.dictionaries(keys, inner, max_size=3)
    return st.one_of(
        items,
        items.map(tuple),
        st.builds(deque, items, st.sampled_from([None, 9])),
        mappings,
        mappings.map(OrderedDict),
        st.lists(keys, max_size=3).map(Counter),
        st.sets(keys, max_size=1),
        st.frozensets(keys, max_size=1),
        st.builds(Pair, inner, inner),
        st.builds(Box, inner),
        st.builds(Open, held=inner),
        st.builds(Open, count=st.just(0), more=inner),
    )


def tabulated(value, parts_max=float("inf")):
    tabulator = Tabulator(CLASSES, (), False, parts_max)
    tabulator.add([value])
    return tabulator.table


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.recursive(leaves, around, max_leaves=6), max_size=6))
def test_any_state_comes_back_exactly(state):
    (back,) = rebuilt(tagged.loads(tagged.dumps(tabulated(state), CLASSES), CLASSES), CLASSES)
    assert repr(back) == repr(state)
    assert tagged.dumps(back, CLASSES) == tagged.dumps(state, CLASSES)  # This shows which fields were given, too.


def states(count):
    return {(key, "a"): Open(held=[Box(key), None]) for key in range(count)}


def test_more_keys_take_no_more_steps():
    assert len(tabulated(states(300))) == len(tabulated(states(3)))


def test_it_gives_up_past_its_limit():
    assert tabulated(states(3), parts_max=100)
    with pytest.raises(TooLarge):
        tabulated(states(300), parts_max=100)
