import threading

from counting import Number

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
