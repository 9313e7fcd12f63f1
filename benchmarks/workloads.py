"""The events, handlers and inputs of chain, bank and rollup. Every contender runs exactly this code."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Literal, TypeVar

from pydantic import BaseModel, NonNegativeInt, TypeAdapter

ACCOUNTS = 1_000
UNKNOWN_ACCOUNTS = 10  # About 1% of the entries name one of these.
BATCH_EVENTS = 1_000  # For the contenders that leave batching to their user.
INT64_MAX = 2**63 - 1
INT64_MIN = -(2**63)

Row = dict[str, object]
Event = TypeVar("Event", bound=BaseModel)


class Reading(BaseModel):
    key: str
    value: int


class Account(BaseModel):
    account_id: str
    owner: str
    initial_balance_cents: int


class Entry(BaseModel):
    account_id: str
    kind: Literal["Credit", "Debit"]
    amount_cents: NonNegativeInt
    note: str | None = None


class PostedEntry(BaseModel):
    account_id: str
    owner: str
    initial_balance_cents: int
    kind: Literal["Credit", "Debit"]
    amount_cents: NonNegativeInt
    note: str | None = None


class Snapshot(BaseModel):
    account_id: str
    owner: str
    balance_cents: int
    credits_cents: int
    debits_cents: int


class Total(BaseModel):
    account_id: str
    credits_cents: int


@dataclass
class Ledger:
    owner: str
    balance_cents: int
    credits_cents: int = 0
    debits_cents: int = 0


def double(reading: Reading) -> Reading:
    return Reading(key=reading.key, value=max(INT64_MIN, min(INT64_MAX, reading.value * 2)))


def post(entry: Entry, account: Account) -> PostedEntry:
    return PostedEntry(
        account_id=entry.account_id,
        owner=account.owner,
        initial_balance_cents=account.initial_balance_cents,
        kind=entry.kind,
        amount_cents=entry.amount_cents,
        note=entry.note,
    )


def open_ledger(entry: PostedEntry) -> Ledger:
    return Ledger(entry.owner, entry.initial_balance_cents)


def book(ledger: Ledger, entry: PostedEntry) -> None:
    if entry.kind == "Credit":
        ledger.balance_cents += entry.amount_cents
        ledger.credits_cents += entry.amount_cents
    else:
        ledger.balance_cents -= entry.amount_cents
        ledger.debits_cents += entry.amount_cents


def snapshot(account_id: str, ledger: Ledger) -> Snapshot:
    return Snapshot(
        account_id=account_id,
        owner=ledger.owner,
        balance_cents=ledger.balance_cents,
        credits_cents=ledger.credits_cents,
        debits_cents=ledger.debits_cents,
    )


def keep_credit(entry: Entry) -> Entry | None:
    return entry if entry.kind == "Credit" else None


def add_credit(cents: int, entry: Entry) -> int:
    return cents + entry.amount_cents


def total(account_id: str, cents: int) -> Total:
    return Total(account_id=account_id, credits_cents=cents)


def summing_sink() -> tuple[Callable[[Reading], None], list[int]]:
    """The sink of chain, and the answer that it fills in."""
    answer = [0]

    def add_up(reading: Reading) -> None:
        answer[0] += reading.value

    return add_up, answer


def snapshot_sink() -> tuple[Callable[[Snapshot], None], dict[str, Snapshot]]:
    """The sink of bank. It keeps the last of each account, since Bytewax promises order only within a key."""
    answer: dict[str, Snapshot] = {}

    def keep_last(latest: Snapshot) -> None:
        answer[latest.account_id] = latest

    return keep_last, answer


def total_sink() -> tuple[Callable[[Total], None], dict[str, int]]:
    """The sink of rollup."""
    answer: dict[str, int] = {}

    def keep_total(final: Total) -> None:
        answer[final.account_id] = final.credits_cents

    return keep_total, answer


def readings(count: int) -> Iterator[Row]:
    """Seeded input for chain; one value in a thousand is large enough to saturate."""
    draw = random.Random(1)
    for index in range(count):
        bound = INT64_MAX if index % 1_000 == 0 else 1_000_000
        yield {"key": f"key-{index % 1_000}", "value": draw.randrange(-bound, bound)}


def accounts() -> list[Row]:
    return [
        {"account_id": f"acct-{index}", "owner": f"Owner {index}", "initial_balance_cents": 100 * index}
        for index in range(ACCOUNTS)
    ]


def entries(count: int) -> Iterator[Row]:
    """Seeded input for bank and rollup; half are credits, and a quarter have a note."""
    draw = random.Random(2)
    for index in range(count):
        yield {
            "account_id": f"acct-{draw.randrange(ACCOUNTS + UNKNOWN_ACCOUNTS)}",
            "kind": "Credit" if draw.random() < 0.5 else "Debit",
            "amount_cents": draw.randrange(100_000),
            "note": f"invoice {index}" if index % 4 == 0 else None,
        }


def batches(model: type[Event], rows: Iterable[Row]) -> Iterator[list[Event]]:
    """Turn rows into events the fastest way pydantic has: a batch in one call."""
    validate = TypeAdapter(list[model]).validate_python  # type: ignore[valid-type]
    remaining = iter(rows)
    while batch := list(islice(remaining, BATCH_EVENTS)):
        yield validate(batch)


def prepared(rows: Iterator[Row], generated: bool) -> Iterable[Row]:
    """Make the whole input before the clock starts, unless it is to be generated as the run reads it."""
    return rows if generated else list(rows)
