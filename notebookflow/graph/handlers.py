"""What can be known of a user's function without calling it: its types, its source, and whether it is a sketch."""

from __future__ import annotations

import ast
import collections.abc as abc
import functools
import inspect
import textwrap
import typing
from collections.abc import Callable
from functools import cached_property
from hashlib import sha256
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple, get_args, get_origin

from notebookflow.errors import WiringError
from notebookflow.events.records import is_record
from notebookflow.events.schema import alternatives, types_in_scope
from notebookflow.graph import bytecode
from notebookflow.secrecy import scrub

_MANY = (list, tuple, abc.Iterator, abc.Iterable, abc.Generator, abc.Sequence)


class Returns(NamedTuple):
    """What a return annotation promises."""

    classes: tuple[type, ...]
    optional: bool = False
    many: bool = False


class Handler:
    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise WiringError(f"A handler must be a function, not {function!r}. Give options by keyword.")
        self.function = function
        inner: Any = function
        while isinstance(inner, functools.partial) or hasattr(inner, "__wrapped__"):
            inner = inner.func if isinstance(inner, functools.partial) else inner.__wrapped__
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        self.plain: Any = inner if inspect.isroutine(inner) or inspect.isclass(inner) else type(inner).__call__
        self.globals: dict[str, Any] = getattr(self.plain, "__globals__", {})
        self._locals = types_in_scope(self.plain)
        # Read now: the file may be edited while this definition lives on.
        self.source = _source_of(self.plain)

    @cached_property
    def shown_source(self) -> str:
        """The source as a manifest may hold it."""
        return scrub(self.source)

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def parameters(self) -> list[inspect.Parameter]:
        """Those that can be given by position."""
        return [each for each in self.signature.parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]

    def expect(self, stage: str, *arguments: str) -> None:
        """Refuse a function that cannot be called with these arguments."""
        if inspect.iscoroutinefunction(self.plain) or inspect.isasyncgenfunction(self.plain):
            raise WiringError(f"{stage!r}: {self.name} is async, but handlers are plain functions.")
        try:
            self.signature.bind(*arguments)
        except TypeError:
            raise WiringError(f"{stage!r}: {self.name} must take ({', '.join(arguments)}).") from None
        except ValueError:  # A builtin that does not publish its signature.
            pass

    def hint(self, stage: str, position: int | None) -> Any:
        """The annotation of a parameter or, for None, of the result. `Parameter.empty` if there is none."""
        if position is None:
            annotation = self.plain if inspect.isclass(self.plain) else self.signature.return_annotation
        else:
            annotation = self.parameters[position].annotation if position < len(self.parameters) else Any
        try:
            holder = SimpleNamespace(__annotations__={"it": annotation})
            return typing.get_type_hints(holder, self.globals, self._locals)["it"]
        except NameError as error:
            raise WiringError(f"{stage!r} has an annotation that cannot be resolved: {error}.") from None

    def takes(self, stage: str, position: int) -> tuple[type, ...]:
        """The event classes that a parameter accepts; `object` accepts any."""
        hint = self.hint(stage, position)
        if hint is inspect.Parameter.empty:
            name = self.parameters[position].name
            raise WiringError(
                f"{stage!r} does not say what it takes. Annotate its parameter {name!r} with an event class."
            )
        options = [object if each is Any else each for each in alternatives(hint) if each is not type(None)]
        return event_classes(stage, "takes", options, object)

    def returns(self, stage: str) -> Returns:
        hint = self.hint(stage, None)
        if hint is inspect.Parameter.empty:
            raise WiringError(
                f"{stage!r} does not say what it emits. Annotate what {self.name} returns, or give emits=."
            )
        return returns_of(stage, hint)

    def builds(self, stage: str) -> Returns | None:
        """What it returns by its annotation or, with none, by the one event class that its code names."""
        if self.hint(stage, None) is not inspect.Parameter.empty:
            return self.returns(stage)
        if not isinstance(self.plain, FunctionType) or bytecode.gives_nothing(self.plain.__code__):
            return None
        if len(named := bytecode.named_events(self.plain)) != 1:
            return None
        return Returns(tuple(named), bytecode.may_give_none(self.plain.__code__), any(named.values()))

    @property
    def works_in_place(self) -> bool:
        """It has no result to give, and does not assign its first parameter as if it had forgotten to return that."""
        code = getattr(self.plain, "__code__", None)
        if code is None or not self.parameters or hasattr(self.function, "__wrapped__"):
            return False
        return bytecode.gives_nothing(code) and not bytecode.rebinds(code, self.parameters[0].name)

    @cached_property
    def _tree(self) -> ast.AST | None:
        try:
            return ast.parse(self.source).body[0] if self.source and self.name != "<lambda>" else None
        except SyntaxError:
            return None

    @cached_property
    def is_placeholder(self) -> bool:
        code = getattr(self.plain, "__code__", None)
        if code is None or not bytecode.does_nothing(code):
            return False
        if not isinstance(self._tree, ast.FunctionDef):
            return self.name != "<lambda>" and bytecode.ends_in_ellipsis(code)
        last = self._tree.body[-1]
        return isinstance(last, ast.Expr) and isinstance(last.value, ast.Constant) and last.value.value is ...

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the code, and not with its comments, layout or docstring."""
        if isinstance(tree := self._tree, ast.FunctionDef):
            body = tree.body[1:] if ast.get_docstring(tree) else tree.body
            text = "\n".join(map(ast.unparse, [tree.args, *body]))
        else:
            text = _code_text(getattr(self.plain, "__code__", self.name))
        return sha256(text.encode()).hexdigest()[:16]


def returns_of(stage: str, hint: Any) -> Returns:
    options = alternatives(hint)
    present = [option for option in options if option is not type(None)]
    many = [option for option in present if get_origin(option) in _MANY]
    if many and many != present:
        raise WiringError(f"{stage!r} returns either one event or several. Return a list in both cases.")
    if many:
        items = [item for each in many for item in get_args(each)[: None if get_origin(each) is tuple else 1]]
        present = [option for item in items for option in alternatives(item) if option not in (type(None), ...)]
    if not present:
        raise WiringError(f"{stage!r} returns no events. A stage that only consumes them is an @nf.sink.")
    return Returns(event_classes(stage, "emits", present), type(None) in options, bool(many))


def event_classes(stage: str, verb: str, options: list[Any], *also: type) -> tuple[type, ...]:
    for option in options:
        if not is_record(option) and option not in also:
            name = getattr(option, "__name__", option)
            raise WiringError(f"{stage!r} {verb} {name}, but an event is a pydantic model or a dataclass.")
    return tuple(dict.fromkeys(options))


def _source_of(function: Any) -> str:
    try:
        return textwrap.dedent(inspect.getsource(function)) if inspect.isroutine(function) else ""
    except (OSError, TypeError, SyntaxError):
        return ""


def _code_text(part: Any) -> str:
    if isinstance(part, CodeType):
        return f"{part.co_code.hex()} {part.co_names} {[_code_text(each) for each in part.co_consts]}"
    return repr(sorted(map(repr, part)) if isinstance(part, frozenset) else part)
