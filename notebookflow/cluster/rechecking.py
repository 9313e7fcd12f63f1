"""Whether a shard can be resumed: today's input and code must give what it has recorded. Nothing is changed."""

from __future__ import annotations

from contextlib import closing

import numpy as np

from notebookflow.archive.archive import Archive
from notebookflow.archive.merging import ROW
from notebookflow.archive.storage import layout
from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.journal import Cursor
from notebookflow.cluster.shard_feed import ShardFeed
from notebookflow.engine.batches import OWN
from notebookflow.engine.flow import Flow
from notebookflow.engine.inputs.feeding import End, Fault, Feeder
from notebookflow.engine.recovery import comparing, continuing
from notebookflow.engine.recovery.refolding import refold
from notebookflow.engine.recovery.upgrading import as_today
from notebookflow.events.validation import Validator, validator_for


def recheck(flow: Flow, earlier: Archive) -> None:
    topology, recorded = flow.topology, earlier.history()
    continuing.check_same_shape(topology, recorded, flow.describe())
    history, is_done = as_today(topology, recorded), earlier.status == "completed"
    if is_done and history is not recorded:
        raise comparing.refusal("a model has changed, and a shard completed with the earlier one")
    for name, source in topology.sources.items():
        if isinstance(source.feed, ShardFeed):
            validator = validator_for(topology.classes[name][0])
            _check_events(name, source.feed, validator, history)
            _check_places(name, source.feed, validator, history)
    if is_done:  # It will not refold as the others do, so its totals could be of earlier code than theirs.
        refold(topology, history, flow.max_rounds, history.origins)


def _check_events(name: str, feed: ShardFeed, validator: Validator, history: History) -> None:
    journal, rejected = history.journal(name), history.counts[layout.count_key(name, OWN, "failed")]
    with closing(Feeder(name, feed, validator, history.manifest["identity"])) as feeder:
        feeder.reposition(journal, journal.rows, history, rejected, 0)
        while name in history.ended and not isinstance(item := feeder.take(1), End):
            if isinstance(item, Fault):
                raise comparing.refusal(f"{name!r} cannot be read again: {item.failure.error}")
            if len(item.events):
                raise comparing.refusal(f"{name!r} has gained rows since shard {feed.shard} read it to its end")


def _check_places(name: str, feed: ShardFeed, validator: Validator, history: History) -> None:
    """A shard's own rows may be the same though another's have come or gone between them."""
    recorded = Cursor(history.journal(name))
    for chunk in feed.chunks(validator.codec):
        if batches := recorded.read(len(chunk.envelope.get(ROW, ()))):
            before = np.concatenate([batch[ROW].to_numpy() for batch in batches])
            now = chunk.envelope[ROW].to_numpy()[: len(before)]
            if (moved := before != now).any():
                where = f"seq {before[moved][0]} is now seq {now[moved][0]}"
                raise comparing.refusal(f"the input of {name!r} has changed: {where}")
        if recorded.peek() is None:
            return
