"""Flows of other shapes than chain, bank and rollup. A shape is data, from which each contender builds its flow."""

import datetime as dt
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

from pydantic import BaseModel, create_model

from benchmarks.workloads import Reading, Row

START = dt.datetime(2025, 1, 1, tzinfo=dt.UTC)
PROSE = " ".join(f"word{number * number % 7_919}" for number in range(20_000))
TEXT_CHARACTERS = 10_000

_COLUMNS: dict[str, Any] = {f"field{number}": ((int, float, str)[number % 3], ...) for number in range(48)}
Wide = create_model("Wide", __base__=Reading, **_COLUMNS)


class Address(BaseModel):
    city: str
    postcode: int


class Line(BaseModel):
    product: str
    quantity: int


class Nested(Reading):
    address: Address
    lines: list[Line]
    labels: dict[str, str]


class Card(BaseModel):
    kind: Literal["card"]
    digits: int


class Transfer(BaseModel):
    kind: Literal["transfer"]
    bank: str


class Mixed(Reading):
    method: Card | Transfer
    reference: int | str | None


class Dated(Reading):
    time: dt.datetime
    due: dt.date
    price: Decimal


class Document(Reading):
    text: str


def _wide(index: int) -> Row:
    values = (index, index / 8, f"text {index % 500}")
    return {name: values[place % 3] for place, name in enumerate(_COLUMNS)}


def _nested(index: int) -> Row:
    return {
        "address": {"city": f"city {index % 200}", "postcode": index % 90_000},
        "lines": [{"product": f"product {index % 700 + line}", "quantity": line} for line in range(index % 5)],
        "labels": {"channel": "web", "campaign": f"campaign {index % 30}"},
    }


def _mixed(index: int) -> Row:
    method = {"kind": "card", "digits": index % 10_000} if index % 2 else {"kind": "transfer", "bank": f"b{index % 40}"}
    return {"method": method, "reference": (index, f"ref {index}", None)[index % 3]}


def _dated(index: int) -> Row:
    time = START + dt.timedelta(milliseconds=1_237 * index)
    return {"time": time, "due": time.date(), "price": Decimal(index % 100_000).scaleb(-2)}


def _document(index: int) -> Row:
    start = index * 37 % (len(PROSE) - TEXT_CHARACTERS)
    return {"text": PROSE[start : start + TEXT_CHARACTERS]}


@dataclass(frozen=True)
class Shape:
    """A source, then `width` branches of `depth` stages, each with a sink. A `keyed` stage keeps a total per key."""

    events: int
    model: type[Reading] = Reading
    fields: Callable[[int], Row] = lambda index: {}
    depth: int = 1
    width: int = 1
    keyed: bool = False

    def rows(self, count: int) -> list[Row]:
        keys = count if self.keyed else 1_000
        return [{"key": f"key-{index % keys}", "value": index, **self.fields(index)} for index in range(count)]

    def branches(self) -> list[list[str]]:
        return [[f"stage_{branch}_{level}" for level in range(self.depth)] for branch in range(self.width)]

    def handler(self) -> Callable[[Any], Any]:
        """A stage's work: a new, validated event with one field changed."""
        model = self.model

        def increment(event: Any) -> Any:
            return model(**{**event.__dict__, "value": event.value + 1})

        increment.__annotations__ = {"event": model, "return": model}
        return increment


def add(total: int, reading: Reading) -> int:
    return total + reading.value


def report(key: str, total: int) -> Reading:
    return Reading(key=key, value=total)


SHAPES = {
    "50 fields": Shape(40_000, Wide, _wide),
    "nested models, lists and dicts": Shape(60_000, Nested, _nested),
    "unions": Shape(100_000, Mixed, _mixed),
    "datetimes and decimals": Shape(100_000, Dated, _dated),
    "strings of 10 kB": Shape(10_000, Document, _document),
    "a million keys": Shape(1_000_000, keyed=True),
    "50 stages": Shape(10_000, depth=50),
    "a fan-out of 20": Shape(20_000, width=20),
}
