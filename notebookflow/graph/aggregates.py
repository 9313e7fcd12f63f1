"""`nf.aggregate`: a stateful stage that is declared by naming its columns."""

from __future__ import annotations

import datetime as dt
import inspect
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

from notebookflow.errors import WiringError
from notebookflow.events.records import Current
from notebookflow.events.schema import Schema, type_text
from notebookflow.graph.declare import stateful
from notebookflow.graph.derived import fields_of, no_handler, or_none, output_model
from notebookflow.graph.handlers import Handler, Returns
from notebookflow.graph.keys import KeyLike
from notebookflow.graph.middleware import MiddlewareLike
from notebookflow.graph.options import check_choice, no_such_field
from notebookflow.graph.stages import OnError
from notebookflow.graph.stateful import Stateful
from notebookflow.graph.triggers import Emit, on_eof
from notebookflow.graph.windows import Windows

FUNCTIONS = ("count", "sum", "mean", "min", "max", "first", "last")
_SUMS = {"bool": int, "int": int, "float": float, "Decimal": Decimal, "timedelta": dt.timedelta}
_TOTALS = {"sum": _SUMS, "mean": _SUMS | {"bool": float, "int": float}}
_ORDERED = (*_SUMS, "str", "bytes", "date", "datetime")


def kind_of(schema: Schema) -> str:
    """The type of a field's values, None aside."""
    while schema["type"] in ("optional", "literal", "text"):
        schema = schema["of"]
    return str(schema["type"])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Aggregate(Stateful):
    event: type
    columns: dict[str, tuple[str, str]]  # By name, the field and the function.

    @property
    def handlers(self) -> dict[str, Handler]:
        return {role: handler for role, handler in super().handlers.items() if role != "handler"}

    @property
    def options(self) -> dict[str, str]:
        columns = ", ".join(f"{name} = {function}({field})" for name, (field, function) in self.columns.items())
        return super().options | {"columns": columns}

    @cached_property
    def takes(self) -> tuple[type, ...]:
        return (self.event,)

    @cached_property
    def returns(self) -> Returns:
        if isinstance(self.emit, Handler):
            self.emit.expect(self.name, "state", "event")
        return Returns((self._model(self.event),))

    def emitted(self, current: Current) -> tuple[type, ...]:
        return self.returns.classes if current(self.event) is self.event else (self._model(current(self.event)),)

    @property
    def key_names(self) -> tuple[str, ...]:
        return () if self.key is None else self.key.fields or ("key",)

    def _model(self, event: type) -> type:
        fields = fields_of(self.name, event)
        annotations = {name: fields.get(name, (Any,))[0] for name in self.key_names}
        if self.key and self.key.handler:
            hint = self.key.handler.hint(self.name, None)
            annotations["key"] = Any if hint is inspect.Parameter.empty else hint
        elif self.key:
            self.key.schemas(self.name, event)
        if self.window:
            annotations |= {"window_start": dt.datetime, "window_end": dt.datetime}
        for name, (field, function) in self.columns.items():
            if name in annotations:
                raise WiringError(f"{self.name!r} would have two columns named {name!r}. Rename the {function}.")
            if field not in fields:
                raise no_such_field(self.name, f"takes the {function} of", field, event, fields)
            annotations[name] = self._annotation(field, function, *fields[field])
        return output_model(self.name, annotations, event)

    def _annotation(self, field: str, function: str, annotation: Any, schema: Schema) -> Any:
        if function == "count":
            return int
        kind = kind_of(schema)
        if function not in ("first", "last") and kind not in _TOTALS.get(function, _ORDERED):
            raise WiringError(f"{self.name!r} cannot take the {function} of {field!r}, which is {type_text(schema)}.")
        result = _TOTALS[function][kind] if function in _TOTALS else annotation
        # With neither key nor window, even no input at all gives a row.
        return or_none(result) if schema["type"] == "optional" or not (self.key or self.window) else result


def aggregate(
    name: str,
    event: type,
    /,
    *,
    key: KeyLike | None = None,
    window: Windows | None = None,
    emit: Emit = on_eof,
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
    **columns: tuple[str, str],
) -> Aggregate:
    """Named aggregation, as in pandas: each column is `(field, function)`, and skips None and NaN.

    The functions are count, sum, mean, min, max, first and last. The stage's `emits` is its output model.

    >>> from dataclasses import make_dataclass
    >>> Sale = make_dataclass("Sale", [("shop", str), ("amount", int)])
    >>> list(aggregate("totals", Sale, key="shop", total=("amount", "sum")).emits.model_fields)
    ['shop', 'total']
    """
    if not columns:
        raise WiringError(f'{name!r} has no columns. Name one, as in total=("amount", "sum").')
    for column, pair in columns.items():
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise WiringError(f'{name!r}: {column}= takes a field and a function, as ("amount", "sum"), not {pair!r}.')
        check_choice(f"{name!r}: the function of {column}=", pair[1], *FUNCTIONS)
    plain = stateful(name=name, key=key, window=window, emit=emit, on_error=on_error, middleware=middleware)(no_handler)
    stage = Aggregate(**vars(plain), event=event, columns={each: (pair[0], pair[1]) for each, pair in columns.items()})
    _ = stage.returns  # A mistake is reported in the cell that made it.
    return stage
