"""A run driven in ways that are easy to overlook."""

import numpy as np
import pytest
from counting import Number, numbers, values

import notebookflow as nf
from notebookflow.archive.storage import disk


def test_a_count_may_come_from_a_dataframe():
    flow = nf.Flow("f", nf.source("numbers", Number, numbers(5)))
    run = flow.start()
    assert run.step(np.int64(2)).events == 2
    archive = run.finish()
    assert values(flow.replay(archive, upto=np.int64(3)).finish(), "numbers") == [0, 1, 2]
    assert flow.fork(archive, upto=np.int64(3)).finish().manifest["fork"]["upto"] == 3


def test_a_sink_that_waits_for_its_own_run_fails_and_does_not_hang():
    run = nf.Flow(
        "f", nf.source("numbers", Number, numbers(1)) >> nf.sink(lambda _: run.wait_idle(5), name="out")
    ).start()
    with pytest.raises(nf.HandlerError, match="waiting for itself"):
        run.play().wait_idle()


def test_a_resume_that_is_overtaken_before_it_has_its_lock_is_refused(monkeypatch):
    flow = nf.Flow("f", nf.source("numbers", Number, nf.inbox()))
    archive, rename, rivals = flow.start().stop(), disk.rename, []

    def overtaken(draft, folder):
        rename(draft, folder)
        if folder.is_dir():
            monkeypatch.setattr(disk, "rename", rename)
            rivals.append(flow.resume())

    monkeypatch.setattr(disk, "rename", overtaken)
    with pytest.raises(nf.ResumeError, match="just been resumed"):
        flow.resume(archive)
    with rivals[0] as rival:
        rival.send("numbers", *numbers(2))
    assert values(flow.resume().finish(), "numbers") == [0, 1]


def test_a_run_stands_for_its_archive_in_a_diff():
    flow = nf.Flow("f", nf.source("numbers", Number, numbers(2)))
    archive, replay = flow.run(), flow.replay()
    replay.finish()
    assert archive.diff(replay).after.path == replay.archive.path
