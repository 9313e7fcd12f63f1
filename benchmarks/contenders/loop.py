"""The limit: the handlers alone in a batched loop, with nothing stored."""

from benchmarks import shapes
from benchmarks import workloads as work
from benchmarks.harness import Trial


def chain(trial: Trial, generated: bool = False) -> object:
    rows = work.prepared(work.readings(trial.size), generated)
    deliver, answer = work.summing_sink()
    with trial.clock():
        for batch in work.batches(work.Reading, rows):
            for reading in batch:
                deliver(work.double(reading))
    return answer


def bank(trial: Trial, generated: bool = False) -> object:
    accounts, rows = work.accounts(), work.prepared(work.entries(trial.size), generated)
    deliver, answer = work.snapshot_sink()
    with trial.clock():
        catalog = {account.account_id: account for batch in work.batches(work.Account, accounts) for account in batch}
        ledgers: dict[str, work.Ledger] = {}
        for batch in work.batches(work.Entry, rows):
            for entry in batch:
                if (account := catalog.get(entry.account_id)) is None:
                    continue
                posted = work.post(entry, account)
                if (ledger := ledgers.get(posted.account_id)) is None:
                    ledger = ledgers[posted.account_id] = work.open_ledger(posted)
                work.book(ledger, posted)
                deliver(work.snapshot(posted.account_id, ledger))
    return answer


def rollup(trial: Trial, generated: bool = False) -> object:
    rows = work.prepared(work.entries(trial.size), generated)
    deliver, answer = work.total_sink()
    with trial.clock():
        sums: dict[str, int] = {}
        for batch in work.batches(work.Entry, rows):
            for entry in batch:
                if (credit := work.keep_credit(entry)) is not None:
                    sums[credit.account_id] = work.add_credit(sums.get(credit.account_id, 0), credit)
        for account_id, cents in sums.items():
            deliver(work.total(account_id, cents))
    return answer


def shaped(trial: Trial, name: str) -> object:
    shape, (deliver, answer) = shapes.SHAPES[name], work.summing_sink()
    rows, totals = shape.rows(trial.size), dict[str, int]()

    def keep_total(reading: work.Reading) -> work.Reading:
        total = totals[reading.key] = shapes.add(totals.get(reading.key, 0), reading)
        return shapes.report(reading.key, total)

    handler = keep_total if shape.keyed else shape.handler()
    with trial.clock():
        for batch in work.batches(shape.model, rows):
            for _ in range(shape.width):
                events = iter(batch)
                for _ in range(shape.depth):
                    events = map(handler, events)
                for event in events:
                    deliver(event)
    return answer
