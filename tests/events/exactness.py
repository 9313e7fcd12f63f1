"""Comparisons that are stricter than `==`: it takes 1 for 1.0, 1.1 for 1.10, and one time zone for another."""

import dataclasses
import json
from collections import deque

from pydantic import BaseModel, create_model

from notebookflow.events.codec import Codec, codec_for
from notebookflow.events.validation import validator_for


def fingerprint(value):
    kind = type(value)
    if isinstance(value, BaseModel):
        fields = {name: getattr(value, name) for name in kind.model_fields}
        return kind, fingerprint(fields), fingerprint(value.model_extra), sorted(value.model_fields_set)
    if dataclasses.is_dataclass(kind):
        return kind, [fingerprint(getattr(value, field.name)) for field in dataclasses.fields(kind)]
    if isinstance(value, dict):
        return kind, [(fingerprint(key), fingerprint(item)) for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return kind, sorted(map(fingerprint, value), key=repr)
    if isinstance(value, list | tuple | deque):
        return kind, getattr(value, "maxlen", None), list(map(fingerprint, value))
    return kind, hex(value) if kind is int else repr(value)


def assert_same(found, wanted):
    assert fingerprint(found) == fingerprint(wanted)


def holder(annotation, **options):
    """A model with the one field `value`."""
    return create_model("Holder", value=(annotation, ...), **options)


def replayed(*events, cls=None):
    batch = codec_for(cls or type(events[0])).encode(list(events))
    batch.array.validate(full=True)
    if batch.objects is not None:
        assert_same(batch.objects, batch.decode())
    return batch.decode()


def assert_survive(*events):
    assert_same(replayed(*events), list(events))


def without_classes(batch):
    """The events as an archive reads them: from the manifest's JSON alone."""
    codec = Codec(json.loads(json.dumps(batch.codec.schemas)))
    assert codec.type == batch.array.type
    return codec.decode(batch.array)


def admitted(cls, items):
    batch, problems = validator_for(cls).prefix(items)
    assert problems == []
    if batch.objects is not None:
        assert_same(batch.objects, batch.decode())
    return batch.decode()


def admitted_values(annotation, values):
    return [event.value for event in admitted(holder(annotation), [{"value": value} for value in values])]
