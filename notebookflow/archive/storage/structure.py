"""The form of a manifest. Anyone can work out a checksum, so readers rely on this to index it without looking."""

from __future__ import annotations

import datetime as dt
import re
import reprlib
from collections.abc import Callable
from typing import Any

from notebookflow.events import tagged
from notebookflow.events.schema import COLLECTIONS, SCALARS

COUNT_MAX = 2**62
SEGMENTS_MAX = 10**6

_RUN_ID = re.compile(r"\w[\w\-]{0,99}")
_FILE = re.compile(r"[\w%\-. ]+\.\w+")


class Malformed(ValueError):
    """Says which part is not as the format has it."""


def check_form(value: Any, form: Any, place: str) -> None:
    """A form is a type, a set of texts, a test, `[the form of each item]`, or a dict of forms.

    Of a dict's keys, one that ends in `?` may be absent, and one that is itself a form stands for all keys.
    """
    if isinstance(form, dict) and isinstance(value, dict):
        for key, part in form.items():
            if not isinstance(key, str):
                for name, item in value.items():
                    check_form(name, key, f"a key of {place}")
                    check_form(item, part, f"{place}[{name!r}]")
            elif (name := key.removesuffix("?")) in value:
                check_form(value[name], part, f"{place}[{name!r}]")
            elif name == key:
                raise Malformed(f"{place} lacks {name!r}")
    elif isinstance(form, list) and isinstance(value, list):
        for number, item in enumerate(value):
            check_form(item, form[0], f"{place}[{number}]")
    elif not _fits(value, form):
        raise Malformed(f"{place} cannot be {reprlib.repr(value)}")


def _fits(value: Any, form: Any) -> bool:
    if isinstance(form, type):
        return type(value) is form
    if isinstance(form, set):
        return type(value) is str and value in form
    try:
        return callable(form) and bool(form(value))
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError):
        return False


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < COUNT_MAX


def is_text(value: Any) -> bool:
    return type(value) is str and value.encode() is not None  # A lone surrogate raises.


def _or_none(form: Any) -> Callable[[Any], bool]:
    return lambda value: value is None or _fits(value, form)


def _is_name(value: Any) -> bool:
    return is_text(value) and 0 < len(value) < 256 and value.isprintable()


def _is_time(value: Any) -> bool:
    moment = dt.datetime.fromisoformat(value)
    return moment.utcoffset() == dt.timedelta()


def _is_tagged(value: Any) -> bool:
    tagged.loads(value, {})
    return True


def _is_schema(schema: Any) -> bool:
    check_form(schema, _SCHEMAS[schema["type"]], "a schema")
    return True


_RECORD = {"type": {"record"}, "class": is_text, "fields": {is_text: _is_schema}, "defaults?": [str], "extra?": bool}
_CHOICE = {"of": {"type": {"str", "int", "bool"}}, "members": [lambda member: type(member) in (str, int, bool)]}
_SCHEMAS: dict[str, Any] = {
    **{name: {} for name in (*SCALARS, "any")},
    **{name: {"of": _is_schema} for name in (*COLLECTIONS, "optional")},
    "text": {"class": tagged.textual_class, "of": {"type": str}},
    "literal": _CHOICE,
    "enum": _CHOICE | {"class": is_text},
    "dict": {"key": _is_schema, "of": _is_schema},
    "record": _RECORD,
    "union": {"options": [_RECORD]},
}
_STAGE = {
    "kind": {"source", "transform", "stateful", "join", "sink"},
    "schemas": [_RECORD | {"event_type": is_text}],
    "placeholder": bool,
    "live": bool,
    "options": {str: str},
    "code": {str: str},
    "fingerprint": str,
}
_DEFAULT = {"schema": _is_schema, "value": _is_tagged}
_VERSION = {"stop": is_count, "schemas": _STAGE["schemas"], "added": {str: {str: {str: _DEFAULT}}}}
_ORIGINAL = {"path": str, "upto": _or_none(lambda upto: type(upto) is int), "origins": is_count, "deliver": bool}
_MANIFEST = {
    "run_id": _RUN_ID.fullmatch,
    "identity": _RUN_ID.fullmatch,
    "flow": is_text,
    "status": {"running", "completed", "cancelled", "failed", "crashed"},
    "started": _is_time,
    "ended?": _is_time,
    "versions?": {str: str},
    "stages": {_is_name: _STAGE},
    "earlier_schemas?": {str: [_VERSION]},
    "edges": [{"from": str, "to": str, "kind": {"stream", "catalog", "feedback"}, "types": [is_text]}],
    "sealed": {str: {"segment": lambda n: is_count(n) and n < SEGMENTS_MAX, "length": is_count, "head": str}},
    "files?": {_FILE.fullmatch: is_count},
    "digest?": str,
    "events?": is_count,
    "delivered?": {str: is_count},
    "destinations?": {str: {"first?": is_count}},
    "shards?": {
        "count": is_count,
        "key": str,
        "fields": [str],
        **{name: [str] for name in ("shared", "sources", "destinations")},
    },
    "resume?": {"resumed_from": _RUN_ID.fullmatch, "resume_generation": is_count, "changed_handlers": [str]},
    "replay?": _ORIGINAL | {"replayed_from": _RUN_ID.fullmatch, "call_effects": bool},
    "fork?": _ORIGINAL | {"forked_from": _RUN_ID.fullmatch, "rows": {str: is_count}},
    "repair?": {"repaired_from": str, "lost": [str], "repeats": [str], "can_resume": bool},
    "resumed_by?": _RUN_ID.fullmatch,
    "failure?": {
        "stage": _or_none(str),
        "origin": lambda origin: is_count(origin + 1),
        **dict.fromkeys(["error", "message", "traceback"], is_text),
        "event": _or_none(_is_tagged),
    },
}


def check_manifest(manifest: dict[str, Any]) -> None:
    check_form(manifest, _MANIFEST, "manifest")
    places = {name: place for place, name in enumerate(manifest["stages"])}
    for name, stage in manifest["stages"].items():
        if stage["kind"] == "join":
            check_form(stage["options"], {"how": str}, f"the join {name!r}")
    for edge in manifest["edges"]:
        if not {edge["from"], edge["to"]} <= places.keys():
            raise Malformed(f"the edge from {edge['from']!r} to {edge['to']!r} names a stage that is not there")
        if edge["kind"] != "feedback" and places[edge["from"]] >= places[edge["to"]]:
            raise Malformed(f"the edge from {edge['from']!r} to {edge['to']!r} is against the order of the stages")
    if (stage := manifest.get("failure", {}).get("stage")) is not None and stage not in places:
        raise Malformed(f"the failure names the stage {stage!r}, which is not there")
