"""A journal whose rows were written under several schemas, read as if under one. Nothing on disk changes.

The manifest's `earlier_schemas` lists, for each stage whose model changed at a resume, the versions before the
present one. A journal that has only ever had one is read directly.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.journal import Block, Journal, envelope, payload, to_batch
from notebookflow.archive.storage.manifest import Manifest
from notebookflow.errors import ArchiveError
from notebookflow.events.codec import Codec, Events
from notebookflow.events.defaults import Incompatible
from notebookflow.events.evolution import Added, Convert, Evolution, merged, variant
from notebookflow.events.schema import Schema

EARLIER = "earlier_schemas"
_ENDLESS = 2**63


class Version(NamedTuple):
    """The schemas of a stage's rows from where the version before it stops, up to the seq `stop`."""

    stop: int
    schemas: list[Schema]
    added: dict[str, Added]  # By event type.


class Reading(NamedTuple):
    """How the rows of one version are read."""

    stop: int
    stored: Codec
    convert: Convert
    lacking: frozenset[tuple[str, str]] = frozenset()  # The class and name of each field that they never had.


def versions(manifest: Manifest, stage: str, rows: int = _ENDLESS) -> list[Version]:
    """Oldest first. The last is the present one, and stops at `rows`."""
    earlier = [Version(**each) for each in manifest.get(EARLIER, {}).get(stage, ())]
    return [*earlier, Version(rows, manifest["stages"][stage]["schemas"], {})]


def by_type(converts: Mapping[str, Convert]) -> Convert:
    """The conversion of a stage's payloads, given that of each of its event types."""
    return next(iter(converts.values())) if len(converts) == 1 else partial(variant, converts)


class Converted(Journal):
    """A view of a journal, whose blocks come with the payload columns of `codec`."""

    __slots__ = ("_codec", "readings")

    def __init__(self, journal: Journal, codec: Codec, readings: Sequence[Reading]) -> None:
        self.__dict__ = journal.__dict__  # Shared, so that the view follows a journal that grows.
        self._codec = codec
        self.readings = readings

    def read(self, block: Block, *more: Any, **options: Any) -> pa.RecordBatch:
        batch, start, parts = super().read(block, *more, **options), block.first, []
        for reading in self.readings:
            if reading.stop > start and len(rows := batch[: reading.stop - start]):
                events = Events(self._codec, reading.convert(payload(reading.stored, [rows]).array))
                parts.append(to_batch(events, envelope(reading.stored, rows)))
                batch, start = batch[len(rows) :], start + len(rows)
        if len(batch):  # Written since the last of them, by the codec itself.
            parts.append(batch)
        return parts[0] if len(parts) == 1 else pa.concat_batches(parts or [batch])


def lacking(journal: Journal) -> Callable[[int], frozenset[tuple[str, str]]]:
    """For a seq, the class and name of each field that was added after that row was written."""
    readings = journal.readings if isinstance(journal, Converted) else ()
    return lambda seq: next((each.lacking for each in readings if seq < each.stop), frozenset())


def present_version(history: History, stage: str) -> Journal:
    """A stage's rows under its present schemas, for a reader that lacks its code. Rows that need that are refused."""
    *earlier, present = versions(history.manifest, stage)
    if not earlier:
        return history.journal(stage)

    def convert(version: Version, old: Schema, new: Schema, array: pa.Array) -> pa.Array:
        try:
            return Evolution(dict(version.added.get(new["event_type"], {})), {}).event(old, new)(array)
        except Incompatible as error:
            raise ArchiveError(
                f"The rows of {stage!r} before seq {version.stop} need their own flow's upgrade function: {error}. "
                "Fork that flow, and read the fork."
            ) from None

    readings = []
    for version in earlier:
        stored, news = Codec(version.schemas), {schema["event_type"]: schema for schema in present.schemas}
        converts = {name: partial(convert, version, stored.events[name].schema, new) for name, new in news.items()}
        readings.append(Reading(version.stop, stored, by_type(converts)))
    return Converted(history.journal(stage), Codec(present.schemas), readings)


def every_version(history: History, stage: str) -> tuple[Codec, Journal]:
    """A stage with the fields of all its versions. This runs none of the user's code."""
    if stage not in history.manifest.get(EARLIER, ()):
        return Codec(history.manifest["stages"][stage]["schemas"]), history.journal(stage)
    try:
        found = versions(history.manifest, stage)
        whole = {schema["event_type"]: schema for schema in found[-1].schemas}
        for version in reversed(found[:-1]):
            for schema in version.schemas:
                name = schema["event_type"]
                whole[name] = merged(schema, whole[name], version.added.get(name, {}))
        readings = []
        for version in found:
            stored = Codec(version.schemas)
            converts = {
                name: Evolution(dict(version.added.get(name, {}))).event(stored.events[name].schema, schema)
                for name, schema in whole.items()
            }
            readings.append(Reading(int(version.stop), stored, by_type(converts)))
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise ArchiveError(f"{history.folder} is damaged: the earlier schemas of {stage!r} ({error!r}).") from None
    codec = Codec(list(whole.values()))
    return codec, Converted(history.journal(stage), codec, readings)
