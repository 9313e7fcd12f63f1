import dataclasses
import enum
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
from events.exactness import assert_same, fingerprint, holder
from pydantic import BaseModel, ConfigDict

from notebookflow.events.records import copy_value


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    items: list = []
    _seen: list = []


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    items: list


def test_a_copy_shares_nothing_that_can_change():
    items = [1]
    model = Open(more=items)
    model.items = model._seen = items
    value = [model, Slotted(items), (items,), {"a": items}, OrderedDict(a=items), defaultdict(list, a=items)]
    value += [deque([items], 2), Counter("aab"), np.array([1])]
    before, twin = fingerprint(value), copy_value(value)
    items.append(2)
    value[-1][0] = 2
    model.model_fields_set.clear()
    assert fingerprint(twin) == before
    assert (twin[0]._seen, twin[5]["new"]) == ([1], [])


def test_a_memo_keeps_shared_parts_shared_and_follows_cycles():
    shared = []
    apart = copy_value([shared, shared])
    assert apart[0] is not apart[1]
    state = {"a": shared, "b": Slotted(shared)}
    shared.append(state)
    twin = copy_value(state, {})
    assert twin["a"] is twin["b"].items is not shared
    assert twin["a"][0] is twin


def test_old_classes_are_replaced_in_every_container():
    def state(cls, flag):
        event = cls(value=1)
        return [(event,), deque([event]), defaultdict(list, {flag.A: [event]}), Counter([flag.A | flag.B]), {flag.B}]

    old, new = ((holder(int), enum.Flag("Flags", ["A", "B"])) for _ in range(2))
    assert_same(copy_value(state(*old), {}, dict(zip(old, new, strict=True)).__getitem__), state(*new))


def test_a_dataclass_field_that_is_not_set_yet_stays_so():
    cls = dataclasses.make_dataclass("Late", [("later", int, dataclasses.field(init=False))])
    assert vars(copy_value(cls())) == {}
