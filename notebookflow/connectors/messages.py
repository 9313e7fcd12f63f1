"""Events as JSON messages. A live feed may not give the same rows twice, so each run of them has a position."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

from notebookflow.archive.exports import writers
from notebookflow.archive.reading.fields import fields_of
from notebookflow.events.codec import Events
from notebookflow.events.columnar import row_runs
from notebookflow.events.validation import Validator
from notebookflow.graph.feeds import Chunk, Rejected


def json_messages(events: Events) -> list[bytes]:
    """Each event as `to_jsonl` would write it."""
    file = io.BytesIO()
    writers.write_jsonl(file, fields_of(events))
    return file.getvalue().splitlines() or [b"{}"] * len(events)


def whole_chunks(
    validator: Validator, items: Sequence[Any], limit: int, place: Callable[[int], str], position: Callable[[int], Any]
) -> Iterator[Chunk]:
    """Chunks that are admitted all or none: valid events, or one invalid row. `position` takes a count of items."""
    done = 0
    for is_rejected, group in groupby(items, lambda item: isinstance(item, Rejected)):
        if is_rejected:
            for rejected in group:
                done += 1
                yield Chunk([], position(done), rejected=rejected)
            continue
        for events, problems, item in row_runs(validator, list(group), lambda: limit):
            if len(events):
                done += len(events)
                yield Chunk(events, position(done))
            if problems:
                done += 1
                yield Chunk([], position(done), rejected=Rejected(place(done - 1), problems, item))
