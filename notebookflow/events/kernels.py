"""`pyarrow.compute`, loaded on first use: it builds hundreds of functions, a fifth of this package's import time."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    import pyarrow.compute

    return getattr(pyarrow.compute, name)
