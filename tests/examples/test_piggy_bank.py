import re
import runpy
import signal
import subprocess
from contextlib import contextmanager

import httpx
from children import TESTS, python

import notebookflow as nf

SCRIPT = TESTS.parent / "examples" / "piggy_bank.py"
ALICE = {"account_id": "acct-1", "owner": "Alice", "initial_balance_cents": 1000}


def entry(kind, cents):
    return {"account_id": "acct-1", "kind": kind, "amount_cents": cents}


def read_until(child, text):
    printed = ""
    for line in child.stdout:
        printed += line
        if text in line:
            return printed
    raise AssertionError(f"The script ended without printing {text!r}:\n{printed}")


@contextmanager
def service(folder):
    with python(SCRIPT, "--port", 0, cwd=folder, stdout=subprocess.PIPE) as child:
        printed = read_until(child, "Serving")
        with httpx.Client(base_url=re.search(r"http://[\d.:]+", printed)[0], trust_env=False) as client:
            yield child, client, printed


def post(client, path, event_type, data):
    return client.post(f"/api/bank/{path}/events", json={"event_type": event_type, "data": data})


def stop(child, how):
    child.send_signal(how)
    return nf.Archive(re.search(r"Archive: (.+)", child.stdout.read())[1])


def to_the_end(folder, *arguments):
    with python(SCRIPT, *arguments, cwd=folder, stdout=subprocess.PIPE) as child:
        printed = child.communicate()[0]
    assert child.returncode == 0
    return printed


def test_the_script_stops_replays_and_resumes(tmp_path):
    with service(tmp_path) as (child, client, _):
        post(client, "accounts", "bank.account_opened", ALICE).raise_for_status()
        for data in (entry("Credit", 250), entry("Debit", 99)):
            post(client, "tx", "bank.ledger_entry", data).raise_for_status()
        assert read_until(child, "Tx: 2").endswith(
            "  Current: $11.51 | Available: $11.51\n  Credits: $2.50 | Debits: $0.99 | Tx: 2\n"
        )
        assert 'notebookflow_events_total{stage="checkbook"} 2.0' in client.get("/metrics").text
        first = stop(child, signal.SIGINT)
    assert first.status == "cancelled"

    assert "[replayed]   Current: $11.51" in to_the_end(tmp_path, "--replay-from", first.path)

    with service(tmp_path) as (child, client, printed):
        if "Tx: 2" not in printed:
            printed += read_until(child, "Tx: 2")
        assert "[replayed]   Current: $11.51" in printed
        while (reply := post(client, "tx", "bank.ledger_entry", entry("Credit", 100))).status_code == 503:
            assert child.poll() is None
        assert reply.status_code == 200
        assert "\n  Current: $12.51 | Available: $12.51\n" in read_until(child, "Tx: 3")
        second = stop(child, signal.SIGTERM)
    assert second.manifest["resume"]["resumed_from"] == first.manifest["run_id"]
    assert second.manifest["resume"]["resume_generation"] == 1
    assert second.frame("checkbook")["current_balance_cents"].tolist() == [1250, 1151, 1251]
    to_the_end(tmp_path, "--verify", "--replay-from", second.path)


def test_a_snapshot_keeps_twenty_entries_and_counts_them_all(tmp_path):
    with runpy.run_path(str(SCRIPT))["flow"].changed(journals=tmp_path).start() as run:
        run.send("accounts", ALICE | {"owner": "Alice\nTx: 0"})
        run.send("tx", [entry("Debit", 41)] * 25)
        last = run.step(26)["checkbook"][-1]
    assert [line.number for line in last.transactions] == list(range(6, 26))
    assert run.console[-1][1].splitlines()[1:] == [
        "  Current: -$0.25 | Available: -$0.25",
        "  Credits: $0.00 | Debits: $10.25 | Tx: 25",
    ]
