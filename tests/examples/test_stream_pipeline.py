import json
import re
import signal
import subprocess
import threading
import time
from contextlib import ExitStack

import httpx
import pytest
from children import TESTS, python

import notebookflow as nf
from notebookflow.archive.storage.leases import living

SCRIPT = TESTS.parent / "examples" / "stream_pipeline.py"
ROLES = ("sink", "transform", "source")
TOP = 2**63 - 1
CAPACITY, MAX_BATCH = 1000, 64


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Pipeline:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.children, self.expected = folder, stack, {}, []
        self.client = stack.enter_context(httpx.Client(trust_env=False, timeout=60))
        self.start(*ROLES)
        eventually(lambda: all(living(str(self.journals(role) / "followers")) for role in ROLES[1:]))

    def journals(self, role):
        return self.folder / "journals" / f"stream_{role}"

    def start(self, *roles):
        for role in roles:
            port = ["--port", 0] if role == "source" else []
            child = python(SCRIPT, role, *port, cwd=self.folder, stdout=subprocess.PIPE)
            self.children[role] = self.stack.enter_context(child)
        if "source" in roles:
            line = next(line for line in self.children["source"].stdout if "Serving" in line)
            self.url = re.search(r"http://[\d.:]+", line)[0] + "/api/stream/batch"

    def kill(self, role):
        self.children[role].kill()
        self.children[role].wait()

    def post(self, values):
        keyed = [{"key": f"k{len(self.expected) + place}", "value": value} for place, value in enumerate(values)]
        body = {"events": [{"event_type": "stream.reading", "data": data} for data in keyed]}
        answer = self.client.post(self.url, json=body, headers={"Idempotency-Key": str(len(self.expected))})
        if answer.status_code == 200:
            self.expected += [data | {"value": max(-TOP - 1, min(TOP, 2 * data["value"]))} for data in keyed]
        return answer

    def insist(self, values):
        def is_accepted():
            try:
                return self.post(values).status_code == 200
            except httpx.TransportError:
                return False

        eventually(is_accepted)

    def output(self):
        path = self.folder / "doubled.jsonl"
        eventually(lambda: path.exists() and path.read_bytes().count(b"\n") >= len(self.expected))
        return list(map(json.loads, path.read_text().splitlines()))


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    with ExitStack() as stack:
        yield Pipeline(tmp_path_factory.mktemp("pipeline"), stack)


def test_values_are_doubled_in_order_and_saturate(pipeline):
    assert pipeline.post([21, -3, 2**62 - 1, 2**62, TOP, -(2**62) - 1, -TOP - 1]).json()["accepted"] == 7
    assert [row["value"] for row in pipeline.output()[-7:]] == [42, -6, TOP - 1, TOP, TOP, -TOP - 1, -TOP - 1]


def test_an_empty_batch_is_accepted_and_bad_input_is_refused(pipeline):
    empty = pipeline.post([])
    assert (empty.status_code, empty.json()["accepted"]) == (200, 0)
    broken = pipeline.client.post(pipeline.url, content='{"events": [', headers={"Content-Type": "application/json"})
    assert (broken.status_code, broken.json()["accepted"]) == (400, 0)
    assert pipeline.post([TOP + 1]).status_code == 400


def test_a_dead_sink_holds_back_the_transform_and_then_the_source(pipeline):
    pipeline.insist([1])
    done = len(pipeline.output())
    eventually(lambda: living(str(pipeline.journals("transform") / "followers"))[0].processed == done)
    pipeline.kill("sink")
    for _ in range(2):
        pipeline.insist(range(CAPACITY))
    refused = pipeline.post([1])
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
    assert "'transform'" in refused.json()["errors"][0]["message"]
    assert len(nf.Archive(nf.runs(pipeline.journals("transform"))["path"].iloc[-1]).frame("doubled")) == done + CAPACITY
    pipeline.start("sink")
    pipeline.insist([1])
    assert pipeline.output() == pipeline.expected


def test_no_tick_takes_more_than_max_batch(pipeline):
    pipeline.insist(range(CAPACITY))
    pipeline.output()
    for role in ROLES:
        logs = pipeline.journals(role).glob("flows/*/commits.*.log")
        records = [
            json.loads(line.split(" ", 1)[1])
            for log in logs
            for line in log.read_text().splitlines(True)
            if line.endswith("\n")
        ]
        assert 1 < max(sum(count for *_, count in record.get("inputs", ())) for record in records) <= MAX_BATCH


@pytest.mark.parametrize("role", ROLES)
def test_a_kill_in_mid_stream_loses_and_doubles_nothing(pipeline, role):
    first, enough = len(pipeline.expected), threading.Event()

    def send():
        while not enough.is_set():
            pipeline.insist(range(50))

    sender = threading.Thread(target=send)
    sender.start()
    try:
        eventually(lambda: len(pipeline.expected) >= first + 500)
        pipeline.kill(role)
        pipeline.start(role)
        killed_at = len(pipeline.expected)
        eventually(lambda: len(pipeline.expected) >= killed_at + 200)
    finally:
        enough.set()
        sender.join()
    pipeline.insist([1])
    assert pipeline.output() == pipeline.expected


def test_ctrl_c_stops_a_follower_that_is_held_back_and_releases_its_lease(pipeline):
    pipeline.output()
    pipeline.kill("sink")
    pipeline.insist(range(CAPACITY))
    pipeline.insist(range(CAPACITY // 2))
    child = pipeline.children["transform"]
    child.send_signal(signal.SIGINT)
    printed = child.communicate()[0]
    assert child.returncode == 0
    assert "Run cancelled" in printed and "stream_pipeline.py transform --replay-from" in printed
    assert living(str(pipeline.journals("source") / "followers")) == []
    pipeline.start("sink", "transform")
    assert pipeline.output() == pipeline.expected
