"""A hash of everything that a stage's code can reach. It is the same in another process, and after a comment is edited.

Two stages that differ must never share one, so whatever cannot be read through is `Unreadable`, not skipped.
"""

from __future__ import annotations

import copyreg
import dataclasses
import dis
import sys
import types
from enum import Enum
from functools import cached_property, lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any, ForwardRef, NamedTuple, TypeVar, get_args, get_origin

from pydantic import BaseModel

from notebookflow.graph.effects import Effect
from notebookflow.graph.handlers import Handler
from notebookflow.graph.keys import Key
from notebookflow.graph.resilience import Policy
from notebookflow.graph.stages import Stage

PARTS_MAX = 100_000
BYTES_MAX = 32 * 2**20
CODES_CACHED_MAX = 4096

_VERSIONED = frozenset({"notebookflow", "pydantic", "pydantic_core", "annotated_types", "numpy", "pandas", "pyarrow"})
_SCALARS = (type(None), bool, int, float, complex, str, type(...), type(NotImplemented))
# Ways to reach code or settings that no name in the bytecode leads to.
_OPEN_ENDED_BUILTINS = frozenset({"eval", "exec", "globals", "open", "__import__"})
_OPEN_ENDED_NAMES = frozenset({"environ", "getenv", "import_module", "read_text", "read_bytes", "argv", "__globals__"})
_INDIRECT = frozenset({"getattr", "vars", "__dict__", "attrgetter", "methodcaller"})
# What Python and pydantic derive from the rest of a class, or cache on it.
_DERIVED = frozenset(
    {"__doc__", "__module__", "__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "__signature__",
     "__annotations__", "__dataclass_fields__", "__dataclass_params__", "__class_vars__", "_abc_impl",
     "_value2member_map_", "__abstractmethods__"}
)  # fmt: skip
_NO_PART_OF_STATE = ("catalog", "executor", "feed", "middleware", "on_error")


class Unreadable(Exception):
    """Why some code has no fingerprint."""


class Fingerprint(NamedTuple):
    digest: str
    reached: dict[int, Any]  # By id, the objects that the code can reach.


def fingerprint(value: Any) -> Fingerprint:
    walk = _Walk()
    try:
        walk.add([sys.version_info[:2], value])
        walk.add_modules()
    except Unreadable:
        raise
    except Exception as error:
        raise Unreadable(f"names something that cannot be read ({error})") from None
    return Fingerprint(walk.hash.hexdigest(), walk.reached)


def _release(module: Any) -> str | None:
    """For a module that is known by its version, and not read: its name and that version."""
    package = str(module).partition(".")[0]
    if package in _VERSIONED:
        return f"{module} {getattr(sys.modules.get(package), '__version__', '')}"
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_shadowed = file.endswith(".py") and not Path(file).is_relative_to(Path(dis.__file__).parent)
    return module if package in sys.stdlib_module_names and not is_shadowed else None


def _published(value: Any) -> str | None:
    """The full name of a class or function that such a module has under it."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not isinstance(name, str) or not (release := _release(module)):
        return None
    found: Any = sys.modules.get(str(module))
    for part in name.split("."):
        found = getattr(found, part, None)
    return f"{release} {name}" if found is value or (module == "builtins" and isinstance(value, type)) else None


class _Code(NamedTuple):
    text: str
    globals: tuple[str, ...]
    names: frozenset[str]


def _constant(value: Any) -> str:
    if isinstance(value, types.CodeType):
        return _read_code(value).text
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


@lru_cache(CODES_CACHED_MAX)
def _read_code(code: types.CodeType) -> _Code:
    """Constants count by value and not by number, which leaves out the docstring."""
    steps: list[Any] = [code.co_argcount, code.co_kwonlyargcount, code.co_flags & 0x3AC, code.co_varnames]
    named, names = list[str](), set(code.co_names)
    for step in dis.get_instructions(code):
        is_constant = step.opcode in dis.hasconst and step.arg is not None
        steps.append((step.opname, _constant(code.co_consts[step.arg or 0]) if is_constant else step.argval))
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            named.append(step.argval)
        elif step.opname == "IMPORT_NAME" and not _release(step.argval):
            raise Unreadable(f"imports {step.argval or 'a module'} as it runs")
    for inner in (_read_code(each) for each in code.co_consts if isinstance(each, types.CodeType)):
        named += inner.globals
        names |= inner.names
    return _Code(repr([steps, code.co_exceptiontable]), tuple(dict.fromkeys(named)), frozenset(names))


class _Walk:
    def __init__(self) -> None:
        self.hash = sha256()
        self.reached: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}
        self._modules: list[types.ModuleType] = []
        self._names: set[str] = set()
        self._parts = self._bytes = 0

    def _write(self, label: str, data: bytes | bytearray = b"") -> None:
        self._parts, self._bytes = self._parts + 1, self._bytes + len(label) + len(data)
        self._check_size(0, 0)
        self.hash.update(f"{len(label)} {len(data)} {label}".encode(errors="surrogatepass") + data)

    def _check_size(self, parts: int, size: int) -> None:
        if self._parts + parts > PARTS_MAX or self._bytes + size > BYTES_MAX:
            raise Unreadable(f"names more than {PARTS_MAX:,} values or {BYTES_MAX:,} bytes")

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in _SCALARS:
            return self._write(repr(value))
        if kind in (bytes, bytearray):
            return self._write(kind.__name__, value)
        if kind not in (tuple, frozenset):  # Whether two equal ones are one object varies, and means nothing.
            if id(value) in self._numbers:
                return self._write(f"again {self._numbers[id(value)]}")
            self._numbers[id(value)], self.reached[id(value)] = len(self._numbers), value
        if kind in (list, tuple, set, frozenset, dict, types.MappingProxyType):
            self._check_size(len(value), 0)
            parts = sorted(value, key=repr) if kind in (set, frozenset) else value
            parts = parts if kind in (list, tuple, set, frozenset) else [*value, *value.values()]
        else:
            parts = self._parts_of(value)
        self._write(f"{kind.__name__} {len(parts)}")
        for part in parts:
            self.add(part)

    def add_modules(self) -> None:
        """Of the user's own modules, every attribute whose name occurs in any of the code."""
        done: set[tuple[int, str]] = set()
        while due := [
            (place, name)
            for place, module in enumerate(self._modules)
            for name in sorted(self._names & vars(module).keys())
            if (place, name) not in done
        ]:
            done.update(due)
            self.add([(name, vars(self._modules[place])[name]) for place, name in due])
        if self._modules and (self._names & _INDIRECT or any("__getattr__" in vars(each) for each in self._modules)):
            raise Unreadable(f"may look names up in {self._modules[0].__name__} as it runs")

    def _parts_of(self, value: Any) -> list[Any]:
        if isinstance(value, types.ModuleType):
            if not (release := _release(value.__name__)):
                self._modules.append(value)
            return [release]
        if get_origin(value) is not None:
            return [get_origin(value), get_args(value)]
        if isinstance(value, Effect):  # A refold reads its recorded results, and never runs its body.
            defaults = [each.default for each in value.handler.signature.parameters.values()]
            simple = [each if isinstance(each, str | int | float | Enum) else None for each in defaults]
            names = list(value.handler.signature.parameters)
            return [value.name, value.version, names, simple, value.handler.hint(value.name, None)]
        if isinstance(value, Stage):
            fields = (field.name for field in dataclasses.fields(value) if field.name not in _NO_PART_OF_STATE)
            return [type(value), *(getattr(value, name) for name in fields)]
        if callable(value) and (name := _published(value)):
            if value.__name__ in _OPEN_ENDED_NAMES:
                raise Unreadable(f"uses {value.__name__}")
            return [name]
        if isinstance(value, type):
            return self._class(value)
        return self._function(value) if isinstance(value, types.FunctionType) else self._instance(value)

    def _function(self, function: types.FunctionType) -> list[Any]:
        code, scope = _read_code(function.__code__), function.__globals__
        builtins = set(code.globals) - scope.keys()
        if found := (builtins & _OPEN_ENDED_BUILTINS) | (code.names & _OPEN_ENDED_NAMES):
            raise Unreadable(f"uses {min(found)} in {function.__name__}")
        self._names |= code.names
        return [
            code.text,
            function.__defaults__,
            function.__kwdefaults__,
            dict(function.__annotations__),
            dict(vars(function)),
            [cell.cell_contents for cell in function.__closure__ or ()],
            {name: scope[name] for name in code.globals if name in scope},
        ]

    def _class(self, cls: Any) -> list[Any]:
        if not cls.__flags__ & 1 << 9:  # Not a heap type, so it has no Python code.
            if release := _release(cls.__module__):
                return [release, cls.__qualname__]
            raise Unreadable(f"names the compiled class {cls.__name__}")
        own = {name: part for name, part in vars(cls).items() if name not in _DERIVED and "__pydantic_" not in name}
        parts = [cls.__name__, type(cls), cls.__bases__, own, dict(vars(cls).get("__annotations__", {}))]
        for field in getattr(cls, "__pydantic_fields__", {}).values():
            parts += [field.annotation, field.default, field.default_factory, field.metadata, field.validation_alias]
        if decorators := vars(cls).get("__pydantic_decorators__"):
            groups = (getattr(decorators, field.name) for field in dataclasses.fields(decorators))
            parts.append([(name, each.info) for group in groups for name, each in group.items()])
        return parts

    def _instance(self, value: Any) -> list[Any]:
        kind = type(value)
        match value:
            case Handler():
                return [value.function]
            case Key():
                return [value.fields, value.is_tuple, value.handler]
            case Policy() if _published(kind):  # It decides when a call is made, not what comes of it.
                return [kind]
            case Enum():
                return [kind, value.name, value.value, {n: v for n, v in vars(value).items() if n[0] != "_"}]
            case BaseModel():
                return [kind, value.__getstate__()]
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget, value.fset, value.fdel]
            case cached_property():
                return [value.func]
            case types.MethodType():
                return [value.__func__, value.__self__]
            case types.MemberDescriptorType() | types.GetSetDescriptorType() | TypeVar():
                return [value.__name__]
            case ForwardRef():
                return [value.__forward_arg__]
        if kind.__name__ == "_lru_cache_wrapper":
            return [value.__wrapped__]
        if kind.__module__ == "numpy":
            self._check_size(0, getattr(value, "nbytes", 0))
        # The copy protocol says what an object is made of, and refuses locks, files and connections.
        reducer: Any = copyreg.dispatch_table.get(kind)
        reduced = reducer(value) if reducer else value.__reduce_ex__(2)
        if isinstance(reduced, str):
            if not (release := _release(getattr(value, "__module__", None) or kind.__module__)):
                raise Unreadable(f"names {reduced}, whose code cannot be read")
            return [release, reduced]
        own = None if _release(kind.__module__) else dict(getattr(value, "__dict__", {}))
        return [kind, own, *reduced[:3], *(list(items or ()) for items in reduced[3:5])]
