"""Events are values: no later change to an object reaches another stage or a journal."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import pytest
from counting import Number, Total, collector, counting_flow, numbers, values
from pydantic import BaseModel

import notebookflow as nf


class Basket(BaseModel):
    value: int = 0
    items: list[int] = []


def baskets(into, name="out"):
    @nf.sink(name=name)
    def collect(basket: Basket) -> None:
        into.append(list(basket.items))

    return collect


def journaled(archive, stage):
    return [list(items) for items in archive.frame(stage)["items"]]


def three():
    return nf.source("numbers", Number, numbers(3))


def wrap(state: Basket) -> Basket:
    return Basket.model_construct(value=0, items=state.items)


@pytest.mark.parametrize("output", [None, wrap])
def test_emitted_state_shows_as_it_was(output):
    @nf.stateful(initial=Basket(), emit=nf.always, output=output)
    def fill(state: Basket, number: Number) -> None:
        state.items.append(number.value)

    seen = []
    archive = nf.Flow("f", three() >> fill >> baskets(seen)).run()
    assert seen == journaled(archive, "fill") == [[0], [0, 1], [0, 1, 2]]


@pytest.mark.parametrize("emit", [nf.always, nf.every(1)])
def test_a_consumer_cannot_reach_the_state_that_it_was_sent(emit):
    @nf.stateful(initial=Total(), emit=emit)
    def total(state: Total, number: Number) -> Total:
        return Total(value=state.value + number.value)

    @nf.transform
    def spoil(state: Total) -> Total:
        state.value += 100
        return state

    archive = nf.Flow("f", three() >> total >> spoil, max_batch=1).run()
    assert (values(archive, "total"), values(archive, "spoil")) == ([0, 1, 3], [100, 101, 103])


def test_each_key_and_each_run_gets_its_own_initial():
    initial = Basket()

    @nf.stateful(initial=initial, key="value")
    def fill(state: Basket, number: Number) -> None:
        state.items.append(number.value)

    flow = nf.Flow("f", three() >> fill)
    assert journaled(flow.run(), "fill") == journaled(flow.run(), "fill") == [[0], [1], [2]]
    assert initial == Basket()


def test_a_stage_that_keeps_its_input_as_state_shares_it_with_nobody():
    def itself(number: Number) -> Number:
        return number

    @nf.stateful(initial_from=itself)
    def keep(state: Number, number: Number) -> None:
        state.value += 10

    seen = []
    archive = nf.Flow("f", three() >> [keep, collector(seen)]).run()
    assert seen == values(archive, "numbers") == [0, 1, 2]


def test_branches_do_not_see_each_others_changes():
    @nf.transform
    def spoil(basket: Basket) -> Basket:
        basket.items.append(9)
        return basket

    @nf.transform
    def same(basket: Basket) -> Basket:
        return basket

    feed, seen = [Basket(items=[1])], []
    archive = nf.Flow("f", nf.source("baskets", Basket, feed) >> [spoil, same, baskets(seen)]).run()
    assert seen == journaled(archive, "same") == journaled(archive, "baskets") == [[1]]
    assert journaled(archive, "spoil") == [[1, 9]]
    assert feed == [Basket(items=[1])]


def test_one_object_returned_again_and_again_is_recorded_as_it_was_each_time():
    scratch = Total()

    @nf.transform
    def reuse(number: Number) -> Total:
        scratch.value = number.value
        return scratch

    seen = []
    archive = nf.Flow("f", three() >> reuse >> collector(seen, Total)).run()
    assert seen == values(archive, "reuse") == [0, 1, 2]


def test_a_list_shared_by_new_objects_is_recorded_as_it_was_each_time():
    history = []

    @nf.transform
    def share(number: Number) -> Basket:
        history.append(number.value)
        return Basket.model_construct(value=0, items=history)

    assert journaled(nf.Flow("f", three() >> share).run(), "share") == [[0], [0, 1], [0, 1, 2]]


def test_an_object_yielded_twice_arrives_as_two():
    @nf.transform
    def twice(number: Number) -> Iterator[Number]:
        yield number
        yield number

    @nf.transform
    def bump(number: Number) -> Number:
        number.value += 10
        return number

    assert values(nf.Flow("f", three() >> twice >> bump).run(), "bump") == [10, 10, 11, 11, 12, 12]


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_feed_may_reuse_one_object(as_dict):
    def generate():
        basket = Basket()
        for value in range(3):
            basket.items.append(value)
            yield vars(basket) if as_dict else basket

    archive = nf.Flow("f", nf.source("baskets", Basket, generate) >> baskets([])).run()
    assert journaled(archive, "out") == [[0], [0, 1], [0, 1, 2]]


def test_a_sent_event_may_be_changed_afterwards():
    seen, basket = [], Basket(items=[1])
    run = nf.Flow("f", nf.source("baskets", Basket, nf.inbox()) >> baskets(seen)).start()
    run.send("baskets", basket)
    basket.items.append(2)
    assert journaled(run.finish(), "baskets") == seen == [[1]]


def test_states_and_steps_handed_to_the_user_are_copies():
    with counting_flow(numbers(5, 1)).start() as run:
        step = run.step()
        step["total"][0].value = 1000
        run.state("total").value = 2000
        assert run.step()["total"] == [Total(value=6)]


@pytest.mark.parametrize("change", [lambda row: setattr(row, "value", 9), lambda row: row.items.append(9)])
def test_a_join_cannot_change_its_reference(change):
    table = nf.source("table", Basket, [Basket(value=1, items=[1])])

    @nf.join(catalog=table, on="value", on_error="record")
    def lookup(number: Number, row: Basket) -> Basket:
        result = Basket(value=row.value, items=list(row.items))
        if not changed:
            changed.append(row)
            change(row)
        return result

    changed = []
    archive = nf.Flow("f", nf.source("numbers", Number, [{"value": 1}] * 3) >> lookup).run()
    # The change may be refused, or made to a private copy. It may not reach a later event.
    assert changed
    assert values(archive, "lookup") == [1] * (3 - len(archive.errors()))
    assert journaled(archive, "lookup")[-2:] == [[1], [1]]


def test_a_reference_that_a_join_emits_is_not_the_catalogs_own():
    table = nf.source("table", Basket, [Basket(value=1, items=[1])])

    @nf.join(catalog=table, on="value")
    def lookup(number: Number, row: Basket) -> Basket:
        return row

    @nf.transform
    def spoil(basket: Basket) -> Basket:
        basket.items.append(9)
        return basket

    archive = nf.Flow("f", nf.source("numbers", Number, [{"value": 1}] * 3) >> lookup >> spoil, max_batch=2).run()
    assert journaled(archive, "spoil") == [[1, 9]] * 3


def test_a_handler_reads_the_same_types_live_and_in_a_replay_and_validators_run_once():
    class Price(BaseModel):
        cents: float

        def model_post_init(self, context):
            self.cents = round(self.cents * 100)  # An int, in a float field.

    seen = []

    @nf.transform
    def look(price: Price) -> Number:
        seen.append(repr(price.cents))
        return Number(value=0)

    flow = nf.Flow("f", nf.source("prices", Price, [{"cents": 1.5}]) >> look)
    flow.replay(flow.run()).finish()
    assert seen == ["150.0", "150.0"]


class Cart(BaseModel):
    first: Basket | Number | None = None
    rest: list[Basket] = []
    by_name: dict[str, Basket] = {}
    anything: Any = None


SHARINGS = {
    "a model": lambda basket: Cart(first=basket),
    "a list inside a new model": lambda basket: Cart(first=Basket.model_construct(value=0, items=basket.items)),
    "an item of a new list": lambda basket: Cart(rest=[Basket(), basket]),
    "a list inside a new item": lambda basket: Cart(rest=[Basket.model_construct(value=0, items=basket.items)]),
    "a value of a new dict": lambda basket: Cart(by_name={"a": basket}),
    "an untyped value": lambda basket: Cart(anything=[basket.items]),
}


@pytest.mark.parametrize("kind", ["transform", "several", "fold"])
@pytest.mark.parametrize("sharing", SHARINGS)
def test_a_part_that_a_new_event_shares_at_any_depth_is_recorded_as_it_was(sharing, kind):
    kept, seen = Basket(), []

    def one(number: Number) -> Cart:
        kept.items.append(number.value)
        return SHARINGS[sharing](kept)

    def several(number: Number) -> list[Cart]:
        return [one(number)]

    def latest(state: int, number: Number) -> int:
        return number.value

    def output(state: int) -> Cart:
        return one(Number(value=state))

    @nf.sink
    def look(cart: Cart) -> None:
        seen.append(cart)

    fold = nf.stateful(initial=0, emit=nf.always, output=output)(latest)
    stage = {"transform": nf.transform(one), "several": nf.transform(several), "fold": fold}[kind]
    nf.Flow("f", three() >> stage >> look).run()
    assert seen == [SHARINGS[sharing](Basket(items=items)) for items in ([0], [0, 1], [0, 1, 2])]


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_readers_share_events_with_a_branch_that_changes_them_in_any_order(order):
    @nf.transform
    def spoil(number: Number) -> Number:
        number.value += 10
        return number

    @nf.transform
    def keep(number: Number) -> Number | None:
        return number if number.value else None

    @nf.stateful(initial=Total(), emit=nf.always)
    def add(total: Total, number: Number) -> Total:
        return Total(value=total.value + number.value)

    seen = []
    branches = [spoil, keep, add, collector(seen)]
    again = nf.transform(spoil.handler.function, name="again")
    archive = nf.Flow("f", three() >> [branches[place] for place in order], keep >> again).run()
    found = {stage: values(archive, stage) for stage in ("spoil", "keep", "again", "add")}
    assert found == {"spoil": [10, 11, 12], "keep": [1, 2], "again": [11, 12], "add": [0, 1, 3]}
    assert seen == [0, 1, 2]


def test_a_filter_that_is_given_new_code_in_mid_run_is_recorded_as_it_then_is():
    def keep(number: Number) -> Number | None:
        return number if number.value >= 0 else None

    def reloaded(number):
        number.value += 10
        return number

    with nf.Flow("f", three() >> nf.transform(keep)).start() as run:
        run.step()
        keep.__code__ = reloaded.__code__
        assert values(run.finish(), "keep") == [0, 11, 12]


def test_a_run_that_was_started_in_a_debugger_still_copies_what_a_handler_keeps():
    kept, tracer = [Total()], sys.gettrace()

    @nf.transform
    def reuse(number: Number) -> Total:
        kept[0].value = number.value
        return kept[0]

    def watch(frame, event, argument):
        frame.f_locals.keys()
        return watch

    flow = nf.Flow("f", nf.source("numbers", Number, numbers(5)) >> reuse)
    sys.settrace(watch)
    try:
        run = flow.start()
    finally:
        sys.settrace(tracer)
    assert values(run.finish(), "reuse") == [0, 1, 2, 3, 4]


def test_windows_that_overlap_do_not_see_what_middleware_did_to_each_others_event():
    def in_cents(call, proceed):
        call.arguments[1].value *= 100
        return proceed()

    @nf.stateful(initial=Total(), window=nf.sliding("2s", "1s", time="value"), middleware=in_cents)
    def add(total: Total, number: Number) -> None:
        total.value += number.value

    assert values(nf.Flow("f", three() >> add).run(), "add") == [0, 100, 300, 200]
