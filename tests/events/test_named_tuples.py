"""A NamedTuple in an event comes back as itself."""

from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pytest
from pydantic import BaseModel, SecretStr

import notebookflow as nf


def trip_class():
    class Stop(NamedTuple):
        place: int
        fare: Decimal = Decimal("1.10")

    class Trip(BaseModel):
        start: Stop
        rest: list[Stop] = []

    return Stop, Trip


def test_it_is_exact_live_in_a_replay_and_after_its_class_is_defined_again(tmp_path):
    (old_stop, old_trip), (stop, trip) = trip_class(), trip_class()
    feed = [{"start": [1], "rest": [stop(np.int64(2**60 + 1))]}, old_trip(start=old_stop(3))]
    seen = []
    flow = nf.Flow("f", nf.source("trips", trip, feed) >> nf.sink(seen.append))
    archive = flow.run()
    flow.replay(deliver=True).finish()
    expected = [trip(start=stop(1), rest=[stop(2**60 + 1)]), trip(start=stop(3))] * 2
    assert repr(seen) == repr(expected)
    assert {type(each.start) for each in seen} == {stop}
    assert archive.frame("trips").start[1] == {"place": 3, "fare": Decimal("1.10")}
    assert '"place"' in archive.export(tmp_path / "out", "jsonl")["trips"].read_text()


def test_its_fields_are_checked_when_the_flow_is_built():
    class Pair(NamedTuple):
        password: SecretStr

    class Login(BaseModel):
        pair: Pair

    with pytest.raises(nf.WiringError, match=r"pair\.password"):
        nf.Flow("f", nf.source("logins", Login, []))
