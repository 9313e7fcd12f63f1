"""A function passes as a reader only if it can neither change nor keep its argument."""

from functools import partial

import pytest

from notebookflow.graph.reading import attributes_read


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
    assert attributes_read(reads, 1) == {"cents", "kind"}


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
        lambda state, event: event,
        lambda state, event: print(event),
        lambda state, event: lambda: event.cents,
        lambda state, event: locals(),
        lambda *arguments: arguments,
    ],
)
def test_anything_else_is_not_a_reader(function):
    assert attributes_read(function, 1) is None
