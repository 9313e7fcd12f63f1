"""What the shortcuts that work on columns have in common: no handler, and an output model that they make."""

from __future__ import annotations

import keyword
import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NoReturn

import pydantic
from pydantic import BaseModel, ConfigDict

from notebookflow.errors import WiringError
from notebookflow.events.schema import Schema, describe, field_annotations
from notebookflow.events.tagged import Unstorable
from notebookflow.graph.handlers import event_classes


def no_handler(*arguments: Any) -> NoReturn:
    raise TypeError("This stage works on columns and has no function to call. Run it in a flow.")


def fields_of(stage: str, cls: type) -> dict[str, tuple[Any, Schema]]:
    """Each field's annotation and schema."""
    event_classes(stage, "takes", [cls])
    try:
        schemas = describe(cls)[0]["fields"]
    except Unstorable as error:
        raise WiringError(f"{stage!r} takes {cls.__name__}, which cannot be journaled: {error}.") from None
    return {name: (annotation, schemas[name]) for name, annotation in field_annotations(cls).items()}


def output_model(stage: str, annotations: Mapping[str, Any], *sources: type, extra: bool = False) -> type:
    """A model named after the stage, whose fields are stored as they are in the classes that they come from."""
    from notebookflow.events.models import Column, make_model

    name = "".join(word[0].upper() + word[1:] for word in re.findall(r"[^\W_]+", stage))
    if not name.isidentifier() or keyword.iskeyword(name):
        name = "Output" + re.sub(r"\W", "", name, flags=re.ASCII)
    if name in {each for cls in sources for each in (cls.__name__, *describe(cls)[1])}:
        name += "Row"
    for field in annotations:
        if field.startswith("_") or (field.startswith("model_") and hasattr(BaseModel, field)):
            raise WiringError(f"{stage!r} cannot have a column named {field!r}. Choose another name.")
    by_value = any(getattr(cls, "model_config", {}).get("use_enum_values") for cls in sources)
    columns = {field: Column(annotation) for field, annotation in annotations.items()}
    model: type = make_model(name, columns, _base(by_value, extra), __name__)
    model.__qualname__ = f"output_model.<locals>.{name}"  # So that no variable passes for a later definition of it.
    return model


@cache
def _base(by_value: bool, extra: bool) -> type:
    config = ConfigDict(use_enum_values=by_value, extra="allow" if extra else None)
    return pydantic.create_model("Configured", __config__=config) if by_value or extra else BaseModel


def or_none(annotation: Any) -> Any:
    return annotation | None
