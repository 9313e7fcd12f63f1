"""Against a loopback server that throttles, fails, hangs and gives empty pages."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest

import notebookflow as nf
from notebookflow.testing import DestinationContract, FeedContract, Sample

HANG = object()
QUICK = nf.retry(4, backoff="0s")


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query = dict(parse_qsl(urlsplit(self.path).query))
        request = SimpleNamespace(path=self.path, query=query, headers=self.headers, json=json.loads(body or "null"))
        self.server.requests.append(request)
        reply = self.server.faults.pop(0) if self.server.faults else self.server.reply(request)
        if reply is HANG:
            self.server.closing.wait()
            return
        status, headers, content = reply if isinstance(reply, tuple) else (200, {}, reply)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    do_GET = do_POST = answer

    def log_message(self, *arguments):
        pass


@pytest.fixture
def serve():
    servers = []

    def start(reply, *faults):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.reply, server.faults, server.requests, server.closing = reply, list(faults), [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/rows"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.closing.set()
        server.shutdown()
        server.server_close()


def rows(*ids):
    return [{"id": each, "text": "x"} for each in ids]


def paged(pages, style="link", parameter="page"):
    def reply(request):
        page = int(request.query.get(parameter, 0))
        more = page + 1 < len(pages)
        link = f"/rows?{parameter}={page + 1}"
        if style == "header":
            return 200, {"Link": f'<{link}>; rel="next"'} if more else {}, {"data": pages[page]}
        return {"data": pages[page], "next": (link if style == "link" else page + 1) if more else None}

    return reply


def reading(tmp_path, url, **options):
    feed = nf.read_http(url, **{"items": "data", "middleware": QUICK, **options})
    return nf.Flow("http", nf.source("rows", Sample, feed), journals=tmp_path)


def sending(tmp_path, url, **options):
    sink = nf.to_http("out", Sample, url, **{"middleware": QUICK, **options})
    return nf.Flow("http", nf.source("rows", Sample, rows(0, 1, 2)) >> sink, journals=tmp_path, on_error="record")


def ids(archive):
    return list(archive.frame("rows")["id"])


def polled(run):
    with run:
        run.play()
        run.wait_idle(timeout=20)
    return ids(run.archive)


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


class TestFeed(FeedContract):
    @pytest.fixture(params=[("page", None), ("token", None), ("page", "1h")], ids=["paged", "secret links", "polled"])
    def feed(self, request, serve, events):
        (parameter, poll), data = request.param, [event.model_dump() for event in events]
        server = serve(paged([data[:4], [], data[4:9], data[9:]], parameter=parameter))
        return nf.read_http(server.url, items="data", poll=poll)


class TestDestination(DestinationContract):
    @pytest.fixture
    def server(self, serve):
        return serve(lambda request: {})

    @pytest.fixture
    def destination(self, server):
        return nf.to_http("out", Sample, server.url)

    @pytest.fixture
    def written(self, server):
        return lambda: list({one.headers["Idempotency-Key"]: Sample(**one.json) for one in server.requests}.values())


@pytest.mark.parametrize("style", ["link", "header", "cursor"])
def test_faults_and_empty_pages_lose_nothing(serve, tmp_path, style):
    server = serve(paged([[], rows(0, 1), [], [], rows(2)], style), (429, {}, {}), (503, {}, {}), HANG)
    flow = reading(tmp_path, server.url, timeout="300ms", cursor_param="page" if style == "cursor" else None)
    assert ids(flow.run()) == [0, 1, 2]


def test_by_default_it_retries_when_the_server_says(serve, tmp_path, monkeypatch):
    waits = []
    monkeypatch.setattr("notebookflow.graph.middleware.Call.wait", lambda call, seconds: waits.append(seconds))
    server = serve(paged([rows(0)]), (429, {"Retry-After": "7"}, {}))
    assert ids(reading(tmp_path, server.url, middleware=None).run()) == [0]
    assert waits == [7]


def test_a_resume_asks_only_for_the_pages_that_are_left(serve, tmp_path):
    healthy = paged([rows(0), rows(1), rows(2)])
    server = serve(lambda request: (500, {}, {}) if request.query.get("page") == "2" else healthy(request))
    flow = reading(tmp_path, server.url)
    with pytest.raises(nf.FlowError, match="500"):
        flow.run()
    server.reply, server.requests = healthy, []
    assert ids(flow.resume().finish()) == [0, 1, 2]
    assert [request.path for request in server.requests] == ["/rows?page=2"]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"data": [], "next": "/rows?page=1"}, "loop"),
        ({"data": rows(*range(100))}, "max_bytes=1,000"),
        (b"<html>", "not answer with JSON"),
        ({"rows": []}, "no list of rows"),
        ({"data": [], "next": 2}, "cursor_param="),
        ({"data": [{"id": "x"}]}, "item 0"),
        ((302, {"Location": "/rows"}, {}), "redirected more than"),
        ((404, {}, {}), "404"),
    ],
)
def test_a_bad_answer_is_a_clear_error(serve, tmp_path, reply, message):
    with pytest.raises(nf.FlowError, match=message):
        reading(tmp_path, serve(lambda request: reply).url, max_bytes=1000).run()


def test_polling_gives_only_new_rows_across_resumes(serve, tmp_path):
    pages = [[*rows(0), {"id": "x"}, *rows(1)]]
    flow = reading(tmp_path, serve(paged(pages)).url, poll="10ms")
    with pytest.raises(nf.FlowError, match="item 1"):
        polled(flow.start())
    assert polled(flow.resume(on_error="record")) == [0, 1]
    pages[:] = [pages[0] + rows(1, 2), [], rows(3)]
    assert polled(flow.resume()) == [0, 1, 1, 2, 3]


def test_a_stop_does_not_sit_out_a_retry(serve, tmp_path):
    asked = threading.Event()
    server = serve(lambda request: asked.set() or (429, {"Retry-After": "300"}, {}), {"data": rows(0)})
    with reading(tmp_path, server.url, poll="10ms").start() as run:
        run.play()
        assert asked.wait(20)
    assert (ids(run.archive), len(server.requests)) == ([0], 2)


@pytest.mark.parametrize("redirects", [False, True])
def test_credentials_stay_at_their_origin_and_off_the_disk(serve, tmp_path, redirects):
    other = serve(lambda request: (403, {}, {}))

    def reply(request):
        if "page" not in request.query:
            return {"data": rows(0), "next": f"{request.path}&page=1"}
        link = f"{other.url}?api_key=hush-query"
        return (302, {"Location": link}, {}) if redirects else {"data": rows(1), "next": link}

    home = serve(reply)
    url = home.url.replace("//", "//me:hush-password@") + "?api_key=hush-query"
    with pytest.raises(nf.FlowError, match="403") as caught:
        reading(tmp_path, url, headers={"X-Api-Key": "hush-header"}).run()
    for request in home.requests:
        assert request.query["api_key"] and request.headers["Authorization"] and request.headers["X-Api-Key"]
    [request] = other.requests
    assert "hush" not in f"{request.path} {request.headers} {caught.value}"
    assert "Authorization" not in request.headers
    assert b"hush" not in on_disk(tmp_path)


def test_a_row_keeps_its_key_through_retries_and_a_4xx_fails_only_that_row(serve, tmp_path):
    def reply(request):
        return (422, {}, request.headers["Authorization"].split()[1]) if request.json["id"] == 1 else {}

    server = serve(reply, (429, {}, {}), HANG, (502, {}, {}))
    archive = sending(tmp_path, server.url, timeout="300ms", token="quiet-word").run()
    identity = archive.manifest["identity"]
    sent = [(request.json["id"], request.headers["Idempotency-Key"]) for request in server.requests]
    assert sent == [(seq, f"{identity}:out:{seq}") for seq in (0, 0, 0, 0, 1, 2)]
    assert len(archive.errors()) == 1
    assert b"quiet-word" not in on_disk(tmp_path)


@pytest.mark.parametrize("fault", [(503, {}, {}), (302, {"Location": "/login"}, {})])
def test_an_outage_passes_over_no_row_and_a_resume_sends_the_rest(serve, tmp_path, fault):
    server = serve(lambda request: fault if request.json["id"] else {})
    flow = sending(tmp_path, server.url)
    with pytest.raises(nf.FlowError, match=str(fault[0])):
        flow.run()
    server.reply, server.requests = lambda request: {}, []
    assert flow.resume().finish().errors().empty
    assert [request.json["id"] for request in server.requests] == [1, 2]


@pytest.mark.parametrize("status", [401, 403, 407])
def test_a_refused_token_stops_the_run_and_a_resume_with_a_good_one_sends_every_row(serve, tmp_path, status):
    server = serve(lambda request: {} if request.headers["Authorization"] == "Bearer fresh-token" else (status, {}, {}))
    with pytest.raises(nf.FlowError, match=str(status)):
        sending(tmp_path, server.url, token="stale-token").run()
    assert sending(tmp_path, server.url, token="fresh-token").resume().finish().errors().empty
    assert [request.json["id"] for request in server.requests] == [0, 0, 1, 2]
