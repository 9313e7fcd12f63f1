"""Whether a function only reads attributes of an argument. One that does can share the object with others."""

from __future__ import annotations

import dis
from itertools import pairwise
from types import FunctionType

_REACH_LOCALS = frozenset({"locals", "vars", "eval", "exec", "_getframe", "currentframe", "breakpoint"})


def attributes_read(function: object, position: int) -> frozenset[str] | None:
    """The attributes that it reads of that argument, or None if it might do anything else with it.

    >>> attributes_read(lambda total, sale: total + sale.cents, 1)
    frozenset({'cents'})
    >>> attributes_read(lambda sales, sale: [*sales, sale], 1) is None
    True
    """
    if not isinstance(function, FunctionType) or position >= (code := function.__code__).co_argcount:
        return None
    name, read = code.co_varnames[position], set[str]()
    if name in code.co_cellvars or not _REACH_LOCALS.isdisjoint(code.co_names):
        return None
    for step, following in pairwise(dis.get_instructions(code)):
        # From Python 3.13 one instruction may name two variables, and the last ends up on top of the stack.
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if "FAST" in step.opname and name in names:
            if "LOAD_FAST" not in step.opname or name in names[:-1] or following.opname != "LOAD_ATTR":
                return None
            read.add(following.argval)
    return frozenset(read)
