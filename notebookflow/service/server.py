"""The app on uvicorn, in a background thread. A cell that starts one can be run again."""

from __future__ import annotations

import socket
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Self

import uvicorn

from notebookflow.engine.run import Run
from notebookflow.errors import FlowError, InvalidInput
from notebookflow.graph.stages import OnError
from notebookflow.service.app import App
from notebookflow.service.bodies import BATCH_EVENTS_MAX, BODY_BYTES_MAX, DEPTH_MAX, Limits
from notebookflow.service.collecting import collecting_seldom
from notebookflow.service.connection import Connection
from notebookflow.service.guard import Guard, is_loopback
from notebookflow.service.routes import Routes

CLOSING_SECONDS_MAX = 5  # For requests under way to be answered.
BACKLOG_CONNECTIONS = 2048

_starting = threading.Lock()
_servers: set[Server] = set()


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.settled = threading.Event()  # It is listening, or never will be.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.settled.set()


class Server:
    """Made by `nf.serve`. It closes when its run ends, on `stop()`, or at the end of a `with` block."""

    def __init__(self, app: App, listener: socket.socket, picked_port: bool) -> None:
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.run = app.run
        self.port: int = port
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._picked_port = picked_port
        self._closed = threading.Event()
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG_CONNECTIONS,
            timeout_graceful_shutdown=CLOSING_SECONDS_MAX,
        )
        self._uvicorn = _Uvicorn(config)
        app.on_end = self._begin_closing
        _servers.add(self)
        threading.Thread(target=self._serve, args=(app, listener), name="notebookflow-serve", daemon=True).start()
        self._uvicorn.settled.wait()
        if not self._uvicorn.started:
            raise FlowError(f"The server for {self.run.flow.name!r} could not start.")

    def _serve(self, app: App, listener: socket.socket) -> None:
        try:
            with collecting_seldom():
                self._uvicorn.run([listener])
        finally:
            listener.close()
            app.close()
            _servers.discard(self)
            self._uvicorn.settled.set()
            self._closed.set()

    def _begin_closing(self) -> None:
        self._uvicorn.should_exit = True

    def _is_replaced_by(self, run: Run, port: int) -> bool:
        return self.port == port if port else self._picked_port and self.run.flow.name == run.flow.name

    def stop(self) -> None:
        """Answer the requests under way and free the port. The run goes on."""
        self._begin_closing()
        self.wait()

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the server has closed, and say whether it has."""
        return self._closed.wait(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<Server of {self.run.flow.name!r}>"


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host or None, port, family, socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0][4]
        listener = socket.create_server(address, family=family, backlog=BACKLOG_CONNECTIONS)
    except UnicodeError:
        raise InvalidInput(f"{host!r} is not a host name or address.") from None
    except OSError as error:
        advice = "Choose another host= or port=; port=0 picks a free one."
        raise FlowError(f"Cannot listen on {host}, port {port}: {error.strerror}. {advice}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(
    run: Run,
    routes: Routes,
    host: str = "127.0.0.1",
    port: int = 9090,
    token: str | None = None,
    on_error: OnError = "record",
    *,
    hosts: Iterable[str] = (),
    max_bytes: int = BODY_BYTES_MAX,
    max_events: int = BATCH_EVENTS_MAX,
    max_depth: int = DEPTH_MAX,
) -> Server:
    """Play the run, and take events for its inboxes over HTTP. `routes` maps base paths to inboxes or webhooks.

    It replaces this process's earlier server on that port; with `port=0`, the one that picked a port for this flow.
    """
    if type(port) is not int or not 0 <= port < 2**16:
        raise ValueError(f"port= takes a number from 0 to 65535, not {port!r}.")
    if token is None and not is_loopback(host):
        raise FlowError(f"Other machines could reach host={host!r}, so it needs a token=.")
    app = App(run, routes, Guard(token, hosts), Limits(max_bytes, max_events, max_depth), on_error)
    with _starting, ExitStack() as undo:
        undo.callback(app.close)
        for earlier in _servers.copy():
            if earlier._is_replaced_by(run, port):
                earlier.stop()
        server = Server(app, listen(host, port), picked_port=not port)
        undo.callback(server.stop)
        app.play()
        undo.pop_all()
    return server
