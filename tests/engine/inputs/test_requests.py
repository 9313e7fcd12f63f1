"""Requests that share a commit are settled each on its own, and a key admits once."""

import pytest
from counting import Number, counting_flow, values

import notebookflow as nf
from notebookflow.engine.inputs import admission, receipts
from notebookflow.engine.inputs.requests import Request, metadata_texts


def offer(run, *requests):
    run.step(0), run.state("total")
    run.runner.admissions.admit_all(list(requests))
    return [type(each.error) if each.error else (each.admitted, each.repeated) for each in requests]


def request(*numbers, key=None, metadata=()):
    return Request("numbers", [Number.model_construct(value=n) for n in numbers], key, metadata_texts(metadata))


def test_one_bad_request_costs_the_others_nothing():
    with counting_flow(nf.inbox(capacity=3)).start() as run:
        settled = offer(run, request(1, metadata=[{"a": 1}]), request(2, 2.5), request(3, 4, 5), request(6, 7))
        assert settled == [(1, False), nf.InvalidInput, nf.CapacityExceeded, (2, False)]
        frame = run.finish().frame("numbers", envelope=True)
    assert frame["value"].tolist() == [1, 6, 7]
    assert frame["_metadata"].tolist() == [{"a": 1}, None, None]


def test_a_key_admits_once_within_a_commit_and_across_a_resume():
    flow = counting_flow(nf.inbox())
    with flow.start() as run:
        assert offer(run, request(1, 2, key="a"), request(1, 2, key="a")) == [(2, False), (2, True)]
    run = flow.resume()
    assert offer(run, request(1, 2, key="a"), request(9, key="a"), request(3, key="b")) == [
        (2, True),
        nf.InvalidInput,
        (1, False),
    ]
    archive = run.finish()
    assert values(archive, "numbers") == [1, 2, 3]
    assert archive.dropped()["seq"].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("later", range(4))
def test_at_least_the_stated_number_of_keys_is_remembered(monkeypatch, later):
    monkeypatch.setattr(receipts, "KEYS_REMEMBERED_MIN", 4)
    with counting_flow(nf.inbox()).start() as run:
        for number in range(8 + later):
            offer(run, request(number, key=str(number)))
        assert offer(run, request(4 + later, key=str(4 + later))) == [(1, True)]


def test_events_far_back_in_the_queue_wait_as_columns_and_come_out_the_same(monkeypatch):
    monkeypatch.setattr(admission, "WAITING_OBJECTS_MAX", 2)
    with counting_flow(nf.inbox()).start() as run:
        for pair in ((1, 2), (3, 4)):
            offer(run, request(*pair))
        assert [piece.events.objects is None for piece in run.runner.admissions.queue] == [False, True]
        assert [each.value for each in run.step(4)["numbers"]] == [1, 2, 3, 4]
        assert values(run.finish(), "total")[-1] == 20
