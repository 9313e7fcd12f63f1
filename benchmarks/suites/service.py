"""The bank workload behind `nf.serve`, beside an empty endpoint on the same stack. The load comes from wrk."""

import json
import shutil
import socket
import statistics
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import notebookflow as nf
from benchmarks import workloads as work
from benchmarks.contenders.flow import bank, bank_path
from benchmarks.harness import Contender, Disagreement, Trial, compare
from benchmarks.report import AtLeast, AtMost, Ratio

CONNECTIONS = 64
SECONDS = 3
REPEATS = 3
LIST_EVENTS = 300_000
BODIES = 20
SCRIPT = Path(__file__).parents[1] / "load.lua"
HALF = AtLeast(0.5)


def run(quick: bool) -> Iterator[Ratio]:
    if not shutil.which("wrk"):
        raise RuntimeError("This suite needs the load generator wrk: `apt-get install wrk` or `brew install wrk`.")
    seconds, repeats = (1, 1) if quick else (SECONDS, REPEATS)
    contenders: dict[str, Contender] = {
        "empty": empty,
        "single": partial(posted, events=1),
        "batch": partial(posted, events=work.BATCH_EVENTS),
        "timed": timed,
    }
    best = compare(contenders, seconds, repeats, warm_up_size=0)
    bare, single, batch, delays = (best[name].notes for name in contenders)
    listed = compare({"list": bank}, LIST_EVENTS, repeats)["list"].thousands_per_second
    yield Ratio("durable single POSTs against an empty endpoint", single["rate"], bare["rate"], "k/s", HALF)
    yield Ratio("server CPU per POST against an empty endpoint", single["cpu"], bare["cpu"], "µs")
    yield Ratio("batches against the same flow run from a list", batch["rate"], listed, "k events/s", HALF)
    yield Ratio("server CPU per batched event against the list's time", batch["cpu"], 1_000 / listed, "µs")
    for rank in ("p50", "p99"):
        yield Ratio(f"{rank} from POST to delivery against an empty endpoint's reply", delays[rank], bare[rank], "ms")
    resting = compare({"idle": idle}, seconds, 1, warm_up_size=0)["idle"]
    yield Ratio("CPU of an idle service against 1% of a core", resting.notes["percent"], 1, "%", AtMost(1))


def empty(trial: Trial) -> None:
    async def nothing(request: Request) -> Response:
        return Response()

    app = Starlette(routes=[Route("/", nothing, methods=["POST"])])
    server = uvicorn.Server(uvicorn.Config(app, loop="uvloop", http="httptools", log_level="error", lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            _load(trial, f"http://127.0.0.1:{listener.getsockname()[1]}/", _bodies(1))
        finally:
            server.should_exit = True
            thread.join()


def posted(trial: Trial, events: int) -> None:
    with _service(trial, work.snapshot_sink()[0]) as (run, url):
        path = "events" if events == 1 else "batch"
        acknowledged = _load(trial, f"{url}/{path}", _bodies(events), events, run.wait_idle)
    kept = len(run.archive.frame("entries"))
    if not acknowledged <= kept <= acknowledged + CONNECTIONS * events:  # wrk hangs up on its last requests.
        raise Disagreement(f"{acknowledged} events were acknowledged, but the archive has {kept}.")
    share = acknowledged / kept  # Those too were synced and delivered before the clock stopped.
    trial.notes |= {"rate": trial.notes["rate"] / share, "cpu": trial.notes["cpu"] * share}
    trial.seconds *= share


def timed(trial: Trial) -> None:
    """Each POST credits one account with the time at which it was sent, so the sink can tell that from the total."""
    epoch, delays_ms, total = int(time.time()), list[float](), 0

    def deliver(latest: work.Snapshot) -> None:
        nonlocal total
        delays_ms.append((time.time() - epoch) * 1_000 - (latest.credits_cents - total) / 1_000)
        total = latest.credits_cents

    body = '{"event_type": "Entry", "data": {"account_id": "acct-1", "kind": "Credit", "amount_cents": SENT}}'
    with _service(trial, deliver) as (run, url):
        _load(trial, f"{url}/events", [body], drain=run.wait_idle, epoch=epoch)
    ranks = statistics.quantiles(delays_ms, n=100)
    trial.notes |= {"p50": ranks[49], "p99": ranks[98]}


def idle(trial: Trial) -> None:
    with _service(trial, work.snapshot_sink()[0]), trial.clock():
        started = time.process_time()
        time.sleep(trial.size)
        used = time.process_time() - started
    trial.notes["percent"] = 100 * used / trial.seconds


@contextmanager
def _service(trial: Trial, deliver: Callable[[work.Snapshot], None]) -> Iterator[tuple[nf.Run, str]]:
    path = bank_path(nf.source("entries", work.Entry, nf.inbox()), deliver)
    with nf.Flow("bank", path, journals=trial.folder).start() as run:
        run.wait_idle()
        server = nf.serve(run, {"/entries": "entries"}, port=0)
        try:
            yield run, f"{server.url}/entries"
        finally:
            server.stop()


def _bodies(events: int) -> list[str]:
    rows = [{"event_type": "Entry", "data": row} for row in work.entries(BODIES * work.BATCH_EVENTS)]
    if events == 1:
        return list(map(json.dumps, rows[: work.ACCOUNTS]))
    return [json.dumps({"events": rows[start : start + events]}) for start in range(0, len(rows), events)]


def _load(
    trial: Trial, url: str, bodies: list[str], events: int = 1, drain: Callable[[], None] | None = None, epoch: int = 0
) -> int:
    """Post for `trial.size` seconds (one, for a warm-up), and say how many events were acknowledged."""
    lines = trial.folder / "bodies.jsonl"
    lines.write_text("\n".join(bodies))
    options = ["-t1", f"-c{CONNECTIONS}", f"-d{max(1, trial.size)}s", "--timeout=30s", f"--script={SCRIPT}"]
    with trial.clock():
        started = time.process_time()
        output = subprocess.check_output(["wrk", *options, url, "--", str(lines), str(epoch)], text=True)
        if drain:
            drain()
        used = time.process_time() - started
    replies, broken, p50, p99 = map(float, output.splitlines()[-1].split())
    if broken or not replies:
        raise RuntimeError(f"Connections failed, or nothing was acknowledged:\n{output}")
    count = int(replies) * events
    trial.notes |= {"rate": count / trial.seconds / 1e3, "cpu": used / count * 1e6, "p50": p50 / 1e3, "p99": p99 / 1e3}
    trial.seconds /= count  # Every trial lasts as long, so the fastest is the one with least time for each event.
    return count
