"""Opening a stage's history as a DataFrame, beside `pd.read_json` on the same six-field rows."""

import hashlib
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from pathlib import Path

import pandas as pd

import notebookflow as nf
from benchmarks import workloads as work
from benchmarks.harness import REPEATS, WARM_UP_SIZE, Contender, Trial, compare, in_fresh_process, scratch_folder
from benchmarks.report import AtLeast, Ratio

ROWS = 1_000_000
QUICK_ROWS = 100_000
TARGET = AtLeast(20)


def run(quick: bool) -> Iterator[Ratio]:
    size = QUICK_ROWS if quick else ROWS
    with scratch_folder() as folder:
        archives = {rows: in_fresh_process(_write, folder, rows) for rows in (WARM_UP_SIZE, size)}
        contenders: dict[str, Contender] = {
            "frame": partial(_frame, archives),
            "JSON Lines": partial(_read_json, folder, lines=True),
            "a JSON array": partial(_read_json, folder, lines=False),
        }
        best = compare(contenders, size, 1 if quick else REPEATS)
    speed = best.pop("frame").thousands_per_second
    for layout, trial in best.items():
        name = f"`frame` of {size:,} rows against `pd.read_json` of {layout}"
        yield Ratio(name, speed, trial.thousands_per_second, "k rows/s", TARGET)


def _posted_entries(size: int) -> Iterator[work.PostedEntry]:
    accounts = [work.Account.model_validate(row) for row in work.accounts()]
    for batch in work.batches(work.Entry, work.entries(size)):
        yield from map(work.post, batch, cycle(accounts))


def _json_path(folder: Path, size: int, lines: bool) -> Path:
    return folder / f"{size}.{'jsonl' if lines else 'json'}"


def _write(folder: Path, size: int) -> Path:
    """Store the same rows in both JSON layouts and, by a real run, in an archive, whose path is returned."""
    rows = [event.model_dump_json() for event in _posted_entries(size)]
    _json_path(folder, size, lines=True).write_text("\n".join(rows) + "\n")
    _json_path(folder, size, lines=False).write_text(f"[{','.join(rows)}]")
    posted = nf.source("posted", work.PostedEntry, _posted_entries(size))
    return Path(nf.Flow("frames", posted, journals=folder).run().path)


def _frame(archives: dict[int, Path], trial: Trial) -> object:
    with trial.clock():
        frame = nf.Archive(archives[trial.size]).frame("posted")
    return _digests(frame)


def _read_json(folder: Path, trial: Trial, lines: bool) -> object:
    with trial.clock():
        frame = pd.read_json(_json_path(folder, trial.size, lines), lines=lines)
    return _digests(frame)


def _digests(frame: pd.DataFrame) -> list[tuple[str, str]]:
    """A hash of each column's values in order, whichever dtype holds them."""
    plain = frame.astype(object).where(frame.notna(), None)
    return [(str(name), hashlib.sha256(repr(column.tolist()).encode()).hexdigest()) for name, column in plain.items()]
