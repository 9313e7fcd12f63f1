import shutil
import threading

import pytest
from counting import Number, values
from flipping import flip_block

import notebookflow as nf
from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.manifest import read_manifest
from notebookflow.archive.upkeep.repair import repair
from notebookflow.errors import Problem

MIXED = [{"value": 1}, {"value": "x"}, {"value": 3}]


class OneChunk(nf.Feed, nf.Reader):
    live = True

    def __init__(self, chunk, rereads=True):
        self.chunk, self.rereads, self.was_read = chunk, rereads, threading.Event()

    def open(self, context):
        self.chunks = [] if context.position else [self.chunk]
        return self

    def read(self, limit):
        if self.chunks:
            return self.chunks.pop()
        self.was_read.set()
        return None


def flow_of(feed, on_error="record"):
    return nf.Flow("mixed", nf.source("numbers", Number, feed), on_error=on_error)


def admitted_past_an_invalid_row(position, rereads=True):
    feed = OneChunk(nf.Chunk(MIXED, position), rereads)
    run = flow_of(feed).start()
    while not run.step():
        pass
    assert feed.was_read.wait(10)
    return run.flow, run


def outcome(archive):
    return values(archive, "numbers"), len(archive.errors()), archive.summary()["failed"].sum()


def test_no_position_passes_an_invalid_row_before_its_record_is_synced():
    feed, synced = OneChunk(nf.Chunk([], 1, rejected=nf.Rejected("offset 0", [Problem(0, "", "no value")]))), []
    with flow_of(feed).start() as run:
        path = run.archive.path
        feed.acknowledge = lambda position: synced.append(History(path, read_manifest(path), synced_only=True))
        run.step()
        assert feed.was_read.wait(10)
        assert [history.journal("numbers/errors").rows for history in synced] == [1]
        assert "1 failed at numbers" in repr(run)


@pytest.mark.parametrize("position", [None, 3])
def test_an_invalid_row_is_recorded_once_across_a_stop(position):
    flow, run = admitted_past_an_invalid_row(position)
    assert len(run.stop().errors()) == 1
    assert outcome(flow.resume(run.archive).finish()) == ([1, 3], 1, 1)


@pytest.mark.parametrize(("position", "rereads"), [(None, True), (3, True), (3, False)])
def test_a_crash_before_the_run_reaches_an_invalid_row_loses_no_record(tmp_path, position, rereads):
    flow, run = admitted_past_an_invalid_row(position, rereads)
    with run:
        crashed = shutil.copytree(run.archive.path, tmp_path / "crashed" / "flows" / run.archive.path.name)
    assert outcome(flow.resume(crashed).finish()) == ([1, 3], 1, 1)


def test_nor_does_a_failure():
    @nf.transform(on_error="stop")
    def fussy(number: Number) -> Number:
        raise ValueError

    feed = OneChunk(nf.Chunk(MIXED, 3))
    run = nf.Flow("mixed", nf.source("numbers", Number, feed) >> fussy, on_error="record").start()
    run.runner.machine.inspect = lambda stage, inputs: feed.was_read.wait(10)
    with pytest.raises(nf.HandlerError):
        run.wait_idle(10)
    assert sorted(run.archive.errors()["stage"]) == ["fussy", "numbers"]


def test_nor_does_a_repair_of_the_events_around_it():
    archive = admitted_past_an_invalid_row(3)[1].stop()
    flip_block(archive, "numbers", 1)
    assert outcome(nf.Archive(repair(archive.path).path)) == ([1], 1, 1)


def test_a_record_that_a_repair_dropped_is_made_again_if_its_row_is_read_again():
    flow, run = admitted_past_an_invalid_row(None)
    flip_block(archive := run.stop(), "numbers/errors", 0)
    repaired = nf.Archive(repair(archive.path).path)
    assert outcome(repaired) == ([1, 3], 0, 0)
    assert outcome(flow.resume(repaired).finish()) == ([1, 3], 1, 1)


def test_without_record_an_invalid_row_stops_the_run_after_the_events_before_it():
    run = flow_of(OneChunk(nf.Chunk(MIXED, 3)), "stop").start()
    with pytest.raises(nf.InvalidInput, match="'numbers', row 1"):
        run.wait_idle(10)
    assert (run.archive.events, run.archive.errors()["fatal"].tolist()) == (1, [True])
