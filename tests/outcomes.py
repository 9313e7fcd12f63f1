"""Everything that a run of a plan leaves behind, in a form that compares with `==`."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import notebookflow as nf
from notebookflow.archive.storage import journal, layout
from notebookflow.events.codec import Codec


class Row(NamedTuple):
    event: tuple
    origin: int
    edge: int = 0
    parent: int = -1
    catalog: int = -1


def _table():
    return defaultdict(list)


@dataclass
class Outcome:
    rows: dict = field(default_factory=_table)  # By stage: its Rows. A sink's are its deliveries.
    drops: dict = field(default_factory=_table)  # By stage: (origin, edge, parent, reason).
    errors: dict = field(default_factory=_table)  # By stage: (origin, edge, parent).
    failure: tuple | None = None  # The stage and origin that stopped the run.

    def tables(self):
        """Drops and errors are sorted: their order within one origin has no meaning."""
        tables = {f"rows of {name}": rows for name, rows in self.rows.items() if rows}
        tables |= {f"drops of {name}": sorted(rows) for name, rows in self.drops.items() if rows}
        return tables | {f"errors of {name}": sorted(rows) for name, rows in self.errors.items() if rows}


def assert_same(found, expected):
    found_tables, expected_tables = found.tables(), expected.tables()
    for name in expected_tables | found_tables:
        assert found_tables.get(name) == expected_tables.get(name), (
            f"{name}:\n   found {found_tables.get(name)}\nexpected {expected_tables.get(name)}"
        )
    assert found.failure == expected.failure, f"failed at {found.failure}, expected {expected.failure}"


def read_outcome(path):
    """What is on disk, read with none of the plan's classes."""
    archive = nf.Archive(path)
    history, manifest, outcome = archive.history(), archive.manifest, Outcome()
    for name, stage in manifest["stages"].items():
        outcome.rows[name] = _rows(history, name, stage)
        for row in _side(history, name, layout.DROPPED):
            outcome.drops[name].append((row["_origin"], row["_edge"], row["_parent"], layout.REASONS[row["_reason"]]))
        for row in _side(history, name, layout.ERRORS):
            outcome.errors[name].append((row["_origin"], row["_edge"], row["_parent"]))
    if failure := manifest.get("failure"):
        outcome.failure = failure["stage"], failure["origin"]
    return outcome


def _side(history, name, table):
    return [row for batch in history.journal(layout.side(name, table)).batches() for row in batch.to_pylist()]


def _rows(history, name, stage):
    codec, events, envelopes = Codec(stage["schemas"]), [], []
    for batch in history.journal(name).batches():
        for fields in journal.payload(codec, [batch]).array.to_pylist():
            kind = fields.get("_type") or stage["schemas"][0]["event_type"]
            fields = fields.get(kind, fields)
            events.append((kind, fields["key"], fields["value"], fields["hops"], tuple(fields.get("trail", ()))))
        envelopes += batch.to_pylist()
    if stage["kind"] == "source":  # Admitted events that no tick has taken yet have no origin, and are left out.
        spans = [span for span in history.spans if (span.kind, span.stage) == ("events", name)]
        origins = [origin for span in spans for origin in range(span.origin, span.origin + span.count)]
        return [Row(events[seq], origin) for seq, origin in enumerate(origins)]
    return [
        Row(event, row["_origin"], row.get("_edge", 0), row["_parent"], row.get("_catalog", -1))
        for event, row in zip(events, envelopes, strict=True)
    ]
