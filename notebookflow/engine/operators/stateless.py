"""The operators that keep nothing between events."""

from __future__ import annotations

from notebookflow.engine.batches import Inputs, Operator, Outcome
from notebookflow.engine.operators.emission import Emitter
from notebookflow.events.codec import Codec
from notebookflow.graph.stages import Transform


class Mapping(Operator):
    def __init__(self, stage: Transform, codec: Codec) -> None:
        self._emitter = Emitter(codec, stage.returns)
        self._function = self._emitter.listing(stage.handler.function)

    def advance(self, inputs: Inputs) -> list[Outcome]:
        return [self._emitter.map(self._function, [inputs.release()], inputs.refs, self.keep_going)]


class Collecting(Operator):
    """A sink's part in a tick: its inputs are journaled, to be delivered after the commit."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def advance(self, inputs: Inputs) -> list[Outcome]:
        events = inputs.events(self._codec)
        return [Outcome(events.with_objects(events.objects), inputs.refs, inputs.refs)]


class Placeholder(Operator):
    def advance(self, inputs: Inputs) -> list[Outcome]:
        return [Outcome(dropped=[("placeholder", inputs.refs)])]

    def state(self) -> None:
        return None
