"""Event classes made by a call. Each prints as its class statement, and the same call gives the same class."""

from __future__ import annotations

import dataclasses
import keyword
import re
import types
import unicodedata
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field

from notebookflow.errors import WiringError
from notebookflow.events.records import per_class

_MODULE_ALIASES = {"datetime": "dt"}  # Columns are often named `date` or `datetime`, which would hide those names.


class Column(NamedTuple):
    annotation: Any
    alias: str | None = None  # Its name in the data, if a field cannot have that name.


class _Printable(type):
    def __repr__(cls) -> str:
        return vars(cls).get("__class_source__") or super().__repr__()


def field_name(label: str, taken: Collection[str] = ()) -> str:
    """`label` itself if a field can be named so, and else the nearest name that is not taken.

    >>> [field_name(label) for label in ("Price", "Unit Price ($)", "class", "json", "2026")]
    ['Price', 'unit_price', 'class_', 'json_', 'column_2026']
    """
    name = unicodedata.normalize("NFKC", label)
    if not name.isidentifier() or name.startswith("_"):
        words = "".join(letter if f"_{letter}".isidentifier() else " " for letter in name.lower())
        name = "_".join(words.split()).strip("_")
    if not name.isidentifier() or name.startswith(("model_dump", "model_validate")):
        name = f"column_{name}".rstrip("_")
    if keyword.iskeyword(name) or hasattr(BaseModel, name) or name == "Config":
        name += "_"
    numbered = (f"{name.rstrip('_')}_{number}" for number in range(2, len(taken) + 3))
    return next(each for each in (name, *numbered) if each not in taken)


def columns_named(annotations: Mapping[str, Any]) -> dict[str, Column]:
    """A field for each of a table's columns. One that has to be renamed keeps its label as an alias."""
    # In a class statement, a field with a default hides a type of the same name from the lines after it.
    hidden = {"Field", *re.findall(r"(?<![.\w])\w+", " ".join(_text(each, set()) for each in annotations.values()))}
    kept = {label for label in annotations if field_name(label) == label} - hidden
    columns: dict[str, Column] = {}
    for label, annotation in annotations.items():
        name = label if label in kept else field_name(label + "_" * (label in hidden), {*kept, *columns, *hidden})
        columns[name] = Column(annotation, None if name == label else label)
    return columns


def make_model(name: str, columns: Mapping[str, Column], base: type = BaseModel, module: str = __name__) -> Any:
    """A subclass of the model or dataclass `base`. A field that may be None may also be left out."""
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise WiringError(f"{name!r} cannot name an event class. Give a name such as 'Sale'.")
    try:
        return _made(name, tuple(columns.items()), base, module)
    except TypeError:  # An annotation that has no hash.
        return _made.__wrapped__(name, tuple(columns.items()), base, module)  # type: ignore[attr-defined]


@per_class
def _made(name: str, columns: tuple[tuple[str, Column], ...], base: Any, module: str) -> Any:
    is_model = issubclass(base, BaseModel)
    body: dict[str, Any] = {"__module__": module, "__annotations__": {field: it.annotation for field, it in columns}}
    imports: set[str] = set()
    lines = [f"class {name}({_text(base, imports)}):"]
    if any(column.alias is not None for _, column in columns):
        body["model_config"] = ConfigDict(validate_by_name=True)
        imports |= {"from pydantic import ConfigDict", "from pydantic import Field"}
        lines += ["    model_config = ConfigDict(validate_by_name=True)", ""]
    for field, (annotation, alias) in columns:
        default = [None] if type(None) in get_args(annotation) else []
        line = f"    {field}: {_text(annotation, imports)}"
        if alias is not None:
            body[field] = Field(*default, alias=alias)
            line += f" = Field({'None, ' * len(default)}alias={alias!r})"
        elif default:
            body[field] = None
            line += " = None"
        lines.append(line)
    lines += [] if columns else ["    pass"]
    if not is_model:
        frozen = base.__dataclass_params__.frozen
        imports.add("from dataclasses import dataclass")
        lines.insert(0, f"@dataclass({'frozen=True, ' * frozen}kw_only=True)")
    body["__class_source__"] = "\n".join([*_merged(imports), "", "", *lines]).lstrip()
    meta = type(base) if isinstance(base, _Printable) else type("Printable", (_Printable, type(base)), {})
    made = meta(name, (base,), body)
    return made if is_model else dataclasses.dataclass(frozen=frozen, kw_only=True)(made)


def _merged(imports: set[str]) -> list[str]:
    names: dict[str, list[str]] = {}
    for line in sorted(imports, key=lambda line: (line.startswith("from"), line)):
        start, _, name = line.rpartition(" ")
        names.setdefault(start, []).append(name)
    return [f"{start} {', '.join(each)}" for start, each in names.items()]


def _text(annotation: Any, imports: set[str]) -> str:
    """An annotation as source. What that needs is added to `imports`."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if annotation is type(None) or annotation is ...:
        return "..." if annotation is ... else "None"
    if origin in (Union, types.UnionType):
        return " | ".join(_text(part, imports) for part in parts)
    if origin is Literal:
        values = [f"{_text(type(it), imports)}.{it.name}" if hasattr(it, "name") else repr(it) for it in parts]
        return f"{_text(origin, imports)}[{', '.join(values)}]"
    if origin is not None:
        return f"{_text(origin, imports)}[{', '.join(_text(part, imports) for part in parts)}]"
    if isinstance(annotation, type(Field())):
        return ", ".join(_text(rule, imports) for rule in annotation.metadata) or "None"
    if dataclasses.is_dataclass(annotation) and not isinstance(annotation, type):  # A rule inside `Annotated`.
        given = [f"{name}={_text(value, imports)}" for name, value in _values(annotation) if value is not None]
        return f"{_text(type(annotation), imports)}({', '.join(given)})"
    if not hasattr(annotation, "__name__"):
        return repr(annotation)
    module, name = annotation.__module__, "Annotated" if annotation is Annotated else annotation.__name__
    if module in _MODULE_ALIASES:
        imports.add(f"import {module} as {_MODULE_ALIASES[module]}")
        return f"{_MODULE_ALIASES[module]}.{name}"
    if module not in ("builtins", "__main__"):
        imports.add(f"from {'pydantic' if module.startswith('pydantic.') else module} import {name}")
    return name


def _values(rule: Any) -> list[tuple[str, Any]]:
    return [(field.name, getattr(rule, field.name)) for field in dataclasses.fields(rule)]
