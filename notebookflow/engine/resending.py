"""Sending failed inputs again. History stays as it is: each is a new event, with a note of the one that it repeats."""

from __future__ import annotations

from bisect import bisect_right
from typing import TYPE_CHECKING

from notebookflow.archive.storage.history import EVENTS
from notebookflow.archive.storage.journal import payload
from notebookflow.engine.recovery.upgrading import as_today
from notebookflow.errors import InvalidInput
from notebookflow.graph.feeds import Inbox

if TYPE_CHECKING:
    import pandas as pd

    from notebookflow.engine.run import Run

INTENT = "resend"


def resend(run: Run, errors: pd.DataFrame | None) -> int:
    import pandas as pd

    with run.runner.turn():
        run.runner.prepare()
    errors = run.archive.errors() if errors is None else errors
    history, topology = as_today(run.runner.topology, run.archive.history()), run.runner.topology
    starts = [span.origin for span in history.spans]
    due: dict[int, tuple[str, int, str]] = {}
    for stage, origin in errors.loc[~errors["fatal"].astype(bool), ["stage", "origin"]].itertuples(index=False):
        span = None if pd.isna(origin) or origin >= history.origins else history.spans[bisect_right(starts, origin) - 1]
        if span is None or span.kind != EVENTS or topology.stages[stage].holds_inputs:
            raise InvalidInput(
                f"Nothing was sent: a failure at {stage!r} does not stem from one source event. "
                "Leave out its row, as in run.resend(errors[errors.stage != ...])."
            )
        feed = topology.sources[run.inbox_named(span.stage)].feed
        if isinstance(feed, Inbox) and feed.unique:
            raise InvalidInput(
                f"Nothing was sent: {span.stage!r} has unique=, and would drop the event as a duplicate. "
                "Use run.send, with a new key."
            )
        due.setdefault(int(origin), (span.stage, span.first + int(origin) - span.origin, stage))
    repeated = set()
    for source in {source for source, _, _ in due.values()}:
        sent = run.archive.frame(source, envelope=True)
        notes = sent.loc[sent["_intent"] == INTENT, "_metadata"]
        repeated |= {(source, note.get("repeats")) for note in notes if isinstance(note, dict)}
    fresh = [each for _, each in sorted(due.items()) if each[:2] not in repeated]
    for source, seq, stage in fresh:
        events = payload(topology.codecs[source], list(history.journal(source).batches(seq, seq + 1))).decode()
        run.send(source, *events, intent=INTENT, metadata={"repeats": seq, "failed_at": stage})
    return len(fresh)
