"""Whatever a client sends, the answer is an acknowledgement or a 4xx, and the journal holds what was acknowledged."""

import json
import os
import random
import tracemalloc
from collections import Counter

import pytest
from forgery import garble, mutate
from serving import JSON, entry, flow_of, served

from notebookflow.service import bodies
from notebookflow.service.answers import Refusal

ROUNDS = 10 * int(os.environ.get("FUZZ_ROUNDS", "40"))
HEADERS = ["content-type", "content-encoding", "idempotency-key", "authorization", "origin", "host"]
VALUES = [
    b"",
    b"\xff\xfe",
    b";",
    b"[",
    b"http://[",
    b"application/json; charset=",
    b"a" * 3000,
    b":x",
    b"gzip",
    b"Bearer",
]


def test_mutated_requests_get_an_acknowledgement_or_a_4xx(tmp_path):
    codes, accepted = Counter(), 0
    with served(run := flow_of(tmp_path).start()) as client:
        for seed in range(ROUNDS):
            chance, headers = random.Random(seed), dict(JSON)
            one = entry(seed, metadata={"till": [1, 2.5]})
            path, value = chance.choice([("/tx/events", one), ("/tx/batch", {"events": [one, entry(1)]})])
            if seed % 3 == 0:
                mutate(chance, value)
            body = json.dumps(value).encode()
            if seed % 3 == 1:
                body = garble(chance, body)
            if seed % 3 == 2:
                headers[chance.choice(HEADERS)] = chance.choice(VALUES) + b"%d" % seed * chance.randrange(2)
                headers |= {"idempotency-key": f"{seed}"} if "idempotency-key" in headers and seed % 2 else {}
            response = client.post(path, content=body, headers=headers)
            assert response.status_code == 200 or 400 <= response.status_code < 500, (seed, response.text)
            codes[response.status_code] += 1
            accepted += response.json()["accepted"] if response.status_code == 200 else 0
        run.wait_idle()
    assert codes[200] and codes[400] and len(run.archive.frame("tx")) == accepted


@pytest.mark.parametrize("piece", [b"[", b'{"a":', b"9", b'"\\', b'["",', b"\xff"])
def test_a_body_of_one_piece_repeated_is_refused_in_bounded_memory(piece):
    body = piece * (2**20 // len(piece))
    tracemalloc.start()
    try:
        with pytest.raises(Refusal):
            bodies.parse(body, bodies.DEPTH_MAX, keeps_digits=True)
        assert tracemalloc.get_traced_memory()[1] < 100 * len(body)
    finally:
        tracemalloc.stop()
