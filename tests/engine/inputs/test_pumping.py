import shutil
import threading

import pytest
from counting import Number, values

import notebookflow as nf
from notebookflow.archive.storage.writer import Writer
from notebookflow.errors import Problem


class OneBadMessage(nf.Feed, nf.Reader):
    live, rereads = True, False

    def __init__(self):
        self.chunks = [nf.Chunk([], 1, rejected=nf.Rejected("offset 0", [Problem(0, "", "no value")]))]
        self.acknowledged = threading.Event()

    def open(self, context):
        return self

    def read(self, limit):
        return self.chunks.pop() if self.chunks else None

    def acknowledge(self, position):
        self.acknowledged.set()


def test_no_position_passes_an_invalid_row_before_its_record_is_synced(monkeypatch):
    feed, sync, passed = OneBadMessage(), Writer.sync, []

    def slow_sync(writer):
        if not passed:
            passed.append(feed.acknowledged.wait(0.1))
        sync(writer)

    flow = nf.Flow("messages", nf.source("numbers", Number, feed), on_error="record")
    with flow.start() as run:
        monkeypatch.setattr(Writer, "sync", slow_sync)
        run.step()
        assert feed.acknowledged.wait(10) and passed == [False]
        assert len(run.archive.errors()) == 1


class MixedChunk(nf.Feed, nf.Reader):
    live = True

    def __init__(self, position):
        self.position, self.was_read = position, threading.Event()

    def open(self, context):
        rows = [{"value": 1}, {"value": "x"}, {"value": 3}]
        self.chunks = [] if context.position else [nf.Chunk(rows, self.position)]
        return self

    def read(self, limit):
        if self.chunks:
            return self.chunks.pop()
        self.was_read.set()
        return None


def admitted_past_an_invalid_row(position):
    feed = MixedChunk(position)
    flow = nf.Flow("mixed", nf.source("numbers", Number, feed), on_error="record")
    run = flow.start()
    while not run.step():
        pass
    assert feed.was_read.wait(10) and run.archive.errors().empty
    return flow, run


@pytest.mark.parametrize("position", [None, 3])
def test_a_stop_records_an_invalid_row_that_later_ones_were_admitted_past(position):
    flow, run = admitted_past_an_invalid_row(position)
    assert len(run.stop().errors()) == 1
    archive = flow.resume(run.archive).finish()
    assert (values(archive, "numbers"), len(archive.errors())) == ([1, 3], 1)


def test_so_does_a_failure():
    @nf.transform(on_error="stop")
    def fussy(number: Number) -> Number:
        raise ValueError

    feed = MixedChunk(3)
    run = nf.Flow("mixed", nf.source("numbers", Number, feed) >> fussy, on_error="record").start()
    run.runner.machine.inspect = lambda stage, inputs: feed.was_read.wait(10)
    with pytest.raises(nf.HandlerError):
        run.wait_idle(10)
    assert sorted(run.archive.errors()["stage"]) == ["fussy", "numbers"]


def test_after_a_crash_an_invalid_row_that_is_read_again_is_recorded(tmp_path):
    flow, run = admitted_past_an_invalid_row(None)
    with run:
        crashed = shutil.copytree(run.archive.path, tmp_path / "crashed" / "flows" / run.archive.path.name)
    archive = flow.resume(crashed).finish()
    assert (values(archive, "numbers"), len(archive.errors())) == ([1, 3], 1)
