"""What a function's compiled code shows that it does with an argument. One that only reads it can share it.

Code is looked at when it is about to run, since a reloader can give a function new code at any time.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import NamedTuple

from notebookflow.events.codec import Codec
from notebookflow.graph.handlers import Handler
from notebookflow.graph.stateful import Stateful

CODES_CACHED_MAX = 1024
_REACH_LOCALS = frozenset(
    {"locals", "vars", "eval", "exec", "super", "_getframe", "currentframe", "f_locals", "breakpoint", "set_trace"}
)


class Use(NamedTuple):
    """All that a function does with an argument."""

    attributes: frozenset[str]  # It reads these.
    passes_on: bool = False  # It may return the argument itself.
    is_filter: bool = False  # It returns that or None, and nothing else.


def use_of(function: object, position: int) -> Use | None:
    """None if it might do anything else with that argument.

    >>> use_of(lambda total, sale: total + sale.cents, 1).attributes
    frozenset({'cents'})
    >>> use_of(lambda sale: sale if sale.cents else None, 0).is_filter
    True
    >>> use_of(lambda sales, sale: [*sales, sale], 1) is None
    True
    """
    return _use_in(function.__code__, position) if isinstance(function, FunctionType) else None


@lru_cache(CODES_CACHED_MAX)
def _use_in(code: CodeType, position: int) -> Use | None:
    if position >= code.co_argcount:
        return None
    name, steps = code.co_varnames[position], list(dis.get_instructions(code))
    if name in code.co_cellvars or not _REACH_LOCALS.isdisjoint(code.co_names):
        return None
    returns = {step.offset for step in steps if step.opname == "RETURN_VALUE"}
    read, passes_on = set[str](), False
    is_filter = not code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
    for step, following in pairwise(steps):
        # From Python 3.13 one instruction may name two variables, and the last ends up on top of the stack.
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        is_argument = "FAST" in step.opname and name in names
        is_returned = following.offset in returns or (
            following.opname == "JUMP_FORWARD" and following.argval in returns
        )
        if is_argument:
            if "LOAD_FAST" not in step.opname or name in names[:-1]:
                return None
            if following.opname == "LOAD_ATTR":
                read.add(following.argval)
            elif is_returned:
                passes_on = True
            else:
                return None
        elif is_returned and not (step.opname == "LOAD_CONST" and step.argval is None):
            is_filter = False
        if _hides_a_result(following, returns):
            is_filter = False
    return Use(frozenset(read), passes_on, is_filter and passes_on)


def _hides_a_result(step: dis.Instruction, returns: set[int]) -> bool:
    """Whether it leads out with something that the instruction before it need not have made."""
    if step.opname == "RETURN_CONST":
        return step.argval is not None
    leads_out = step.opcode in dis.hasjrel and step.argval in returns
    return leads_out and (step.opname != "JUMP_FORWARD" or step.is_jump_target)


def leaves_unchanged(uses: Iterable[Use | None], codec: Codec) -> bool:
    """Whether these uses read only fields whose values cannot change."""
    return all(use is not None and use.attributes <= codec.immutable_fields for use in uses)


def fold_only_reads(stage: Stateful, codec: Codec) -> bool:
    """Whether the stage neither changes nor keeps any of its events."""
    uses = [use_of(stage.handler.function, 1)]
    if key := stage.key:
        uses.append(use_of(key.handler.function, 0) if key.handler else Use(frozenset(key.fields)))
    if isinstance(stage.emit, Handler):
        uses.append(use_of(stage.emit.function, 1))
    return leaves_unchanged(uses, codec) and not any(use and use.passes_on for use in uses)
