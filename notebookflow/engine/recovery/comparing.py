"""Whether events are the ones that were recorded, and in words how they first differ."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

from notebookflow.errors import ResumeError
from notebookflow.events import tagged
from notebookflow.events.codec import Events
from notebookflow.events.defaults import may_be_generated
from notebookflow.events.records import is_record, record_class

Fields = Collection[tuple[str, str]]  # Each is a class's name and a field's.

_PERHAPS_GENERATED = (
    ". If its default factory filled it in, make the class a pydantic model, which records that, as a dataclass cannot"
)


def refusal(cause: str) -> ResumeError:
    return ResumeError(
        f"Cannot resume: {cause.rstrip('.')}. A resume never rewrites history; "
        "flow.fork(archive) replays it with today's code and goes on as a new run.",
        cause.rstrip("."),
    )


def first_mismatch(
    recorded: Events,
    now: Events,
    first_seq: int,
    ignore_generated: bool = False,
    lacking: Callable[[int], Fields] = lambda seq: (),
) -> str | None:
    """With `ignore_generated`, a field that its default factory filled in both times may differ.

    So may the fields that `lacking` gives for a seq, which its model did not have when the row was recorded.
    """
    if recorded.array.equals(now.array):
        return None
    # Not equal to Arrow is not yet different: NaN never equals itself, and `_unset` does not count.
    for seq, pair in enumerate(zip(recorded.decode(), now.decode(), strict=False), first_seq):
        for path, before, after, advice in _differences(*pair, "", ignore_generated, lacking(seq)):
            where = f"field {path.lstrip('.')!r} of seq {seq}" if path else f"seq {seq}"
            return f"{where} was {reprlib.repr(before)} and is now {reprlib.repr(after)}{advice}"
    if len(recorded) != len(now):
        seq = first_seq + min(len(recorded), len(now))
        return f"seq {seq} {'was not recorded' if len(now) > len(recorded) else 'is no longer emitted'}"
    return None


def _differences(
    before: Any, after: Any, path: str, ignore_generated: bool, lacking: Fields
) -> Iterator[tuple[str, Any, Any, str]]:
    kind: Any = type(after)
    if type(before) is kind and is_record(kind):
        access = record_class(kind)
        for name in [*access.fields, *(["model_extra"] if access.has_extra else [])]:
            if (kind.__name__, name) in lacking:
                continue
            if not (ignore_generated and access.is_model and _was_generated(before, after, name)):
                values = getattr(before, name), getattr(after, name)
                is_doubtful = (
                    ignore_generated and not access.is_model and may_be_generated(kind.__dataclass_fields__[name])
                )
                for place, old, new, advice in _differences(*values, f"{path}.{name}", ignore_generated, lacking):
                    yield place, old, new, _PERHAPS_GENERATED if is_doubtful else advice
    elif type(before) is kind and kind in (list, tuple) and len(before) == len(after):
        for index, pair in enumerate(zip(before, after, strict=True)):
            yield from _differences(*pair, f"{path}[{index}]", ignore_generated, lacking)
    elif lacking and type(before) is kind is dict and list(map(repr, before)) == list(map(repr, after)):
        for key, *values in zip(after, before.values(), after.values(), strict=True):
            yield from _differences(values[0], values[1], f"{path}[{key!r}]", ignore_generated, lacking)
    elif tagged.dumps(before, None) != tagged.dumps(after, None):
        yield path, before, after, ""


def _was_generated(before: Any, after: Any, name: str) -> bool:
    factory = getattr(type(after).model_fields.get(name), "default_factory", None)
    return factory is not None and name not in before.model_fields_set | after.model_fields_set
