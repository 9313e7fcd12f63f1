"""A failure as the user meets it: an exception led by their own frames, a row of `errors()`, a line of the manifest."""

from __future__ import annotations

import reprlib
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any

import pyarrow as pa

from notebookflow.engine.batches import Failure
from notebookflow.errors import FlowError, HandlerError, InvalidInput
from notebookflow.events import tagged
from notebookflow.events.tagged import Unstorable
from notebookflow.secrecy import scrub

MESSAGE_CHARACTERS_MAX = 20_000
_PACKAGE = str(Path(__file__).parent.parent)
_ELSEWHERE = "_traceback_on_worker"
_ROWS = pa.schema(
    [(name, pa.int64()) for name in ("_origin", "_edge", "_parent")]
    + [(name, pa.large_string()) for name in ("error", "message", "traceback", "event")]
)
_brief = reprlib.Repr()
_brief.maxother = 300


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def _users_frames(error: BaseException) -> TracebackType | None:
    frames = error.__traceback__
    while frames and is_ours(frames.tb_frame):
        frames = frames.tb_next
    return frames


def _storable(text: str) -> str:
    return scrub(text)[-MESSAGE_CHARACTERS_MAX:].encode(errors="backslashreplace").decode()


def raised_elsewhere(error: Exception, text: str) -> Exception:
    """An error from a worker has no frames here, so it carries their text."""
    vars(error)[_ELSEWHERE] = text = _storable(text)
    error.add_note(f"On the worker:\n{text.rstrip()}")
    return error


def traceback_text(error: BaseException) -> str:
    if text := vars(error).get(_ELSEWHERE):
        return str(text)
    frames = _users_frames(error)
    return _storable("".join(traceback.format_exception(type(error), error, frames, chain=frames is not None)))


def event_text(event: Any) -> str | None:
    """The event as tagged JSON or, if it has no exact form, its repr."""
    try:
        return None if event is None else tagged.dumps(event, None).encode(errors="backslashreplace").decode()
    except Unstorable:
        return tagged.dumps(_storable(repr(event)), None)


def details(failure: Failure) -> dict[str, Any]:
    error = failure.error
    return {
        "error": type(error).__name__,
        "message": _storable(str(error)),
        "traceback": traceback_text(error),
        "event": event_text(failure.event),
    }


def as_rows(failures: Sequence[Failure]) -> pa.RecordBatch:
    """For a stage's `errors` journal."""
    rows = [{"_origin": each.origin, "_edge": each.edge, "_parent": each.seq} | details(each) for each in failures]
    return pa.RecordBatch.from_pylist(rows, _ROWS)


def as_error(stage: str, failure: Failure, advice: str) -> FlowError:
    cause = failure.error
    if isinstance(cause, InvalidInput) and _users_frames(cause) is None and _ELSEWHERE not in vars(cause):
        return InvalidInput(f"{cause} {advice}".strip(), cause.problems)
    what = scrub(f"{type(cause).__name__}: {cause}")
    if isinstance(cause, Unstorable):
        what = f"what it returned cannot be journaled: {cause}"
    on = "" if failure.event is None else f" on {_brief.repr(failure.event)}"
    origin = None if failure.origin < 0 else failure.origin
    at = "" if origin is None else f" (origin {origin})"
    error = HandlerError(
        f"{stage!r} failed{on}{at}: {what}\n{advice}".strip(), stage, failure.event, origin, traceback_text(cause)
    )
    error.__cause__ = cause.with_traceback(_users_frames(cause))
    return error
