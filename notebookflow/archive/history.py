"""What an archive's commit logs say. Readers see only commits, and `refresh` follows a run that goes on.

A commit that no sync vouches for counts only if its blocks are all there. Anything after the last commit that
counts is a torn tail; a fault before it is damage.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from notebookflow.archive import commitlog, cursors, effects
from notebookflow.archive.commitlog import FIRST_HEAD, Entry, Record, damaged
from notebookflow.archive.journal import Journal, checksum
from notebookflow.archive.layout import ADMISSIONS, EFFECTS, LANES, log_file, read_bytes
from notebookflow.archive.manifest import Manifest
from notebookflow.errors import ArchiveError

EVENTS, END, TIMER = "events", "end", "timer"


class Span(NamedTuple):
    """Consecutive origins of one kind: events of the source `stage` from seq `first`, its end, or a timer."""

    kind: str
    stage: str
    origin: int
    count: int  # type: ignore[assignment]
    first: int
    time_us: int


class Position(NamedTuple):
    """Where a feed can be opened again, and how many rows it had given and had rejected before that place."""

    token: Any = None
    rows: int = 0
    rejected: int = 0


@dataclass
class Tip:
    """How far one lane's log is valid."""

    segment: int = 0
    length: int = 0
    head: str = FIRST_HEAD


class History:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self.tips = {lane: Tip() for lane in LANES}
        self.journals: dict[str, Journal] = {}
        self.counts: Counter[str] = Counter()
        self.spans: list[Span] = []
        self.origins = 0
        self.consumed: Counter[str] = Counter()
        self.ended: set[str] = set()
        self.arrivals: list[tuple[str, int]] = []
        self.positions: dict[str, list[Position]] = {}
        self.delivered: dict[str, int] = {}
        self._log_lengths: dict[str, int] = {}
        self.refresh(manifest)

    def journal(self, name: str) -> Journal:
        """A journal that nothing was written to is empty, and has no file."""
        return self.journals.get(name) or Journal(self.folder, name)

    def refresh(self, manifest: Manifest) -> None:
        self.manifest = manifest
        marks = cursors.read(self.folder, manifest)
        for lane, tip in self.tips.items():
            sealed = Tip(**manifest["sealed"].get(lane, {}))
            if lane == EFFECTS:  # It has a record for each call, so the manifest's word is taken for it.
                self.tips[lane] = sealed
                names = (log_file(lane, segment) for segment in range(sealed.segment + bool(sealed.length)))
                self._log_lengths |= {name: manifest.get("files", {}).get(name, 0) for name in names}
                continue
            while self._follow(lane, tip, sealed):
                tip.segment, tip.length = tip.segment + 1, 0
        for sink, mark in [*manifest.get("delivered", {}).items(), *marks.items()]:
            self.delivered[sink] = max(self.delivered.get(sink, 0), min(mark, self.journal(sink).rows))
        if "ended" in manifest:  # A destination may have turned out to hold less than was once recorded.
            for sink in manifest.get("destinations", {}).keys() & manifest.get("delivered", {}).keys():
                self.delivered[sink] = min(self.delivered[sink], manifest["delivered"][sink])

    def check_effects(self) -> None:
        """Read the effects lane through, so that `tips` and `files` cover the records that no manifest has sealed."""
        for _, segment, _, end, head in effects.lines(self.folder, self.manifest):
            self.tips[EFFECTS] = Tip(segment, end, head)
            self._log_lengths[log_file(EFFECTS, segment)] = end

    def _follow(self, lane: str, tip: Tip, sealed: Tip) -> bool:
        """Take in the rest of the tip's segment, and say whether another follows."""
        path = self.folder / log_file(lane, tip.segment)
        # Asked first: a segment that has a successor is whole, and one that is still growing must not seem so.
        has_next = (self.folder / log_file(lane, tip.segment + 1)).exists()
        is_sealed = (tip.segment, tip.length) < (sealed.segment, sealed.length)
        data = read_bytes(path, tip.length) if has_next or is_sealed or path.exists() else b""
        size = tip.length + len(data)
        entries = list(commitlog.entries(path, data, tip.length, tip.head))
        try:
            synced = [entry.record["synced"] for entry in entries if "synced" in entry.record]
            vouched = size if has_next else max([sealed.length if tip.segment == sealed.segment else 0, *synced])
            for entry in entries:
                if entry.end > vouched and not self._is_whole(tip.segment, entry.record):
                    break
                self._accept(lane, tip, entry, sealed)
        except (TypeError, ValueError, KeyError, AttributeError, IndexError) as error:
            raise damaged(path, tip.length, f"a record is malformed ({error})") from None
        self._log_lengths[path.name] = tip.length
        if tip.length < size if has_next else (tip.segment, tip.length) < (sealed.segment, sealed.length):
            raise damaged(path, tip.length, "the log is cut short, or a record fails its checksum")
        return has_next

    def _is_whole(self, segment: int, record: Record) -> bool:
        offsets: dict[str, int] = {}
        for name, _, length, expected in record.get("blocks", ()):
            journal = self.journal(name)
            offset = offsets.get(name, journal.lengths.get(segment, 0))
            path = journal.path(segment)
            if not path.exists() or checksum(read_bytes(path, offset, length)) != expected:
                return False
            offsets[name] = offset + length
        return True

    def _accept(self, lane: str, tip: Tip, entry: Entry, sealed: Tip) -> None:
        if (tip.segment, entry.end) == (sealed.segment, sealed.length) and entry.head != sealed.head:
            raise damaged(self.folder / log_file(lane, tip.segment), tip.length, "it is not the log that was sealed")
        record = entry.record
        for kind, stage, count in record.get("inputs", ()):
            if lane == ADMISSIONS:
                self.arrivals.append((stage, _natural(count)))
            else:
                self._take(kind, stage, _natural(count), record["time"])
        for name, rows, length, expected in record.get("blocks", ()):
            if name not in self.journals:
                self.journals[name] = Journal(self.folder, name)
            self.journals[name].add(tip.segment, _natural(rows), _natural(length), expected, self.origins)
        for key, change in record.get("counts", {}).items():
            self.counts[key] += change
        for source, position in record.get("positions", {}).items():
            self.positions.setdefault(source, []).append(Position(*position))
        for sink, count in record.get("delivered", {}).items():
            self.delivered[sink] = max(self.delivered.get(sink, 0), _natural(count))
        tip.length, tip.head = entry.end, entry.head

    def _take(self, kind: str, stage: str, count: int, time_us: int) -> None:
        last = self.spans[-1] if self.spans else None
        if last and kind == EVENTS and (last.kind, last.stage) == (kind, stage):
            self.spans[-1] = Span(kind, stage, last.origin, last.count + count, last.first, last.time_us)
        else:
            self.spans.append(Span(kind, stage, self.origins, count, self.consumed[stage], time_us))
        self.origins += count
        if kind == EVENTS:
            self.consumed[stage] += count
        elif kind == END:
            self.ended.add(stage)

    def waiting(self, consumed: Counter[str]) -> list[tuple[str, int]]:
        """In order of arrival, each source and how many of its admitted events come after the `consumed` ones."""
        taken, waiting = consumed.copy(), []
        for source, count in self.arrivals:
            if (left := count - min(count, taken[source])) > 0:
                waiting.append((source, left))
            taken[source] -= count - left
        return waiting

    def files(self) -> dict[str, int]:
        """The committed length of every log and journal file."""
        lengths = {name: length for name, length in self._log_lengths.items() if length}
        for journal in self.journals.values():
            lengths.update({journal.path(segment).name: length for segment, length in journal.lengths.items()})
        return lengths

    def check_lengths(self, exact: bool) -> None:
        """Refuse a file that is shorter than its commits or, with `exact`, longer."""
        for name, length in self.files().items():
            path = self.folder / name
            if not path.exists():
                raise ArchiveError(f"{path} is missing, from offset 0. Restore it from a copy.")
            if (size := path.stat().st_size) < length:
                raise damaged(path, size, f"it is cut short of its {length} committed bytes")
            if exact and size > length:
                raise damaged(path, length, "bytes follow the last commit")


def _natural(number: Any) -> int:
    if type(number) is not int or not 0 <= number < 2**62:
        raise ValueError(f"{number!r} is not a count")
    return number
