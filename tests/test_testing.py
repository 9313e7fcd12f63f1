"""The file connectors keep the contracts, and connectors that are broken on purpose do not."""

import csv
import json

import pandas as pd
import pytest

import notebookflow as nf
from notebookflow.testing import DestinationContract, FeedContract, Sample

FORMATS = {
    "csv": (lambda frame, path: frame.to_csv(path, index=False), lambda file: csv.DictReader(file)),
    "jsonl": (
        lambda frame, path: frame.to_json(path, orient="records", lines=True),
        lambda file: map(json.loads, file),
    ),
    "parquet": (pd.DataFrame.to_parquet, lambda file: pd.read_parquet(file.name).to_dict("records")),
}


@pytest.fixture(params=FORMATS)
def path(request, tmp_path):
    return tmp_path / f"samples.{request.param}"


class TestFileFeeds(FeedContract):
    @pytest.fixture
    def feed(self, events, path):
        FORMATS[path.suffix[1:]][0](pd.DataFrame(map(dict, events)), path)
        return getattr(nf, f"read_{path.suffix[1:]}")(path)


class TestFileSinks(DestinationContract):
    @pytest.fixture
    def destination(self, path):
        return getattr(nf, f"to_{path.suffix[1:]}")("saved", Sample, path)

    @pytest.fixture
    def written(self, path):
        def read():
            with path.open(encoding="utf-8", newline="") as file:
                return [Sample(**row) for row in FORMATS[path.suffix[1:]][1](file)]

        return read


EVENTS = [Sample(id=number, text="x") for number in range(12)]


class Listed(nf.Feed, nf.Reader):
    def __init__(self, position):
        self.position = position

    def open(self, context):
        self.at = context.position or 0
        return self

    def read(self, limit):
        rows = EVENTS[self.at : self.at + limit]
        self.at += len(rows)
        return nf.Chunk(rows, self.position(self.at)) if rows else None


def test_a_feed_with_wrong_positions_fails():
    check = FeedContract().test_a_position_opens_it_just_after_its_rows
    check(Listed(lambda at: at), EVENTS)
    for position, message in [(lambda at: at + 1, "opens"), (lambda at: at - 1, "opens"), (lambda at: {at}, "JSON")]:
        with pytest.raises(AssertionError, match=message):
            check(Listed(position), EVENTS)


class TestADestinationThatCannotSayWhatItHolds(DestinationContract):
    exactly_once = False

    @pytest.fixture
    def destination(self):
        class Forgetful(nf.Destination, nf.Outlet):
            def __init__(self):
                self.rows = []

            def open(self, context):
                return self

            def write(self, events, first):
                self.rows += events.decode()

        return Forgetful()

    @pytest.fixture
    def written(self, destination):
        return destination.rows.copy

    def test_it_fails_as_exactly_once(self, flow, watched, events, written):
        with pytest.raises(AssertionError, match="held"):
            DestinationContract().test_a_crash_around_a_write_loses_nothing(flow, watched, events, written, True)
