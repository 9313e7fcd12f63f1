"""Functions as people write them in a cell: lambdas, few annotations, local classes, and no source file."""

from __future__ import annotations

from dataclasses import dataclass

import counting
import pytest
from counting import Number, Total, numbers, values

import notebookflow as nf

finite = nf.source("finite", Number, numbers(4))


def summing(output):
    @nf.stateful(initial=0, key=lambda number: number.value % 2, output=output)
    def total(state, number: Number):
        return state + number.value

    return nf.Flow("f", finite >> total)


def plain(key, state):
    for _ in range(2):
        state += 1
    return Total(value=state)


def yielding(key, state):
    yield Total(value=key)
    yield Total(value=state)


def appending(key, state):
    totals = []
    for value in (key, state):
        totals.append(Total(value=value))
    return totals


def forgetful(key, state):
    Total(value=state)


def closing_over(cls):
    return lambda key, state: cls(value=state)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (lambda key, state: Total(value=state), [2, 4]),
        (lambda key, state: counting.Total(value=state), [2, 4]),
        (closing_over(Total), [2, 4]),
        (lambda key, state: Total(value=sum([abs(each) for each in (key, state)])), [2, 5]),
        (lambda key, state: Total(value=state) if key else None, [4]),
        (lambda key, state: None if key else Total(value=state), [2]),
        (lambda key, state: [Total(value=each) for each in (key, state)], [0, 2, 1, 4]),
        (lambda key, state: (Total(value=each) for each in (key, state)), [0, 2, 1, 4]),
        (lambda key, state: [Total(value=state)] if key else [], [4]),
        (plain, [4, 6]),
        (yielding, [0, 2, 1, 4]),
    ],
)
def test_an_output_without_annotations_emits_the_one_event_class_that_it_names(output, expected):
    assert values(summing(output).run(), "total") == expected


@pytest.mark.parametrize(
    "output", [lambda key, state: state, lambda key, state: Total() if key else Number(value=0), appending, forgetful]
)
def test_an_output_whose_code_leaves_doubt_is_refused(output):
    with pytest.raises(nf.WiringError, match="emits="):
        summing(output)


def test_a_fold_that_returns_nothing_changes_its_state_in_place():
    @nf.stateful(initial_from=lambda number: Total(value=10))
    def total(state, number: Number):
        if not number.value:
            return
        state.value += number.value

    assert values(nf.Flow("f", finite >> total).run(), "total") == [16]


def test_reading_the_state_in_a_comprehension_is_not_replacing_it():
    @nf.stateful(initial=Total(value=1))
    def total(state, number: Number):
        state.value = sum([state.value + each for each in [number.value]])

    assert values(nf.Flow("f", finite >> total).run(), "total") == [7]


def test_a_fold_that_forgot_to_return_its_new_state_fails():
    @nf.stateful(initial=Total())
    def total(state, number: Number):
        state = Total(value=state.value + number.value)

    with pytest.raises(nf.HandlerError, match="returned None"):
        nf.Flow("f", finite >> total).run()


def test_the_return_annotation_alone_gives_the_type_of_the_state():
    @nf.stateful(initial=None)
    def last(state, number: Number) -> Number:
        return number

    assert values(nf.Flow("f", finite >> last).run(), "last") == [3]


def test_a_sink_without_annotations_takes_every_event():
    appended, called = [], []
    sinks = [nf.sink(appended.append), nf.sink(lambda event: called.append(event), name="called")]
    nf.Flow("f", finite >> sinks).run()
    assert [each.value for each in appended] == [each.value for each in called] == [0, 1, 2, 3]


@pytest.mark.parametrize("body", ["...", '"Later."\n    ...', "pass", "return None", "return"])
def test_only_an_ellipsis_makes_a_placeholder_when_there_is_no_source(body):
    names = {"Number": Number}
    exec(f"def out(number: Number) -> None:\n    {body}\n", names)
    assert nf.sink(names["out"]).is_placeholder == body.endswith("...")


def test_string_annotations_may_name_local_dataclasses_and_aliases():
    @dataclass
    class Inner:
        value: int

    @dataclass
    class Outer:
        inner: Inner

    either = Inner | Outer

    @nf.transform
    def opened(outer: Outer) -> either:
        return outer.inner

    source = nf.source("outers", Outer, [{"inner": {"value": 5}}])
    assert values(nf.Flow("f", source >> opened).run(), "opened") == [5]
