"""A task's error on its way to the client, as data. Pickle may fail on a user's event or exception, and Dask logs what
a task raises, with its unmasked cause."""

from __future__ import annotations

from typing import Any, NamedTuple

from notebookflow.engine.effects.raising import error_record, recorded_error
from notebookflow.engine.failures import event_text, raised_elsewhere, traceback_text
from notebookflow.errors import FlowError, HandlerError
from notebookflow.events import tagged
from notebookflow.events.schema import describe
from notebookflow.graph.topology import Topology


class Mishap(NamedTuple):
    kind: type[FlowError]
    args: tuple[Any, ...]
    attributes: dict[str, Any]
    cause: tuple[Any, str] | None  # Its record and its traceback.

    @classmethod
    def of(cls, error: FlowError) -> Mishap:
        attributes, cause = dict(vars(error)), error.__cause__
        if isinstance(error, HandlerError):
            attributes["event"] = event_text(error.event)
        told = (error_record(cause), traceback_text(cause)) if isinstance(cause, Exception) else None
        return cls(type(error), error.args, attributes, told)

    def error(self, topology: Topology) -> FlowError:
        error = self.kind(*self.args)
        vars(error).update(self.attributes)
        if isinstance(error, HandlerError) and isinstance(error.event, str):
            taken = (cls for edge in topology.inputs.get(error.stage, ()) for cls in edge.classes)
            error.event = tagged.loads(
                error.event, {name: it for cls in taken for name, it in describe(cls)[1].items()}
            )
        if self.cause:
            error.__cause__ = raised_elsewhere(recorded_error(self.cause[0], {}), self.cause[1])
        return error
