"""A key is a field name, a list of them (giving a tuple), or a function of the event."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from notebookflow.errors import WiringError
from notebookflow.events.schema import Schema, describe
from notebookflow.graph.handlers import Handler
from notebookflow.graph.options import no_such_field

KeyLike = str | Sequence[str] | Callable[[Any], Any]


class Key:
    def __init__(self, key: KeyLike) -> None:
        self.handler = Handler(key) if callable(key) else None
        self.fields: tuple[str, ...] = () if callable(key) else (key,) if isinstance(key, str) else tuple(key)
        self.is_tuple = not callable(key) and not isinstance(key, str)
        if self.handler:
            self.of: Callable[[Any], Any] = self._call
        elif not self.fields or not all(isinstance(name, str) for name in self.fields):
            raise WiringError(f"A key is a field name, a list of them, or a function, not {key!r}.")
        elif self.is_tuple and len(self.fields) == 1:
            self.of = lambda event: (getattr(event, self.fields[0]),)
        else:
            self.of = attrgetter(*self.fields)

    def _call(self, event: Any) -> Any:
        assert self.handler is not None
        try:
            return self.handler.function(event)
        except StopIteration as error:  # Inside `map` it would pass for the end of the batch.
            raise RuntimeError("the key function raised StopIteration") from error

    def schemas(self, stage: str, cls: type) -> list[Schema | None]:
        """The schema of each field in `cls`; None for a property, whose type is not known."""
        fields = describe(cls)[0]["fields"]
        for name in self.fields:
            if name not in fields and not hasattr(cls, name):
                raise no_such_field(stage, "is keyed by", name, cls, fields)
            if fields.get(name, {}).get("type") in ("list", "set", "dict"):
                raise WiringError(f"{stage!r} is keyed by {name!r}, a {fields[name]['type']}, which cannot be a key.")
        return [fields.get(name) for name in self.fields]

    def __str__(self) -> str:
        return f"{self.handler.name}()" if self.handler else ", ".join(self.fields)
