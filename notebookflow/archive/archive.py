"""One run, opened for reading: from any process, with none of the user's code, while the run goes on or after."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from notebookflow.archive.reading.guard import BadArgument, reading
from notebookflow.archive.reading.reader import Selection, StageReader, unknown
from notebookflow.archive.reading.summary import (
    EdgeCounts,
    StageCounts,
    count_lines,
    edge_counts,
    history_counts,
    plural,
)
from notebookflow.archive.storage import checkpoints, effects, lock
from notebookflow.archive.storage.effects import Call
from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.layout import SHARDS
from notebookflow.archive.storage.manifest import Manifest, read_manifest
from notebookflow.archive.storage.writer import digest

if TYPE_CHECKING:
    import pandas as pd

    from notebookflow.archive.diffs.diff import Diff
    from notebookflow.archive.exports.sql import Parameters
    from notebookflow.archive.reading import losses
    from notebookflow.archive.tracing import lineage


class Archive:
    """The journals and manifest of one run."""

    def __new__(cls, path: str | os.PathLike[str]) -> Archive:
        if not isinstance(path, str | os.PathLike):
            raise BadArgument(
                f"Give an archive or its folder, such as run.archive or a `path` from nf.runs(flow), "
                f"in place of this {type(path).__name__}."
            )
        if cls is Archive and Path(path, SHARDS).is_dir():
            from notebookflow.archive.sharded import ShardedArchive

            return super().__new__(ShardedArchive)
        return super().__new__(cls)

    def __getnewargs__(self) -> tuple[Path]:
        return (self.path,)

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._manifest = read_manifest(self.path)
        self._history: History | None = None
        self._reading = threading.RLock()

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def manifest(self) -> Manifest:
        self._manifest = read_manifest(self.path)
        return self._manifest

    @property
    def status(self) -> str:
        """`running`, `completed`, `cancelled`, `failed`, or `crashed` if its writer died."""
        if self.manifest["status"] == "running" and not lock.is_held(self.path):
            # Read again: the writer may have closed between the two looks.
            return "crashed" if self.manifest["status"] == "running" else str(self._manifest["status"])
        return str(self._manifest["status"])

    @property
    def digest(self) -> str:
        """A SHA-256 over every committed byte. It identifies bytes, not results: use `diff` to compare runs."""
        with self._reading:
            history = self.history()
            if history.manifest["status"] == "running":
                history.check_effects()
            return digest(history.tips)

    @property
    def events(self) -> int:
        """How many source events the run has taken."""
        return self.history().consumed.total()

    def history(self) -> History:
        """The commits so far."""
        with self._reading:
            if self._history is None:
                history = History(self.path, self.manifest)
                history.check_lengths(exact=False)
                self._history = history
            elif self._history.manifest["status"] == "running":
                self._history.refresh(self.manifest)
            return self._history

    @reading
    def check_integrity(self) -> None:
        """Verify every committed byte, raising `ArchiveError` with the file and offset of the first fault."""
        history = History(self.path, self.manifest)
        history.check_effects()
        history.check_lengths(exact=history.manifest["status"] != "running")
        for journal in history.journals.values():
            journal.check()
        checkpoints.check(self.path, history.manifest, history.origins)

    @reading
    def frame(
        self, stage: str, envelope: bool = False, columns: Sequence[str] | None = None, rows: Selection = None
    ) -> pd.DataFrame:
        """A stage's outputs, or a sink's deliveries, indexed by `seq`.

        `rows` is a slice, a range or a list of seqs, and only the blocks that hold them are read. `envelope` adds
        `_origin`, `_parent`, `_parent_stage`, `_type`, `_time`, `_replayed`, `_actor`, `_intent` and `_metadata`.
        """
        from notebookflow.archive.reading.frames import stage_frame
        from notebookflow.archive.reading.tables import stage_fields

        with self._reading:
            return stage_frame(*stage_fields(self.readers()(stage), envelope, columns, rows))

    @reading
    def summary(self, edges: bool = False) -> pd.DataFrame:
        """Counts for each stage, or with `edges` for each edge, and a column for each reason that dropped events."""
        from notebookflow.archive.reading.frames import counts_frame

        with self._reading:
            counters, stages = self.counts()
            if edges:
                return counts_frame(EdgeCounts, edge_counts(self._manifest, counters))
            return counts_frame(StageCounts, stages).set_index("stage")

    @reading
    def errors(self) -> pd.DataFrame:
        """Every failure that was recorded, and then the one that stopped the run, which is marked `fatal`."""
        from notebookflow.archive.reading import losses
        from notebookflow.archive.reading.frames import records_frame

        with self._reading:
            return records_frame(losses.Failure, self._failures())

    @reading
    def effects(self, stage: str | None = None) -> pd.DataFrame:
        """Every call of an effect, by origin: arguments, result or error, attempts, seconds, and if it was reused."""
        from notebookflow.archive.reading.frames import records_frame

        manifest = self.manifest
        order = {name: place for place, name in enumerate(manifest["stages"])}
        if stage is not None and stage not in order:
            raise unknown("This run", "stage", stage, order)
        calls = [call for call in self._calls() if stage in (None, call.stage)]
        return records_frame(effects.Call, sorted(calls, key=lambda call: (call.origin, order.get(call.stage, 0))))

    @reading
    def dropped(self, stage: str | None = None) -> pd.DataFrame:
        """Every event that a stage dropped, with the `reason`. It is row `seq` of the stage `upstream`."""
        from notebookflow.archive.reading import losses
        from notebookflow.archive.reading.frames import records_frame

        with self._reading:
            return records_frame(losses.Drop, self._drops(stage))

    @reading
    def trace(self, stage: str, seq: int, to: str | None = None, limit: int | None = None) -> pd.DataFrame:
        """One event and all that contributed to it, as rows of `stage`, `seq` and `event` in the flow's order.

        That includes the catalog row that a join matched, and what a stateful stage had folded for that key.
        With `to`, the result is the contributing rows of that stage, as `frame` gives them. With `limit`, only
        that many of a fold's latest inputs are followed, which spares reading a long history.
        """
        from notebookflow.archive.tracing import lineage

        with self._reading:
            return self._lineage(partial(lineage.trace, limit=limit), stage, seq, to)

    @reading
    def fate(self, stage: str, seq: int, to: str | None = None) -> pd.DataFrame:
        """One event and all that it contributed to: `trace` in the other direction.

        Where an event went no further, `outcome` is `dropped`, `failed` or `waiting`, and `reason` says where and why.
        """
        from notebookflow.archive.tracing import lineage

        with self._reading:
            return self._lineage(lineage.fate, stage, seq, to)

    @reading
    def diff(
        self,
        other: Archive | str | os.PathLike[str],
        stage: str | None = None,
        key: str | Sequence[str] | None = None,
        rtol: float = 0,
    ) -> Diff:
        """How the outputs of `other` (after) differ from this run's (before).

        Rows are paired by the input that caused them or, in stages that have the fields `key`, by those.
        Floats within the relative tolerance `rtol` count as equal.
        """
        from notebookflow.archive.diffs.comparison import Comparison
        from notebookflow.archive.diffs.diff import Diff

        if not rtol >= 0:
            raise BadArgument(f"rtol must be 0 or more, not {rtol!r}.")
        if callable(key):
            raise BadArgument("An archive is read without your code, so key= takes a field name or a list of them.")
        after = other if isinstance(other, Archive) else Archive(other)
        fields = [key] if isinstance(key, str) else list(key or ())
        if "shards" in self._manifest or "shards" in after._manifest:
            from notebookflow.archive.sharded import differences

            return Diff(self, after, differences(self, after, stage, fields, rtol))
        return Diff(self, after, Comparison(self.snapshot(), after.snapshot(), fields, rtol).differences(stage))

    @reading
    def sql(self, query: str, parameters: Parameters = None, envelope: bool = False) -> pd.DataFrame:
        """Run a DuckDB query in which each stage is a table: `seq`, and then the columns of its frame.

        An envelope column is there if the query names it, and all are with `envelope`. `parameters` fill each `?`.
        """
        from notebookflow.archive.exports import sql

        with self._reading:
            return sql.query(list(self._manifest["stages"]), self.readers(), query, parameters, envelope)

    @reading
    def export(
        self, folder: str | os.PathLike[str], format: str = "parquet", envelope: bool = False
    ) -> dict[str, Path]:
        """Write each stage to a `parquet`, `jsonl` or `csv` file in `folder`, and return the path of each.

        If one of the files exists already, this raises `FileExistsError` and writes nothing.
        """
        from notebookflow.archive.exports.export import export

        return export(list(self._manifest["stages"]), Archive(self.path).readers(), Path(folder), format, envelope)

    def snapshot(self) -> History:
        """The commits so far, in an object that no later read will move on."""
        manifest = self.manifest
        return History(self.path, manifest) if manifest["status"] == "running" else self.history()

    def readers(self) -> Callable[[str], StageReader]:
        """What opens a stage by name, as of the commits so far."""
        return partial(StageReader, self.history())

    def counts(self) -> tuple[Mapping[str, int], list[StageCounts]]:
        """The run's counters, and what they come to for each stage."""
        history = self.history()
        return history.counts, history_counts(history)

    def _failures(self) -> list[losses.Failure]:
        from notebookflow.archive.reading import losses

        return losses.failures(self.history())

    def _drops(self, stage: str | None) -> list[losses.Drop]:
        from notebookflow.archive.reading import losses

        return losses.drops(self.history(), stage)

    def _calls(self) -> list[Call]:
        return list(effects.calls(self.path, self._manifest))

    def _lineage(self, follow: Callable[..., lineage.Walk], stage: str, seq: int, to: str | None) -> pd.DataFrame:
        from notebookflow.archive.tracing.lineage_frame import lineage_frame

        return lineage_frame(follow(self.history(), stage, seq, to), to)

    @reading
    def __repr__(self) -> str:
        with self._reading:
            status, events = self.status, plural(self.events, "source event")
            lines = [f"Archive of {self._manifest['flow']!r}: {status}, {events}", *count_lines(self.counts()[1])]
        if failure := self._manifest.get("failure"):
            lines.append(f"Stopped by {failure['error']} in {failure['stage']!r}: errors() has the details.")
        return "\n".join(lines)
