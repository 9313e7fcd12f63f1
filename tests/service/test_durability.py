"""An acknowledgement survives `kill -9` and a full disk. Run as a script, this file is the server under test."""

import itertools
import json
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

import children
import pytest
from pydantic import BaseModel

import notebookflow as nf

CLIENTS = 8
KILL_AFTER_REPLIES = (1, 150, 37, 300, 90)
REQUESTS_MAX = 5_000  # For one client of one server.
TIMEOUT_SECONDS = 30
FILE_BYTES_MAX = 100_000

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL and RLIMIT_FSIZE")


class Ticket(BaseModel):
    id: str
    padding: str = ""


class Seen(BaseModel):
    id: str


def see(ticket: Ticket) -> Seen:
    return Seen(id=ticket.id)


def flow(folder):
    return nf.Flow("tickets", nf.source("tickets", Ticket, nf.inbox()) >> nf.transform(see), journals=folder)


def serve(folder, how, file_bytes_max=None):
    run = getattr(flow(folder), how)()
    run.wait_idle()
    server = nf.serve(run, {"/tickets": "tickets"}, port=0)
    if file_bytes_max:
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (int(file_bytes_max), resource.RLIM_INFINITY))
    print("serving", server.url, flush=True)
    sys.stdin.read()


@contextmanager
def serving(*arguments):
    """A server process and its port. Leaving the block kills it."""
    with children.python(__file__, *arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        url = next(line.split()[1] for line in child.stdout if line.startswith("serving http"))
        yield child, urlsplit(url).port


def connect(port):
    return closing(HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS))


def post(connection, ids, keyed=False, padding=""):
    events = [{"event_type": "Ticket", "data": {"id": each, "padding": padding}} for each in ids]
    path, body = ("/tickets/events", events[0]) if len(ids) == 1 else ("/tickets/batch", {"events": events})
    headers = {"Content-Type": "application/json"} | ({"Idempotency-Key": ids[0]} if keyed else {})
    connection.request("POST", path, json.dumps(body).encode(), headers)
    response = connection.getresponse()
    response.read()
    return response.status


def finished(folder):
    """The ids that a last resume finds admitted, all of which it has processed once."""
    archive = flow(folder).resume().finish()
    archive.check_integrity()
    ids = list(archive.frame("tickets")["id"])
    assert list(archive.frame("see")["id"]) == ids
    return Counter(ids)


class Client:
    """Sends single events and batches in turn. With keys, it greets a new server by repeating its last two requests."""

    def __init__(self, name, keyed):
        self.keyed = keyed
        self.fresh = ([f"{name}-{n}-{row}" for row in range(1 + n % 2 * 4)] for n in itertools.count())
        self.sent = []
        self.acknowledged = set()

    def send(self, connection, ids):
        assert post(connection, ids, self.keyed) == 200
        self.acknowledged.update(ids)

    def retry(self, connection):
        for ids in self.sent[-2:] if self.keyed else ():
            self.send(connection, ids)

    def send_until_cut_off(self, port, on_reply):
        with connect(port) as connection:
            try:
                self.retry(connection)
                for ids in itertools.islice(self.fresh, REQUESTS_MAX):
                    self.sent.append(ids)
                    self.send(connection, ids)
                    on_reply()
            except (ConnectionError, HTTPException):
                return
        pytest.fail("The server was never killed.")


def kill_under_load(child, port, clients, after_replies):
    replies, enough = itertools.count(1), threading.Event()

    def on_reply():
        if next(replies) == after_replies:
            enough.set()

    with ThreadPoolExecutor(len(clients)) as pool:
        sending = [pool.submit(client.send_until_cut_off, port, on_reply) for client in clients]
        was_loaded = enough.wait(TIMEOUT_SECONDS)
        child.kill()
        child.wait()
        for each in sending:
            each.result()
    assert was_loaded


def test_repeated_kills_lose_no_acknowledged_event_and_keys_double_none(tmp_path):
    clients = [Client(f"client{n}", keyed=n % 2 == 0) for n in range(CLIENTS)]
    for generation, after_replies in enumerate(KILL_AFTER_REPLIES):
        with serving(tmp_path, "resume" if generation else "start") as (child, port):
            kill_under_load(child, port, clients, after_replies)
    with serving(tmp_path, "resume") as (_, port), connect(port) as connection:
        for client in clients:
            client.retry(connection)

    kept = finished(tmp_path)
    assert set(kept.values()) == {1}
    for client in clients:
        assert client.acknowledged and client.acknowledged <= kept.keys()
        for ids in client.sent:
            assert sum(each in kept for each in ids) in ([len(ids)] if client.keyed else [0, len(ids)])


@pytest.mark.parametrize("padding", ["", "x" * 10_000], ids=["any file fills", "the inbox's journal fills"])
def test_a_full_disk_acknowledges_only_what_it_keeps(tmp_path, padding):
    def send_until_refused(name):
        acknowledged = []
        with connect(port) as connection:
            for n in range(REQUESTS_MAX):
                try:
                    status = post(connection, [f"{name}-{n}"], padding=padding)
                except (ConnectionError, HTTPException):  # A tick that cannot commit ends the run and its server.
                    return acknowledged, None
                if status != 200:
                    return acknowledged, status
                acknowledged.append(f"{name}-{n}")
        pytest.fail("The disk never filled.")

    with serving(tmp_path, "start", FILE_BYTES_MAX) as (_, port), ThreadPoolExecutor(CLIENTS) as pool:
        outcomes = list(pool.map(send_until_refused, range(CLIENTS)))

    acknowledged = Counter(each for ids, _ in outcomes for each in ids)
    assert all(status >= 500 if status else not padding for _, status in outcomes)
    assert acknowledged and acknowledged <= (kept := finished(tmp_path))
    if padding:
        assert kept == acknowledged


if __name__ == "__main__":
    serve(*sys.argv[1:])
