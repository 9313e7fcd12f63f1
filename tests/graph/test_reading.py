"""A function passes as a reader only if it can neither change nor keep its argument."""

import inspect
from functools import partial

import pytest

from notebookflow.graph.reading import Use, use_of


def reads(state, event):
    state.total += event.cents if event.kind == "sale" else -event.cents


def assigns(state, event):
    event.cents = 0


def increments(state, event):
    event.cents += 1


def deletes(state, event):
    del event.cents


def keeps(state, event):
    state.last = event


def renames(state, event):
    other = event
    other.cents = 0


def test_a_reader_gives_what_it_reads():
    assert use_of(reads, 1) == Use({"cents", "kind"})


@pytest.mark.parametrize(
    "function",
    [
        assigns,
        increments,
        deletes,
        keeps,
        renames,
        partial(reads),
        max,
        lambda state, event: print(event),
        lambda state, event: lambda: event.cents,
        lambda state, event: locals(),
        lambda state, event: inspect.stack()[0].frame.f_locals,
        lambda *arguments: arguments,
    ],
)
def test_anything_else_is_not_a_reader(function):
    assert use_of(function, 1) is None


def test_a_method_that_calls_super_is_not_a_reader():
    class Cart(list):
        def emptied(self):
            super().clear()
            return self

    assert use_of(Cart.emptied, 0) is None


def returns_early(event):
    if event.cents < 0:
        return None
    if event.kind == "sale":
        return event


def yields(event):
    yield
    return event


def overrides_in_finally(event):
    try:
        return event
    finally:
        return OTHER  # noqa: B012, SIM107


OTHER = object()


@pytest.mark.parametrize(
    "function",
    [returns_early, lambda event: event if event.cents else None, lambda event: None if event.cents else event],
)
def test_a_filter_returns_its_argument_or_none(function):
    assert use_of(function, 0).is_filter


@pytest.mark.parametrize(
    "function",
    [
        yields,
        overrides_in_finally,
        lambda event: event if event.cents else OTHER,
        lambda event: OTHER if event.cents else event,
        lambda event: event if event.cents else 0,
        lambda event: event.cents and event,
        lambda event: OTHER or event,
        lambda event: (OTHER or event) if event.cents else None,
        lambda event: (OTHER if event.kind else event) if event.cents else None,
        lambda event: (event if event.kind else OTHER) if event.cents else None,
        lambda event: event.parent if event.cents else event,
        lambda event: None,
    ],
)
def test_one_that_can_return_anything_else_is_no_filter(function):
    use = use_of(function, 0)
    assert use is None or not use.is_filter
