"""`a >> b` and `a << b` build paths. A path is a value: building one changes no stage."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from notebookflow.errors import WiringError

if TYPE_CHECKING:
    from notebookflow.graph.stages import Stage

STREAM, CATALOG, FEEDBACK = "stream", "catalog", "feedback"


class Link(NamedTuple):
    upstream: str
    stage: str
    kind: str


class Wire:
    """A stage or a path."""

    def path(self) -> Path:
        raise NotImplementedError

    def __rshift__(self, other: Wire | Sequence[Wire]) -> Path:
        left, right = self.path(), as_path(other)
        links = [Link(tail, head, STREAM) for tail in left.tails for head in right.heads]
        return Path(left.stages + right.stages, (*left.links, *links, *right.links), left.heads, right.tails)

    def __rrshift__(self, other: Sequence[Wire]) -> Path:
        return as_path(other) >> self

    def __lshift__(self, other: Wire) -> Path:
        target, origin = self.path(), as_path(other)
        if len(target.stages) != 1 or len(origin.stages) != 1:
            raise WiringError("`a << b` takes two stages, and feeds b back into a. Give it as a path of its own.")
        link = Link(origin.heads[0], target.heads[0], FEEDBACK)
        return Path(target.stages + origin.stages, (link,), target.heads, origin.tails)


@dataclass(frozen=True, eq=False, repr=False)
class Path(Wire):
    stages: tuple[Stage, ...]
    links: tuple[Link, ...]
    heads: tuple[str, ...]
    tails: tuple[str, ...]

    def path(self) -> Path:
        return self

    def __repr__(self) -> str:
        arrows = [f"{b} << {a}" if kind == FEEDBACK else f"{a} >> {b}" for a, b, kind in self.links]
        return f"<Path {', '.join(arrows or self.heads)}>"


def as_path(wire: Any) -> Path:
    """One path from a stage, a path, or a list of them side by side."""
    if isinstance(wire, Wire):
        return wire.path()
    if not isinstance(wire, list | tuple) or not wire:
        hint = " Decorate it with @nf.transform, @nf.stateful, @nf.join or @nf.sink." if callable(wire) else ""
        raise WiringError(f"{getattr(wire, '__name__', wire)!r} is not a stage.{hint}")
    paths = [as_path(each) for each in wire]
    return Path(
        tuple(stage for path in paths for stage in path.stages),
        tuple(link for path in paths for link in path.links),
        tuple(head for path in paths for head in path.heads),
        tuple(tail for path in paths for tail in path.tails),
    )
