"""A piggy bank as a service. notebooks/piggy_bank.ipynb builds the same flow step by step.

    python examples/piggy_bank.py

    curl localhost:9090/api/bank/accounts/events -H 'Content-Type: application/json' -d '{
        "event_type": "bank.account_opened",
        "data": {"account_id": "acct-1", "owner": "Alice", "initial_balance_cents": 1000}}'
    curl localhost:9090/api/bank/tx/events -H 'Content-Type: application/json' -d '{
        "event_type": "bank.ledger_entry",
        "data": {"account_id": "acct-1", "kind": "Credit", "amount_cents": 250}}'

Stop it with Ctrl-C. Started again, it carries on from the same balances. `--help` lists the options.
"""

from typing import ClassVar, Literal

from pydantic import BaseModel, NonNegativeInt

import notebookflow as nf


class AccountOpened(BaseModel):
    event_type: ClassVar[str] = "bank.account_opened"
    account_id: str
    owner: str
    initial_balance_cents: int


class LedgerEntry(BaseModel):
    event_type: ClassVar[str] = "bank.ledger_entry"
    account_id: str
    kind: Literal["Credit", "Debit"]
    amount_cents: NonNegativeInt
    note: str | None = None


accounts = nf.source("accounts", AccountOpened, nf.inbox())
tx = nf.source("tx", LedgerEntry, nf.inbox())


class PostedEntry(BaseModel):
    account_id: str
    owner: str
    initial_balance_cents: int
    kind: Literal["Credit", "Debit"]
    amount_cents: int
    note: str | None


@nf.join(catalog=accounts, on="account_id")
def posted(entry: LedgerEntry, account: AccountOpened) -> PostedEntry:
    return PostedEntry(owner=account.owner, initial_balance_cents=account.initial_balance_cents, **entry.model_dump())


TRANSACTIONS_MAX = 20  # Were each snapshot to hold them all, the journal would grow with the square of the entries.


class Transaction(BaseModel):
    number: int  # From 1, within its account.
    kind: Literal["Credit", "Debit"]
    amount_cents: int
    note: str | None


class Ledger(BaseModel):
    owner: str
    initial_balance_cents: int
    credits_cents: int = 0
    debits_cents: int = 0
    entries: int = 0
    latest: list[Transaction] = []


class CheckbookSnapshot(BaseModel):
    account_id: str
    owner: str
    current_balance_cents: int
    available_balance_cents: int
    total_credits_cents: int
    total_debits_cents: int
    transactions: list[Transaction]


def open_ledger(entry: PostedEntry) -> Ledger:
    return Ledger(owner=entry.owner, initial_balance_cents=entry.initial_balance_cents)


def snapshot(account_id: str, ledger: Ledger) -> CheckbookSnapshot:
    balance = ledger.initial_balance_cents + ledger.credits_cents - ledger.debits_cents
    return CheckbookSnapshot(
        account_id=account_id,
        owner=ledger.owner,
        current_balance_cents=balance,
        available_balance_cents=balance,
        total_credits_cents=ledger.credits_cents,
        total_debits_cents=ledger.debits_cents,
        transactions=ledger.latest,
    )


@nf.stateful(key="account_id", initial_from=open_ledger, output=snapshot, emit=nf.always)
def checkbook(ledger: Ledger, entry: PostedEntry) -> None:
    if entry.kind == "Credit":
        ledger.credits_cents += entry.amount_cents
    else:
        ledger.debits_cents += entry.amount_cents
    ledger.entries += 1
    line = Transaction(number=ledger.entries, kind=entry.kind, amount_cents=entry.amount_cents, note=entry.note)
    ledger.latest = [*ledger.latest, line][-TRANSACTIONS_MAX:]


def dollars(cents: int) -> str:
    return f"{'-' if cents < 0 else ''}${abs(cents) // 100:,}.{abs(cents) % 100:02}"


def printable(text: str) -> str:
    """A client's text must not add lines to a statement, or steer the terminal."""
    return text if text.isprintable() else repr(text)


def statement(book: CheckbookSnapshot) -> str:
    last = book.transactions[-1]
    return (
        f"{printable(book.account_id)} ({printable(book.owner)}): {last.kind} {dollars(last.amount_cents)}\n"
        f"  Current: {dollars(book.current_balance_cents)} | Available: {dollars(book.available_balance_cents)}\n"
        f"  Credits: {dollars(book.total_credits_cents)} | Debits: {dollars(book.total_debits_cents)}"
        f" | Tx: {last.number}"
    )


printer = nf.console("printer", CheckbookSnapshot, format=statement)

flow = nf.Flow("piggy_bank", tx >> posted >> checkbook >> printer)
routes = {"/api/bank/accounts": "accounts", "/api/bank/tx": "tx"}

if __name__ == "__main__":
    nf.main(flow, routes)
