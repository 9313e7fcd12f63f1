"""What an archive's commit logs say. Readers see only commits, and `refresh` follows a run that goes on.

A commit that no sync vouches for counts only if its blocks are all there. Anything after the last commit that
counts is a torn tail; a fault before it is damage. Compacted segments are read from their summaries.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from notebookflow.archive.storage import commitlog, cursors, effects
from notebookflow.archive.storage.commitlog import FIRST_HEAD, Entry, Record, damaged
from notebookflow.archive.storage.journal import Block, Journal, Part, checksum
from notebookflow.archive.storage.layout import ADMISSIONS, COMMITS, EFFECTS, LANES, journal_file, log_file, read_bytes
from notebookflow.archive.storage.manifest import Manifest, input_edges, read_manifest
from notebookflow.archive.storage.packs import Pack, Summary, natural, packs_of, parsing, repacked, unpacked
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
    def __init__(
        self, folder: Path, manifest: Manifest, synced_only: bool = False, only: tuple[str, int] | None = None
    ) -> None:
        """With `only`, a lane and a segment, nothing is read but that lane up to the end of that segment."""
        self.folder = folder
        self._synced_only = synced_only  # For a follower: a power cut must not take back what it has read.
        self._only = only
        self._reset(manifest)
        while newer := self._read_on(self.manifest):
            self._reset(newer)

    def _reset(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.tips = {lane: Tip() for lane in LANES}
        self.journals: dict[str, Journal] = {}
        self.counts: Counter[str] = Counter()
        self.origins = 0
        self.consumed: Counter[str] = Counter()
        self.admitted: Counter[str] = Counter()
        self.ended: set[str] = set()
        self.delivered: dict[str, int] = {}
        self._log_lengths: dict[str, int] = {}
        self._summaries: dict[str, list[Summary]] = {}
        # Since the last summary. What came before is joined on when it is first asked for.
        self._new_spans: list[Span] = []
        self._new_arrivals: list[tuple[str, int]] = []
        self._new_positions: list[tuple[str, Position]] = []
        self.last_positions: dict[str, Position] = {}
        self._spans: list[Span] | None = None
        self._positions: dict[str, list[Position]] | None = None

    @cached_property
    def input_edges(self) -> dict[str, list[dict[str, Any]]]:
        return input_edges(self.manifest)

    @cached_property
    def stage_places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.manifest["stages"])}

    @property
    def spans(self) -> list[Span]:
        if self._spans is None:
            self._spans = self._spans_from(self._summaries.get(COMMITS, []))
        return self._spans

    def spans_reaching(self, origin: int) -> list[Span]:
        """The spans from this origin on, and perhaps some earlier ones, without reading the summaries before it."""
        return self._spans_from([each for each in self._summaries[COMMITS] if each.record["origins"] > origin])

    def _spans_from(self, summaries: list[Summary]) -> list[Span]:
        spans: list[Span] = []
        for span in (*(span for each in summaries for span in each.section("spans", _span)), *self._new_spans):
            _extend(spans, span)
        return spans

    @property
    def positions(self) -> dict[str, list[Position]]:
        if self._positions is None:
            positions: dict[str, list[Position]] = {}
            for source, position in self._positions_from(each for lane in self._summaries.values() for each in lane):
                positions.setdefault(source, []).append(position)
            self._positions = positions
        return self._positions

    def _positions_from(self, summaries: Iterable[Summary]) -> list[tuple[str, Position]]:
        return [*(row for each in summaries for row in each.section("positions", _position)), *self._new_positions]

    def _arrivals_back(self, summaries: list[Summary]) -> Iterator[tuple[str, int]]:
        yield from reversed(self._new_arrivals)
        for summary in reversed(summaries):
            yield from reversed(summary.section("arrivals", lambda source, count: (str(source), natural(count))))

    def journal(self, name: str) -> Journal:
        """A journal that nothing was written to is empty, and has no file."""
        return self.journals.get(name) or Journal(self.folder, name)

    def refresh(self, manifest: Manifest) -> None:
        newer = manifest if manifest.get("packs") != self.manifest.get("packs") else self._read_on(manifest)
        if newer:
            self._reopen(newer)

    def _reopen(self, manifest: Manifest) -> None:
        """Start again from other files, keeping the journals that readers hold."""
        fresh = History(self.folder, manifest, self._synced_only)
        for name in self.journals.keys() & fresh.journals.keys():
            self.journals[name].adopt(fresh.journals[name])
            fresh.journals[name] = self.journals[name]
        vars(self).update(vars(fresh))

    def _read_on(self, manifest: Manifest) -> Manifest | None:
        """Take in new commits. If files were swapped meanwhile, that is void, and the manifest to use is returned."""
        if self._only:
            self._read_lane(*self._only)
            return None
        try:
            self._read_lanes(manifest)
        except (ArchiveError, FileNotFoundError):
            if newer := repacked(self.folder, manifest):
                return newer
            raise
        return repacked(self.folder, manifest)

    def _read_lanes(self, manifest: Manifest) -> None:
        self.manifest = manifest
        marks = cursors.read(self.folder, manifest)
        for lane in LANES:
            if lane == EFFECTS:  # It has a record for each call, so the manifest's word is taken for it.
                self.tips[lane] = Tip(**manifest["sealed"].get(lane, {}))
                self._log_lengths |= effects.sealed_files(self.folder, manifest)
            else:
                self._read_lane(lane)
        for sink, mark in [*manifest.get("delivered", {}).items(), *marks.items()]:
            self.delivered[sink] = max(self.delivered.get(sink, 0), min(mark, self.journal(sink).rows))
        if "ended" in manifest:  # A destination may have turned out to hold less than was once recorded.
            for sink in manifest.get("destinations", {}).keys() & manifest.get("delivered", {}).keys():
                self.delivered[sink] = min(self.delivered[sink], manifest["delivered"][sink])

    def check_effects(self) -> None:
        """Read the effects lane through, so that `tips` and `files` cover the records that no manifest has sealed."""
        for line in effects.lines(self.folder, self.manifest):
            if line.log.is_packed:
                self.tips[EFFECTS] = Tip(line.log.segment, line.log.length, line.head)
            else:
                self.tips[EFFECTS] = Tip(line.log.segment, line.end, line.head)
            self._log_lengths[line.log.name] = line.end

    def _read_lane(self, lane: str, last: int | None = None) -> None:
        packs, tip = packs_of(self.folder, self.manifest, lane), self.tips[lane]
        sealed = Tip(**self.manifest["sealed"].get(lane, {}))
        if lane not in self._summaries:
            self._summaries[lane] = [self._unpack(lane, pack, pack is packs[-1]) for pack in packs]
            if packs and sealed.length and tip.segment == sealed.segment and tip != sealed:
                raise damaged(self.folder / packs[-1].file(lane), 0, "it is not the log that was sealed")
        segment = max(tip.segment, unpacked(packs))
        while self._follow(lane, segment, sealed, is_closed=last is not None) and segment != last:
            segment += 1

    def _unpack(self, lane: str, pack: Pack, is_last: bool) -> Summary:
        summary = Summary(self.folder / pack.file(lane), pack)
        self._log_lengths[pack.file(lane)] = pack.size
        with parsing(summary.path):
            record = summary.record
            origins = natural(record["origins"])
            for number, (name, *numbers) in enumerate(record["files"]):
                journal, (segment, serial, rows, length) = self._written(name), map(natural, numbers)
                part = Part(journal_file(name, segment, serial), segment, serial, journal.rows)
                part.rows, part.length = rows, length
                part.load = partial(_blocks, summary, str(number), part.file, part.first, rows, length)
                journal.parts.append(part)
                journal.rows += rows
            if is_last:  # The totals run from the start of the lane.
                tip = self.tips[lane]
                tip.segment, tip.length, tip.head = pack.last, pack.length, str(record["head"])
                self.origins += origins
                self.last_positions.update(_position(*each) for each in record["last_positions"].items())
                self.ended.update(record["ended"])
                self.consumed.update({source: natural(count) for source, count in record["consumed"].items()})
                self.admitted.update({source: natural(count) for source, count in record["admitted"].items()})
                self._count(record)
        return summary

    def summarised(self, lane: str, kept: int) -> tuple[Record, dict[str, list[Any]]]:
        """Of a history of `only` this lane: its totals, and the sections for all after its first `kept` packs."""
        summaries, arrivals = self._summaries[lane][kept:], list[tuple[str, int]]()
        for source, count in reversed(list(self._arrivals_back(summaries))):
            joined = arrivals.pop()[1] if arrivals and arrivals[-1][0] == source else 0
            arrivals.append((source, joined + count))
        record = {"head": self.tips[lane].head, "origins": self.origins, "ended": sorted(self.ended)}
        record |= {
            name: getattr(self, name) for name in ("consumed", "admitted", "counts", "delivered", "last_positions")
        }
        spans, positions = self._spans_from(summaries), self._positions_from(summaries)
        return record, {"spans": spans, "arrivals": arrivals, "positions": positions}

    def _follow(self, lane: str, segment: int, sealed: Tip, is_closed: bool) -> bool:
        """Take in the rest of a segment, and say whether another follows."""
        tip, path = self.tips[lane], self.folder / log_file(lane, segment)
        # Asked first: a segment that has a successor is whole, and one that is still growing must not seem so.
        has_next = is_closed or (self.folder / log_file(lane, segment + 1)).exists()
        is_sealed = (tip.segment, tip.length) < (sealed.segment, sealed.length)
        length = tip.length if tip.segment == segment else 0
        data = read_bytes(path, length) if has_next or is_sealed or path.exists() else b""
        size = self.manifest["files"][path.name] if is_closed else length + len(data)
        entries = list(commitlog.entries(path, data, length, tip.head))
        try:
            synced = [entry.record["synced"] for entry in entries if "synced" in entry.record]
            vouched = size if has_next else max([sealed.length if segment == sealed.segment else 0, *synced])
            for entry in entries:
                if entry.end > vouched and (self._synced_only or not self._is_whole(segment, entry.record)):
                    break
                if (segment, entry.end) == (sealed.segment, sealed.length) and entry.head != sealed.head:
                    raise damaged(path, length, "it is not the log that was sealed")
                self._accept(lane, segment, entry)
                length = entry.end
        except (TypeError, ValueError, KeyError, AttributeError, IndexError) as error:
            raise damaged(path, length, f"a record is malformed ({error})") from None
        self._log_lengths[path.name] = length
        if length < size if has_next else (tip.segment, tip.length) < (sealed.segment, sealed.length):
            raise damaged(path, length, "the log is cut short, or a record fails its checksum")
        return has_next

    def _is_whole(self, segment: int, record: Record) -> bool:
        offsets: dict[str, int] = {}
        for name, _, length, expected in record.get("blocks", ()):
            journal = self.journal(name)
            offset = offsets.get(name, journal.length(segment))
            path = journal.path(segment)
            if not path.exists() or checksum(read_bytes(path, offset, length)) != expected:
                return False
            offsets[name] = offset + length
        if "calls" not in record:
            return True
        *place, head = record["calls"]
        calls_segment, start, end = map(natural, place)
        return effects.is_intact(self.folder, self.manifest, calls_segment, start, end, head)

    def _written(self, name: str) -> Journal:
        if name not in self.journals:
            stages = self.manifest["stages"]
            if not (name in stages or name.rpartition("/")[0] in stages) or not name.isprintable() or len(name) > 255:
                raise ValueError(f"{name!r:.100} is no journal of this run")
            self.journals[name] = Journal(self.folder, name, partial(_reopened, self.folder, name))
        return self.journals[name]

    def _accept(self, lane: str, segment: int, entry: Entry) -> None:
        record, tip = entry.record, self.tips[lane]
        for kind, stage, count in record.get("inputs", ()):
            if lane == ADMISSIONS:
                self._new_arrivals.append((stage, natural(count)))
                self.admitted[stage] += count
            else:
                self._take(kind, stage, natural(count), natural(record["time"]))
        for name, rows, length, expected in record.get("blocks", ()):
            self._written(name).add(segment, natural(rows), natural(length), expected, self.origins)
        for source, position in record.get("positions", {}).items():
            self._new_positions.append(_position(source, position))
            self.last_positions[source] = Position(*position)
            if self._positions is not None:
                self._positions.setdefault(source, []).append(Position(*position))
        self._count(record)
        tip.segment, tip.length, tip.head = segment, entry.end, entry.head

    def _count(self, record: Record) -> None:
        for key, change in record.get("counts", {}).items():
            self.counts[key] += change if type(change) is int and abs(change) < 2**62 else natural(change)
        for sink, count in record.get("delivered", {}).items():
            self.delivered[sink] = max(self.delivered.get(sink, 0), natural(count))

    def _take(self, kind: str, stage: str, count: int, time_us: int) -> None:
        span = Span(kind, stage, self.origins, count, self.consumed[stage], time_us)
        _extend(self._new_spans, span)
        if self._spans is not None:
            _extend(self._spans, span)
        self.origins += count
        if kind == EVENTS:
            self.consumed[stage] += count
        elif kind == END:
            self.ended.add(stage)

    def waiting(self, consumed: Counter[str]) -> list[tuple[str, int]]:
        """In order of arrival, each source and how many of its admitted events come after the `consumed` ones."""
        left, waiting = self.admitted - consumed, []
        arrivals = self._arrivals_back(self._summaries.get(ADMISSIONS, []))
        while left.total() and (arrival := next(arrivals, None)):
            if count := min(arrival[1], left[source := arrival[0]]):
                waiting.append((source, count))
                left[source] -= count
        return waiting[::-1]

    def files(self) -> dict[str, int]:
        """The committed length of every log and journal file."""
        lengths = {name: length for name, length in self._log_lengths.items() if length}
        for journal in self.journals.values():
            lengths.update({part.file: part.length for part in journal.parts})
        return lengths

    def check_lengths(self, exact: bool) -> None:
        """Refuse a file that is shorter than its commits or, with `exact`, longer."""
        while True:
            try:
                return self._check_lengths(exact)
            except (ArchiveError, FileNotFoundError):
                if not (newer := repacked(self.folder, self.manifest)):
                    raise
                self._reopen(newer)

    def _check_lengths(self, exact: bool) -> None:
        for stage, count in [*self.consumed.items(), *self.delivered.items()]:
            if count > (rows := self.journal(stage).rows):
                lane = ADMISSIONS if self.manifest["stages"].get(stage, {}).get("live") else COMMITS
                path = self.folder / log_file(lane, self.tips[lane].segment)
                raise damaged(
                    path, self.tips[lane].length, f"it ends at {rows} rows of {stage!r}, and {count} were taken"
                )
        for name, length in self.files().items():
            path = self.folder / name
            if not path.exists():
                raise ArchiveError(f"{path} is missing, from offset 0. Restore it from a copy.")
            if (size := path.stat().st_size) < length:
                raise damaged(path, size, f"it is cut short of its {length} committed bytes")
            if exact and size > length:
                raise damaged(path, length, "bytes follow the last commit")


def _reopened(folder: Path, name: str) -> Journal:
    return History(folder, read_manifest(folder)).journal(name)


def _extend(spans: list[Span], span: Span) -> None:
    last = spans[-1] if spans else None
    if last and span.kind == EVENTS and (last.kind, last.stage) == (span.kind, span.stage):
        spans[-1] = Span(last.kind, last.stage, last.origin, last.count + span.count, last.first, last.time_us)
    else:
        spans.append(span)


def _span(kind: str, stage: str, *numbers: int) -> Span:
    return Span(str(kind), str(stage), *map(natural, numbers))


def _position(source: str, position: list[Any]) -> tuple[str, Position]:
    return str(source), Position(*position)


def _blocks(summary: Summary, section: str, file: str, first: int, rows: int, length: int) -> list[Block]:
    part = Part(file, 0, 0, first)
    blocks = summary.section(section, lambda n, size, sha, at: part.add(natural(n), natural(size), sha, natural(at)))
    if not blocks or blocks[0].rows or (part.rows, part.length) != (rows, length):
        raise damaged(summary.path, 0, f"its index of {file} does not add up")
    return blocks
