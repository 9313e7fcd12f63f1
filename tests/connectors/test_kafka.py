"""Against librdkafka's mock cluster, which speaks the Kafka protocol on loopback."""

import json
import socket
import sys
import time
import uuid

import pytest
from real_parts import needs_module

import notebookflow as nf
from notebookflow.testing import DestinationContract, FeedContract, Sample


class Cluster:
    def __init__(self):
        needs_module("confluent_kafka")
        import confluent_kafka

        self.kafka = confluent_kafka
        self.producer = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
        [broker] = self.producer.list_topics(timeout=10).brokers.values()
        self.address = f"{broker.host}:{broker.port}"

    def put(self, topic, *values, partition=0):
        for value in values:
            value = json.dumps({"id": value, "text": "x"}) if isinstance(value, int) else value
            self.producer.produce(topic, value, partition=partition)
        assert self.producer.flush(10) == 0

    def consumer(self, group="test"):
        settings = {"group.id": group, "enable.partition.eof": True, "fetch.wait.max.ms": 5}
        return self.kafka.Consumer({"bootstrap.servers": self.address, "enable.auto.commit": False, **settings})

    def messages(self, topic):
        consumer, found, ended = self.consumer(), [], set()
        partitions = self.producer.list_topics(topic, timeout=10).topics[topic].partitions
        consumer.assign([self.kafka.TopicPartition(topic, each, 0) for each in partitions])
        while len(ended) < len(partitions):
            message = consumer.poll(10)
            ended.add(message.partition()) if message.error() else found.append(message)
        consumer.close()
        return found


@pytest.fixture(scope="module")
def cluster():
    return Cluster()


@pytest.fixture
def topic():
    return uuid.uuid4().hex


@pytest.fixture
def nobody():
    needs_module("confluent_kafka")
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def reading(tmp_path, topic, address, on_error=None, **options):
    feed = nf.read_kafka(topic, address, **options)
    return nf.Flow("kafka", nf.source("rows", Sample, feed, on_error=on_error), journals=tmp_path)


def drained(run):
    with run:
        run.play()
        run.wait_idle(timeout=20)
    return run.archive


class TestFeed(FeedContract):
    @pytest.fixture
    def feed(self, cluster, topic, events):
        cluster.put(topic, *(event.model_dump_json() for event in events))
        return nf.read_kafka(topic, cluster.address, config={"fetch.wait.max.ms": 5})


class TestDestination(DestinationContract):
    exactly_once = False

    @pytest.fixture
    def destination(self, cluster, topic):
        return nf.to_kafka("out", Sample, topic, cluster.address, key=lambda event: "one")

    @pytest.fixture
    def written(self, cluster, topic):
        return lambda: [Sample.model_validate_json(each.value()) for each in cluster.messages(topic)]


def test_the_group_is_told_but_a_resume_goes_by_the_journal(cluster, topic, tmp_path):
    cluster.put(topic, 0, 1)
    cluster.put(topic, 2, partition=1)
    flow = reading(tmp_path, topic, cluster.address, group=topic)
    drained(flow.start())
    group, place = cluster.consumer(topic), cluster.kafka.TopicPartition
    assert [each.offset for each in group.committed([place(topic, 0), place(topic, 1)], timeout=10)] == [2, 1]
    cluster.put(topic, 3, 4)
    group.commit(offsets=[place(topic, 0, 4), place(topic, 1, 0)], asynchronous=False)
    group.close()
    assert sorted(drained(flow.resume()).frame("rows")["id"]) == [0, 1, 2, 3, 4]


def test_latest_is_fixed_when_the_run_starts(cluster, topic, tmp_path):
    cluster.put(topic, 0)
    flow = reading(tmp_path, topic, cluster.address, start="latest")
    drained(flow.start())
    cluster.put(topic, 1)
    assert list(drained(flow.resume()).frame("rows")["id"]) == [1]


def test_malformed_messages_stop_the_run_and_can_be_recorded(cluster, topic, tmp_path):
    cluster.put(topic, 0, b"\xff{", 1, '{"id": "x"}', None, 2)
    flow = reading(tmp_path, topic, cluster.address)
    with pytest.raises(nf.FlowError, match="partition 0, offset 1"):
        drained(flow.start())
    archive = drained(flow.resume(on_error="record"))
    assert list(archive.frame("rows")["id"]) == [0, 1, 2]
    errors = archive.errors().to_csv()
    assert all(f"partition 0, offset {offset}" in errors for offset in (1, 3, 4))


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_malformed_message_is_recorded_once_wherever_the_run_stops(cluster, topic, tmp_path, steps):
    cluster.put(topic, 0, 1, b"{", 2)
    flow = reading(tmp_path, topic, cluster.address, on_error="record")
    with flow.start() as run:
        run.step(steps)
    archive = drained(flow.resume())
    assert (list(archive.frame("rows")["id"]), len(archive.errors())) == ([0, 1, 2], 1)


def test_offsets_lost_to_retention_are_an_error(cluster, topic, tmp_path):
    cluster.put(topic, 0)
    flow = reading(tmp_path, topic, cluster.address)
    drained(flow.start())
    for _ in range(8):  # The mock keeps 5 MB of a partition.
        cluster.put(topic, "x" * 900_000)
    with pytest.raises(nf.FlowError, match=r"partition 0 is to go on at offset 1.*retention"):
        drained(flow.resume())


def test_an_unreachable_broker_fails_the_feed_and_shows_no_password(nobody, tmp_path):
    flow = reading(tmp_path, "rows", nobody, timeout="200ms", config={"sasl.password": "open" + "sesame"})
    with pytest.raises(nf.FlowError, match="no broker could be reached"):
        drained(flow.start())
    assert not any(b"opensesame" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_an_unreachable_broker_fails_the_sink_and_a_resume_delivers(cluster, nobody, topic, tmp_path):
    def flow(address, timeout):
        sink = nf.to_kafka("out", Sample, topic, address, key="id", timeout=timeout)
        rows = nf.source("rows", Sample, [Sample(id=7, text="x")])
        return nf.Flow("kafka", rows >> sink, journals=tmp_path, on_error="record")

    with pytest.raises(nf.FlowError, match="no broker acknowledged"):
        flow(nobody, "200ms").run()
    archive = flow(cluster.address, "10s").resume().finish()
    [message] = cluster.messages(topic)
    assert message.key() == b"7"
    assert message.headers() == [("delivery-id", f"{archive.manifest['identity']}:out:0".encode())]


def test_a_message_too_large_is_that_rows_failure(cluster, topic, tmp_path):
    rows = nf.source("rows", Sample, [Sample(id=size, text="x" * size) for size in (1, 2_000_000, 2)])
    sink = nf.to_kafka("out", Sample, topic, cluster.address, on_error="record")
    assert len(nf.Flow("kafka", rows >> sink, journals=tmp_path).run().errors()) == 1
    assert sorted(json.loads(each.value())["id"] for each in cluster.messages(topic)) == [1, 2]


def test_settings_that_could_lose_messages_are_refused(nobody):
    with pytest.raises(nf.WiringError, match=r"auto\.offset\.reset"):
        nf.read_kafka("rows", nobody, config={"auto.offset.reset": "latest"})


def test_a_key_that_is_no_field_is_refused(nobody):
    with pytest.raises(nf.WiringError, match="no such field"):
        nf.to_kafka("out", Sample, "rows", nobody, key="idd")


def test_a_broker_that_goes_away_fails_the_feed(topic, tmp_path):
    cluster = Cluster()
    cluster.put(topic, 0)
    run = reading(tmp_path, topic, cluster.address, timeout="1s").start()
    run.play()
    run.wait_idle(timeout=20)
    cluster.producer = None
    deadline = time.monotonic() + 20
    while run.status != "failed" and time.monotonic() < deadline:
        time.sleep(0.02)
    assert run.status == "failed"
    assert list(run.archive.frame("rows")["id"]) == [0]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "confluent_kafka", None)
    with pytest.raises(nf.WiringError, match="`kafka` extra"):
        nf.read_kafka("rows")
