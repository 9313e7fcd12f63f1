"""Acknowledged means on disk; and an inbox admits all of a send or none."""

import os
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from counting import PATIENCE_S, Number, counting_flow, numbers, raise_at, totals, values

import notebookflow as nf
from notebookflow.archive.storage import disk


def test_events_dicts_and_frames_can_be_sent():
    run = counting_flow(nf.inbox()).start()
    run.send("numbers", Number(value=0), {"value": "1"})
    run.send("numbers", pd.DataFrame(numbers(2, 2)))
    assert values(run.finish(), "total") == totals(4)


def test_a_send_returns_only_after_its_journal_and_log_are_synced(monkeypatch):
    synced, sync = {}, disk.sync

    def watch(file):
        status = os.fstat(file)
        sync(file)
        synced[status.st_ino] = status.st_size

    monkeypatch.setattr(disk, "sync", watch)
    with counting_flow(nf.inbox()).start() as run:
        run.send("numbers", {"value": 1})
        (journal,), (log,) = run.archive.path.glob("numbers.*"), run.archive.path.glob("admissions.*")
        assert synced[journal.stat().st_ino] == journal.stat().st_size
        assert synced[log.stat().st_ino] > 0


def test_one_invalid_event_refuses_the_whole_send():
    run = counting_flow(nf.inbox()).start()
    with pytest.raises(nf.InvalidInput, match=r"numbers.*value") as caught:
        run.send("numbers", {"value": 7}, {"value": "many"}, {"value": 8})
    assert [(problem.row, problem.field) for problem in caught.value.problems] == [(1, "value")]
    run.send("numbers", {"value": 9})
    assert values(run.finish(), "numbers") == [9]


def test_capacity_counts_unprocessed_events_across_a_resume():
    flow = counting_flow(nf.inbox(capacity=3))
    with flow.start() as run:
        run.send("numbers", *numbers(2))
        with pytest.raises(nf.CapacityExceeded, match="numbers"):
            run.send("numbers", *numbers(2, 50))
        run.step()
        run.send("numbers", *numbers(2, 2))
    resumed = flow.resume(run.archive)
    with pytest.raises(nf.CapacityExceeded):
        resumed.send("numbers", {"value": 50})
    assert values(resumed.finish(), "total") == totals(4)


def test_unique_drops_repeats_within_a_send_between_sends_and_across_a_resume():
    flow = counting_flow(nf.inbox(unique="value"))
    with flow.start() as run:
        run.send("numbers", *numbers(2), {"value": 0})
        run.step()
        run.send("numbers", *numbers(2, 1))
    resumed = flow.resume(run.archive)
    resumed.send("numbers", *numbers(4))
    archive = resumed.finish()
    assert values(archive, "total") == totals(4)
    assert archive.dropped()["reason"].tolist() == ["duplicate"] * 5


def test_a_refused_send_uses_up_no_unique_key():
    run = counting_flow(nf.inbox(capacity=2, unique="value")).start()
    with pytest.raises(nf.CapacityExceeded):
        run.send("numbers", *numbers(3))
    run.send("numbers", *numbers(2))
    assert values(run.finish(), "numbers") == [0, 1]


def test_admitted_events_survive_a_failure():
    delivered = []
    run = counting_flow(nf.inbox(), delivered, raise_at(2)).start()
    run.send("numbers", *numbers(5))
    with pytest.raises(nf.HandlerError):
        run.step(5)
    counting_flow(nf.inbox(), delivered).resume(run.archive).finish()
    assert delivered == totals(5)


def test_who_sent_an_event_reaches_what_is_derived_from_it():
    run = counting_flow(nf.inbox()).start()
    run.send("numbers", {"value": 1}, actor="teller", intent="deposit", metadata={"till": 4})
    archive = run.finish()
    for each in (archive, counting_flow(nf.inbox()).replay(archive).finish()):
        (row,) = each.frame("total", envelope=True).to_dict("records")
        assert (row["_actor"], row["_intent"], row["_metadata"]) == ("teller", "deposit", {"till": 4})


@pytest.mark.parametrize(("feed", "name"), [(nf.inbox(), "nmbers"), (nf.inbox(), "total"), (numbers(1), "numbers")])
def test_only_an_inbox_takes_a_send(feed, name):
    with counting_flow(feed).start() as run, pytest.raises(nf.FlowError, match=name):
        run.send(name, {"value": 1})


def test_sends_from_many_threads_are_each_processed_once_and_replay_alike():
    delivered = []
    flow = counting_flow(nf.inbox(), delivered)
    run = flow.start()
    run.play()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda start: run.send("numbers", *numbers(2, start)), range(0, 120, 2)))
    run.wait_idle(timeout=PATIENCE_S)
    assert (len(delivered), delivered[-1]) == (120, totals(120)[-1])
    archive = run.finish()
    admitted = values(archive, "numbers")
    assert sorted(admitted) == list(range(120))
    assert [value + 1 for value in admitted[::2]] == admitted[1::2]
    assert flow.verify(archive).matches


def test_two_runs_of_one_flow_have_separate_inboxes():
    flow = counting_flow(nf.inbox())
    first, second = flow.start(), flow.start()
    first.send("numbers", {"value": 1})
    second.send("numbers", {"value": 2})
    assert (values(first.finish(), "numbers"), values(second.finish(), "numbers")) == ([1], [2])
