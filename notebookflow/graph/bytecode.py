"""What a function's compiled code shows, for when it has no annotation, or no source to read."""

from __future__ import annotations

import contextlib
import dis
import inspect
from collections.abc import Iterator, Mapping
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

from notebookflow.events.records import is_record

_IDLE = ("RESUME", "NOP", "RETURN_VALUE", "RETURN_CONST", "LOAD_CONST")


def does_nothing(code: CodeType) -> bool:
    return all(step.opname in _IDLE and not step.argval for step in dis.get_instructions(code))


def ends_in_ellipsis(code: CodeType) -> bool:
    """`...`, `pass` and `return None` compile alike, and only the width of the last statement tells them apart."""
    *_, (_, _, start, end) = code.co_positions()
    return start is None or end is None or end - start == len("...")


def _returned(code: CodeType) -> Iterator[dis.Instruction]:
    """For each way out, the instruction that makes the result, and the return itself where paths meet at it."""
    for before, step in pairwise(dis.get_instructions(code)):
        if step.opname == "RETURN_VALUE":
            yield from (before, step) if step.is_jump_target else (before,)
        elif step.opname == "RETURN_CONST":
            yield step


def _is_none(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_CONST", "RETURN_CONST") and step.argval is None


def gives_nothing(code: CodeType) -> bool:
    return not code.co_flags & inspect.CO_GENERATOR and all(map(_is_none, _returned(code)))


def may_give_none(code: CodeType) -> bool:
    return any(map(_is_none, dis.get_instructions(code)))


def rebinds(code: CodeType, name: str) -> bool:
    return any(name in _stored(step) for step in dis.get_instructions(code))


def _stored(step: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 one instruction may store two variables, or store one and load another."""
    if step.opname == "STORE_FAST_STORE_FAST":
        return tuple(step.argval)
    if step.opname == "STORE_FAST_LOAD_FAST":
        return (step.argval[0],)
    return (step.argval,) if step.opname in ("STORE_FAST", "STORE_DEREF") else ()


def named_events(function: FunctionType) -> dict[type, bool]:
    """The event classes that a function names, each with whether it seems to give several of them."""
    code, cells = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            cells[name] = cell.cell_contents
    is_lambda = code.co_name == "<lambda>"
    several = bool(code.co_flags & inspect.CO_GENERATOR) or any(
        step.opname in ("BUILD_LIST", "BUILD_TUPLE") for step in _returned(code)
    )
    found = list(_named(code, function.__globals__ | cells, in_loop=False))
    if not (is_lambda or several) and any(in_loop for _, in_loop in found):
        return {}  # Such a `def` may give one event or a list, and only an annotation can say which.
    return {cls: several or in_loop for cls, in_loop in found}


def _named(code: CodeType, names: Mapping[str, Any], in_loop: bool) -> Iterator[tuple[type, bool]]:
    value, loop_end = None, -1
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            value = names.get(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(value, ModuleType):
            value = vars(value).get(step.argval)
        else:
            value = None
        if step.opname == "FOR_ITER":
            loop_end = max(loop_end, step.argval)
        if isinstance(value, type) and is_record(value):
            yield value, in_loop or step.offset < loop_end
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _named(inner, names, in_loop=True)
