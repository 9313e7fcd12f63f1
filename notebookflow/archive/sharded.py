"""A sharded run, opened as one archive. Each shard is an ordinary run in `shards/<n>/`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from notebookflow.archive.archive import Archive
from notebookflow.archive.diffs import unordered
from notebookflow.archive.diffs.difference import WHOLE_STAGE, Difference
from notebookflow.archive.merging import Merged
from notebookflow.archive.reading import losses
from notebookflow.archive.reading.guard import reading
from notebookflow.archive.reading.reader import StageReader, unknown
from notebookflow.archive.reading.summary import StageCounts, plural, stage_counts
from notebookflow.archive.storage import effects, layout
from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.manifest import generation_of
from notebookflow.archive.tracing.lineage import check_seq
from notebookflow.errors import ArchiveError

if TYPE_CHECKING:
    import pandas as pd

Name = TypeVar("Name")


def shard_folder(run: Path, number: int) -> Path:
    return run / layout.SHARDS / str(number)


def delivery_folder(run: Path, sink: str) -> Path:
    return run / layout.DELIVERIES / layout.escape(sink)


def latest_archive(folder: Path) -> Archive | None:
    """That of a shard or a delivery, if it has started."""
    archives = map(Archive, layout.run_paths(folder / layout.RUNS))
    return max(archives, key=lambda archive: generation_of(archive.manifest), default=None)


class ShardedArchive(Archive):
    """What `nf.Archive(path)` gives for a run that was sharded."""

    _merged: Merged | None = None

    @property
    def shards(self) -> dict[int, Archive]:
        """By number, the ordinary archive of each shard that has started."""
        return self._started({it: shard_folder(self.path, it) for it in range(self.manifest["shards"]["count"])})

    def _deliveries(self) -> dict[str, Archive]:
        return self._started({it: delivery_folder(self.path, it) for it in self.manifest["shards"]["destinations"]})

    def _started(self, folders: dict[Name, Path]) -> dict[Name, Archive]:
        manifest = self.manifest
        found = {name: latest_archive(folder) for name, folder in folders.items()}
        if manifest["status"] == "completed" and "replay" not in manifest:
            for name, archive in found.items():
                if archive is None or archive.status != "completed":
                    raise ArchiveError(f"{folders[name]} is missing its completed run.")
        return {name: archive for name, archive in found.items() if archive}

    def runs(self) -> list[Archive]:
        """The shards, and then the deliveries."""
        return [*self.shards.values(), *self._deliveries().values()]

    def merged(self) -> Merged:
        """The commits of every shard so far."""
        if self._merged is None or self._merged.manifest["status"] != "completed":
            manifest = self.manifest
            deliveries = {sink: run.snapshot() for sink, run in self._deliveries().items()}  # First: they trail.
            histories = [shard.snapshot() for shard in self.shards.values()]
            self._merged = Merged(manifest, histories or [History(self.path, manifest)], deliveries)
        return self._merged

    def history(self) -> History:
        raise ArchiveError(
            f"Run {self.path.name} is sharded, and this needs a run with one order of inputs. "
            "Use one of archive.shards, each of which is an ordinary archive."
        )

    def snapshot(self) -> History:
        return self.history()

    @property
    def digest(self) -> str:
        return sha256(" ".join(run.digest for run in self.runs()).encode()).hexdigest()

    @property
    def events(self) -> int:
        return self.merged().total(lambda history, name: history.consumed[name]).total()

    @reading
    def check_integrity(self) -> None:
        for run in self.runs():
            run.check_integrity()

    def readers(self) -> Callable[[str], StageReader]:
        return self.merged().reader

    def counts(self) -> tuple[dict[str, int], list[StageCounts]]:
        merged = self.merged()
        counts, rows = merged.counts(), merged.total(lambda history, name: history.journal(name).rows)
        consumed = merged.total(lambda history, name: history.consumed[name])
        delivered = {name: merged.delivered(name) for name in merged.manifest["stages"]}
        return counts, stage_counts(merged.manifest, counts, rows, consumed, delivered)

    def _failures(self) -> list[losses.Failure]:
        found: list[losses.Failure] = self._losses(losses.failures)
        found += [failure for sink in self.merged().deliveries for failure in self._undelivered(sink)]
        fatal = {(each.stage, each.message): each for each in found if each.fatal}  # An invalid row stops every shard.
        if last := losses.fatal_failure(self.manifest):
            fatal[last.stage, last.message] = last
        return [*(each for each in found if not each.fatal), *fatal.values()]

    def _undelivered(self, sink: str) -> Iterator[losses.Failure]:
        """A delivery's failures, each with the row's own parent and origin."""
        merged = self.merged()
        reader = merged.reader(sink)
        for failure in losses.failures(merged.deliveries[sink]):
            if failure.origin is None:
                yield failure._replace(stage=failure.stage and sink, upstream=None, seq=None)
            else:  # In a delivery, a row's origin is its seq.
                edge, seq, origin = reader.lineage(failure.origin)
                parent: dict[str, Any] = {} if failure.fatal else {"upstream": reader.upstream[edge], "seq": seq}
                yield failure._replace(origin=origin, **parent)

    def _drops(self, stage: str | None) -> list[losses.Drop]:
        return self._losses(lambda history: losses.drops(history, stage))

    def _losses(self, of: Callable[[History], Sequence[Any]]) -> list[Any]:
        merged = self.merged()
        found = [
            row._replace(seq=merged.seq(row.upstream, part, row.seq), origin=merged.origin(part, row.origin))
            for part, history in enumerate(merged.histories)
            for row in of(history)
            if part == 0 or (row.upstream or row.stage) not in merged.shared
        ]
        order = list(merged.manifest["stages"])

        def place(row: Any) -> tuple[int, int, int]:
            return order.index(row.stage), row.origin or 0, (row.seq or 0) if row.origin in ends else 0

        ends = set(merged.ends.tolist())
        return sorted(found, key=place)

    def _calls(self) -> list[effects.Call]:
        merged = self.merged()
        return [
            call._replace(origin=-1 if (origin := merged.origin(part, call.origin)) is None else origin)
            for part, history in enumerate(merged.histories)
            for call in effects.calls(history.folder, history.manifest)
        ]

    def _lineage(self, follow: Callable[..., Any], stage: str, seq: int, to: str | None) -> pd.DataFrame:
        import pandas as pd

        from notebookflow.archive.tracing.lineage_frame import Lineage, lineage_frame

        merged = self.merged()
        check_seq(stage, seq)
        (reader := merged.reader(stage)).check_seqs(np.array([seq]))
        own, _ = reader.split(np.array([seq]))
        frames, walks = [], []
        for part, history in enumerate(merged.histories):
            for start in own[0 if stage in merged.shared else part]:  # A catalog's row is in every shard.
                walks.append(walk := follow(history, stage, start, to))
                frame = pd.DataFrame(lineage_frame(walk, to))
                if to is None:
                    frame["seq"] = [merged.seq(name, part, at) for name, at in zip(frame.stage, frame.seq, strict=True)]
                else:
                    frame.index = pd.Index(merged.reader(to).seqs_of(part)[frame.index], name="seq")
                frames.append(frame)
        whole = pd.concat(frames)
        if to is not None:
            return whole[~whole.index.duplicated()].sort_index()
        order = {name: place for place, name in enumerate(merged.manifest["stages"])}
        whole = whole.drop_duplicates(["stage", "seq"])
        drawn = Lineage(whole.iloc[np.lexsort((whole.seq, whole.stage.map(order)))].reset_index(drop=True))
        drawn.start, drawn.is_forward, drawn.manifest = (stage, seq), walks[0].forward, merged.manifest
        drawn.is_partial = any(walk.is_partial for walk in walks)
        drawn.followed = sorted({edge for walk in walks for edge in walk.followed})
        drawn.endings = list(
            dict.fromkeys(
                ending._replace(seq=merged.seq(ending.stage, merged.histories.index(walk.history), ending.seq))
                for walk in walks
                for ending in walk.endings
            )
        )
        return drawn


def differences(before: Archive, after: Archive, stage: str | None, key: list[str], rtol: float) -> list[Difference]:
    """Between two runs of which at least one is sharded."""
    old, new = before.manifest["stages"], after.manifest["stages"]
    if stage is not None and stage not in old | new:
        raise unknown("This run", "stage", stage, old | new)
    fields = {name for each in old.values() for schema in each["schemas"] for name in schema["fields"]}
    if absent := [name for name in key if name not in fields]:
        raise unknown("This run", "field", absent[0], sorted(fields))
    read_old, read_new, found = before.readers(), after.readers(), list[Difference]()
    for name in old | new if stage is None else [stage]:
        if name in old and name in new:
            found += unordered.differences(read_old(name), read_new(name), key, rtol)
        else:
            size = plural((read_old if name in old else read_new)(name).visible, "event")
            found.append(Difference(name, None, WHOLE_STAGE, *((size, None) if name in old else (None, size))))
    return found
