"""A class's annotations as a schema: plain JSON that says how its values are stored.

The manifest holds these, so an archive is read with none of the user's code. A type that cannot be stored
exactly is refused here, which is when the flow is built.
"""

from __future__ import annotations

import collections.abc as abc
import dataclasses
import datetime as dt
import pathlib
import sys
import types
import typing
from collections import Counter, OrderedDict, deque
from enum import Enum, Flag
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import pydantic

from notebookflow.events import tagged
from notebookflow.events.records import is_named_tuple, is_record, per_class, record_class
from notebookflow.events.tagged import Unstorable

Schema = dict[str, Any]

INT64 = range(-(2**63), 2**63)
SCALARS: dict[str, type] = {
    cls.__name__: cls for cls in (bool, int, float, str, bytes, dt.date, dt.datetime, dt.timedelta)
}
COLLECTIONS: dict[str, type] = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
_ANY: Schema = {"type": "any"}
_UNTYPED_CONTAINERS = (
    *COLLECTIONS.values(), dict, deque, OrderedDict, Counter,
    abc.Sequence, abc.MutableSequence, abc.Mapping, abc.MutableMapping, abc.Set, abc.MutableSet,
)  # fmt: skip
# Pydantic's names for plain values with a rule attached.
_STANDS_FOR: dict[str, Any] = {
    **dict.fromkeys(["AwareDatetime", "NaiveDatetime", "PastDatetime", "FutureDatetime"], dt.datetime),
    **dict.fromkeys(["PastDate", "FutureDate"], dt.date),
    **dict.fromkeys(["JsonValue", "Json", "IPvAnyAddress", "IPvAnyNetwork", "IPvAnyInterface"], Any),
    "EmailStr": str,
}


def event_type(cls: type) -> str:
    """The name by which events of this class match: its `event_type`, or else its own name.

    A subclass does not inherit `event_type`: it would pass for its base, and come back as that.
    """
    declared = None if "event_type" in record_class(cls).fields else vars(generic_origin(cls)).get("event_type")
    return (
        declared + cls.__name__.removeprefix(generic_origin(cls).__name__)
        if isinstance(declared, str)
        else cls.__name__
    )


def generic_origin(cls: type) -> type:
    """`Box` for the model `Box[int]`, and any other class itself."""
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


@per_class
def is_definition_of(kind: type, cls: type) -> bool:
    """Whether instances of `kind` can stand for those of the record or enum `cls`, as after a cell is run again."""
    if kind is cls or kind is generic_origin(cls):
        return True
    if issubclass(cls, Enum):
        return issubclass(kind, Enum) and kind.__name__ == cls.__name__
    if not is_record(kind) or issubclass(kind, cls) or event_type(kind) != event_type(cls):
        return False
    try:
        same_shape = shape(describe(kind)[0]) == shape(describe(cls)[0])
    except Unstorable:
        return False
    return same_shape and record_class(kind).is_model == record_class(cls).is_model


@per_class
def describe(cls: type) -> tuple[Schema, dict[str, type]]:
    """The schema of a record class, and by name every record and enum class in it."""
    walk = _Walk()
    return walk.record(cls) | {"event_type": event_type(cls)}, walk.classes


def shape(schema: Schema) -> Schema:
    """A schema less its class names and enum members: equal shapes read each other's columns."""
    bare = {key: part for key, part in schema.items() if key not in ("class", "event_type", "members")}
    for key in ("of", "key"):
        if key in bare:
            bare[key] = shape(bare[key])
    if "fields" in bare:
        bare["fields"] = [[name, shape(field)] for name, field in bare["fields"].items()]
    if "options" in bare:
        bare["options"] = [[option["class"], shape(option)] for option in bare["options"]]
    return bare


def type_text(schema: Schema) -> str:
    """A schema as its annotation would read."""
    match schema["type"]:
        case "optional":
            return f"{type_text(schema['of'])} | None"
        case "union":
            return " | ".join(map(type_text, schema["options"]))
        case "dict":
            return f"dict[{type_text(schema['key'])}, {type_text(schema['of'])}]"
        case "literal":
            return f"Literal{schema['members']}"
        case kind if kind in COLLECTIONS:
            return f"{kind}[{type_text(schema['of'])}]"
    return str(schema.get("class") or schema["type"])


def first_difference(before: Schema, after: Schema, prefix: str = "") -> str:
    """In words, the first way in which two record schemas differ."""
    old, new = before["fields"], after["fields"]
    for name in old | new:
        path = prefix + name
        if name not in old or name not in new:
            return f"field {path!r} is in only one of them"
        if shape(old[name]) != shape(new[name]):
            if old[name]["type"] == new[name]["type"] == "record":
                return first_difference(old[name], new[name], f"{path}.")
            return f"field {path!r} is {type_text(old[name])} in one and {type_text(new[name])} in the other"
    return "their fields differ in order or in which have defaults"


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union, or the annotation alone, without aliases and `Annotated` wrappers."""
    if getattr(annotation, "__module__", "").startswith("pydantic."):
        annotation = _STANDS_FOR.get(getattr(annotation, "__name__", ""), annotation)
    origin = get_origin(annotation)
    if origin in (Union, types.UnionType):
        return list(dict.fromkeys(option for part in get_args(annotation) for option in alternatives(part)))
    if origin in (Annotated, typing.Final, typing.Required, typing.NotRequired):
        return alternatives(get_args(annotation)[0])
    if isinstance(annotation, typing.NewType):
        return alternatives(annotation.__supertype__)
    if type(origin or annotation).__name__ == "TypeAliasType":
        return alternatives(_aliased(origin or annotation, get_args(annotation)))
    return [type(None) if annotation is None else annotation]


def _aliased(alias: Any, arguments: tuple[Any, ...]) -> Any:
    """What a type alias stands for, with its quoted names resolved and its type variables filled in."""
    holder = types.SimpleNamespace(__annotations__={"value": alias.__value__})
    names = {each.__name__: each for each in (alias, *alias.__type_params__)}
    try:
        value = typing.get_type_hints(holder, getattr(sys.modules.get(alias.__module__), "__dict__", {}), names)[
            "value"
        ]
    except NameError as error:
        raise Unstorable(f"has an annotation that cannot be resolved: {error}") from None
    given = dict(zip(alias.__type_params__, arguments, strict=False))
    if isinstance(value, typing.TypeVar):
        return given.get(value, value)
    variables = getattr(value, "__parameters__", ())
    return value[tuple(given.get(each, each) for each in variables)] if given and variables else value


def types_in_scope(definition: Any) -> dict[str, Any]:
    """For a local class or function, the types local to the functions now running, which its annotations may name."""
    found: dict[str, Any] = {}
    frame = sys._getframe(1) if "<locals>" in getattr(definition, "__qualname__", "") else None
    while frame:
        if frame.f_locals is not frame.f_globals:
            local = frame.f_locals.items()
            found = {name: value for name, value in local if isinstance(value, type) or get_origin(value)} | found
        frame = frame.f_back
    return found


def field_annotations(cls: Any) -> dict[str, Any]:
    try:
        if issubclass(cls, pydantic.BaseModel):
            cls.model_rebuild()
            return {name: field.annotation for name, field in cls.model_fields.items()}
        hints = typing.get_type_hints(cls, localns=types_in_scope(cls) | {cls.__name__: cls})
    except NameError as error:
        raise Unstorable(f"has an annotation that cannot be resolved: {error}") from None
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)} if is_record(cls) else hints


def _common_scalar(members: list[Any]) -> Schema | None:
    """The one typed column that holds all these values, if there is one."""
    kinds = set(map(type, members))
    fits = kinds in ({str}, {bool}) or (kinds == {int} and all(member in INT64 for member in members))
    return {"type": kinds.pop().__name__} if fits else None


class _Walk:
    def __init__(self) -> None:
        self.classes: dict[str, type] = {}
        self._open: list[Any] = []
        self._open_containers: list[Any] = []  # A recursive alias comes back to one of these.

    def record(self, cls: Any) -> Schema:
        access = record_class(cls)
        if getattr(cls, "__private_attributes__", None):
            names = ", ".join(cls.__private_attributes__)
            raise Unstorable(f"has private attributes ({names}), which a replay would lack. Use fields or properties")
        self._note(cls)
        schema: Schema = {"type": "record", "class": cls.__name__, "fields": self._fields(cls)}
        if access.is_model and (unset := [name for name, field in cls.model_fields.items() if not field.is_required()]):
            schema["defaults"] = unset
        if access.has_extra:
            schema["extra"] = True
        return schema

    def _fields(self, cls: Any) -> dict[str, Schema]:
        fields = {}
        self._open.append(cls)
        outer, self._open_containers = self._open_containers, []
        for name, annotation in field_annotations(cls).items():
            try:
                if name.startswith("_") and is_record(cls):
                    raise Unstorable("starts with '_', which marks envelope columns. Rename it")
                fields[name] = self._union(alternatives(annotation))
            except Unstorable as error:
                raise error.under(name) from None
        self._open.pop()
        self._open_containers = outer
        return fields

    def _note(self, cls: type) -> None:
        known = self.classes.setdefault(cls.__name__, cls)
        if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
            raise Unstorable(f"uses a second class named {cls.__name__}. Rename one of them")
        if known is not cls and cls not in self._open and not is_definition_of(cls, known):
            raise Unstorable(f"uses a second definition of {cls.__name__}. Run the cells that define the events again")

    def _union(self, options: list[Any]) -> Schema:
        schemas = [self._single(option) for option in options if option is not type(None)]
        if len(schemas) == 1:
            schema = schemas[0]
        elif schemas and all(option["type"] == "record" for option in schemas):
            schema = {"type": "union", "options": schemas}
        else:
            schema = _ANY
        return {"type": "optional", "of": schema} if type(None) in options and schema != _ANY else schema

    def _single(self, annotation: Any) -> Schema:
        origin, name = get_origin(annotation), getattr(annotation, "__name__", str(annotation))
        if annotation in (Any, object, dt.time) or annotation in self._open or annotation in self._open_containers:
            return _ANY
        if isinstance(annotation, typing.TypeVar):
            self._parts(annotation, annotation.__constraints__ or (annotation.__bound__,))
            return _ANY
        if is_record(origin):  # A generic dataclass, whose instances do not know their type arguments.
            self._parts(annotation, get_args(annotation))
            return self._single(origin)
        if origin is Literal:
            return self._literal(get_args(annotation))
        if (origin or annotation) in _UNTYPED_CONTAINERS:
            return self._container(annotation)
        if annotation in SCALARS.values():
            return {"type": name}
        if annotation is pathlib.Path:
            return _ANY
        if annotation is tagged.textual_class(name):
            return {"type": "text", "of": {"type": name}, "class": name}
        if isinstance(annotation, type) and issubclass(annotation, Enum):
            return self._enum(annotation)
        if is_record(annotation):
            return self.record(annotation)
        if is_named := is_named_tuple(origin or annotation):
            self._note(origin or annotation)
        if is_named or hasattr(origin or annotation, "__required_keys__"):  # A TypedDict, from either typing module.
            self._parts(annotation, get_args(annotation))
            if origin not in self._open:
                self._fields(origin or annotation)
            return _ANY
        if hasattr(origin or annotation, "get_secret_value"):
            raise Unstorable(
                f"is a {name}: storing it would leak it, and masking it would break replay. Keep secrets out of events"
            )
        raise Unstorable(f"is a {name}, which cannot be stored exactly. Use plain values, models or dataclasses")

    def _literal(self, values: tuple[Any, ...]) -> Schema:
        for value in values:
            if isinstance(value, Enum):
                self._note(type(value))
        present = [value for value in values if value is not None]
        if not (stored := _common_scalar(present)):
            return _ANY
        schema = {"type": "literal", "of": stored, "members": present}
        return {"type": "optional", "of": schema} if None in values else schema

    def _enum(self, cls: type[Enum]) -> Schema:
        self._note(cls)
        members = [member.value for member in cls]
        if self._config().get("use_enum_values") or issubclass(cls, Flag) or not (stored := _common_scalar(members)):
            return _ANY
        return {"type": "enum", "class": cls.__name__, "of": stored, "members": members}

    def _config(self) -> Any:
        """The pydantic settings in force: a plain dataclass or TypedDict takes those of the class around it."""
        configs = (getattr(cls, "model_config", getattr(cls, "__pydantic_config__", None)) for cls in self._open[::-1])
        return next((config for config in configs if config is not None), {})

    def _parts(self, annotation: Any, arguments: tuple[Any, ...]) -> list[Schema]:
        self._open_containers.append(annotation)
        parts = [self._union(alternatives(argument)) for argument in arguments if argument is not ...]
        self._open_containers.pop()
        return parts

    def _container(self, annotation: Any) -> Schema:
        kind, arguments = get_origin(annotation) or annotation, get_args(annotation)
        parts = self._parts(annotation, arguments)
        if kind is dict and parts:
            return {"type": "dict", "key": parts[0], "of": parts[1]}
        if parts and kind in COLLECTIONS.values() and (kind is not tuple or ... in arguments):
            return {"type": kind.__name__, "of": parts[0]}
        return _ANY
