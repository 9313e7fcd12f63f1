"""A script's settings. A flag beats the environment, which beats the config file."""

from __future__ import annotations

import difflib
import os
import tomllib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from notebookflow.errors import InvalidInput

LATEST = "latest"
TOKEN_VARIABLE = "NOTEBOOKFLOW_TOKEN"
PORT_MAX = 65535
_BEGINNINGS = ("replay_from", "verify", "resume_from", "fresh")


class Settings(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, hide_input_in_errors=True)

    replay_from: str | None = Field(None, min_length=1)
    verify: bool = False
    resume_from: str | None = Field(None, min_length=1)
    fresh: bool = False
    journals: str | None = Field(None, min_length=1)
    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(9090, ge=0, le=PORT_MAX)
    token: str | None = Field(None, min_length=1, repr=False)


def settle(config: Path | None, **flags: Any) -> Settings:
    """`flags` has None for each one that was not given."""
    given = {name: value for name, value in flags.items() if value is not None}
    values = _read(config) if config else {}
    if chosen := {name for name in _BEGINNINGS if given.get(name)}:
        kept = ("replay_from", "verify") if chosen & {"replay_from", "verify"} else ()
        values = {name: value for name, value in values.items() if name in kept or name not in _BEGINNINGS}
    if token := os.environ.get(TOKEN_VARIABLE):
        values["token"] = token
    settings = _validated(values | given, "The command line")
    asked = [f"--{name.replace('_', '-')}" for name in _BEGINNINGS if getattr(settings, name)]
    if len(asked) > 1 and asked != ["--replay-from", "--verify"]:
        raise InvalidInput(f"{' and '.join(asked)} cannot be used together. Choose one way to begin.")
    return settings


def _read(config: Path) -> dict[str, Any]:
    try:
        with config.open("rb") as file:
            values = tomllib.load(file)
    except OSError as error:
        raise InvalidInput(f"{config} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise InvalidInput(f"{config} is not valid TOML: {error}.") from None
    _validated(values, str(config))
    for name in ("journals", "replay_from", "resume_from"):
        if name in values and (name == "journals" or values[name] != LATEST):
            values[name] = str(config.parent / Path(values[name]).expanduser())
    return values


def _validated(values: dict[str, Any], place: str) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
    name, known = str(fault["loc"][0]), list(Settings.model_fields)
    if name in known:
        raise InvalidInput(f"{place} has a bad value for {name!r}: {fault['msg']}.")
    close = difflib.get_close_matches(name, known, 1)
    advice = f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(known)}."
    raise InvalidInput(f"{place} has the unknown key {name!r}. {advice}")
