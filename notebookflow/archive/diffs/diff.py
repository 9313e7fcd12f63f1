"""The result of comparing two runs. Its text holds no run id, time or path, so it is the same every time."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

from notebookflow.archive.diffs.difference import UNRECORDED_CALL, WHOLE_EVENT, WHOLE_STAGE, Difference
from notebookflow.archive.reading.summary import plural

if TYPE_CHECKING:
    import pandas as pd

    from notebookflow.archive.archive import Archive

SHOWN_PER_STAGE_MAX = 3
VALUE_CHARACTERS_MAX = 100


class CodeChange(NamedTuple):
    """The source of one of a stage's functions in each run, or None where there is none."""

    stage: str
    role: str
    before: str | None
    after: str | None


class Diff:
    """What differs between the archives `before` and `after`."""

    def __init__(self, before: Archive, after: Archive, differences: list[Difference]) -> None:
        self.before = before
        self.after = after
        self.differences = differences

    @property
    def matches(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        # Either answer would let a careless `assert` pass: `assert flow.verify(a)` or `assert not a.diff(b)`.
        raise TypeError("A Diff is neither true nor false. Use its .matches.")

    def frame(self) -> pd.DataFrame:
        """A row for each field that changed: `stage`, `seq`, `field`, `before`, `after`.

        An event or a stage that only one run has is one row, with the field `(event)` or `(stage)` and None opposite.
        """
        from notebookflow.archive.reading.frames import records_frame

        return records_frame(Difference, self.differences)

    def changed_code(self) -> list[CodeChange]:
        """The functions whose source differs, in the stages that both runs have."""
        before, after = self.before.manifest["stages"], self.after.manifest["stages"]
        codes = {name: (before[name].get("code", {}), after[name].get("code", {})) for name in before if name in after}
        return [
            CodeChange(stage, role, old.get(role), new.get(role))
            for stage, (old, new) in codes.items()
            for role in old | new
            if old.get(role) != new.get(role)
        ]

    def title(self) -> str:
        verdict = "matched" if self.matches else "differs from"
        return f"output {verdict} the original run, {plural(len(self.differences), 'difference')}"

    def __repr__(self) -> str:
        lines = [self.title()]
        first = 0
        for stage, count in Counter(difference.stage for difference in self.differences).items():
            lines.append(f"  {stage}: {plural(count, 'difference')}")
            shown = self.differences[first : first + min(count, SHOWN_PER_STAGE_MAX)]
            lines += [f"    {describe(difference)}" for difference in shown]
            if count > len(shown):
                lines.append(f"    and {count - len(shown):,} more in frame()")
            first += count
        return "\n".join(lines)


def describe(difference: Difference) -> str:
    _, seq, field, before, after = difference
    change, value = ("added", after) if before is None else ("removed", before)
    if field == WHOLE_STAGE:
        return f"stage {change}, with {value}"
    if field == UNRECORDED_CALL:
        return f"call not recorded: {_short(value)}"
    if field == WHOLE_EVENT:
        return f"seq {seq} {change}: {_short(value)}"
    return f"seq {seq}, {field}: {_short(before)} -> {_short(after)}"


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= VALUE_CHARACTERS_MAX else f"{text[:VALUE_CHARACTERS_MAX]}..."
