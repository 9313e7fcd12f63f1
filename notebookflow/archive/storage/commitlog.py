"""The commit log: one line for each record, `<SHA-256> <JSON>`.

Each hash covers the hash before it and its own JSON, so it is the record's checksum and a link of the chain
at once. A `synced` record is written after an fsync returns, and vouches for the log up to the offset it gives.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from notebookflow.errors import ArchiveError

Record = dict[str, Any]

FIRST_HEAD = "0" * 64
_SYNCED = re.compile(rb' \{"synced":(\d{1,18})\}\n')
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Entry(NamedTuple):
    record: Record
    head: str
    end: int


def chain(head: str, body: bytes) -> str:
    return sha256(head.encode() + body).hexdigest()


def line(head: str, record: Record) -> tuple[str, bytes]:
    """The new head, and the bytes that add `record` to a log whose head is `head`."""
    body = _encode(record).encode()
    head = chain(head, body)
    return head, b"%b %b\n" % (head.encode(), body)


def damaged(path: Path, offset: int, cause: str) -> ArchiveError:
    return ArchiveError(f"{path} is damaged at offset {offset}: {cause}. Restore it from a copy.")


def entries(path: Path, data: bytes, offset: int, head: str) -> Iterator[Entry]:
    """The valid records in `data`, which starts at `offset` of the log. A torn tail ends them quietly."""
    start = 0
    while (stop := data.find(b"\n", start)) >= 0:
        body = data[start + 65 : stop]
        head = chain(head, body)
        if data[start : start + 65] != head.encode() + b" ":
            if any(int(synced) > offset + start for synced in _SYNCED.findall(data, stop)):
                raise damaged(path, offset + start, "a record that was synced fails its checksum")
            return
        try:
            record = json.loads(body)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise damaged(path, offset + start, "a record is not a JSON object")
        start = stop + 1
        yield Entry(record, head, offset + start)
