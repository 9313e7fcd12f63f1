"""Compacting a lane's closed segments into a pack. This only writes new files: the manifest switches to them.

A new pack takes in the packs before it that are not much heavier, so a lane has few of them, and a byte is written
again only when the pack around it has grown by half.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from pathlib import Path

import pyarrow as pa

from notebookflow.archive.storage import disk
from notebookflow.archive.storage.commitlog import damaged
from notebookflow.archive.storage.compression import compress_block
from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.journal import Journal, Part, checksum
from notebookflow.archive.storage.layout import EFFECTS, journal_file, log_file, read_bytes
from notebookflow.archive.storage.manifest import Manifest
from notebookflow.archive.storage.packs import Pack, packs_of, summary_bytes, unpacked

BLOCK_BYTES = 1 << 18  # Of a merged block, before compression. Reading one row costs a whole block.
LARGE_BLOCK_BYTES_MIN = 1 << 14  # From here on, a block's framing is lost in its rows.
LARGE_FILE_BYTES_MIN = 1 << 18  # A hurried compaction does not compress such a file of large blocks.
FULL_FILE_BYTES_MIN = 1 << 22  # A compacted file of this size is merged no further.
LIGHT_PACK_BYTES_MAX = 1 << 18  # A pack this light joins the next one, however light that is.


# Arrow's default allocator would keep tens of megabytes for this thread alone.
_POOL = pa.system_memory_pool()


class Abandoned(Exception):
    """The run is closing, and does not wait."""


class Compaction:
    """With `hurried`, somebody is waiting: large blocks stay as they are, and only their log is summarised."""

    def __init__(
        self, folder: Path, manifest: Manifest, lane: str, serial: int, hurried: bool, is_abandoned: Callable[[], bool]
    ) -> None:
        self._folder, self._manifest, self._lane, self._serial = folder, manifest, lane, serial
        self._hurried, self._is_abandoned = hurried, is_abandoned
        self.packs = packs_of(folder, manifest, lane)
        self.written: dict[str, int] = {}
        self.replaced: list[str] = []

    def run(self, last: int) -> None:
        """Pack the segments up to `last`, durably. If that fails, nothing of it is left."""
        try:
            if self._lane == EFFECTS:
                self._join_logs(last)
            else:
                self._summarise(last)
            disk.sync_folder(self._folder)
        except BaseException:
            for name in self.written:
                with contextlib.suppress(OSError):
                    (self._folder / name).unlink()
            raise

    def _write(self, name: str, pieces: Iterable[bytes | pa.Buffer]) -> int:
        file = disk.create(self._folder / name)
        self.written[name] = 0
        try:
            for piece in pieces:
                disk.write(file, piece)
                self.written[name] += len(piece)
            disk.sync(file)
        finally:
            disk.close(file)
        return self.written[name]

    def _join_logs(self, last: int) -> None:
        """Every record of an effect is kept, so small logs are only put end to end. Their chain still checks them."""
        groups = [[pack] for pack in self.packs]
        for segment in range(unpacked(self.packs), last + 1):
            size = self._manifest["files"][log_file(EFFECTS, segment)]
            group = [Pack(segment, segment, size, 0, size, size)]
            while groups and (before := sum(pack.size for pack in groups[-1])) < FULL_FILE_BYTES_MIN > size:
                if not _joins(before, size):
                    break
                group, size = groups.pop() + group, size + before
            groups.append(group)
        self.packs = [group[0] if len(group) == 1 else self._joined(group) for group in groups]

    def _joined(self, group: list[Pack]) -> Pack:
        def logs() -> Iterator[bytes]:
            for pack in group:
                self.replaced.append(name := pack.file(EFFECTS))
                if len(data := read_bytes(self._folder / name)) != pack.size:
                    raise damaged(self._folder / name, min(len(data), pack.size), "it has another length")
                yield data

        size = self._write(log_file(EFFECTS, group[0].first, self._serial), logs())
        return Pack(group[0].first, group[-1].last, group[-1].length, self._serial, size, size)

    def _summarise(self, last: int) -> None:
        lane, first = self._lane, unpacked(self.packs)
        history = History(self._folder, self._manifest, only=(lane, last))
        self.replaced += [log_file(lane, segment) for segment in range(first, last + 1)]
        fresh = [part for journal in history.journals.values() for part in journal.parts if part.segment >= first]
        weight = sum(part.length for part in fresh if not self._stays(part))
        while self.packs and _joins(self.packs[-1].weight, weight):
            pack = self.packs.pop()
            first, weight = pack.first, weight + pack.weight
            self.replaced.append(pack.file(lane))
        record, sections = history.summarised(lane, len(self.packs))
        record["files"], weight = [], 0
        for name, journal in history.journals.items():
            for part in self._compacted(journal, [part for part in journal.parts if part.segment >= first]):
                sections[str(len(record["files"]))] = part.index()
                record["files"].append([name, part.segment, part.serial, part.rows, part.length])
                weight += part.length if part.serial and not self._stays(part) else 0
        data = summary_bytes(record, sections)
        size = self._write(log_file(lane, first, self._serial), [data])
        length = history.tips[lane].length
        self.packs.append(Pack(first, last, length, self._serial, size, weight + size, sha256(data).hexdigest()))

    def _stays(self, part: Part) -> bool:
        if part.serial:
            return part.length >= FULL_FILE_BYTES_MIN
        return self._hurried and part.length >= max(LARGE_FILE_BYTES_MIN, len(part.blocks) * LARGE_BLOCK_BYTES_MIN)

    def _compacted(self, journal: Journal, parts: list[Part]) -> Iterator[Part]:
        """Neighbours are merged only if they have one schema."""
        runs: list[list[Part]] = []
        for part in parts:
            if (
                runs
                and not (self._stays(part) or self._stays(runs[-1][-1]))
                and part.header.checksum == runs[-1][-1].header.checksum
            ):
                runs[-1].append(part)
            else:
                runs.append([part])
        for run in runs:
            is_done = len(run) == 1 and (run[0].serial or self._stays(run[0]))
            yield run[0] if is_done else self._merged(journal, run)

    def _merged(self, journal: Journal, parts: list[Part]) -> Part:
        segment = parts[0].segment
        merged = Part(journal_file(journal.name, segment, self._serial), segment, self._serial, parts[0].first)

        def messages() -> Iterator[pa.Buffer]:
            header = journal.stored_schema(parts[0]).serialize()
            merged.add(0, len(header), checksum(header), 0)
            yield header
            for batch, origins in self._gathered(journal, parts):
                message = compress_block(batch)
                merged.add(batch.num_rows, len(message), checksum(message), origins)
                yield message

        self._write(merged.file, messages())
        self.replaced += [part.file for part in parts]
        return merged

    def _gathered(self, journal: Journal, parts: list[Part]) -> Iterator[tuple[pa.RecordBatch, int]]:
        """Larger blocks, each with the count of origins of the last that went into it."""
        batches: list[pa.RecordBatch] = []
        size = origins = 0
        for part in parts:
            # A small file may hold thousands of blocks, and is read once. None is mapped, since it would stay resident.
            is_small = part.length < FULL_FILE_BYTES_MIN
            whole = {part.file: memoryview(read_bytes(self._folder / part.file))} if is_small else None
            for block in part.blocks:
                if self._is_abandoned():
                    raise Abandoned
                batch = journal.stored(part, block, whole)
                more = batch.get_total_buffer_size()
                if batches and size + more > BLOCK_BYTES:
                    yield pa.concat_batches(batches, _POOL), origins
                    batches, size = [], 0
                batches.append(batch)
                size, origins = size + more, block.origins
        if batches:
            yield pa.concat_batches(batches, _POOL), origins


def _joins(earlier: int, later: int) -> bool:
    return earlier <= max(LIGHT_PACK_BYTES_MAX, 2 * later)
