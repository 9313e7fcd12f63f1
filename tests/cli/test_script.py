"""`nf.main` in real processes, with real signals."""

import json
import shlex
import signal
import socket
import subprocess
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from children import TESTS, python
from jupyter_client.manager import run_kernel

import notebookflow as nf
from notebookflow.archive.runs import listings

SCRIPT = TESTS / "scripted.py"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NOTEBOOKFLOW_TOKEN", raising=False)


def call(*arguments):
    with python(*arguments, **PIPES) as child:
        out, err = child.communicate(timeout=60)
    return child.returncode, out, err


def mark(*markers):
    for marker in markers:
        Path(marker).touch()


def statuses():
    return [row.status for row in listings("journals")]


def line_with(child, text):
    return next(line for line in child.stdout if text in line)


@contextmanager
def serving(*arguments):
    mark("served")
    with python(SCRIPT, "--port", 0, *arguments, **PIPES) as child:
        yield child, line_with(child, "Serving").split()[-1]


def post(url, text, **headers):
    body = json.dumps({"event_type": "Note", "data": {"text": text}}).encode()
    request = urllib.request.Request(f"{url}/notes/events", body, {"Content-Type": "application/json", **headers})
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30).close()


def test_the_example_prints_a_command_that_replays_it():
    code, out, _ = call(TESTS.parent / "examples/char_transform.py", "--journals", "it's $here")
    assert code == 0 and "(3 sentences, 72 characters)" in out
    code, out, _ = call(*shlex.split(out.split("Replay it with: ")[1])[1:])
    assert code == 0 and "[replayed] RUST one PYTHON zero." in out
    assert [row.kind for row in listings("it's $here")] == ["run", "replay"]


def test_exit_codes_tell_outcomes_apart():
    mark("broken")
    code, _, err = call(SCRIPT)
    assert code == 2 and "in joined" in err and "engine" not in err and "\x1b" not in err
    Path("broken").rename("offline")
    assert call(SCRIPT, "--resume-from", "latest")[0] == 1
    Path("offline").unlink()
    assert call(SCRIPT, "--resume-from", "latest")[0] == 0
    assert call(SCRIPT, "--verify")[0] == 0
    mark("changed")
    assert call(SCRIPT, "--verify")[0] == 3


def test_a_signal_cancels_a_run_and_its_catch_up():
    mark("long", "slow")
    with python(SCRIPT, **PIPES) as child:
        for _ in range(30):
            line_with(child, "folding")
        child.send_signal(signal.SIGINT)
        assert "Run cancelled" in child.stdout.read() and child.wait() == 130
    with python(SCRIPT, "--resume-from", "latest", **PIPES) as child:
        line_with(child, "folding")
        child.terminate()
        assert child.wait(30) == 143
    assert statuses() == ["cancelled", "cancelled"]


def test_a_service_resumes_by_itself_and_never_starts_afresh_unasked(monkeypatch):
    monkeypatch.setenv("NOTEBOOKFLOW_TOKEN", "sesame-sesame-sesame")
    with serving() as (child, url):
        with pytest.raises(OSError, match="401"):
            post(url, "x")
        post(url, "a", Authorization="Bearer sesame-sesame-sesame")
        code, _, err = call(SCRIPT, "--port", 0)
        assert code == 1 and "another process" in err
    with serving() as (child, url):
        child.terminate()
        out, err = child.communicate(timeout=30)
    assert (child.returncode, err) == (0, "") and "Run cancelled" in out and "sesame" not in out
    last = listings("journals")[-1]
    assert last.kind == "resume" and nf.Archive(last.path).history().journal("notes").rows == 1

    before = listings("journals")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, err = call(SCRIPT, "--fresh", "--port", taken.getsockname()[1])
    assert code == 1 and "Cannot listen" in err
    mark("rewired")
    code, _, err = call(SCRIPT, "--port", 0)
    assert code == 2 and "--fresh" in err and err.count("\n") == 1
    mark("misrouted")
    assert call(SCRIPT, "--port", 0, "--fresh")[0] == 2
    assert listings("journals") == before
    Path("misrouted").unlink()
    with serving("--fresh"):
        assert listings("journals")[-1].kind == "run"


def test_a_service_is_stopped_or_refused_during_catch_up():
    mark("served")
    fill = "from scripted import flow; r = flow.start(); r.send('notes', [{'text': 'a'}] * 200); r.wait_idle()"
    assert call("-c", fill)[0] == 0
    mark("slow")
    with python(SCRIPT, "--port", 0, **PIPES) as child:
        line_with(child, "folding")
        child.terminate()
        assert child.wait(30) == 0
    assert statuses() == ["cancelled", "cancelled"]
    Path("slow").rename("changed")
    code, _, err = call(SCRIPT, "--port", 0)
    assert code == 2 and "--fresh" in err and err.count("Cannot resume") == 1
    assert statuses() == ["cancelled", "cancelled"]


def test_in_a_kernel_it_reads_no_command_line_and_does_not_exit():
    code = f"import sys; sys.path[:0] = {[str(TESTS), str(TESTS.parent)]}; from scripted import *; nf.main(flow)"
    with run_kernel() as client:
        assert client.execute_interactive(code, timeout=60)["content"]["status"] == "ok"
    assert statuses() == ["completed"]
