"""Stages as values. Their types are read when a flow is built, so declaring one rarely fails."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

from notebookflow.errors import WiringError
from notebookflow.events.records import Current
from notebookflow.events.schema import alternatives
from notebookflow.graph.feeds import Feed, Inbox
from notebookflow.graph.handlers import Handler, Returns, event_classes, returns_of
from notebookflow.graph.keys import Key
from notebookflow.graph.middleware import Middleware
from notebookflow.graph.options import check_choice, check_name
from notebookflow.graph.paths import Path, Wire
from notebookflow.graph.sinks import Destination

OnError = Literal["stop", "record"]
How = Literal["inner", "left", "strict", "wait"]


class Delivery(NamedTuple):
    """What a sink may take after the event. `id` is the same when a delivery is repeated, and never another's."""

    id: str
    seq: int
    origin: int
    replayed: bool


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Stage(Wire):
    kind: ClassVar[str]
    name: str
    on_error: OnError | None = None
    middleware: tuple[Middleware, ...] = ()

    def __post_init__(self) -> None:
        if self.name == "<lambda>":
            raise WiringError("A lambda has no name for its stage to take. Give name=.")
        check_name("stage", self.name)
        check_choice("on_error", self.on_error, None, "stop", "record")

    def path(self) -> Path:
        return Path((self,), (), (self.name,), (self.name,))

    @property
    def handlers(self) -> dict[str, Handler]:
        """The user's functions, by role."""
        return {}

    @property
    def options(self) -> dict[str, str]:
        """Its settings, in words."""
        return {}

    @property
    def is_placeholder(self) -> bool:
        return any(handler.is_placeholder for handler in self.handlers.values())

    @property
    def holds_inputs(self) -> bool:
        """It may settle an input at a later origin than the input's own."""
        return False

    @property
    def takes(self) -> tuple[type, ...]:
        return ()

    @property
    def returns(self) -> Returns:
        return Returns(())

    def emitted(self, current: Current) -> tuple[type, ...]:
        """The classes that it emits. One that makes its own makes them from the `current` definitions."""
        return self.returns.classes

    @property
    def emits(self) -> Any:
        """The class of the events that it emits, or a tuple if there are several."""
        classes = self.returns.classes
        return classes[0] if len(classes) == 1 else classes

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name!r}{' (placeholder)' if self.is_placeholder else ''}>"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Source(Stage):
    kind = "source"
    event: type
    feed: Feed | Inbox | None

    @property
    def live(self) -> bool:
        return isinstance(self.feed, Inbox) or (self.feed is not None and self.feed.live)

    @property
    def options(self) -> dict[str, str]:
        return {"feed": "inbox"} if isinstance(self.feed, Inbox) else {}

    @property
    def is_placeholder(self) -> bool:
        return self.feed is None

    @property
    def returns(self) -> Returns:
        return Returns(event_classes(self.name, "emits", [self.event]))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Handled(Stage):
    """A stage made from a function, which it still calls when it is called."""

    handler: Handler
    declared_takes: Any = None
    declared_emits: Any = None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.handler.function(*arguments, **keywords)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.handler.function

    @property
    def handlers(self) -> dict[str, Handler]:
        return {"handler": self.handler}

    @property
    def arguments(self) -> tuple[str, ...]:
        """What the handler is called with."""
        return ("event",)

    @cached_property
    def takes(self) -> tuple[type, ...]:
        self.handler.expect(self.name, *self.arguments)
        if self.declared_takes is not None:
            return event_classes(self.name, "takes", alternatives(self.declared_takes), object)
        position = self.arguments.index("event")
        if isinstance(self, Sink) and self.handler.hint(self.name, position) is inspect.Parameter.empty:
            return (object,)  # Such as a lambda or `list.append`. Nothing downstream depends on its type.
        return self.handler.takes(self.name, position)

    @cached_property
    def returns(self) -> Returns:
        return self._returns_of(self.handler)

    def _returns_of(self, handler: Handler) -> Returns:
        return returns_of(self.name, self.declared_emits) if self.declared_emits else handler.returns(self.name)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Transform(Handled):
    kind = "transform"
    executor: Any = None  # A `concurrent.futures.Executor`, or a Dask client.

    def __post_init__(self) -> None:
        super().__post_init__()
        is_pool = isinstance(self.executor, Executor | None) or hasattr(self.executor, "get_executor")
        if not is_pool or isinstance(self.executor, type):
            raise WiringError(
                f"{self.name!r}: executor= takes a Dask Client or a concurrent.futures executor, not {self.executor!r}."
            )
        self.check_middleware(self.middleware)

    def check_middleware(self, chain: Sequence[Middleware]) -> None:
        if chain and self.executor is not None:
            raise WiringError(
                f"{self.name!r} has an executor, so it takes no middleware, its own or its flow's: workers cannot "
                "share a limit or a breaker. Put the middleware on the other stages that need it."
            )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Join(Handled):
    kind = "join"
    catalog: Stage
    key: Key
    catalog_key: Key
    how: How

    @property
    def arguments(self) -> tuple[str, ...]:
        return ("event", "reference")

    @property
    def handlers(self) -> dict[str, Handler]:
        roles = {"key": self.key.handler, "catalog_key": self.catalog_key.handler}
        return super().handlers | {role: handler for role, handler in roles.items() if handler}

    @property
    def options(self) -> dict[str, str]:
        return {"on": " = ".join(dict.fromkeys([str(self.key), str(self.catalog_key)])), "how": self.how}

    @property
    def holds_inputs(self) -> bool:
        return self.how == "wait"

    @cached_property
    def references(self) -> tuple[type, ...]:
        self.handler.expect(self.name, *self.arguments)
        return self.handler.takes(self.name, 1)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sink(Handled):
    kind = "sink"
    is_console: bool = False  # Its handler only formats, so a replay may call it.
    destination: Destination | None = None  # It takes batches, in place of a handler.

    @property
    def handlers(self) -> dict[str, Handler]:
        return {} if self.destination else super().handlers

    @cached_property
    def arguments(self) -> tuple[str, ...]:
        second = [] if self.is_console else self.handler.parameters[1:2]
        wanted = any(each.default is each.empty or each.name == "delivery" for each in second)
        return ("event", "delivery") if wanted else ("event",)

    @property
    def options(self) -> dict[str, str]:
        if self.destination:
            return {"to": self.destination.describe()}
        return {"to": "console"} if self.is_console else {}

    @cached_property
    def returns(self) -> Returns:
        if inspect.isgeneratorfunction(self.handler.plain):
            raise WiringError(f"{self.name!r} is a sink, but it yields. A stage that emits is an @nf.transform.")
        return Returns(())
