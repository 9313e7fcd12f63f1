"""Tests use real browsers, servers and tools. A missing one is a skip on a laptop and a failure in CI."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def needs(found, what):
    """Return `found`, or end the test because `what` is not installed."""
    if found:
        return found
    if os.environ.get("CI") == "true":
        pytest.fail(f"{what} is not installed, and CI must run every test that needs it")
    pytest.skip(f"{what} is not installed")


def needs_program(*names):
    """The path of the first of these programs that is on PATH."""
    return needs(next(filter(None, map(shutil.which, names)), None), names[0])


def needs_module(name):
    needs(importlib.util.find_spec(name), name)
