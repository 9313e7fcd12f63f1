"""What a handler or an effect can ask of its run: the time, chance, and the identity of the call that is being made."""

from __future__ import annotations

import datetime as dt
from random import SystemRandom
from typing import Any
from uuid import UUID, uuid4

from notebookflow.engine.effects.performing import Performance
from notebookflow.errors import FlowError
from notebookflow.graph.effects import CALLER, effect, is_replaying

__all__ = ["idempotency_key", "is_replaying", "note", "now", "random", "uuid"]


@effect(name="nf.now")
def now() -> dt.datetime:
    """The time in UTC. A replay gets the same."""
    return dt.datetime.now(dt.UTC)


@effect(name="nf.uuid")
def uuid() -> UUID:
    """A random UUID. A replay gets the same."""
    return uuid4()


@effect(name="nf.random")
def random() -> float:
    """A number from 0 up to 1. A replay gets the same."""
    return SystemRandom().random()


now.is_tied_to_input = uuid.is_tied_to_input = random.is_tied_to_input = True


def idempotency_key() -> str:
    """Inside an effect, a key for this call that stays the same across retries, resumes and kills.

    Outside a flow each use gives a new one.
    """
    caller = CALLER.get()
    if isinstance(caller, Performance):
        return caller.key
    if caller is not None:
        raise FlowError("nf.idempotency_key() identifies a call, so use it inside a function that is an @nf.effect.")
    return str(uuid4())


def note(**details: Any) -> None:
    """Inside an effect, add to what is recorded of this call. `archive.effects()` has it under `details`."""
    if isinstance(caller := CALLER.get(), Performance):
        caller.details.update(details)
