import signal
import time

import pytest
from children import python
from pydantic import BaseModel, create_model

import notebookflow as nf
from notebookflow.archive.storage import leases, writer
from notebookflow.testing import FeedContract


class Item(BaseModel):
    n: int


class Odd(BaseModel):
    n: int


def items(stop, start=0):
    return [Item(n=n) for n in range(start, stop)]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def take(run, count):
    taken = []
    eventually(lambda: taken.extend(run.step(count - len(taken))["got"]) or len(taken) == count)
    return taken


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def producer(feed=None, *stages):
    path = nf.source("made", Item, nf.inbox() if feed is None else feed)
    for stage in stages:
        path = path >> stage
    return nf.Flow("producer", path)


def follower(stage="made", event=Item, name="follower", **options):
    return nf.Flow(name, nf.source("got", event, nf.follow("journals/producer", stage, **options)))


def leased(flow):
    run = flow.start()
    run.step()
    eventually(living)
    return run


def living():
    return leases.living("journals/producer/followers")


def reported(count):
    eventually(lambda: [lease.processed for lease in living()] == [count])


def got(archive):
    return archive.frame("got")["n"].tolist()


class TestOfACompletedProducer(FeedContract):
    @pytest.fixture
    def feed(self, events):
        flow = nf.Flow("producer", nf.source("made", type(events[0]), events))
        flow.run()
        return nf.follow(flow, "made")


class TestOfALiveProducer(FeedContract):
    @pytest.fixture
    def feed(self, events):
        with nf.Flow("producer", nf.source("made", type(events[0]), nf.inbox())).start() as run:
            run.send("made", *events)
            run.wait_idle()
            run.pause()
            yield nf.follow("journals/producer", "made", consumer="contract", capacity=100)


def test_it_waits_for_the_producer_and_follows_both_sides_resumes_to_the_end():
    making, following = producer(), follower()
    with leased(following) as run:
        with making.start() as made:
            made.send("made", *items(5))
            made.step(4)
        assert take(run, 3) == items(3)
    making.verify()
    with following.resume() as run:
        assert take(run, 1) == items(4, 3)
        with making.resume() as made:
            made.send("made", *items(8, 5))
            made.finish()
        archive = run.drain(wait_for_feeds=True)
    assert (archive.status, got(archive)) == ("completed", list(range(8)))


def test_it_reads_nothing_that_is_not_synced(monkeypatch):
    monkeypatch.setattr(writer, "SYNC_SECONDS", 600)
    with producer(items(9)).start() as made:
        made.step(2)
        made.pause()
        made.step(3)
        assert len(made.archive.frame("made")) == 5
        with follower().start() as run:
            run.wait_idle(20)
            assert got(run.archive) == [0, 1]
            made.step()  # Now that there is a lease, a tick syncs.
            assert take(run, 4) == items(6, 2)


@pytest.mark.parametrize("is_running", [True, False])
def test_a_producer_that_starts_afresh_is_refused(is_running):
    making, following = producer(items(9)), follower()
    with making.start() as made:
        made.step(2)
    run = following.start()
    take(run, 2)
    if not is_running:
        run.stop()
        run = following.resume()
    making.run()
    with pytest.raises(nf.FlowError, match="started afresh"):
        run.drain(wait_for_feeds=True)
    making.resume(made.archive).finish()
    assert got(following.resume().drain(wait_for_feeds=True)) == list(range(9))


def test_rows_from_before_the_producers_model_changed_come_in_its_present_shape():
    with producer().start() as made:
        made.send("made", *items(2))
        made.step(2)
    wider = create_model("Item", __module__="elsewhere", n=int, note=(str, "none"))
    with nf.Flow("producer", nf.source("made", wider, nf.inbox())).resume() as made:
        made.send("made", {"n": 2, "note": "new"})
        made.finish()
    assert follower(event=wider).run().frame("got")["note"].tolist() == ["none", "none", "new"]


def test_one_run_can_be_chosen():
    first = producer(items(2)).run()
    producer(items(5)).run()
    assert got(nf.Flow("one", nf.source("got", Item, nf.follow(first, "made"))).run()) == [0, 1]
    assert got(follower().run()) == list(range(5))


@pytest.mark.parametrize(
    ("stage", "event", "message"),
    [
        ("made", Odd, "takes Odd, but 'made' in .* emits Item"),
        ("made", create_model("Item", __module__="elsewhere", n=str), "field 'n' is int in one and str in the other"),
        ("maid", Item, "no stage.*'maid'"),
    ],
)
def test_what_does_not_fit_is_refused(stage, event, message):
    producer(items(1)).run()
    with pytest.raises(nf.FlowError, match=message):
        follower(stage, event).run()
    assert living() == []


def test_the_folder_above_a_flows_journals_is_refused():
    producer(items(1)).run()
    with pytest.raises(nf.FlowError, match="Follow one"):
        nf.Flow("lost", nf.source("got", Item, nf.follow("journals", "made"))).run()


@pytest.mark.parametrize("options", [{"capacity": 0}, {"lease": "soon"}, {"consumer": ""}, {"consumer": "x" * 300}])
def test_bad_options_are_refused(options):
    with pytest.raises(nf.WiringError, match=next(iter(options))):
        nf.follow("journals/producer", "made", **options)


def test_it_takes_its_own_type_as_its_own_class_and_the_rest_fill_no_capacity():
    @nf.transform
    def split(item: Item) -> Item | Odd:
        return Odd(n=item.n) if item.n in (7, 19) else item

    own = create_model("Odd", __module__="elsewhere", n=int)
    with leased(follower("split", own, capacity=2)) as run, producer(items(20), split).start().play():
        assert take(run, 2) == [own(n=7), own(n=19)]


def test_a_finite_source_waits_and_can_still_be_stopped():
    making = producer(items(30))
    with leased(follower(capacity=4)) as run:
        with making.start() as made:
            assert made.step(30).events == 4
            assert not made.step()
            take(run, 3)
            reported(3)
            assert made.step(30).events == 3
            with pytest.raises(TimeoutError):
                made.play().wait_idle(0.05)
        assert (made.status, len(made.archive.frame("made"))) == ("cancelled", 7)
        run.play()
        making.resume().finish()
        assert got(run.drain(wait_for_feeds=True)) == list(range(30))


def test_send_counts_what_is_admitted_and_a_clean_stop_releases_it():
    with producer().start() as made:
        with leased(follower(consumer="slow", capacity=3)) as run:
            made.send("made", *items(2))
            with pytest.raises(nf.CapacityExceeded, match=r"'slow' is 2 events behind 'made'.* capacity of 3"):
                made.send("made", *items(4, 2))
            made.step(2)
            take(run, 1)
            reported(1)
            made.send("made", *items(4, 2))
            with pytest.raises(nf.CapacityExceeded):
                made.send("made", Item(n=4))
        made.send("made", *items(20, 4))
        assert made.finish().frame("made")["n"].tolist() == list(range(20))


def test_the_producer_is_never_further_ahead_than_a_sink_allows():
    gaps = []

    @nf.sink
    def watch(item: Item) -> None:
        gaps.append(made.runner.emitted["made"] - item.n)

    made = producer(items(200)).start()
    with leased(nf.Flow("follower", follower(capacity=10).stages["got"] >> watch)) as run:
        made.play()
        run.drain(wait_for_feeds=True)
    assert (len(gaps), max(gaps)) == (200, 10)


def test_an_input_with_several_outputs_overshoots_by_those_alone():
    @nf.transform
    def thrice(item: Item) -> list[Item]:
        return [item] * 3

    with leased(follower("thrice", capacity=10)), producer(items(50), thrice).start() as made:
        assert made.step(50).count("thrice") == 12


def test_other_sources_and_replays_are_not_held_back():
    making = nf.Flow("producer", nf.source("made", Item, nf.inbox()), nf.source("other", Item, nf.inbox()))
    with making.start() as made:
        made.send("made", *items(5))
        made.step(5)
        with leased(follower(capacity=1)):
            made.send("other", *items(9))
            assert made.step(9).events == 9
            assert making.replay(made.archive).step(14).events == 14


def test_a_paused_follower_renews_its_lease():
    with leased(follower(capacity=1, lease="200ms")):
        (first,) = living()
        eventually(lambda: any(lease.expires > first.expires + 0.2 for lease in living()))


CHILD = """
import sys
from pydantic import BaseModel
import notebookflow as nf

class Item(BaseModel):
    n: int

if sys.argv.pop(1) == "producer":
    nf.main(nf.Flow("producer", nf.source("made", Item, [Item(n=n) for n in range(20)])))
feed = nf.follow("journals/producer", "made", consumer="child", capacity=2, lease="300ms")
nf.main(nf.Flow("follower", nf.source("got", Item, feed)))
"""


def test_the_producer_goes_on_when_a_killed_followers_lease_expires_and_nothing_is_lost():
    with producer().start() as made:
        made.send("made", *items(2))
        made.play()
        with python("-c", CHILD, "follower"):
            reported(2)
        eventually(lambda: not living())
        made.send("made", *items(20, 2))
        made.finish()
    assert got(follower(consumer="child").resume().drain(wait_for_feeds=True)) == list(range(20))


def test_ctrl_c_stops_a_producer_that_waits():
    with leased(follower(capacity=3)) as run, python("-c", CHILD, "producer") as child:
        eventually(lambda: len(run.archive.frame("got")) == 3)
        child.send_signal(signal.SIGINT)
        assert child.wait(20) == 128 + signal.SIGINT
    assert nf.runs("journals/producer")[["status", "events"]].values.tolist() == [["cancelled", 3]]


def test_one_consumer_name_has_one_live_follower_and_stays_in_its_folder(tmp_path):
    name = "../a/b"
    with leased(follower(consumer=name)):
        with pytest.raises(nf.FlowError, match="already following"):
            follower(name="second", consumer=name).run()
        assert [lease.consumer for lease in living()] == [name]
    assert [path.name for path in (tmp_path / "journals/producer").iterdir()] == ["followers"]
    producer(items(1)).run()
    assert got(follower(name="second", consumer=name).run()) == [0]
