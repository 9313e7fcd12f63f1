"""One way in which two runs differ."""

from __future__ import annotations

from enum import Enum
from typing import Any, NamedTuple

WHOLE_EVENT, WHOLE_STAGE, UNRECORDED_CALL = "(event)", "(stage)", "(effect)"


class Absent(Enum):
    """Stands for a field that one side lacks, which is not the same as holding None."""

    ABSENT = "absent"

    def __repr__(self) -> str:
        return "(absent)"

    __str__ = __repr__


ABSENT = Absent.ABSENT


class Difference(NamedTuple):
    """`seq` is the row's before, or after if it is new."""

    stage: str
    seq: int | None
    field: str
    before: Any
    after: Any
