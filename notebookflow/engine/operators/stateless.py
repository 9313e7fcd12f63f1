"""The operators that keep nothing between events."""

from __future__ import annotations

from notebookflow.engine.batches import Inputs, Operator, Outcome
from notebookflow.engine.operators.emission import Emitter
from notebookflow.events.codec import Codec
from notebookflow.graph.reading import leaves_unchanged, use_of
from notebookflow.graph.stages import Transform


class Mapping(Operator):
    def __init__(self, stage: Transform, codec: Codec) -> None:
        self._codec, self._handler = codec, stage.handler.function
        self._emitter = Emitter(codec, stage.returns)
        self._function = self._emitter.listing(self._handler)

    def advance(self, inputs: Inputs) -> list[Outcome]:
        use, (part, *others) = use_of(self._function, 0), inputs.parts
        is_whole = not others and inputs.order is None and part.codec is self._codec
        stored = part.array if is_whole and use and use.is_filter and leaves_unchanged([use], part.codec) else None
        return [self._emitter.map(self._function, [inputs.release()], inputs.refs, self.keep_going, stored)]

    def only_reads(self, codec: Codec) -> bool:
        return leaves_unchanged([use_of(self._handler, 0)], codec)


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
