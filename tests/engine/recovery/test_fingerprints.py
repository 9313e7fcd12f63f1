"""A fingerprint changes with anything that the code can reach, and with nothing else."""

import os
import subprocess
import sys
import types

import pytest

from notebookflow.engine.recovery.fingerprints import Unreadable, fingerprint

PROGRAM = '''
import datetime as dt, functools, logging, math, re
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum
from typing import Literal
import numpy as np
from pydantic import BaseModel, Field, field_validator
import notebookflow as nf

RATES = {"a": Decimal("1.10"), "names": {"x", "y", "z"}, "day": dt.date(2024, 5, 1), "array": np.array([11, 12])}
PATTERN, log = re.compile("ab+"), logging.getLogger("app")

class Kind(Enum):
    ONE = 13

class Base(BaseModel):
    def fee(self):
        return 14

class Event(Base):
    kind: Literal["p", "q"] = "p"
    size: int = Field(15, ge=-16)

    @field_validator("size", mode="after")
    @classmethod
    def check(cls, size):
        return size + 17

@dataclass
class State:
    total: int = 18
    seen: list[int] = field(default_factory=list)

    @property
    def double(self):
        return self.total * 19

class Tariff:
    def __init__(self, rate):
        self.rate = rate

tariff = Tariff(20)

@functools.lru_cache
def helper(n, step=21, *, scale=22):
    """Documented."""
    return helper(n - 1) if n else [math.floor(each + 23) for each in (step, scale)]

@nf.effect(version=24)
def price(name: str) -> int:
    return 99

def make(bonus):
    def fold(extra, state: State, event: Event) -> None:
        log.debug("%s", event.kind in {"p", "r", "s"})  # A comment.
        state.total += bonus + extra + helper(1) + price("a") + tariff.rate + Kind.ONE.value
        state.seen = [RATES, PATTERN]
    return fold

stage = nf.stateful(name="s", initial=State(25), key="kind", emit=nf.every(26))(functools.partial(make(27), 28))
'''


def digest(program, **given):
    scope = {"__name__": "__main__", **given}
    exec(program, scope)
    return fingerprint(scope["stage"]).digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((str(number), "77") for number in range(11, 29) if number not in (20, 24)),
        ("(20)", "(77)"),
        ("=24", "=77"),
        ('"1.10"', '"1.1"'),
        ('"z"', '"w"'),
        ('"r"', '"t"'),
        ("5, 1", "5, 2"),
        ("ab+", "ab*"),
        ("floor", "ceil"),
        ("after", "before"),
        ('key="kind"', 'key="size"'),
        ("total +=", "total -="),
    ],
)
def test_a_change_shows(old, new):
    assert digest(PROGRAM.replace(old, new)) != digest(PROGRAM)


@pytest.mark.parametrize(
    ("old", "new"),
    [("# A comment.", "\n\n        # Another."), ("Documented.", "Other."), ('"""Documented."""', ""), ("99", "98")],
)
def test_what_cannot_change_a_refold_does_not(old, new):
    assert digest(PROGRAM.replace(old, new)) == digest(PROGRAM)


def test_it_is_the_same_in_another_process():
    program = (
        PROGRAM + "from notebookflow.engine.recovery.fingerprints import fingerprint\nprint(fingerprint(stage).digest)"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == digest(PROGRAM)


def test_a_module_of_the_users_is_read():
    def through(code, use="rules.fee()"):
        exec(code, vars(rules := types.ModuleType("rules")))
        return digest(f"stage = lambda: {use}", rules=rules)

    assert through("fee = lambda: 1") == through("fee = lambda: 1\nunused = 2") != through("fee = lambda: 2")
    with pytest.raises(Unreadable, match="may look names up in rules"):
        through("fee = 1", "getattr(rules, 'fee')")


@pytest.mark.parametrize(
    "program",
    [
        "import threading\nlock = threading.Lock()\nstage = lambda: lock",
        "stage = lambda: eval('1')",
        "stage = lambda: open('rates.txt')",
        "import os\nstage = lambda: os.environ['RATE']",
        "from os import getenv as setting\nstage = lambda: setting('RATE')",
        "def stage():\n    import rules",
        "table = list(range(200_000))\nstage = lambda: table",
    ],
)
def test_what_cannot_be_read_through_has_none(program):
    with pytest.raises(Unreadable):
        digest(program)
