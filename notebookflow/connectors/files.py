"""What every file feed shares: finding the files, each row's file and line, and going on from where a run stopped.

A subclass only turns one open file into rows. A position is a file, a line, a digest of that file up to the line, and
a digest of all the files before it. So whatever lies past a position may be mended or added to before a resume.
"""

from __future__ import annotations

import codecs
import glob
import hashlib
import io
import lzma
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from notebookflow.archive.storage.filenames import LINE, STORED
from notebookflow.connectors.spans import WHOLE, Cut, Span
from notebookflow.engine.recovery.comparing import refusal
from notebookflow.errors import InvalidInput, Problem, WiringError
from notebookflow.events.codec import Indices
from notebookflow.graph.feeds import Chunk, Feed, FeedContext, Reader, Rejected
from notebookflow.graph.iterables import Chunks

BLOCK_BYTES = 1 << 18
SUSPECTS_SHOWN_MAX = 3
READ_ERRORS = (OSError, EOFError, UnicodeError, lzma.LZMAError, pa.ArrowException)


class Malformed(NamedTuple):
    """A row that could not be made into an item. `message` gives the cause and the offending value."""

    line: int
    column: str  # Empty if the fault is the whole row's.
    message: str
    row: Any = None  # What `errors()` shows as the event.
    last_line: int = 0  # Where the row ends, if it spans lines.


class Parsed(NamedTuple):
    """Consecutive rows of one file."""

    items: Any  # A list of dicts, or a pyarrow Table.
    lines: Indices  # The line that each item starts on, from 1, ascending.
    faults: Sequence[Malformed] = ()  # In line order. They are not among the items.
    last_line: int = 0  # Where the last item ends, if it may span lines.
    null_is_unset: Sequence[str] = ()  # As in a `Chunk`.


class Fingerprint(ABC):
    """A running digest of the start of one file. It does not depend on how the rows were cut into chunks."""

    @abstractmethod
    def upto(self, line: int, items: Any = None) -> str:
        """The digest up to the end of `line`. `items`, if given, are the rows since the last call."""

    def close(self) -> None:  # noqa: B027
        """Release the file."""


class FileFeed(Feed):
    columns = STORED
    unit = "line"  # What an error calls a row's place.

    def __init__(self, path: str | os.PathLike[str], encoding: str = "utf-8") -> None:
        if not isinstance(path, str | os.PathLike):
            raise WiringError(f"A file feed takes a path or a glob, such as 'data/*.csv', not a {type(path).__name__}.")
        try:
            name = codecs.lookup(encoding).name
        except LookupError:
            raise WiringError(f"encoding={encoding!r} is not an encoding. Try 'cp1252' or 'utf-16'.") from None
        self.path = self.label = os.path.expanduser(path)
        self.encoding = "utf-8-sig" if name == "utf-8" else name

    @abstractmethod
    def parse(self, path: Path, stream: IO[bytes], context: FeedContext, span: Span = WHOLE) -> Iterator[Parsed]:
        """The rows of a span of one file, a bounded number at a time. `stream` is decompressed already.

        `context.position` is the last line that has been read, or 0. Rows up to there may be given or left out.
        """

    @abstractmethod
    def cuts(self, path: Path, stream: IO[bytes], cls: type, size: int) -> Iterator[Cut]:
        """Where a file can be cut into spans of about `size` bytes which, read apart, give exactly its rows."""

    def span_chunks(self, path: Path, span: Span, context: FeedContext) -> Iterator[Chunk]:
        """The rows of a span, without positions."""
        try:
            with open_bytes(span.base / path) as stream:
                for parsed in self.parse(path, stream, replace(context, position=span.start.line), span):
                    yield from (chunk for chunk, _ in self._split(path, parsed, span.start.line))
        except READ_ERRORS as error:
            raise _unreadable(context.source, path, error) from error

    def fingerprint(self, path: Path, context: FeedContext) -> Fingerprint:
        return _TextFingerprint(path, self.encoding)

    def undecodable(self, place: str, byte: int) -> InvalidInput:
        """The error for a file that is in another encoding."""
        return InvalidInput(
            f"{place}: the byte 0x{byte:02x} is not {self.encoding.removesuffix('-sig')} text. "
            "Give the file's encoding, such as encoding='cp1252' or encoding='utf-16'."
        )

    def files(self) -> dict[str, Path]:
        """In reading order, each by a name that stays the same when the folder is moved."""
        if os.path.isfile(self.path):
            return {"": Path(self.path)}
        root = Path(*takewhile(lambda part: not glob.has_magic(part), Path(self.path).parts))
        found = sorted(Path(each) for each in glob.iglob(self.path, recursive=True) if os.path.isfile(each))
        return {path.relative_to(root).as_posix(): path for path in found}

    def unavailable(self) -> str | None:
        if self.files():
            return None
        if os.path.isdir(self.path):
            return f"{self.path} is a folder. Give a file, or a glob such as {os.path.join(self.path, '*')!r}"
        where = "" if os.path.isabs(self.path) else f" in {os.getcwd()}"
        return f"{'no file matches' if glob.has_magic(self.path) else 'there is no file'} {self.path}{where}"

    def open(self, context: FeedContext) -> Reader:
        if cause := self.unavailable():
            raise InvalidInput(f"{context.source!r} cannot be read: {cause}.")
        chunks = self._chunks(self.files(), context)
        next(chunks)  # Any refusal comes now.
        return Chunks(chunks)

    def _chunks(self, files: dict[str, Path], context: FeedContext) -> Generator[Chunk, None, None]:
        start = context.position
        names, before = _files_left(files, context) if start else (list(files), "")
        for name in names:
            path, line = files[name], start["line"] if start and name == names[0] else 0
            try:
                with closing(self.fingerprint(path, context)) as fingerprint, open_bytes(path) as stream:
                    if line and fingerprint.upto(line) != start["digest"]:
                        raise refusal(f"{path} has changed in the part that was read, up to {self.unit} {line}")
                    if name == names[0]:
                        yield Chunk([])
                    for parsed in self.parse(path, stream, replace(context, position=line)):
                        for chunk, end in self._split(path, parsed, line):
                            digest = fingerprint.upto(end, chunk.items)
                            yield replace(
                                chunk, position={"file": name, "line": end, "digest": digest, "before": before}
                            )
                if name != names[-1]:
                    before = _chained(before, name, path)
            except READ_ERRORS as error:
                raise _unreadable(context.source, path, error) from error

    def _split(self, path: Path, parsed: Parsed, done: int) -> Iterator[tuple[Chunk, int]]:
        """The rows after line `done`, each malformed one as a chunk of its own, with the line that each ends on."""
        lines = np.asarray(parsed.lines, np.int64)
        start = int(np.searchsorted(lines, done, side="right"))
        for fault in (*(each for each in parsed.faults if each.line > done), None):
            stop = int(np.searchsorted(lines, fault.line)) if fault else len(lines)
            if stop > start:
                part = lines[start:stop]
                chunk = Chunk(parsed.items[start:stop], None, {LINE: pa.array(part)}, self._places(path, part))
                end = fault.line - 1 if fault else max(int(part[-1]), parsed.last_line)
                yield replace(chunk, file=_printable(path), null_is_unset=parsed.null_is_unset), end
            if fault:
                problem = Problem(0, fault.column, fault.message)
                rejected = Rejected(f"{path}, {self.unit} {fault.line}", [problem], fault.row)
                yield Chunk([], rejected=rejected), max(fault.line, fault.last_line)
            start = stop

    def _places(self, path: Path, lines: Indices) -> Callable[[int], str]:
        return lambda row: f"{path}, {self.unit} {lines[row]}"


def _unreadable(source: str, path: Path, error: Exception) -> InvalidInput:
    advice = " Give the file's encoding= option." if isinstance(error, UnicodeError) else ""
    return InvalidInput(f"{source!r}, {path}: it cannot be read: {str(error).rstrip('.')}.{advice}")


def open_bytes(path: Path) -> IO[bytes]:
    """A file's contents, decompressed if its name ends in .gz, .bz2, .xz, .zst or .lz4."""
    suffix = path.suffix.lower()
    if suffix == ".xz":
        return lzma.open(path)
    if codec := {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}.get(suffix):
        return io.BufferedReader(pa.CompressedInputStream(path.open("rb"), codec), BLOCK_BYTES)
    return path.open("rb")


def _printable(path: Path) -> str:
    return str(path).encode(errors="backslashreplace").decode()


def _chained(before: str, name: str, path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.sha256(f"{before}{name!a}".encode() + hashlib.file_digest(file, "sha256").digest()).hexdigest()


def _files_left(files: dict[str, Path], context: FeedContext) -> tuple[list[str], str]:
    """The files from the position's on, and the digest of those before it, which must be as they were."""
    if not isinstance(context.position, dict) or "before" not in context.position:
        raise refusal(f"{context.source!r} was not fed by files")
    recorded = {each["file"]: each["before"] for each in (*context.earlier(), context.position)}
    if gone := [name for name in recorded if name not in files]:
        raise refusal(f"{context.source!r} had read {gone[0] or 'a single file'}, which is not among its files now")
    names, before, suspects = list(files), "", list[str]()
    current = names.index(context.position["file"])
    for name in names[: current + 1]:
        if recorded.get(name, before) != before:
            which = " or ".join(suspects[-SUSPECTS_SHOWN_MAX:]) or f"a file before {files[name]}"
            raise refusal(f"{which} has changed, or is new, among the files that {context.source!r} had finished")
        if name != names[current]:
            suspects = [*([] if name in recorded else suspects), str(files[name])]
            before = _chained(before, name, files[name])
    return names[current:], before


class _TextFingerprint(Fingerprint):
    """It reads the file a second time, so a parser may read as far ahead as it likes. Line endings do not count."""

    def __init__(self, path: Path, encoding: str) -> None:
        self._text = io.TextIOWrapper(open_bytes(path), encoding, errors="replace")
        self._hash = hashlib.sha256()
        self._line = 0
        self._rest = b""
        self._ends_a_line = True

    def upto(self, line: int, items: Any = None) -> str:
        while self._line < line and (block := self._rest or self._read()):
            ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
            wanted = line - self._line
            cut = int(ends[wanted - 1]) + 1 if wanted <= len(ends) else len(block)
            self._hash.update(block[:cut])
            self._rest, self._line = block[cut:], self._line + min(wanted, len(ends))
        return self._hash.hexdigest()

    def _read(self) -> bytes:
        block = self._text.read(BLOCK_BYTES).encode() or (b"" if self._ends_a_line else b"\n")
        self._ends_a_line = not block or block.endswith(b"\n")
        return block

    def close(self) -> None:
        self._text.close()
