"""A run as an ASGI app. Paths are literal, so routing is one look-up."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from notebookflow.engine.observers import Observer
from notebookflow.engine.run import Run
from notebookflow.errors import FlowError, WiringError
from notebookflow.graph.stages import OnError
from notebookflow.service import status
from notebookflow.service.admitter import Admitter
from notebookflow.service.answers import Answer, Refusal, as_json, retry_after
from notebookflow.service.bodies import BATCH_EVENTS_MAX, BODY_BYTES_MAX, DEPTH_MAX, Limits
from notebookflow.service.guard import Guard, Headers
from notebookflow.service.intake import Intake
from notebookflow.service.metrics import Metrics
from notebookflow.service.routes import Routes, resolve

READING = ("GET", "HEAD")
WRITING = ("POST",)


class Endpoint(NamedTuple):
    methods: tuple[str, ...]
    answer: Callable[[Headers, Receive], Awaitable[Answer]]
    is_probe: bool = False
    is_signed: bool = False  # It checks its callers itself.


class App(Observer):
    """Made by `nf.asgi`. It lets go of the run when that ends, or on `close()`."""

    def __init__(self, run: Run, routes: Routes, guard: Guard, limits: Limits, on_error: OnError) -> None:
        if on_error not in ("record", "stop"):
            raise ValueError(f'on_error= is "record" or "stop", not {on_error!r}.')
        resolved = resolve(run, routes)
        if not run.is_open:
            raise FlowError(f"This run of {run.flow.name!r} is {run.status}. Serve flow.start() or flow.resume().")
        self.run = run
        self.on_end: Callable[[], None] = self.close
        self._guard = guard
        self._on_error = on_error
        self._endpoints = {
            "/health": Endpoint(READING, self._health, is_probe=True),
            "/ready": Endpoint(READING, self._ready, is_probe=True),
            "/api/topology": Endpoint(READING, self._topology),
            "/metrics": Endpoint(READING, self._render_metrics),
        }
        with ExitStack() as held:
            self._metrics = Metrics(run)
            held.callback(self._metrics.close)
            admitter = Admitter(run.runner.admissions)
            held.callback(admitter.close)
            for base, route in resolved.items():
                intake = Intake(run, route, limits, admitter, self._metrics)
                if route.is_webhook:
                    self._add(base, Endpoint(WRITING, intake.webhook, is_signed=route.verify is not None))
                else:
                    self._add(f"{base}/events", Endpoint(WRITING, intake.event))
                    self._add(f"{base}/batch", Endpoint(WRITING, intake.batch))
                if base:
                    self._add(f"{base}/health", Endpoint(READING, self._ready, is_probe=True))
            held.enter_context(run.observed(self))
            self._held = [held.pop_all()]

    def _add(self, path: str, endpoint: Endpoint) -> None:
        if self._endpoints.setdefault(path, endpoint) is not endpoint:
            raise WiringError(f"The path {path!r} would have two meanings. Give the route another base path.")

    def play(self) -> None:
        runner = self.run.runner

        def set_policy() -> None:
            with runner.turn():
                if runner.is_open:
                    runner.set_policy(self._on_error)

        if status.why_not_ready(self.run) and (runner.turns.is_taken or runner.status == "playing"):
            # A catch-up holds the turn for as long as it takes, and applies `on_error` itself on the way.
            runner.on_error = self._on_error
            threading.Thread(target=set_policy, name="notebookflow-policy", daemon=True).start()
        else:
            set_policy()
        self.run.play(self.run.rate if runner.status == "playing" else None)

    def on_status(self) -> None:
        if not self.run.is_open:
            self.on_end()

    def close(self) -> None:
        """Admit nothing more. The run goes on."""
        with suppress(IndexError):  # Of two threads that close it, one gets the stack.
            self._held.pop().close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                answer = await self._answer(scope, receive)
            except Refusal as refusal:
                self._metrics.refused(refusal.reason)
                answer = refusal.answer()
            except ClientDisconnect:
                return
            await answer.send(send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            for phase in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{phase}.complete"})

    def _answer(self, scope: Scope, receive: Receive) -> Awaitable[Answer]:
        path, root, headers = scope["path"], scope.get("root_path"), dict(scope["headers"])
        if root and f"{path}/".startswith(f"{root}/"):
            path = path[len(root) :]
        endpoint = self._endpoints.get(path.rstrip("/"))
        if not (endpoint and endpoint.is_signed):
            self._guard.check(scope, headers, bool(endpoint and endpoint.is_probe))
        if endpoint is None:
            raise Refusal(404, "not_found", f"There is no such path. There are {', '.join(self._endpoints)}.")
        if scope["method"] not in endpoint.methods:
            allowed = ", ".join(endpoint.methods)
            raise Refusal(405, "bad_method", f"This path takes {allowed}.", headers=[(b"allow", allowed.encode())])
        return endpoint.answer(headers, receive)

    async def _health(self, headers: Headers, receive: Receive) -> Answer:
        return as_json(200, {"status": "ok"}) if self.run.is_open else as_json(503, {"status": self.run.status})

    async def _ready(self, headers: Headers, receive: Receive) -> Answer:
        reason = status.why_not_ready(self.run) if self._held else "closed"
        return as_json(503, {"status": reason}, retry_after()) if reason else as_json(200, {"status": "ready"})

    async def _topology(self, headers: Headers, receive: Receive) -> Answer:
        return as_json(200, await asyncio.to_thread(status.topology, self.run))

    async def _render_metrics(self, headers: Headers, receive: Receive) -> Answer:
        body, content_type = await asyncio.to_thread(self._metrics.render)
        return Answer(200, body, content_type=content_type.encode())

    def __repr__(self) -> str:
        return f"<ASGI app of {self.run.flow.name!r}>"


def asgi(
    run: Run,
    routes: Routes,
    *,
    token: str | None = None,
    on_error: OnError = "record",
    hosts: Iterable[str] = (),
    max_bytes: int = BODY_BYTES_MAX,
    max_events: int = BATCH_EVENTS_MAX,
    max_depth: int = DEPTH_MAX,
) -> App:
    """Play the run, and give what `nf.serve` serves as an app to mount in Starlette or FastAPI.

    Without a token it answers only this machine, wherever the server around it listens.
    """
    app = App(run, routes, Guard(token, hosts), Limits(max_bytes, max_events, max_depth), on_error)
    app.play()
    return app
