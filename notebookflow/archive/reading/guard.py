"""Good checksums can cover nonsense. Whatever a reader then trips over is an `ArchiveError`, and not a crash."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import Any, TypeVar, cast

import pyarrow as pa

from notebookflow.errors import ArchiveError, FlowError

Method = TypeVar("Method", bound=Callable[..., Any])

_TRIPS = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError, pa.ArrowException)


class BadArgument(FlowError, TypeError, ValueError):
    """The caller is at fault, and not the archive."""


@contextmanager
def guarded(folder: Path) -> Iterator[None]:
    try:
        yield
    except (FlowError, MemoryError):
        raise
    except _TRIPS as error:
        raise ArchiveError(f"{folder} holds something that cannot be read: {error!r:.300}") from error


def reading(method: Method) -> Method:
    """Guard a method of an object that has the `path` of an archive."""
    parameters = signature(method)

    @wraps(method)
    def read(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            parameters.bind(self, *args, **kwargs)
        except TypeError as error:
            raise BadArgument(f"{method.__name__}(): {error}") from None
        with guarded(self.path):
            return method(self, *args, **kwargs)

    return cast(Method, read)
