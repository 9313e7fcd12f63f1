"""The smallest useful flow, numbers >> doubled >> total >> out, for tests that are about something else."""

from pydantic import BaseModel

import notebookflow as nf

PATIENCE_S = 20  # Only a hung test waits this long.


class Number(BaseModel):
    value: int


class Total(BaseModel):
    value: int = 0


def numbers(count, start=0):
    return [{"value": value} for value in range(start, start + count)]


def totals(count):
    """What `total` emits for `numbers(count)`."""
    return [value * (value + 1) for value in range(count)]


def values(archive, stage, column="value"):
    return archive.frame(stage)[column].tolist()


def collector(into, event_type=Number, name="out"):
    """A sink that appends each event's value to a list."""

    @nf.sink(name=name)
    def collect(event: event_type) -> None:
        into.append(event.value)

    return collect


def counting_flow(feed, delivered=None, before_doubling=lambda value: None, emit=nf.always, live=False, **options):
    @nf.transform
    def doubled(number: Number) -> Number:
        before_doubling(number.value)
        return Number(value=number.value * 2)

    @nf.stateful(initial=Total(), emit=emit)
    def total(state: Total, number: Number) -> None:
        state.value += number.value

    out = collector([] if delivered is None else delivered, Total)
    return nf.Flow("counting", nf.source("numbers", Number, feed, live=live) >> doubled >> total >> out, **options)


def raise_at(bad, error=ValueError):
    def check(value):
        if value == bad:
            raise error(f"cannot take {value}")

    return check
