"""The events, handlers and input of the windows workload: clicks counted and summed for each user and window."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from pydantic import BaseModel

from benchmarks.workloads import Row

START = datetime(2026, 1, 1, tzinfo=UTC)
USERS = 100
SIZE = timedelta(seconds=10)
STEP = timedelta(seconds=2)
GAP = timedelta(milliseconds=300)
LATENESS = timedelta(seconds=60)  # Bytewax's watermark also moves with the wall clock, so a stall must not use it up.


class Click(BaseModel):
    user: str
    time: datetime
    cents: int


class Activity(BaseModel):
    user: str
    clicks: int
    cents: int


@dataclass
class Tally:
    clicks: int = 0
    cents: int = 0


def add(tally: Tally, click: Click) -> Tally:
    tally.clicks += 1
    tally.cents += click.cents
    return tally


def combine(one: Tally, other: Tally) -> Tally:
    return Tally(one.clicks + other.clicks, one.cents + other.cents)


def activity(user: str, tally: Tally, window: object = None) -> Activity:
    return Activity(user=user, clicks=tally.clicks, cents=tally.cents)


def answer_of(delivered: list[Activity]) -> list[tuple[str, int, int]]:
    return sorted((each.user, each.clicks, each.cents) for each in delivered)


def clicks(count: int) -> Iterator[Row]:
    """Seeded input, about a thousand a second of event time. No two are exactly `GAP` apart."""
    draw = random.Random(4)
    for index in range(count):
        time = START + timedelta(microseconds=1_001 * index)
        yield {"user": f"user-{draw.randrange(USERS)}", "time": time, "cents": draw.randrange(1_000)}
