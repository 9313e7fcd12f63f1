"""A transform whose handler takes and returns DataFrames."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar, get_args, get_origin, overload

from notebookflow.errors import WiringError
from notebookflow.graph.declare import Function, transform
from notebookflow.graph.handlers import Returns, event_classes
from notebookflow.graph.middleware import MiddlewareLike
from notebookflow.graph.stages import OnError, Transform

_Event = TypeVar("_Event")

if TYPE_CHECKING:
    import pandas as pd
    from typing_extensions import TypeAliasType

    Frame = TypeAliasType("Frame", pd.DataFrame, type_params=(_Event,))
else:

    class Frame(Generic[_Event]):
        """In an annotation, `Frame[Order]` is a pandas DataFrame with a column for each field of `Order`."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Vectorized(Transform):
    @cached_property
    def takes(self) -> tuple[type, ...]:
        self.handler.expect(self.name, "frame")
        return self._framed("takes", self.handler.hint(self.name, 0))

    @cached_property
    def returns(self) -> Returns:
        if self.declared_emits:
            return Returns(event_classes(self.name, "emits", [self.declared_emits]), many=True)
        return Returns(self._framed("emits", self.handler.hint(self.name, None)), many=True)

    def _framed(self, verb: str, hint: Any) -> tuple[type, ...]:
        origin: Any = get_origin(hint)
        if origin is not Frame:
            raise WiringError(
                f"{self.name!r} does not say what it {verb}. Annotate it as (nf.Frame[In]) -> nf.Frame[Out], "
                "with one event class in each."
            )
        return event_classes(self.name, verb, list(get_args(hint)))


@overload
def vectorized(
    function: Function,
    /,
    *,
    name: str | None = None,
    emits: Any = None,
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
) -> Vectorized: ...
@overload
def vectorized(
    *, name: str | None = None, emits: Any = None, on_error: OnError | None = None, middleware: MiddlewareLike = None
) -> Callable[[Function], Vectorized]: ...
def vectorized(
    function: Function | None = None,
    /,
    *,
    name: str | None = None,
    emits: Any = None,
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
) -> Any:
    """A stage from `(nf.Frame[In]) -> nf.Frame[Out]`, called with pandas batches of any size.

    Each output row must depend on one input row alone, and keep that row's index label, which carries its lineage.
    Rows may be dropped, repeated or reordered.

    >>> from dataclasses import make_dataclass
    >>> Reading = make_dataclass("Reading", [("value", int)])
    >>> @vectorized
    ... def positive(readings: Frame[Reading]) -> Frame[Reading]:
    ...     return readings[readings.value > 0]
    >>> positive
    <transform 'positive'>
    """

    def declare(function: Function) -> Vectorized:
        plain = transform(function, name=name, emits=emits, on_error=on_error, middleware=middleware)
        return Vectorized(**vars(plain))

    return declare if function is None else declare(function)
