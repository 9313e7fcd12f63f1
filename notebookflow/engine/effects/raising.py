"""An effect's exception as a record, and back. Only classes that are already loaded are used: no name is imported."""

from __future__ import annotations

import contextlib
from typing import Any

from notebookflow.archive.storage.commitlog import Record
from notebookflow.engine.failures import MESSAGE_CHARACTERS_MAX
from notebookflow.events import tagged
from notebookflow.graph.arguments import shown
from notebookflow.secrecy import scrub

_SLOTS = ("errno", "strerror", "filename")  # Of an OSError, which has them outside its __dict__.


def error_record(error: Exception) -> Record:
    parts = {name: value for name in _SLOTS if (value := getattr(error, name, None)) is not None}
    kept = []
    for name, value in (parts | vars(error) | {"args": error.args}).items():
        with contextlib.suppress(ValueError, RecursionError, AttributeError):  # A response or a socket is left out.
            kept.append(shown({name: value}))
    return {
        "classes": [[cls.__module__, cls.__name__] for cls in type(error).__mro__ if issubclass(cls, Exception)],
        "message": scrub(str(error))[:MESSAGE_CHARACTERS_MAX],
        "attributes": kept,
    }


def _loaded(classes: list[list[str]], namespace: dict[str, Any]) -> type[Exception]:
    """The first of these that exists. Of several definitions, that in `namespace` wins, and then the newest."""
    wanted = {(module, name) for module, name in classes}
    found, pending = dict[tuple[str, str], type[Exception]](), [Exception]
    for cls in pending:
        label = (cls.__module__, cls.__name__)
        is_settled = label in found and found[label] is namespace.get(cls.__name__)
        if label in wanted and "_stands_in" not in vars(cls) and not is_settled:
            found[label] = cls
        pending += type.__subclasses__(cls)
    for module, name in classes:
        if (module, name) in found:
            return found[module, name]
        near = namespace.get(name)  # A notebook's class may have moved to a module since.
        if isinstance(near, type) and issubclass(near, Exception):
            return near
    return Exception


def recorded_error(record: Record, namespace: dict[str, Any]) -> Exception:
    """An exception of the recorded class and message. If that class cannot be had, a subclass of a base of it."""
    cls, (module, name), message = _loaded(record["classes"], namespace), record["classes"][0], record["message"]
    attributes = {"args": (message,)}
    for text in record["attributes"]:
        attributes |= tagged.loads(text, {})

    def built(cls: type[Exception]) -> Exception:
        error = cls.__new__(cls)
        for attribute, value in attributes.items():
            with contextlib.suppress(AttributeError, TypeError):
                setattr(error, attribute, value)
        return error

    with contextlib.suppress(Exception):
        if cls.__name__ == name and str(error := built(cls)) == message:
            return error
    body = {"__module__": module, "__str__": lambda self: message, "_stands_in": True}
    for base in cls.__mro__:
        with contextlib.suppress(Exception):
            if issubclass(base, Exception):
                return built(type(name, (base,), body))
    return Exception(message)
