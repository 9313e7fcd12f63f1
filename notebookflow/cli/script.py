"""`nf.main`: the command line of a script that holds a flow."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from notebookflow.cli.job import Job, Routes
from notebookflow.cli.settings import PORT_MAX, TOKEN_VARIABLE, settle
from notebookflow.cli.terminal import SIGNAL_BASE, Code, complain, plain_app
from notebookflow.engine.flow import Flow
from notebookflow.errors import FlowError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
EPILOG = (
    f"A token comes from {TOKEN_VARIABLE} or the config file. Exit codes: 0 success, 1 a failure that a restart may "
    "cure, 2 one that it will not, 3 --verify found a difference."
)


def main(flow: Flow, routes: Routes | None = None) -> None:
    """Run, replay, verify or resume `flow` as the command line says, and exit. With `routes`, serve it over HTTP.

    In a notebook there is no command line: it uses the defaults, raises any error, and returns.
    """
    if _in_kernel():
        _in_a_cell(Job(flow, routes, settle(None)))
        return
    app = plain_app()

    @app.command(help=f"{'Serve' if routes else 'Run'} the flow {flow.name!r}.", epilog=EPILOG)
    def command(
        replay_from: Annotated[
            str | None, typer.Option(metavar="ARCHIVE", help="Replay a run with today's code: a path, or 'latest'.")
        ] = None,
        verify: Annotated[
            bool | None, typer.Option(help="Replay and diff: the run in --replay-from, or the latest.")
        ] = None,
        resume_from: Annotated[
            str | None, typer.Option(metavar="ARCHIVE", help="Carry on an unfinished run: a path, or 'latest'.")
        ] = None,
        fresh: Annotated[bool | None, typer.Option(help="Serve a new run, even if the last is unfinished.")] = None,
        journals: Annotated[str | None, typer.Option(metavar="FOLDER", help="Where the flow's runs are kept.")] = None,
        host: Annotated[
            str | None,
            typer.Option(help="The address to serve on: 127.0.0.1 by default. Beyond loopback, set a token."),
        ] = None,
        port: Annotated[
            int | None, typer.Option(min=0, max=PORT_MAX, help="The port to serve on: 9090 by default. 0 picks one.")
        ] = None,
        config: Annotated[
            Path | None, typer.Option(metavar="FILE", help="A TOML file of these settings. Flags override it.")
        ] = None,
    ) -> None:
        try:
            settings = settle(
                config,
                replay_from=replay_from,
                verify=verify,
                resume_from=resume_from,
                fresh=fresh,
                journals=journals,
                host=host,
                port=port,
            )
        except FlowError as error:
            complain(f"Error: {error}")
            raise typer.Exit(Code.NEEDS_FIXING) from None
        raise typer.Exit(int(_in_a_process(Job(flow, routes, settings))))

    app()


def _in_kernel() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    # `%run script.py --verify` gives the script a command line of its own.
    return hasattr(shell, "kernel") and not hasattr(sys.modules["__main__"], "__file__")


def _in_a_cell(job: Job) -> None:
    try:
        job.do()
    except KeyboardInterrupt:
        if not job.is_standing:
            raise
    finally:
        job.sign_off(None)


def _in_a_process(job: Job) -> int:
    code: int
    with _interruptible() as received:
        try:
            code = job.do()
        except KeyboardInterrupt:
            # Being stopped is how a service ends. Any other run was cut short.
            code = Code.OK if job.is_standing else SIGNAL_BASE + (received[0] if received else signal.SIGINT)
        except (FlowError, OSError) as error:
            code = job.explain(error)
        spec = getattr(sys.modules["__main__"], "__spec__", None)
        job.sign_off([sys.executable, *(["-m", spec.name] if spec and spec.name != "__main__" else _script())])
    return code


def _script() -> list[str]:
    """The script, and any leading arguments that it took out of `sys.argv` for itself."""
    words = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    return words[words.index(sys.argv[0]) :] if sys.argv[0] in words else sys.argv[:1]


@contextmanager
def _interruptible() -> Iterator[list[int]]:
    """The first signal interrupts, and is noted in the list. A second kills, in case a handler never returns."""
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        for each in STOP_SIGNALS:
            signal.signal(each, signal.SIG_DFL)
        raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    before = {each: signal.signal(each, interrupt) for each in STOP_SIGNALS if is_main}
    try:
        yield received
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
