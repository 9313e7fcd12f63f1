"""What a stage emits, on its way along each edge. No consumer may see what another does to an event.

The last to run gets the objects themselves. Each earlier one gets copies as it runs, unless it only reads them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from notebookflow.engine.batches import EDGE, ORIGIN, OWN, SEQ, Inputs, Operator, Outcome, Refs
from notebookflow.events.codec import Events
from notebookflow.graph.paths import FEEDBACK
from notebookflow.graph.topology import Edge, Topology


class Parcel(NamedTuple):
    events: Events
    refs: Refs
    is_lent: bool  # A stage that runs later has the same objects.


def inputs_of(operator: Operator, parcels: list[Parcel]) -> Inputs:
    return Inputs.merge([(_own(operator, events) if is_lent else events, refs) for events, refs, is_lent in parcels])


def _own(operator: Operator, events: Events) -> Events:
    if events.objects is None or operator.is_columnar:
        return events.with_objects(None)
    codec = events.codec
    return events.with_objects(events.objects.copy() if operator.only_reads(codec) else codec.copy(events.objects))


class Routes:
    """The edges out of one stage, as far as they lead to these stages, which run in this order."""

    def __init__(self, topology: Topology, name: str, stages: Sequence[str]) -> None:
        edges, types = [edge for edge in topology.outputs[name] if edge.stage in stages], topology.codecs[name].events
        # Feedback waits for the next round, so it takes its copies first.
        edges.sort(key=lambda edge: -1 if edge.kind == FEEDBACK else stages.index(edge.stage))
        self._edges: list[tuple[Edge, bool, bool]] = []  # Each with whether it selects types, and is lent them.
        later: set[str] = set()
        for edge in reversed(edges):
            carried = edge.codec.events.keys()
            self._edges.insert(0, (edge, len(carried) < len(types), not later.isdisjoint(carried)))
            later |= carried
        self._unrouted = [each for each in types if each not in later]

    def parcels(self, outcome: Outcome, events: Events, first: int) -> Iterator[tuple[Edge, Parcel]]:
        """For an outcome's events, whose seqs begin at `first`. Those that no edge carries join its dropped ones."""
        if not self._edges:
            return
        count = len(events)
        own = np.empty((3, count), np.int64)
        own[ORIGIN], own[SEQ] = outcome.lineage[ORIGIN], np.arange(first, first + count)
        if self._unrouted:
            own[EDGE] = OWN
            outcome.dropped.append(("unrouted", own.take(events.select(self._unrouted), axis=1)))
        for edge, selects, is_lent in self._edges:
            if not selects:
                piece, refs = events, own.copy()
            elif len(chosen := events.select(list(edge.codec.events))):
                piece, refs = events.take(chosen), own.take(chosen, axis=1)
            else:
                continue
            piece, refs[EDGE] = piece.recast(edge.codec), edge.index
            objects = piece.objects
            if is_lent and edge.kind == FEEDBACK:
                objects, is_lent = objects and edge.codec.copy(objects), False
            yield edge, Parcel(piece.with_objects(objects), refs, is_lent)
        events.objects = None  # They live only until their consumer is done with them.
