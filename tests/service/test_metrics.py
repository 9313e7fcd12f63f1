import json
import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

import notebookflow as nf
from notebookflow.archive.reading.summary import history_counts
from notebookflow.service.metrics import Metrics
from notebookflow.service.status import live_counts, topology


class Number(BaseModel):
    n: int


@nf.transform
def even(number: Number) -> Number | None:
    if number.n < 0:
        raise ValueError("a private remark")
    return None if number.n % 2 else number


@nf.sink
def out(number: Number) -> None:
    if number.n == 100:
        raise ValueError("a private remark")


def numbers(*values):
    return [Number(n=n) for n in values]


def scrape(metrics):
    body, content_type = metrics.render()
    assert content_type.startswith("text/plain; version=0.0.4")
    return {
        (
            sample.name.removeprefix("notebookflow_"),
            *(value for _, value in sorted(sample.labels.items())),
        ): sample.value
        for family in text_string_to_metric_families(body.decode())
        for sample in family.samples
    }


@pytest.fixture
def flow(tmp_path):
    source = nf.source("numbers", Number, nf.inbox(unique="n"))
    return nf.Flow("counted", source >> even >> out, journals=tmp_path, on_error="record")


def test_a_scrape_accounts_for_every_event(flow):
    with flow.start() as run:
        metrics = Metrics(run)
        run.send("numbers", numbers(2, 3, -1, 100, 4, 2, 6))
        run.step(5)
        seen = scrape(metrics)
        assert [seen["events_total", stage] for stage in ("numbers", "even", "out")] == [6, 3, 2]
        assert [seen["errors_total", stage] for stage in ("numbers", "even", "out")] == [0, 1, 1]
        assert [seen["queue_depth", stage] for stage in ("numbers", "even", "out")] == [1, 0, 0]
        assert seen["dropped_total", "filtered", "even"] == seen["dropped_total", "duplicate", "numbers"] == 1
        assert (seen["status", "paused"], seen["status", "playing"]) == (1, 0)
        assert seen["tick_seconds_count",] >= 1
        assert live_counts(run) == history_counts(run.archive.history())
    assert scrape(metrics)["events_total", "out"] == 2


def test_counts_and_bytes_carry_on_across_a_resume(flow):
    with flow.start() as run:
        run.send("numbers", numbers(2, 2, 4))
        run.step()
    with flow.resume() as run:
        metrics = Metrics(run)
        assert ("events_total", "out") not in scrape(metrics)
        assert [stage["counts"] for stage in topology(run)["stages"]] == [None] * 3
        run.send("numbers", numbers(4, 6))
        run.wait_idle()
        seen = scrape(metrics)
        assert (seen["events_total", "out"], seen["dropped_total", "duplicate", "numbers"]) == (3, 2)
    files = [path for path in run.archive.path.iterdir() if path.suffix in (".arrows", ".log")]
    assert scrape(metrics)["journal_bytes",] == sum(path.stat().st_size for path in files)


def test_each_server_counts_its_own_requests_and_lets_go_of_the_run(flow):
    with flow.start() as run:
        metrics, other = Metrics(run), Metrics(run)
        metrics.admitted("numbers", 7, 0.02)
        metrics.refused("too_large")
        seen = scrape(metrics)
        assert (seen["acknowledged_events_total", "numbers"], seen["refusals_total", "too_large"]) == (7, 1)
        assert [seen["admission_seconds_bucket", bound, "numbers"] for bound in ("0.01", "0.025")] == [0, 1]
        assert scrape(other)["acknowledged_events_total", "numbers"] == 0
        metrics.close()
        other.close()
        assert run.runner.observers == ()


def test_a_busy_run_is_not_waited_for_and_a_name_stays_text(tmp_path):
    name, entered, release = 'a"} 1 é', threading.Event(), threading.Event()

    @nf.sink(name=name)
    def slow(number: Number) -> None:
        entered.set()
        release.wait(30)

    with nf.Flow("slow", nf.source("numbers", Number, nf.inbox()) >> slow, journals=tmp_path).start().play() as run:
        metrics = Metrics(run)
        run.send("numbers", numbers(1))
        assert entered.wait(30)
        seen, status = scrape(metrics), topology(run)["status"]
        release.set()
    assert (seen["queue_depth", name], seen["events_total", name], status) == (1, 0, "playing")


def test_the_topology_has_the_graph_and_no_source_code(flow):
    with flow.start() as run:
        run.send("numbers", numbers(2, -1))
        run.wait_idle()
        described = topology(run)
    assert [(stage["name"], stage["kind"], stage["counts"]["emitted"]) for stage in described["stages"]] == [
        ("numbers", "source", 2),
        ("even", "transform", 1),
        ("out", "sink", 1),
    ]
    assert [(edge["from"], edge["to"], edge["types"]) for edge in described["edges"]] == [
        ("numbers", "even", ["Number"]),
        ("even", "out", ["Number"]),
    ]
    assert "private remark" not in json.dumps(described)
