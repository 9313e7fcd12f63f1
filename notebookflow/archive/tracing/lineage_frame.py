"""A trace or a fate as a DataFrame. Like `frames`, this is imported only when one is asked for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from notebookflow.archive.reading.envelope import file_sources, place_fields
from notebookflow.archive.reading.fields import Field
from notebookflow.archive.reading.frames import stage_frame
from notebookflow.archive.reading.tables import stage_fields
from notebookflow.archive.storage.manifest import Manifest
from notebookflow.archive.tracing.endings import OUTCOMES, Ending
from notebookflow.archive.tracing.lineage import Walk
from notebookflow.archive.tracing.links import joined
from notebookflow.events.codec import Indices


class Lineage(pd.DataFrame):
    """Rows of `stage`, `seq` and `event`, and what it takes to draw them. Any frame made from it is a plain one."""

    _metadata = ["start", "is_forward", "is_partial", "manifest", "followed", "endings"]  # noqa: RUF012

    start: tuple[str, int]
    is_forward: bool
    is_partial: bool  # Whether `limit` left out some of a fold's inputs.
    manifest: Manifest
    followed: Sequence[tuple[str, str, str]]
    endings: Sequence[Ending]


def lineage_frame(walk: Walk, to: str | None) -> pd.DataFrame:
    if to is not None:
        found, fields = stage_fields(walk.reader(to), False, None, walk.found[to])
        return stage_frame(found, fields | (_places(walk, to, found) if to in file_sources(walk.history) else {}))
    names, seqs, events = zip(*walk.events(), strict=True)
    stages = pd.Series(names, dtype="str").repeat([len(part) for part in seqs]).reset_index(drop=True)
    objects = np.fromiter((event for part in events for event in part), object)
    columns: dict[str, Any] = {"stage": stages, "seq": joined(list(seqs)), "event": pd.Series(objects, dtype=object)}
    if set(names).intersection(file_sources(walk.history)):
        parts = [stage_frame(found, _places(walk, name, found)) for name, found in zip(names, seqs, strict=True)]
        columns |= dict(pd.concat(parts, ignore_index=True))
    if walk.forward:
        columns |= _outcomes(walk, names)
    frame = Lineage(columns)
    frame.start, frame.is_forward, frame.is_partial = walk.start, walk.forward, walk.is_partial
    frame.manifest = walk.history.manifest
    frame.followed, frame.endings = sorted(walk.followed), walk.endings
    return frame


def _places(walk: Walk, stage: str, seqs: Indices) -> dict[str, Field]:
    reader = walk.reader(stage)
    return place_fields(reader, reader.take(seqs))


def _outcomes(walk: Walk, stages: Sequence[str]) -> dict[str, pd.Series[Any]]:
    """An event that fans out can end in several ways. `outcome` is the gravest, and `reason` gives them all."""
    endings = defaultdict(list)
    for ending in sorted(walk.endings, key=lambda ending: OUTCOMES.index(ending.outcome)):
        endings[ending.stage, ending.seq].append(ending)
    rows = [endings.get((stage, seq)) for stage in stages for seq in walk.found[stage].tolist()]
    reasons = [row and "; ".join(f"{ending.at}: {ending.reason}" for ending in row) for row in rows]
    return {
        "outcome": pd.Series([row and row[0].outcome for row in rows], dtype="str"),
        "reason": pd.Series(reasons, dtype="str"),
    }
