"""Cells are run again, so a name may have several definitions. The one that a handler would find now counts."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable
from enum import Enum
from typing import Any

from notebookflow.errors import FlowWarning, WiringError
from notebookflow.events.schema import describe
from notebookflow.graph.stages import Stage


class Definitions:
    """Finds today's definition of a class, in the globals of a flow's handlers or else in its own module."""

    def __init__(self, stages: Iterable[Stage]) -> None:
        namespaces = {id(each.globals): each.globals for stage in stages for each in stage.handlers.values()}
        self._namespaces = list(namespaces.values())
        self._found: dict[type, type] = {}

    def current(self, cls: type) -> type:
        if cls not in self._found:
            self._found[cls] = self._look_up(cls)
        return self._found[cls]

    def _look_up(self, cls: type) -> type:
        module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
        first, *rest = cls.__qualname__.split(".")
        for namespace in (*self._namespaces, module):
            found: Any = namespace.get(first)
            for name in rest:
                found = getattr(found, name, None)
            if isinstance(found, type) and (found.__module__, found.__qualname__) == (cls.__module__, cls.__qualname__):
                return found
        return cls

    def changed(self) -> list[str]:
        """The names of the classes that have been defined again since they were looked up."""
        return sorted({cls.__name__ for cls, found in self._found.items() if self._look_up(cls) is not found})

    def check_enums(self, cls: type) -> None:
        """A member of an old enum equals no member of the new one, so a handler's comparisons would all be false."""
        for inner in describe(cls)[1].values():
            if issubclass(inner, Enum) and self.current(inner) is not inner:
                raise WiringError(
                    f"{cls.__name__} was defined before the present {inner.__name__}. Run its definition again."
                )


def warn_of_redefined(flow: str, stages: Iterable[Stage]) -> None:
    stale = []
    for stage in stages:
        for handler in stage.handlers.values():
            now = handler.globals.get(getattr(handler.plain, "__qualname__", ""))
            while hasattr(type(now), "__wrapped__") or "__wrapped__" in getattr(now, "__dict__", ()):
                now = now.__wrapped__  # type: ignore[union-attr]
            if getattr(now, "__qualname__", None) == handler.name and now is not handler.plain:
                stale.append(handler.name)
    if stale:
        warnings.warn(
            f"Flow {flow!r} still uses the earlier {', '.join(dict.fromkeys(stale))}, since redefined. "
            "Build the flow again to use the new code.",
            FlowWarning,
            stacklevel=4,
        )
