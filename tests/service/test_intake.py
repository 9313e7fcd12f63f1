import hmac
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict
from serving import JSON, Entry, cents, entry, faults, flow_of, served

import notebookflow as nf
from notebookflow.service.bodies import depth


def test_an_event_is_acknowledged_and_journaled_with_its_metadata(tmp_path):
    with served(run := flow_of(tmp_path).start()) as client:
        response = client.post("/tx/events", json=entry(5, metadata={"till": 3}))
        assert (response.status_code, response.text) == (200, '{"accepted":1,"rejected":0,"errors":[]}')
        run.wait_idle()
    assert cents(run) == [5]
    assert "till" in str(run.archive.frame("tx", envelope=True)["_metadata"][0])


def test_a_batch_admits_the_valid_and_indexes_the_rest(tmp_path):
    unstorable = entry(3) | {"data": {"cents": 3, "note": "\ud800"}}
    events = [entry(1), entry(-1), 7, unstorable, entry(2, metadata="\ud800"), entry(4), entry(5, extra=1)]
    with served(run := flow_of(tmp_path).start()) as client:
        response = client.post("/tx/batch", content=json.dumps({"events": events}), headers=JSON)
        assert (response.status_code, response.json()["accepted"], response.json()["rejected"]) == (200, 2, 5)
        assert faults(response) == [(1, "data.cents"), (2, None), (3, "data.note"), (4, "metadata"), (6, "extra")]
        assert client.post("/tx/batch", json={"events": [entry(-1)]}).status_code == 400
        assert client.post("/tx/batch", json={"events": []}).json() == {"accepted": 0, "rejected": 0, "errors": []}
        assert faults(client.post("/tx/batch", json=[entry(1)])) == [(None, "events")]
    assert cents(run) == [1, 4]


def test_bad_bodies_are_400_and_say_why(tmp_path):
    around = b'{"event_type":"bank.entry","data":%s}'
    bodies = {
        b"": "not valid JSON",
        around % b'{"cents":1,"note":"\xff"}': "UTF-8",
        around % b'{"cents":NaN}': "NaN",
        around % b'{"cents":1e999}': "too large",
        around % b'{"cents":1,"cents":2}': "'cents' appears twice",
        around % (b'{"cents":%s}' % (b"9" * 5000)): "digits",
        around % b"{}": "data.cents",
        around % b"[]": '"field":"data"',
        b'{"event_type":"other","data":{}}': '"field":"event_type"',
        b"[" * 200_000: "max_depth",
    }
    with served(run := flow_of(tmp_path).start()) as client:
        for body, expected in bodies.items():
            response = client.post("/tx/events", content=body, headers=JSON)
            assert response.status_code == 400 and expected in response.text, body[:80]
    assert cents(run) == []


def _depth(value):
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_depth, children), default=0) if isinstance(value, dict | list) else 0


TRICKY = st.text('[]{}"\\a', max_size=5)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.recursive(TRICKY, lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner), max_leaves=8))
def test_depth_ignores_brackets_in_strings(value):
    assert depth(json.dumps(value).encode()) == _depth(value)


def test_limits_hold_at_their_boundaries(tmp_path):
    with served(flow_of(tmp_path).start(), max_bytes=300, max_events=2, max_depth=4) as client:
        body = json.dumps(entry(1))
        assert client.post("/tx/events", content=body.ljust(300), headers=JSON).status_code == 200
        assert client.post("/tx/events", content=body.ljust(301), headers=JSON).status_code == 413
        assert client.post("/tx/batch", json={"events": [entry(1)] * 2}).status_code == 200
        assert client.post("/tx/batch", json={"events": [entry(1)] * 3}).status_code == 413
        assert client.post("/tx/events", json=entry(1, metadata=[[[]]])).status_code == 200
        assert client.post("/tx/events", json=entry(1, metadata=[[[[]]]])).status_code == 400


@pytest.mark.parametrize(
    "rest", [b"Content-Length: 999999999\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n200\r\n" + b" " * 512 + b"\r\n"]
)
def test_a_large_body_is_refused_before_it_ends(tmp_path, rest):
    with (
        served(flow_of(tmp_path).start(), max_bytes=300) as client,
        socket.create_connection(("127.0.0.1", client.base_url.port), timeout=10) as connection,
    ):
        connection.sendall(b"POST /tx/events HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n" + rest)
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


class Priced(BaseModel):
    model_config = ConfigDict(strict=True)
    day: date
    price: Decimal
    count: int


def test_a_strict_model_takes_json_dates_keeps_digits_and_stays_strict(tmp_path):
    body = '{"event_type":"Priced","data":{"day":"2026-03-04","price":0.1234567890123456789012,"count":%s}}'
    with served(run := flow_of(tmp_path, Priced).start()) as client:
        assert client.post("/tx/events", content=body % "1", headers=JSON).status_code == 200
        assert faults(client.post("/tx/events", content=body % '"1"', headers=JSON)) == [(0, "data.count")]
    assert run.archive.frame("tx")["price"].tolist() == [Decimal("0.1234567890123456789012")]


def test_a_full_inbox_is_503_until_it_drains(tmp_path):
    with served(run := flow_of(tmp_path, capacity=1).start()) as client:
        run.pause()
        assert client.post("/tx/events", json=entry(1)).status_code == 200
        response = client.post("/tx/events", json=entry(2))
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        run.wait_idle()
        assert client.post("/tx/batch", json={"events": [entry(2)] * 2}).status_code == 413
        assert client.post("/tx/events", json=entry(3)).status_code == 200
        assert 'notebookflow_refusals_total{reason="full"} 1.0' in client.get("/metrics").text
    assert cents(run) == [1, 3]


def test_repeats_are_acknowledged_and_not_admitted_across_a_resume(tmp_path):
    flow, key = flow_of(tmp_path, unique="cents"), {"Idempotency-Key": "a"}
    with served(flow.start()) as client:
        assert "idempotent-replayed" not in client.post("/tx/events", json=entry(1), headers=key).headers
    with served(run := flow.resume()) as client:
        run.wait_idle()
        again = client.post("/tx/events", json=entry(1), headers=key)
        assert (again.json()["accepted"], again.headers["idempotent-replayed"]) == (1, "true")
        assert client.post("/tx/events", json=entry(2), headers=key).status_code == 422
        assert client.post("/tx/events", json=entry(1)).json()["accepted"] == 1
    assert cents(run) == [1]


@pytest.mark.parametrize("is_playing", [False, True])
def test_catch_up_is_503_and_does_not_hold_up_serve(tmp_path, is_playing):
    entered, gate = threading.Event(), threading.Event()

    @nf.stateful(initial=0, output=_as_entry)
    def total(state: int, event: Entry) -> int:
        entered.set()
        assert gate.wait(20)
        return state + event.cents

    flow = flow_of(tmp_path, then=total)
    gate.set()
    with flow.start() as first:
        first.send("tx", {"cents": 1})
        first.wait_idle()
    gate.clear()
    entered.clear()
    run = flow.resume()
    if is_playing:
        run.play()
        assert entered.wait(20)
    with served(run) as client:
        answers = [client.get("/ready"), client.get("/tx/health"), client.post("/tx/events", json=entry(2))]
        alive = [client.get(path).status_code for path in ("/health", "/api/topology", "/metrics")]
        gate.set()
        assert [(each.status_code, each.headers["retry-after"]) for each in answers] == [(503, "1")] * 3
        assert alive == [200] * 3
        run.wait_idle()
        assert client.get("/ready").status_code == 200
        assert run.runner.records("total")


def _as_entry(state: int) -> Entry:
    return Entry(cents=state)


def test_concurrent_posts_each_get_their_own_answer(tmp_path):
    amounts = [-n if n % 5 == 0 else n for n in range(1, 101)]
    with served(run := flow_of(tmp_path).start()) as client, ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(lambda n: client.post("/tx/events", json=entry(n)).status_code, amounts))
    assert statuses == [200 if n > 0 else 400 for n in amounts]
    assert sorted(cents(run)) == [n for n in amounts if n > 0]


def test_a_webhook_checks_the_raw_body_first_and_needs_no_token(tmp_path):
    def signature(body):
        return hmac.new(b"secret", body, "sha256").hexdigest()

    def post(body, signed=None):
        headers = JSON | {"X-Signature": signature(signed or body), "Host": "hooks.example"}
        return client.post("/hook", content=body, headers=headers)

    hook = nf.webhook(
        "tx",
        verify=lambda body, headers: hmac.compare_digest(headers["X-Signature"], signature(body)),
        decode=lambda payload: payload["paid"],
    )
    with served(run := flow_of(tmp_path).start(), {"/hook": hook, "/bare": nf.webhook("tx")}, token="t") as client:
        assert post(b'{"paid": {"cents":  1}}').json()["accepted"] == 1
        assert post(b'{"paid": null}').json() == {"accepted": 0, "rejected": 0, "errors": []}
        assert post(b"not json", signed=b"other").status_code == 401
        assert client.post("/hook", json={"paid": {"cents": 9}}).status_code == 401
        assert post(b"{}").status_code == 400
        mixed = post(b'{"paid": [{"cents": 8}, {"cents": -1}]}')
        assert (mixed.status_code, faults(mixed)) == (400, [(1, "cents")])
        assert client.post("/bare", json={"cents": 7}).status_code == 401
        assert client.post("/bare", json={"cents": 2}, headers={"Authorization": "Bearer t"}).status_code == 200
    assert cents(run) == [1, 2]
