import asyncio
import gc
import json
import socket
import threading

import httpx
import pytest
import uvicorn
from serving import Entry, cents, client_of, entry, flow_of, served
from starlette.applications import Starlette
from starlette.routing import Mount

import notebookflow as nf

ROUTES = {"/tx": "tx"}


def test_a_web_page_can_neither_post_nor_read(tmp_path):
    with served(run := flow_of(tmp_path).start(), hosts=["bank.test"]) as client:
        for kind in ("text/plain", "application/x-www-form-urlencoded", "text/plain; application/json", ""):
            assert client.post("/tx/events", json=entry(1), headers={"Content-Type": kind}).status_code == 415
        for host in ("page.example", "localhost.page.example", "127.0.0.1.page.example:80", "localhost@page.example"):
            assert client.post("/tx/events", json=entry(1), headers={"Host": host}).status_code == 403
            for path in ("/health", "/api/topology", "/metrics"):
                assert client.get(path, headers={"Host": host}).status_code == 403
        preflight = client.options("/tx/events", headers={"Origin": "https://page.example"})
        assert preflight.status_code == 403 and "access-control-allow-origin" not in preflight.headers
        for host in ("localhost:1", "[::1]:1", "Bank.test"):
            assert client.get("/health", headers={"Host": host}).status_code == 200
        assert (client.get("/tx/events").status_code, client.get("/other").status_code) == (405, 404)
    assert cents(run) == []


def test_a_token_guards_all_but_the_probes_and_is_written_nowhere(tmp_path, caplog):
    caplog.set_level("DEBUG", "notebookflow")
    token = "correct-horse-battery"
    with served(run := flow_of(tmp_path).start(), token=token) as client:
        for wrong in ("", "Bearer", f"Bearer {token}x", f"Basic {token}"):
            assert client.post("/tx/events", json=entry(1), headers={"Authorization": wrong}).status_code == 401
        paths = ("/health", "/ready", "/metrics", "/api/topology")
        assert [client.get(path).status_code for path in paths] == [200, 200, 401, 401]
        assert client.get("/health", headers={"Host": "page.example"}).status_code == 401
        headers = {"Authorization": f"Bearer {token}", "Host": "bank.example"}
        assert client.post("/tx/events", json=entry(2), headers=headers).status_code == 200
    assert cents(run) == [2]
    assert token not in caplog.text
    assert not any(token.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_call_that_cannot_work_leaves_the_run_paused(tmp_path):
    with flow_of(tmp_path).start() as run, socket.create_server(("127.0.0.1", 0)) as taken:
        for error, match, routes, options in [
            (nf.FlowError, "needs a token", ROUTES, {"host": "0.0.0.0"}),
            (ValueError, "token=", ROUTES, {"token": ""}),
            (ValueError, "on_error=", ROUTES, {"on_error": "ignore"}),
            (nf.InvalidInput, "not an inbox", {"/tx": "other"}, {}),
            (nf.WiringError, "starts with a slash", {"tx": "tx"}, {}),
            (nf.WiringError, "two meanings", {"/metrics": nf.webhook("tx")}, {}),
            (nf.FlowError, "port=0 picks", ROUTES, {"port": taken.getsockname()[1]}),
        ]:
            with pytest.raises(error, match=match):
                nf.serve(run, routes, **{"port": 0} | options)
        assert (run.status, run.runner.observers) == ("paused", ())


def test_running_the_cell_again_replaces_the_server(tmp_path):
    flow = flow_of(tmp_path)
    with flow.start() as old, flow.start() as new, flow_of(tmp_path, name="other").start() as other:
        bystander, first = nf.serve(other, ROUTES, port=0), nf.serve(old, ROUTES, port=0)
        second = nf.serve(old, ROUTES, port=0)
        with client_of(second.url) as client:
            assert client.post("/tx/events", json=entry(1)).status_code == 200
            third = nf.serve(new, ROUTES, port=second.port)
            assert client.post("/tx/events", json=entry(2)).status_code == 200
        assert [each.wait(0) for each in (first, second, third, bystander)] == [True, True, False, False]
        assert repr(third) == "<Server of 'bank'>"
    assert third.wait(20) and bystander.wait(20)
    assert (cents(old), cents(new)) == ([1], [2])


@nf.sink
def broken(event: Entry) -> None:
    raise RuntimeError("no")


def test_a_failure_is_recorded_by_default(tmp_path):
    with served(run := flow_of(tmp_path, then=broken).start()) as client:
        client.post("/tx/events", json=entry(1))
        run.wait_idle()
        assert (client.get("/ready").status_code, len(run.archive.errors())) == (200, 1)


def test_the_server_closes_when_its_run_fails(tmp_path):
    run = flow_of(tmp_path, then=broken).start()
    server = nf.serve(run, ROUTES, port=0, on_error="stop")
    with client_of(server.url) as client:
        assert client.post("/tx/events", json=entry(1)).status_code == 200
    assert server.wait(20) and run.status == "failed"


def test_the_app_mounts_in_another(tmp_path):
    with flow_of(tmp_path).start() as run, socket.create_server(("127.0.0.1", 0)) as listener:
        site = Starlette(routes=[Mount("/bank", nf.asgi(run, ROUTES))])
        server = uvicorn.Server(uvicorn.Config(site, log_config=None, ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with client_of(f"http://127.0.0.1:{listener.getsockname()[1]}/bank") as client:
                assert client.post("/tx/events", json=entry(1)).status_code == 200
                assert client.get("/metrics", headers={"Host": "page.example"}).status_code == 403
                run.stop()
                assert client.post("/tx/events", json=entry(2)).status_code == 503
                assert client.get("/health").status_code == 503
        finally:
            server.should_exit = True
            thread.join()
    assert cents(run) == [1]


def test_a_mounted_app_without_a_token_refuses_other_machines(tmp_path):
    async def status(app, peer):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app, client=(peer, 1))) as client:
            return (await client.post("http://localhost/tx/events", json=entry(1))).status_code

    with flow_of(tmp_path).start() as run:
        app = nf.asgi(run, ROUTES)
        assert [asyncio.run(status(app, peer)) for peer in ("192.0.2.1", "127.0.0.1")] == [403, 200]


def test_serving_a_flow_says_to_start_it(tmp_path):
    with pytest.raises(nf.WiringError, match=r"flow\.start\(\)"):
        nf.serve(flow_of(tmp_path), ROUTES, port=0)


def test_a_run_whose_input_has_ended_is_not_ready(tmp_path):
    with served(run := flow_of(tmp_path).start()) as client:
        run.pause()
        run.end_input()
        assert [client.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
        assert client.post("/tx/events", json=entry(1)).status_code == 503


def test_pipelined_answers_come_in_order_and_before_the_connection_closes(tmp_path):
    def post(cents, header):
        body = json.dumps(entry(cents))
        head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n{header}"
        return f"POST /tx/events HTTP/1.1\r\n{head}\r\n\r\n".encode(), body.encode()

    with (
        flow_of(tmp_path).start() as run,
        nf.serve(run, ROUTES, port=0) as server,
        socket.create_connection(("127.0.0.1", server.port), timeout=10) as client,
        client.makefile("rb") as answers,
    ):
        head, body = post(1, "Expect: 100-continue")
        client.sendall(head)
        assert answers.readline() == b"HTTP/1.1 100 Continue\r\n"
        client.sendall(b"".join([body, *post(-1, "Accept: */*"), *post(2, "Connection: close")]))
        _, *rest = answers.read().split(b"HTTP/1.1 ")
    assert [(each[:3], json.loads(each.split(b"\r\n")[-1])["accepted"]) for each in rest] == [
        (b"200", 1),
        (b"400", 0),
        (b"200", 1),
    ]


def test_a_client_that_has_closed_its_sending_side_is_still_answered(tmp_path):
    with served(flow_of(tmp_path).start()) as client:
        for _ in range(20):
            with socket.create_connection((client.base_url.host, client.base_url.port), 10) as connection:
                connection.sendall(b"GET /nowhere HTTP/1.1\r\nHost: localhost\r\n\r\n")
                connection.shutdown(socket.SHUT_WR)
                assert connection.recv(4096).startswith(b"HTTP/1.1 404")


def test_the_last_server_to_close_restores_the_collector(tmp_path):
    before = gc.get_threshold()
    with flow_of(tmp_path, name="a").start() as one, flow_of(tmp_path, name="b").start() as other:
        first, second = (nf.serve(run, ROUTES, port=0) for run in (one, other))
        first.stop()
        assert gc.get_threshold() > before
        second.stop()
    assert gc.get_threshold() == before
