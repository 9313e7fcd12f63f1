"""A run's figures for Prometheus. Counts are read when they are scraped; only durations are noted as they happen."""

from __future__ import annotations

import threading
from collections import Counter as Tally
from collections.abc import Iterator
from contextlib import ExitStack

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector

from notebookflow.engine.lifecycle import Status
from notebookflow.engine.observers import Observer
from notebookflow.engine.run import Run
from notebookflow.service.status import live_counts

BUCKETS_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics(Observer):
    """Each has a registry of its own, so several servers in one process keep their figures apart."""

    def __init__(self, run: Run) -> None:
        registry = self._registry = CollectorRegistry()
        registry.register(_RunCollector(run))
        self._refusals = Counter("notebookflow_refusals", "Requests refused.", ["reason"], registry=registry)
        self._acknowledged = Counter(
            "notebookflow_acknowledged_events", "Events acknowledged over HTTP.", ["source"], registry=registry
        )
        self._admission = Histogram(
            "notebookflow_admission_seconds",
            "Time taken to put a request's events on disk.",
            ["source"],
            registry=registry,
            buckets=BUCKETS_SECONDS,
        )
        self._ticks = Histogram(
            "notebookflow_tick_seconds",
            "Time taken to process, commit and deliver one batch of source events.",
            registry=registry,
            buckets=BUCKETS_SECONDS,
        )
        self._sources = {name: (self._acknowledged.labels(name), self._admission.labels(name)) for name in run.inboxes}
        self._scraping = threading.Lock()
        self._watching = ExitStack()
        self._watching.enter_context(run.observed(self))

    def refused(self, reason: str) -> None:
        """Each reason is a time series, so it is one of a few fixed words and never the client's text."""
        self._refusals.labels(reason).inc()

    def admitted(self, source: str, count: int, seconds: float) -> None:
        """One request to an inbox was acknowledged."""
        events, latency = self._sources[source]
        events.inc(count)
        latency.observe(seconds)

    def on_tick(self, seconds: float) -> None:
        self._ticks.observe(seconds)

    def render(self) -> tuple[bytes, str]:
        """The body of a scrape, and its content type."""
        with self._scraping:
            return generate_latest(self._registry), CONTENT_TYPE_PLAIN_0_0_4

    def close(self) -> None:
        """Stop watching the run."""
        self._watching.close()


class _RunCollector(Collector):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._emitted = Tally[str]()

    def collect(self) -> Iterator[Metric]:
        yield from self._stages()
        yield from self._middleware()
        status = GaugeMetricFamily("notebookflow_status", "1 for the run's status.", labels=["status"])
        now = self._run.status
        for each in map(str, Status):
            status.add_metric([each], each == now)
        yield status
        writer = self._run.runner.writer
        files = dict(writer.manifest.get("files", {}))
        for lane in writer.lanes.values():
            files |= lane.files()
        yield GaugeMetricFamily("notebookflow_journal_bytes", "Size of journals and commit logs.", sum(files.values()))

    def _middleware(self) -> list[Metric]:
        labels = ["place", "middleware", "name"]
        numbers = GaugeMetricFamily("notebookflow_middleware", "The numbers in middleware's state.", labels=labels)
        words = GaugeMetricFamily("notebookflow_middleware_state", "1 for each word in it.", labels=[*labels, "value"])
        for place, middleware, state in self._run.middleware():
            for name, value in state.items():
                if isinstance(value, int | float):
                    numbers.add_metric([place, middleware, str(name)], value)
                else:
                    words.add_metric([place, middleware, str(name), str(value)], 1)
        return [family for family in (numbers, words) if family.samples]

    def _stages(self) -> list[Metric]:
        events = CounterMetricFamily("notebookflow_events", "Events emitted, or delivered by a sink.", labels=["stage"])
        drops = CounterMetricFamily("notebookflow_dropped", "Events dropped.", labels=["stage", "reason"])
        errors = CounterMetricFamily("notebookflow_errors", "Events that a stage failed on.", labels=["stage"])
        depth = GaugeMetricFamily("notebookflow_queue_depth", "Events waiting at a stage.", labels=["stage"])
        rows = live_counts(self._run)
        # In mid-commit a sink's count can read low, and Prometheus would take any fall for a restart.
        self._emitted |= Tally({row.stage: row.emitted for row in rows})
        for row in rows:
            events.add_metric([row.stage], self._emitted[row.stage])
            errors.add_metric([row.stage], row.failed)
            depth.add_metric([row.stage], row.pending)
            for reason, count in row.reasons.items():
                drops.add_metric([row.stage, reason], count)
        return [events, drops, errors, depth]
