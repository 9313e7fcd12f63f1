"""The stage that folds. What it emits is told by `output`, by `emits=` or by the type of its state."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from notebookflow.errors import WiringError
from notebookflow.events.records import IMMUTABLE, is_record
from notebookflow.events.schema import alternatives
from notebookflow.graph.handlers import Handler, Returns, returns_of
from notebookflow.graph.keys import Key
from notebookflow.graph.stages import Handled
from notebookflow.graph.triggers import Trigger, on_eof
from notebookflow.graph.windows import Windows

NO_INITIAL: Any = ...


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Stateful(Handled):
    kind = "stateful"
    initial: Any = NO_INITIAL
    initial_from: Handler | None = None
    key: Key | None = None
    output: Handler | None = None
    emit: Trigger | Handler
    window: Windows | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.window, Windows | None):
            raise WiringError(
                f"window= takes nf.tumbling(...), nf.sliding(...) or nf.session(...), not {self.window!r}."
            )

    @property
    def arguments(self) -> tuple[str, ...]:
        return ("state", "event")

    @property
    def handlers(self) -> dict[str, Handler]:
        roles = {"initial_from": self.initial_from, "key": self.key and self.key.handler, "output": self.output}
        roles |= {"emit": self.emit} if isinstance(self.emit, Handler) else {}
        roles |= {"time": self.window.time} if self.window and isinstance(self.window.time, Handler) else {}
        return super().handlers | {role: handler for role, handler in roles.items() if handler}

    @property
    def options(self) -> dict[str, str]:
        emit = f"{self.emit.name}()" if isinstance(self.emit, Handler) else repr(self.emit)
        parts = {"key": self.key, "window": self.window}
        return {option: str(part) for option, part in parts.items() if part} | {"emit": emit}

    @property
    def holds_inputs(self) -> bool:
        return self.window is not None and self.window.kind == "session"

    @property
    def waits_for_end(self) -> bool:
        """It emits nothing before the end of its input."""
        return self.emit == on_eof and (self.window is None or self.window.lateness is None)

    @property
    def is_deferred(self) -> bool:
        """It emits only at a timer or the end of input, never as an event is folded."""
        return isinstance(self.emit, Trigger) and self.emit.name in ("on_eof", "within")

    @cached_property
    def results(self) -> list[Any]:
        """What the handler says that it returns: just None if it updates the state in place."""
        hint = self.handler.hint(self.name, None)
        return alternatives(None if hint is inspect.Parameter.empty and self.handler.works_in_place else hint)

    @cached_property
    def returns(self) -> Returns:
        self._check()
        if self.output:
            return (None if self.declared_emits else self.output.builds(self.name)) or self._returns_of(self.output)
        if self.declared_emits:
            return returns_of(self.name, self.declared_emits)
        hint = self._state_hint()
        if not all(is_record(option) or option is type(None) for option in alternatives(hint)):
            raise WiringError(
                f"{self.name!r} would emit its state, which is not annotated as a model or dataclass. "
                "Give output=, a function that builds an event from the state."
            )
        return returns_of(self.name, hint)

    def _state_hint(self) -> Any:
        """The type of the state, from the first place that tells it."""
        silent = (inspect.Parameter.empty, Any)
        if (hint := self.handler.hint(self.name, 0)) not in silent:
            return hint
        if (hint := self.handler.hint(self.name, None)) not in (*silent, type(None)):
            return hint
        if not self.initial_from:
            return type(self.initial)
        if (hint := self.initial_from.hint(self.name, None)) not in silent:
            return hint
        built = None if hint is Any else self.initial_from.builds(self.name)
        return built.classes[0] if built and not built.many else Any

    def _check(self) -> None:
        if (self.initial is NO_INITIAL) == (self.initial_from is None):
            raise WiringError(f"{self.name!r} needs one of initial= (a value) and initial_from= (a function).")
        if isinstance(self.initial, type) or inspect.isroutine(self.initial):
            name = self.initial.__name__
            raise WiringError(f"{self.name!r}: initial= is a value, copied for each key. Write initial={name}().")
        if self.results == [type(None)] and type(self.initial) in IMMUTABLE and not self.is_placeholder:
            kind = type(self.initial).__name__
            raise WiringError(f"{self.name!r} returns None, but a {kind} cannot change in place. Return the new state.")
        self.handler.expect(self.name, *self.arguments)
        if self.initial_from:
            self.initial_from.expect(self.name, "event")
        if self.output:
            self.output.expect(self.name, *(["key"] if self.key else []), "state", *(["window"] if self.window else []))
        if isinstance(self.emit, Handler):
            self.emit.expect(self.name, "state", "event")
