"""Columns as text, by Arrow's kernels. None means that a column has no such path, and is written value by value."""

from __future__ import annotations

import datetime as dt
from typing import Any

import pyarrow as pa

from notebookflow.archive.reading.fields import Field
from notebookflow.archive.reading.tables import instants
from notebookflow.events.scalars import TEXT

_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"}
_NOT_FINITE = {"nan": '"NaN"', "inf": '"Infinity"', "-inf": '"-Infinity"'}


def joined(*parts: Any) -> pa.Array:
    """Row by row, columns and strings one after another. A null in any part gives a null."""
    import pyarrow.compute as pc

    return pc.binary_join_element_wise(
        *(pa.scalar(part, TEXT) if isinstance(part, str) else part for part in (*parts, ""))
    )


def end_to_end(texts: pa.Array) -> pa.Buffer:
    import pyarrow.compute as pc

    return pc.binary_join(pa.LargeListArray.from_arrays([0, len(texts)], texts), pa.scalar("", TEXT))[0].as_buffer()


def as_text(field: Field) -> pa.Array | None:
    """Strings and decimals as they are, and dates and datetimes as `isoformat` gives them."""
    if field.array is None:
        return None
    match field.schema:
        case {"type": "str" | "date"} | {"type": "text", "class": "Decimal"}:
            return field.array.cast(TEXT)
        case {"type": "datetime"}:
            return _datetimes(field)
    return None


def _datetimes(field: Field) -> pa.Array:
    import pyarrow.compute as pc

    assert field.array is not None
    wall = instants(field).cast(pa.timestamp("us"))
    suffix: Any = "+00:00"
    if not field.schema.get("utc"):
        offsets = pc.if_else(field.array.field("zone").is_valid(), field.array.field("offset").cast(pa.int64()), None)
        wall = pc.add(wall, offsets.fill_null(0).cast(pa.duration("s")))
        coded = offsets.dictionary_encode()
        zones = [dt.timezone(dt.timedelta(seconds=seconds)) for seconds in coded.dictionary.to_pylist()]
        labels = [dt.time(tzinfo=zone).isoformat().removeprefix("00:00:00") for zone in zones]
        suffix = pa.array(labels, TEXT).take(coded.indices).fill_null("")
    return joined(pc.replace_substring(pc.replace_substring(wall.cast(TEXT), " ", "T"), ".000000", ""), suffix)


def as_json(field: Field) -> pa.Array | None:
    import pyarrow.compute as pc

    if field.array is not None and field.schema["type"] in ("int", "bool"):
        return field.array.cast(TEXT).fill_null("null")
    if field.array is not None and field.schema["type"] == "float":
        return _floats(field.array).fill_null("null")
    if (text := as_text(field)) is None:
        return None
    if field.schema["type"] == "str" and pc.any(pc.match_substring_regex(text, r'[\x00-\x1f"\\]')).as_py():
        for character, escape in _ESCAPES.items():
            text = pc.replace_substring(text, character, escape)
        if pc.any(pc.match_substring_regex(text, r"[\x00-\x1f]")).as_py():
            return None
    return joined('"', text, '"').fill_null("null")


def _floats(array: pa.Array) -> pa.Array:
    import pyarrow.compute as pc

    text = array.cast(TEXT)
    text = pc.if_else(pc.ascii_is_decimal(pc.ascii_ltrim(text, "-")), joined(text, ".0"), text)
    if pc.all(pc.is_finite(array)).as_py() is False:
        for word, quoted in _NOT_FINITE.items():
            text = pc.if_else(pc.equal(text, word), pa.scalar(quoted, TEXT), text)
    return text
