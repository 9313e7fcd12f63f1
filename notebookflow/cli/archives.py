"""The `notebookflow` command. It reads and looks after archives, and needs none of the code that wrote them.

Each command imports what it uses, so that `--help` or a mistyped option does not wait for pyarrow.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from notebookflow.cli.terminal import Code, complain, plain_app, say, say_table
from notebookflow.errors import ArchiveError, FlowError
from notebookflow.version import __version__
from notebookflow.viz.markup import inert

if TYPE_CHECKING:
    import pandas as pd

    from notebookflow.archive.archive import Archive

ROWS_SHOWN = 20

app = plain_app()

ArchivePath = Annotated[Path, typer.Argument(help="A run's folder, or a flow's folder for its newest run.")]
Limit = Annotated[int, typer.Option(min=0, help="The most rows to print. 0 prints all.")]
Envelope = Annotated[bool, typer.Option("--envelope", help="Add the columns _origin, _parent, _time and so on.")]


def _say_version(is_asked: bool) -> None:
    if is_asked:
        say(f"notebookflow {__version__}")
        raise typer.Exit


@app.callback(no_args_is_help=True)
def about(
    version: Annotated[
        bool, typer.Option("--version", callback=_say_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Read, repair and prune notebookflow archives. Exit codes: 0 success, 2 an error or damage, 3 a difference."""


@contextmanager
def _errors_as_lines() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # As after `| head`. Typer ends quietly.
        raise
    except (FlowError, OSError, LookupError, ValueError, OverflowError) as error:
        complain(f"Error: {inert(str(error.args[0] if isinstance(error, KeyError) else error))}")
        raise typer.Exit(int(Code.NEEDS_FIXING)) from None


def _open(path: Path) -> Archive:
    from notebookflow.archive.archive import Archive

    return Archive(_path(path))


def _path(path: Path) -> Path:
    from notebookflow.archive.runs import listings
    from notebookflow.archive.storage.layout import MANIFEST

    if not path.is_dir() or (path / MANIFEST).exists():
        return path
    rows = [row for row in listings(path) if row.kind != "replay"]
    if len(flows := sorted({row.flow for row in rows if row.flow})) > 1:
        raise ArchiveError(f"{path} has runs of several flows: {', '.join(flows)}. Give the folder of one.")
    return Path(rows[-1].path) if rows else path


def _say_frame(frame: pd.DataFrame, total: int) -> None:
    is_indexed = frame.index.name is not None
    say_table([*([str(frame.index.name)] if is_indexed else []), *frame.columns], frame.itertuples(is_indexed, None))
    _say_rest(total - len(frame))


def _say_rest(count: int) -> None:
    if count > 0:
        say(f"and {count:,} more: --limit 0 prints all")


@app.command()
@_errors_as_lines()
def runs(
    folder: Annotated[Path, typer.Argument(help="A flow's folder, or the root of several.")] = Path("journals"),
) -> None:
    """List runs, oldest first."""
    from notebookflow.archive.runs import listings

    rows = listings(folder)
    say_table(
        ["run", "flow", "status", "kind", "events", "path"],
        [(row.run_id, row.flow, row.status, row.kind, row.events, row.path) for row in rows],
    )
    for row in rows:
        if row.problem:
            complain(inert(f"{row.run_id}: {row.problem}"))


@app.command()
@_errors_as_lines()
def show(
    archive: ArchivePath,
    stage: Annotated[str | None, typer.Argument(help="Print this stage's events.")] = None,
    start: Annotated[int, typer.Option(min=0, help="The first seq to print.")] = 0,
    limit: Limit = ROWS_SHOWN,
    envelope: Envelope = False,
) -> None:
    """Print a run's status and counts, or a stage's events."""
    opened = _open(archive)
    if stage is not None:
        frame = opened.frame(stage, envelope, rows=slice(start, start + limit if limit else None))
        _say_frame(frame, opened.readers()(stage).visible - start)
        return
    say(f"{opened.path}\n{opened!r}")
    if failure := opened.manifest.get("failure"):
        say(inert(f"{failure['error']}: {failure['message']}"))


@app.command()
@_errors_as_lines()
def trace(
    archive: ArchivePath,
    stage: str,
    seq: int,
    to: Annotated[str | None, typer.Option(metavar="STAGE", help="Only this stage's rows, as columns.")] = None,
    forward: Annotated[bool, typer.Option("--forward", help="What became of the event instead.")] = False,
    limit: Limit = 0,
) -> None:
    """Print an event and all that contributed to it."""
    opened = _open(archive)
    frame = opened.fate(stage, seq, to) if forward else opened.trace(stage, seq, to)
    if forward and to is None:
        frame = frame.fillna({"outcome": "", "reason": ""})
    _say_frame(frame.iloc[: limit or None], len(frame))


@app.command()
@_errors_as_lines()
def diff(
    before: ArchivePath,
    after: ArchivePath,
    stage: Annotated[str | None, typer.Option(help="Compare only this stage.")] = None,
    key: Annotated[list[str] | None, typer.Option(help="Pair rows by this field. May be repeated.")] = None,
    rtol: Annotated[float, typer.Option(help="The relative tolerance for floats.")] = 0,
    limit: Limit = ROWS_SHOWN,
) -> None:
    """Compare the outputs of two runs. Exits with 3 if they differ."""
    from notebookflow.archive.diffs.diff import describe

    result = _open(before).diff(_open(after), stage, key, rtol)
    shown = result.differences[: limit or None]
    say(result.title())
    for difference in shown:
        say(inert(f"  {difference.stage}: {describe(difference)}"))
    _say_rest(len(result.differences) - len(shown))
    raise typer.Exit(int(Code.OK if result.matches else Code.DIFFERS))


@app.command()
@_errors_as_lines()
def export(
    archive: ArchivePath,
    folder: Path,
    format: Annotated[str, typer.Option(help="parquet, jsonl or csv.")] = "parquet",
    envelope: Envelope = False,
) -> None:
    """Write each stage to a file in FOLDER, overwriting nothing."""
    for path in _open(archive).export(folder, format, envelope).values():
        say(path)


@app.command()
@_errors_as_lines()
def check(archive: ArchivePath) -> None:
    """Verify every committed byte. Exits with 2 at the first fault."""
    opened = _open(archive)
    opened.check_integrity()
    say(f"{opened.path} is intact. Digest: {opened.digest}")


@app.command()
@_errors_as_lines()
def repair(
    archive: ArchivePath,
    like: Annotated[Path | None, typer.Option(help="A run of the same code, if the manifest is damaged.")] = None,
) -> None:
    """Save what is sound into a new archive beside this one, and say what was lost."""
    from notebookflow.archive.upkeep import repair as repairing

    path = _path(archive)
    if (result := repairing.repair(path, like)) is None:
        say(inert(f"{path} is intact. Nothing was written."))
        return
    lines = [f"Damaged: {name}, at offset {offset}" for name, offset in result.faults.items()]
    lines += [f"Lost: {each}" for each in result.lost or ["nothing that was recorded"]]
    lines += [f"If it goes on: {each}" for each in result.repeats]
    lines.append(f"Saved as {result.path}")
    if not result.can_resume:
        lines.append("It cannot be resumed. To go on in spite of this, use flow.fork(archive).")
    for line in lines:
        say(inert(line))


@app.command()
@_errors_as_lines()
def prune(
    folder: Annotated[Path, typer.Argument(help="A flow's folder, or the root of several.")] = Path("journals"),
    keep: Annotated[int | None, typer.Option(min=0, help="Keep this many of each flow's newest runs.")] = None,
    older_than: Annotated[
        str | None, typer.Option(help="Remove only runs that ended this long ago, as in 30d.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be removed.")] = False,
) -> None:
    """Remove old runs, but none that is open or that a kept run or a follower needs."""
    from notebookflow.archive.upkeep import pruning
    from notebookflow.graph.durations import microseconds

    age = None if older_than is None else dt.timedelta(microseconds=microseconds("--older-than", older_than, True))
    removed = "Would remove" if dry_run else "Removed"
    verdicts = pruning.prune(folder, keep, age, dry_run)
    for path, reason in verdicts:
        say(inert(f"Kept {path}: {reason}" if reason else f"{removed} {path}"))
    say(f"{removed} {sum(each.kept_because is None for each in verdicts)} of {len(verdicts)}.")
