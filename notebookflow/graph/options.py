"""Checks of the options that a user gives. Each refusal names the option and says what it takes."""

from __future__ import annotations

from collections.abc import Iterable

from notebookflow.errors import WiringError

NAME_BYTES_MAX = 72  # Escaped, and with its suffixes, it still fits a file name.


def check_name(what: str, name: str) -> None:
    if not isinstance(name, str):
        raise WiringError(f'{name!r:.80} cannot name a {what}. Give the name first, as text such as "orders".')
    if not name.strip(". ") or not name.isprintable() or {"/", "\\"} & set(name):
        raise WiringError(f"{name!r} cannot name a {what}: a name is printable text without slashes.")
    if len(name.encode()) > NAME_BYTES_MAX:
        raise WiringError(f"{name!r} cannot name a {what}: the limit is {NAME_BYTES_MAX} bytes.")


def check_choice(option: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise WiringError(f"{option} is one of {', '.join(repr(each) for each in choices if each)}, not {value!r}.")


def no_such_field(stage: str, use: str, field: str, cls: type, fields: Iterable[str]) -> WiringError:
    return WiringError(f"{stage!r} {use} {field!r}, but {cls.__name__} has no such field. It has {', '.join(fields)}.")


def positive(option: str, number: int) -> int:
    if type(number) is not int or number < 1:
        raise WiringError(f"{option} takes a whole number of 1 or more, not {number!r}.")
    return number
