"""The operator for each kind of stage. The rarer kinds are loaded when a flow has one."""

from __future__ import annotations

from functools import partial

from notebookflow.engine.batches import Operator
from notebookflow.engine.guarding import gated, guarded
from notebookflow.engine.operators.folding import Folding
from notebookflow.engine.operators.joining import Joining
from notebookflow.engine.operators.slots import Fold, Within
from notebookflow.engine.operators.stateless import Collecting, Mapping, Placeholder
from notebookflow.events.codec import codec_for
from notebookflow.graph.aggregates import Aggregate
from notebookflow.graph.merges import Merge
from notebookflow.graph.paths import FEEDBACK
from notebookflow.graph.stages import Join, Transform
from notebookflow.graph.stateful import Stateful
from notebookflow.graph.topology import Topology
from notebookflow.graph.vectorized import Vectorized


def fold_for(topology: Topology, name: str, within: Within = None) -> Fold:
    """What folds a stateful stage's inputs: all of them, or those of some windows."""
    stage = topology.stages[name]
    assert isinstance(stage, Stateful)
    if isinstance(stage, Aggregate):
        from notebookflow.engine.operators.aggregating import Aggregating

        return Aggregating(stage, topology.codecs[name], codec_for(topology.definitions.current(stage.event)), within)
    stage = guarded(stage, topology.middleware.get(name, ()))
    return Folding(stage, topology.codecs[name], topology.definitions.current, within)


def operator_for(topology: Topology, name: str) -> Operator:
    return gated(_operator_for(topology, name), topology.stages[name], topology.middleware.get(name, ()))


def _operator_for(topology: Topology, name: str) -> Operator:
    stage, codec = topology.stages[name], topology.codecs[name]
    if stage.is_placeholder:
        return Placeholder()
    if isinstance(stage, Transform | Join) and not isinstance(stage, Merge):
        stage = guarded(stage, topology.middleware.get(name, ()))
    if isinstance(stage, Vectorized):
        from notebookflow.engine.operators.vectorizing import Vectorizing  # It loads pandas.

        return Vectorizing(stage, codec)
    taken = dict.fromkeys(cls for edge in topology.inputs[name] for cls in edge.classes)
    if isinstance(stage, Transform) and stage.executor is not None:
        from notebookflow.engine.operators.spreading import Spreading  # It loads cloudpickle.

        return Spreading(stage, codec_for(*taken), codec)
    if isinstance(stage, Transform):
        return Mapping(stage, codec)
    if isinstance(stage, Stateful):
        if stage.window is None:
            return fold_for(topology, name)
        kind = stage.window.kind
        if not isinstance(stage, Aggregate):  # Its middleware gets the events too, which decides if they can be shared.
            stage = guarded(stage, topology.middleware.get(name, ()))
        if kind == "session":
            from notebookflow.engine.windows.sessions import Sessions

            return Sessions(stage, codec_for(*taken), partial(fold_for, topology, name))
        from notebookflow.engine.windows.windowing import Windowing

        return Windowing(stage, partial(fold_for, topology, name))
    if isinstance(stage, Join):
        # A second row for a key is an update in a catalog that is live, or that moves with the stream.
        catalog, *streams = topology.inputs[name]
        moving = set().union(*(topology.sources_of[edge.upstream] for edge in streams if edge.kind != FEEDBACK))
        is_table = topology.sources_of[catalog.upstream] <= set(topology.finite_sources) - moving
        if isinstance(stage, Merge):
            from notebookflow.engine.operators.merging import Merging

            takes, reference = map(topology.definitions.current, (stage.event, *stage.references))
            return Merging(stage, codec, codec_for(takes), reference, counts_duplicates=is_table)
        return Joining(stage, codec, catalog.codec, counts_duplicates=is_table)
    return Collecting(codec)
