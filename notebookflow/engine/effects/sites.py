"""Which input a handler is working on. It is worked out only when an effect asks, so it costs nothing per event."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextvars import Token
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from notebookflow.engine.batches import LINK, Refs
from notebookflow.graph.effects import CALLER, Caller, Effect

if TYPE_CHECKING:
    from notebookflow.engine.effects.crew import Crew
    from notebookflow.engine.operators.slots import Within

FirstSeq = Callable[[str, int, int], int]  # For a stage, an edge and an origin: the seq at which that origin begins.


class Keeper(Protocol):
    """A run's effects, as its stages see them."""

    def is_replaying(self, site: Site) -> bool: ...

    def call(self, site: Site, effect: Effect[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def retry_later(self, stage: str, origin: int) -> None: ...


class Invocation(NamedTuple):
    """One run of a handler on one input."""

    index: int  # type: ignore[assignment]
    origin: int
    place: str  # Tells it from the stage's other invocations in that origin, however they are batched.
    made: Counter[str]
    failed: Counter[str]


class Site:
    """A stage at work. Inside `with`, effects are called through it."""

    __slots__ = (
        "_invocation",
        "_token",
        "crew",
        "first_seq",
        "index",
        "keeper",
        "origins",
        "refs",
        "role",
        "spread",
        "stage",
        "within",
    )

    def __init__(self, keeper: Keeper | None, stage: str, first_seq: FirstSeq) -> None:
        self.keeper = keeper
        self.stage = stage
        self.first_seq = first_seq
        self.origins: Refs | None = None  # In a window, the origin of each position.
        self.refs: Refs | None = None
        self.within: Within = None  # Tells its effects from those of the other windows that fold the same input.
        self.role = ""
        self.index: Callable[[], int] | None = None
        self.spread: Callable[[int], Crew] | None = None  # Hands the rest of the batch to that many threads.
        self.crew: Crew | None = None
        self._invocation: Invocation | None = None

    def __enter__(self) -> Site:
        self._token: Token[Caller | None] = CALLER.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        CALLER.reset(self._token)

    def follow(self, index: Callable[[], int] | None) -> None:
        """From now on `index` says which column of `refs` the handler has."""
        self.index, self._invocation = index, None

    def twin(self) -> Site:
        """The same batch, for another thread."""
        other = Site(self.keeper, self.stage, self.first_seq)
        other.refs, other.role = self.refs, self.role
        return other

    @property
    def invocation(self) -> Invocation | None:
        if self.index is None or self.refs is None:
            return None
        index = self.index()
        if self._invocation is None or self._invocation.index != index:
            origin, edge, seq = self.refs[:LINK, index].tolist()
            window = self.within[origin] if isinstance(self.within, list) else self.within
            role = f" {window.start}{self.role}" if window else self.role
            origin = origin if self.origins is None else int(self.origins[origin])
            place = f"{edge}/{seq - self.first_seq(self.stage, edge, origin)}{role}"
            self._invocation = Invocation(index, origin, place, Counter(), Counter())
        return self._invocation

    @property
    def is_replaying(self) -> bool:
        return self.keeper is not None and self.keeper.is_replaying(self)

    def call(self, effect: Effect[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.keeper.call(self, effect, args, kwargs) if self.keeper else effect.function(*args, **kwargs)

    def bookmark(self) -> Callable[[], None]:
        made = invocation.made if (invocation := self.invocation) else Counter[str]()
        before = made.copy()

        def rewind() -> None:
            made.clear()
            made.update(before)

        return rewind


def here() -> Site:
    """The site of the operator that is running. One that is driven by hand gets a site that nothing looks at."""
    caller = CALLER.get()
    return caller if type(caller) is Site else Site(None, "", lambda stage, edge, origin: 0)
