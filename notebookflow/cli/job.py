"""What a script does with its flow: begin a run, see it to its end, and say how that went."""

from __future__ import annotations

import errno
import io
import logging
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from notebookflow.archive.archive import Archive
from notebookflow.archive.runs import listings
from notebookflow.cli.settings import LATEST, TOKEN_VARIABLE, Settings
from notebookflow.cli.terminal import Code, complain, say
from notebookflow.engine.flow import Flow
from notebookflow.engine.run import Run
from notebookflow.engine.runner import log
from notebookflow.errors import ArchiveError, FlowError, HandlerError, InvalidInput, ResumeError
from notebookflow.graph.feeds import Feed
from notebookflow.graph.stages import Sink

Routes = Mapping[str, Any]


class Job:
    def __init__(self, flow: Flow, routes: Routes | None, settings: Settings) -> None:
        self.flow = flow.changed(journals=settings.journals) if settings.journals else flow
        self.routes = routes
        self.settings = settings
        self.archive: Archive | None = None
        self.serves = bool(routes) and not (settings.verify or settings.replay_from)
        follows = any(isinstance(each.feed, Feed) and each.feed.is_standing for each in flow.topology.sources.values())
        # It runs until it is stopped, and carries on when it is started again.
        self.is_standing = (bool(routes) or follows) and not (settings.verify or settings.replay_from)

    def do(self) -> Code:
        settings = self.settings
        if settings.verify:
            diff = self.flow.verify(_named(settings.replay_from))
            self.archive = diff.after
            say(diff)
            return Code.OK if diff.matches else Code.DIFFERS
        if self.serves:
            _check_address(settings)
        run = self._begin()
        self.archive = run.archive
        if "shards" in run.archive.manifest:  # Its resume can only be finished.
            run.finish()
            return Code.OK
        with run:
            if self.serves:
                with _failure_unlogged(run):
                    self._serve(run)
            else:
                run.drain(wait_for_feeds=True)
        return Code.OK

    def _begin(self) -> Run:
        settings = self.settings
        if settings.replay_from:
            return self.flow.replay(_named(settings.replay_from))
        if settings.resume_from:
            run = self.flow.resume(_named(settings.resume_from))
        elif self.is_standing and not settings.fresh and (unfinished := self._unfinished()):
            run = self.flow.resume(unfinished)
        else:
            return self.flow.start()
        manifest = run.archive.manifest  # A sharded run goes on in its own folder.
        say(f"Resuming run {manifest['resume']['resumed_from'] if 'resume' in manifest else manifest['run_id']}")
        return run

    def _unfinished(self) -> str | None:
        """The newest run, unless it completed. One that cannot be read may be unfinished, so it is not passed over."""
        for row in reversed(listings(self.flow)):
            if row.problem:
                raise ArchiveError(f"Run {row.run_id} cannot be resumed: {row.problem}")
            if row.flow == self.flow.name and row.kind != "replay":
                if row.status == "running":
                    raise OSError(errno.EBUSY, f"Run {row.run_id} is still going on in another process")
                return None if row.status == "completed" else row.path
        return None

    def _serve(self, run: Run) -> None:
        from notebookflow.service.server import serve

        settings = self.settings
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # A service's output is read from a pipe, as it comes.
        try:
            server = serve(run, self.routes or {}, host=settings.host, port=settings.port, token=settings.token)
        except (FlowError, OSError, TypeError, ValueError) as error:
            if error is run.failure:
                raise
            self._take_back(run)
            raise (error if isinstance(error, FlowError | OSError) else InvalidInput(str(error))) from None
        try:
            say(f"Serving {self.flow.name!r} at {server.url}")
            server.wait()
        finally:
            run.runner.is_stopping = True  # A catch-up ends now, and not after the last request is answered.
            server.stop()

    def _take_back(self, run: Run) -> None:
        """Left there, a new run that never served would be the one that the next start resumes."""
        archive = run.stop()
        if "resume" not in archive.manifest and not any(each.rows for each in archive.history().journals.values()):
            shutil.rmtree(archive.path)

    def explain(self, error: FlowError | OSError) -> Code:
        """Print the error, and judge whether a restart could cure it."""
        if isinstance(error, HandlerError):
            complain(error.traceback.rstrip())
            complain(f"Error: {error}")
            stage, sources = self.flow.stages.get(error.stage), self.flow.topology.sources
            # Other handlers are functions of their input, and a resume would give them the same input again.
            is_outside = isinstance(stage, Sink) or error.stage in sources or isinstance(error.__cause__, OSError)
            return Code.TRY_AGAIN if is_outside else Code.NEEDS_FIXING
        if isinstance(error, OSError):
            complain(f"Error: {error}")
            return Code.NEEDS_FIXING if isinstance(error, PermissionError | NotADirectoryError) else Code.TRY_AGAIN
        resumes = self.is_standing and not self.settings.resume_from
        is_refusal = resumes and isinstance(error, ResumeError | ArchiveError)
        complain(f"Error: {error}{' --fresh begins a new run, with no history.' if is_refusal else ''}")
        is_port_taken = getattr(error.__cause__, "errno", None) == errno.EADDRINUSE
        return Code.TRY_AGAIN if is_port_taken else Code.NEEDS_FIXING

    def sign_off(self, command: list[str] | None) -> None:
        """`command` starts the script again, and is None in a notebook."""
        archive = self.archive
        if archive is None or not archive.path.exists():  # A refused resume leaves none.
            return
        say(f"Run {archive.status}. Archive: {archive.path}")
        if "shards" in archive.manifest:  # Only its shards can be replayed.
            return
        if command is None:
            say(f"Replay it with: flow.replay({str(archive.path)!r}).finish()")
        else:
            journals = ["--journals", str(self.flow.journals)] if self.settings.journals else []
            say(f"Replay it with: {shlex.join([*command, *journals, '--replay-from', str(archive.path)])}")


@contextmanager
def _failure_unlogged(run: Run) -> Iterator[None]:
    """A playing run logs what stopped it. Here that is raised, and so would be told twice."""

    def is_other(record: logging.LogRecord) -> bool:
        return run.failure is None or not any(each is run.failure for each in record.args or ())

    log.addFilter(is_other)
    try:
        yield
    finally:
        log.removeFilter(is_other)


def _named(archive: str | None) -> Path | None:
    return None if archive is None or archive == LATEST else Path(archive).expanduser()


def _check_address(settings: Settings) -> None:
    """Find out that the server could not listen before a run is begun or taken over."""
    from notebookflow.service.guard import is_loopback
    from notebookflow.service.server import listen

    host, port = settings.host, settings.port
    if settings.token is None and not is_loopback(host):
        raise InvalidInput(f"Other machines could reach {host!r}. Set {TOKEN_VARIABLE}, or token in the config file.")
    try:
        listen(host, port).close()
    except FlowError as error:
        if isinstance(error.__cause__, OSError):  # As an OSError it is judged by whether a restart could cure it.
            raise OSError(error.__cause__.errno, str(error)) from None
        raise
