"""Durable event processing from a notebook: typed flows that step, run, replay and resume over on-disk journals."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from notebookflow.version import __version__

if TYPE_CHECKING:
    from notebookflow import ai as ai
    from notebookflow.archive.archive import Archive
    from notebookflow.archive.diffs.diff import Diff
    from notebookflow.archive.runs import runs
    from notebookflow.cli.script import main
    from notebookflow.connectors.csv_feed import read_csv
    from notebookflow.connectors.file_sinks import to_csv, to_jsonl, to_parquet
    from notebookflow.connectors.follow import follow
    from notebookflow.connectors.http_client import HttpError
    from notebookflow.connectors.http_feed import read_http
    from notebookflow.connectors.http_sink import to_http
    from notebookflow.connectors.inference import model
    from notebookflow.connectors.jsonl import read_jsonl
    from notebookflow.connectors.kafka_feed import read_kafka
    from notebookflow.connectors.kafka_sink import to_kafka
    from notebookflow.connectors.parquet import read_parquet
    from notebookflow.connectors.sql import read_sql, to_sql
    from notebookflow.engine.effects.asking import idempotency_key, note, now, random, uuid
    from notebookflow.engine.flow import Flow
    from notebookflow.engine.observers import Observer
    from notebookflow.engine.run import Run
    from notebookflow.engine.step import Step
    from notebookflow.errors import (
        ArchiveError,
        CallLimitReached,
        CapacityExceeded,
        CircuitOpen,
        FlowError,
        FlowWarning,
        HandlerError,
        InvalidInput,
        MissingEffect,
        OutputExists,
        RateLimited,
        ResumeError,
        WiringError,
    )
    from notebookflow.graph.aggregates import aggregate
    from notebookflow.graph.declare import console, join, sink, source, stateful, to_destination, transform
    from notebookflow.graph.effects import effect
    from notebookflow.graph.feeds import Chunk, Feed, FeedContext, Reader, Rejected, inbox
    from notebookflow.graph.merges import merge
    from notebookflow.graph.middleware import Call, Middleware
    from notebookflow.graph.ranking import latest, top_n
    from notebookflow.graph.resilience import circuit_breaker, rate_limit, retry
    from notebookflow.graph.sinks import Destination, Outlet, RowFailed, SinkContext
    from notebookflow.graph.stages import Delivery, Stage
    from notebookflow.graph.triggers import always, every, on_eof, within
    from notebookflow.graph.vectorized import Frame, vectorized
    from notebookflow.graph.windows import Window, session, sliding, tumbling
    from notebookflow.service.app import asgi
    from notebookflow.service.routes import route, webhook
    from notebookflow.service.server import Server, serve
    from notebookflow.viz.dashboard import dashboard
    from notebookflow.viz.explorer import explore
    from notebookflow.viz.topology import draw

# A name loads its module on first use: reading an archive loads no engine, and a plain flow no connector or widget.
_MODULES = {
    "archive.archive": "Archive",
    "archive.diffs.diff": "Diff",
    "archive.runs": "runs",
    "cli.script": "main",
    "connectors.csv_feed": "read_csv",
    "connectors.file_sinks": "to_csv to_jsonl to_parquet",
    "connectors.follow": "follow",
    "connectors.http_client": "HttpError",
    "connectors.http_feed": "read_http",
    "connectors.http_sink": "to_http",
    "connectors.inference": "model",
    "connectors.jsonl": "read_jsonl",
    "connectors.kafka_feed": "read_kafka",
    "connectors.kafka_sink": "to_kafka",
    "connectors.parquet": "read_parquet",
    "connectors.sql": "read_sql to_sql",
    "engine.effects.asking": "idempotency_key note now random uuid",
    "engine.flow": "Flow",
    "engine.observers": "Observer",
    "engine.run": "Run",
    "engine.step": "Step",
    "errors": "ArchiveError CallLimitReached CapacityExceeded CircuitOpen FlowError FlowWarning HandlerError "
    "InvalidInput MissingEffect OutputExists RateLimited ResumeError WiringError",
    "graph.aggregates": "aggregate",
    "graph.declare": "console join sink source stateful to_destination transform",
    "graph.effects": "effect",
    "graph.feeds": "Chunk Feed FeedContext Reader Rejected inbox",
    "graph.merges": "merge",
    "graph.middleware": "Call Middleware",
    "graph.ranking": "latest top_n",
    "graph.resilience": "circuit_breaker rate_limit retry",
    "graph.sinks": "Destination Outlet RowFailed SinkContext",
    "graph.stages": "Delivery Stage",
    "graph.triggers": "always every on_eof within",
    "graph.vectorized": "Frame vectorized",
    "graph.windows": "Window session sliding tumbling",
    "service.app": "asgi",
    "service.routes": "route webhook",
    "service.server": "Server serve",
    "viz.dashboard": "dashboard",
    "viz.explorer": "explore",
    "viz.topology": "draw",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

__all__ = [
    "Archive",
    "ArchiveError",
    "Call",
    "CallLimitReached",
    "CapacityExceeded",
    "Chunk",
    "CircuitOpen",
    "Delivery",
    "Destination",
    "Diff",
    "Feed",
    "FeedContext",
    "Flow",
    "FlowError",
    "FlowWarning",
    "Frame",
    "HandlerError",
    "HttpError",
    "InvalidInput",
    "Middleware",
    "MissingEffect",
    "Observer",
    "Outlet",
    "OutputExists",
    "RateLimited",
    "Reader",
    "Rejected",
    "ResumeError",
    "RowFailed",
    "Run",
    "Server",
    "SinkContext",
    "Stage",
    "Step",
    "Window",
    "WiringError",
    "__version__",
    "aggregate",
    "always",
    "asgi",
    "circuit_breaker",
    "console",
    "dashboard",
    "draw",
    "effect",
    "every",
    "explore",
    "follow",
    "idempotency_key",
    "inbox",
    "join",
    "latest",
    "main",
    "merge",
    "model",
    "note",
    "now",
    "on_eof",
    "random",
    "rate_limit",
    "read_csv",
    "read_http",
    "read_jsonl",
    "read_kafka",
    "read_parquet",
    "read_sql",
    "retry",
    "route",
    "runs",
    "serve",
    "session",
    "sink",
    "sliding",
    "source",
    "stateful",
    "to_csv",
    "to_destination",
    "to_http",
    "to_jsonl",
    "to_kafka",
    "to_parquet",
    "to_sql",
    "top_n",
    "transform",
    "tumbling",
    "uuid",
    "vectorized",
    "webhook",
    "within",
]


if not TYPE_CHECKING:  # A type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name == "ai":
            return importlib.import_module("notebookflow.ai")
        if name not in _HOMES:
            raise AttributeError(f"module 'notebookflow' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"notebookflow.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "ai"]


if "IPython" in sys.modules:
    from notebookflow.viz.formatters import register

    register()
