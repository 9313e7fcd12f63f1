"""Which notebook cell made a widget. Jupyter never tells the kernel that an output is gone, but a re-run implies it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable

from IPython.core.getipython import get_ipython

_made: dict[Hashable, tuple[object, list[Callable[[], None]]]] = {}  # By cell: its execution, and what to close.


def claim(title: str, close: Callable[[], None]) -> None:
    """Close what earlier executions of the current cell made, and have `close` called at its next one.

    Outside IPython there are no cells, and a widget takes over from the last one with its title.
    """
    shell = get_ipython()
    cell: Hashable
    execution: object
    if shell is None:
        cell, execution = title, object()
    elif threading.current_thread() is not threading.main_thread():
        return  # Made by another widget, which closes it.
    elif request := getattr(shell, "parent_header", None):
        if request["header"]["msg_type"] != "execute_request":
            return
        cell, execution = request["metadata"].get("cellId") or request["content"]["code"], request["header"]["msg_id"]
    else:
        cell, execution = (title, shell.user_ns["In"][-1]), shell.last_execution_result
    earlier, closers = _made.get(cell, (execution, []))
    if earlier != execution:
        while closers:
            closers.pop()()
    _made[cell] = execution, [*closers, close]


def is_in_jupyterlab() -> bool:
    """JupyterLab and Notebook 7 list the deleted cells in each request to run one."""
    return "deletedCells" in getattr(get_ipython(), "parent_header", {}).get("metadata", {})


def output_forgetter(value: object) -> Callable[[], None]:
    """A function that drops `value` from IPython's `Out[n]` and `_n`, if it is the current cell's result."""
    shell, identity = get_ipython(), id(value)
    number = shell.displayhook.prompt_count if shell else None

    def forget() -> None:
        if shell:
            for names, key in ((shell.user_ns.get("_oh", {}), number), (shell.user_ns, f"_{number}")):
                if id(names.get(key)) == identity:
                    del names[key]
            if id(shell.user_ns_hidden.get(f"_{number}")) == identity:
                del shell.user_ns_hidden[f"_{number}"]

    return forget
