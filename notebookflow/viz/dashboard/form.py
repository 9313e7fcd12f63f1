"""A form for an inbox, made from its event class. Everything is typed as text: a browser's numbers are floats."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin
from uuid import UUID

import ipywidgets as w
from pydantic import AliasChoices, BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from notebookflow.errors import InvalidInput, Problem
from notebookflow.events.schema import alternatives, field_annotations
from notebookflow.events.validation import validator_for
from notebookflow.viz.dashboard.views import heading
from notebookflow.viz.markup import escape
from notebookflow.viz.tables import note, problem
from notebookflow.viz.widgets import row, styled

if TYPE_CHECKING:
    from notebookflow.viz.dashboard.board import Dashboard

BLANK: Any = object()
HINTS: dict[Any, str] = {
    str: "text",
    bytes: "text",
    int: "whole number",
    float: "number",
    Decimal: "decimal number",
    date: "YYYY-MM-DD",
    datetime: "YYYY-MM-DD HH:MM:SS",
    time: "HH:MM:SS",
    timedelta: "HH:MM:SS",
    UUID: "UUID",
}


class Field:
    """One line of the form. Left blank, a field takes its default, or else None if it may."""

    def __init__(self, cls: type, name: str, info: FieldInfo) -> None:
        self._cls, self._is_required = cls, info.is_required()
        self.name, self.key = name, _key(name, info)
        kinds = alternatives(info.annotation)
        self._may_be_none = type(None) in kinds
        kinds = [kind for kind in kinds if kind is not type(None)]
        self._kind = kinds[0] if len(kinds) == 1 and kinds[0] in HINTS else None
        self._choices = [choice for kind in kinds for choice in _choices(kind)] if all(map(_choices, kinds)) else []
        if self._is_required:
            blank = "optional" if self._may_be_none else ""
        else:
            default = getattr(info.default, "name", None) or repr(info.default)
            blank = "optional" if info.default is None or info.default_factory else f"default {default}"
        if self._choices:
            self._choices += [None] if self._may_be_none and blank != "optional" else []
            labels = [choice.name if isinstance(choice, Enum) else str(choice) for choice in self._choices]
            options = [(f"({blank or 'choose'})", -1), *zip(labels, range(len(labels)), strict=True)]
            self.input = w.Dropdown(options=options, value=-1)
        else:
            hint = ", ".join(filter(None, [HINTS.get(self._kind, "JSON"), blank]))
            # Sent whole on leaving the box. Key by key, a busy kernel could get the click before the last keys.
            self.input = (w.Text if self._kind else w.Textarea)(placeholder=hint, continuous_update=False)
        self.input.tooltip = info.description
        self.problem = styled(w.HTML(), "nf-problem")
        label = styled(w.HTML(escape(name).replace("_", "_<wbr>")), "nf-label")
        self.widget = styled(row(label, styled(self.input, "nf-input"), self.problem), "nf-field")

    def read(self) -> Any:
        """Raises ValueError for JSON that does not parse. Any other fault is left for the model to name."""
        entered = self.input.value
        if entered in (-1, ""):
            return None if self._is_required and self._may_be_none else BLANK
        if self._choices:
            return self._choices[entered]
        if self._kind is None:
            return validator_for(self._cls).parse_json(entered)
        if self._may_be_none and self._kind not in (str, bytes) and entered == "null":
            return None
        try:
            return TypeAdapter(self._kind).validate_python(entered)  # A strict model would refuse the text.
        except ValidationError:
            return entered


class Form:
    def __init__(self, board: Dashboard, inbox: str, cls: type) -> None:
        self._board, self._inbox = board, inbox
        self.fields = {name: Field(cls, name, info) for name, info in _fields(cls).items()}
        self.send = board.button("Send", self._send, "paper-plane", f"Send this event to {inbox}")
        self.outcome = styled(w.HTML(), "nf-outcome")
        self._sent = 0
        lines = [field.widget for field in self.fields.values()]
        parts = [w.HTML(heading("Send to", inbox)), *lines, row(self.send, self.outcome)]
        self.widget = styled(w.VBox(parts), "nf-card", "nf-form")

    def _send(self) -> None:
        run, event, problems = self._board.run, {}, []
        for field in self.fields.values():
            try:
                if (value := field.read()) is not BLANK:
                    event[field.key] = value
            except (ValueError, RecursionError) as error:
                problems.append(Problem(0, field.key, f"Not valid JSON: {error}"))

        def admit() -> None:
            try:
                run.send(self._inbox, event)
            except InvalidInput as error:
                self._show(error.problems or [Problem(0, "", str(error))])
            else:
                self._sent += 1
                self._show([])

        self.outcome.value = ""
        if problems:
            self._show(problems)
        else:
            self._board.in_background(admit, self._board.hurry)

    def _show(self, problems: Sequence[Problem]) -> None:
        elsewhere = list(problems)
        for field in self.fields.values():
            own = [each for each in problems if each.field.partition(".")[0] in (field.key, field.name)]
            lines = (": ".join(filter(None, [each.field.partition(".")[2], each.message])) for each in own)
            field.problem.value = "<br>".join(map(escape, lines))
            elsewhere = [each for each in elsewhere if each not in own]
        if problems:
            text = " ".join(["Nothing was sent.", *(f"{each.field} {each.message}".strip() for each in elsewhere)])
            self.outcome.value = problem(text)
        else:
            self.outcome.value = note(f"✓ {self._sent:,} sent")


def _fields(cls: Any) -> dict[str, FieldInfo]:
    if issubclass(cls, BaseModel):
        return dict(cls.model_fields)
    annotations = field_annotations(cls)
    return {
        field.name: FieldInfo.from_annotated_attribute(annotations[field.name], field)
        for field in dataclasses.fields(cls)
        if field.init
    }


def _key(name: str, info: FieldInfo) -> str:
    """What the model calls this field in its input."""
    alias = info.validation_alias
    aliases = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return next((each for each in aliases if isinstance(each, str)), name)


def _choices(kind: Any) -> list[Any]:
    if kind is bool:
        return [True, False]
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return list(kind) if isinstance(kind, type) and issubclass(kind, Enum) else []
