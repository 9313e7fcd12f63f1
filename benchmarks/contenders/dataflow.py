"""The workloads as Bytewax dataflows: recovery on and, given a `history` writer, a JSON Lines file per stage.

The source is written here because Bytewax's `TestingSource` inspects every item, which would slow it down.
"""

import os
from collections.abc import Callable, Iterable
from datetime import timedelta
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Any

import bytewax.operators as op
import bytewax.operators.windowing as win
from bytewax.connectors.files import FileSink
from bytewax.dataflow import Dataflow, Stream
from bytewax.inputs import FixedPartitionedSource, StatefulSourcePartition
from bytewax.outputs import DynamicSink, FixedPartitionedSink, StatefulSinkPartition, StatelessSinkPartition
from bytewax.recovery import RecoveryConfig, init_db_dir
from bytewax.testing import run_main
from pydantic import BaseModel

from benchmarks import clicks, shapes
from benchmarks import workloads as work
from benchmarks.harness import Trial

EPOCH = timedelta(seconds=1)

History = Callable[[str, Stream[Any], Path], None]


class _Rows(FixedPartitionedSource[Any, int], StatefulSourcePartition[Any, int]):
    """A resumable source, and its only partition."""

    def __init__(self, model: type[BaseModel], rows: Iterable[work.Row]) -> None:
        self._model, self._rows = model, rows

    def list_parts(self) -> list[str]:
        return ["rows"]

    def build_part(self, step_id: str, for_part: str, resume_state: int | None) -> "_Rows":
        self._position = resume_state or 0
        self._batches = work.batches(self._model, islice(self._rows, self._position, None))
        return self

    def next_batch(self) -> list[BaseModel]:
        batch = next(self._batches)
        self._position += len(batch)
        return batch

    def snapshot(self) -> int:
        return self._position


class _File(FixedPartitionedSink[bytes, int], StatefulSinkPartition[bytes, int]):
    """A resumable file, and its only partition. Like a journal, it syncs once a second and at the end."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def list_parts(self) -> list[str]:
        return [self._path.name]

    def build_part(self, step_id: str, for_part: str, resume_state: int | None) -> "_File":
        self._file = self._path.open("ab")
        self._file.truncate(resume_state or 0)
        return self

    def write_batch(self, values: list[bytes]) -> None:
        self._file.writelines(values)

    def snapshot(self) -> int:
        self._file.flush()
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self.snapshot()
        self._file.close()


class _Calls(DynamicSink[Any], StatelessSinkPartition[Any]):
    """A sink that calls a handler with each event."""

    def __init__(self, handler: Callable[[Any], None]) -> None:
        self._handler = handler

    def build(self, step_id: str, worker_index: int, worker_count: int) -> "_Calls":
        return self

    def write_batch(self, items: list[Any]) -> None:
        handler = self._handler
        for item in items:
            handler(item)


def _json_lines(events: list[BaseModel]) -> Iterable[tuple[str, bytes]]:
    if events:
        # The serializer behind `model_dump_json`, without that method's cost per call.
        yield "", b"\n".join(map(events[0].__pydantic_serializer__.to_json, events)) + b"\n"


def file_sink(name: str, stage: Stream[Any], path: Path) -> None:
    """Keep a stage's history with the file connector that Bytewax ships."""
    lines = op.flat_map_batch(f"{name}_lines", stage, lambda events: [("", e.model_dump_json()) for e in events])
    op.output(f"{name}_file", lines, FileSink(path))


def tuned_writer(name: str, stage: Stream[Any], path: Path) -> None:
    """Keep the same history with a connector made for speed: `FileSink` routes every line and syncs every batch."""
    op.output(f"{name}_file", op.flat_map_batch(f"{name}_lines", stage, _json_lines), _File(path))


def _run(
    trial: Trial, flow: Dataflow, history: History | None, with_setup: bool = False, **stages: Stream[Any]
) -> None:
    if history is not None:
        for name, stage in stages.items():
            history(name, stage, trial.folder / f"{name}.jsonl")
    if not with_setup:
        init_db_dir(trial.folder, 1)  # type: ignore[no-untyped-call]
    with trial.clock():
        if with_setup:  # `flow.run()` also creates its store, which is most of a short run.
            init_db_dir(trial.folder, 1)  # type: ignore[no-untyped-call]
        recovery = RecoveryConfig(trial.folder)  # type: ignore[no-untyped-call]
        run_main(flow, epoch_interval=EPOCH, recovery_config=recovery)  # type: ignore[no-untyped-call]
    trial.notes["events kept"] = sum(path.read_bytes().count(b"\n") for path in trial.folder.glob("*.jsonl"))


def chain(trial: Trial, history: History | None, with_setup: bool = False) -> object:
    deliver, answer = work.summing_sink()
    flow = Dataflow("chain")
    readings = op.input("readings", flow, _Rows(work.Reading, list(work.readings(trial.size))))
    doubled = op.map("double", readings, work.double)
    op.output("sink", doubled, _Calls(deliver))
    _run(trial, flow, history, with_setup, readings=readings, doubled=doubled)
    return answer


def bank(trial: Trial, history: History | None) -> object:
    rows = work.accounts()
    catalog = {row["account_id"]: row for row in rows}

    def look_up(account_id: str) -> work.Account | None:
        return work.Account.model_validate(catalog[account_id]) if account_id in catalog else None

    def post(cache: op.TTLCache[str, work.Account | None], entry: work.Entry) -> work.PostedEntry | None:
        account = cache.get(entry.account_id)
        return None if account is None else work.post(entry, account)

    def book(ledger: work.Ledger | None, entry: work.PostedEntry) -> tuple[work.Ledger, work.Snapshot]:
        if ledger is None:
            ledger = work.open_ledger(entry)
        work.book(ledger, entry)
        return ledger, work.snapshot(entry.account_id, ledger)

    deliver, answer = work.snapshot_sink()
    flow = Dataflow("bank")
    accounts = op.input("accounts", flow, _Rows(work.Account, rows))
    entries = op.input("entries", flow, _Rows(work.Entry, list(work.entries(trial.size))))
    posted = op.flat_map_batch("matched", op.enrich_cached("post", entries, look_up, post), _present)
    booked = op.stateful_map("book", op.flat_map_batch("key", posted, _by_account), book)
    snapshots = op.flat_map_batch("unkey", booked, lambda pairs: [latest for _, latest in pairs])
    op.output("sink", snapshots, _Calls(deliver))
    _run(trial, flow, history, accounts=accounts, entries=entries, posted=posted, snapshots=snapshots)
    return answer


def rollup(trial: Trial, history: History | None) -> object:
    deliver, answer = work.total_sink()
    flow = Dataflow("rollup")
    entries = op.input("entries", flow, _Rows(work.Entry, list(work.entries(trial.size))))
    kept = op.flat_map_batch("keep_credit", entries, lambda batch: _present(map(work.keep_credit, batch)))
    sums = op.fold_final("add_credit", op.flat_map_batch("key", kept, _by_account), int, work.add_credit)
    totals = op.map("total", sums, lambda pair: work.total(*pair))
    op.output("sink", totals, _Calls(deliver))
    _run(trial, flow, history, entries=entries, kept=kept, totals=totals)
    return answer


def shaped(trial: Trial, name: str, history: History | None) -> object:
    def add(total: int | None, reading: work.Reading) -> tuple[int, work.Reading]:
        total = shapes.add(total or 0, reading)
        return total, shapes.report(reading.key, total)

    shape, (deliver, answer) = shapes.SHAPES[name], work.summing_sink()
    flow = Dataflow("shaped")
    stages = {"events": op.input("events", flow, _Rows(shape.model, shape.rows(trial.size)))}
    for branch in shape.branches():
        stream = stages["events"]
        for stage in branch:
            if shape.keyed:
                keyed = op.flat_map_batch(f"{stage}_key", stream, lambda batch: [(each.key, each) for each in batch])
                totals = op.stateful_map(stage, keyed, add)
                stream = op.flat_map_batch(f"{stage}_unkey", totals, lambda pairs: [total for _, total in pairs])
            else:
                stream = op.map(stage, stream, shape.handler())
            stages[stage] = stream
        op.output(f"{branch[-1]}_sink", stream, _Calls(deliver))
    _run(trial, flow, history, False, **stages)
    return answer


def columnar(trial: Trial, history: History | None) -> object:
    import pyarrow.parquet as pq  # These load pandas, which the other workloads have no use for.

    from benchmarks import orders

    file, regions = pq.ParquetFile(orders.write_orders(trial)), {row["shop"]: row["region"] for row in orders.shops()}
    rows = (row for batch in file.iter_batches(work.BATCH_EVENTS) for row in batch.to_pylist())
    answer: dict[str, tuple[int, int]] = {}

    def price(batch: list[orders.Order]) -> list[orders.Priced]:
        return [orders.Priced(shop=order.shop, cents=order.quantity * order.unit_cents) for order in batch]

    def locate(batch: list[orders.Priced]) -> list[orders.Located]:
        known = (order for order in batch if order.shop in regions)
        return [orders.Located(shop=order.shop, cents=order.cents, region=regions[order.shop]) for order in known]

    def add(total: tuple[int, int], order: orders.Located) -> tuple[int, int]:
        return total[0] + 1, total[1] + order.cents

    flow = Dataflow("columnar")
    shops = op.input("shops", flow, _Rows(orders.Shop, orders.shops()))
    source = op.input("orders", flow, _Rows(orders.Order, rows))
    priced = op.flat_map_batch("price", source, price)
    located = op.flat_map_batch("locate", priced, locate)
    keyed = op.flat_map_batch("key", located, lambda batch: [(order.region, order) for order in batch])
    sums = op.fold_final("add", keyed, lambda: (0, 0), add)
    takings = op.map("total", sums, lambda pair: orders.Takings(region=pair[0], orders=pair[1][0], cents=pair[1][1]))
    op.output("sink", takings, _Calls(lambda total: answer.update({total.region: (total.orders, total.cents)})))
    _run(trial, flow, history, shops=shops, orders=source, priced=priced, located=located, takings=takings)
    return answer


def windows(trial: Trial, kind: str, history: History | None) -> object:
    windowers: dict[str, win.Windower[Any]] = {
        "tumbling": win.TumblingWindower(clicks.SIZE, clicks.START),
        "sliding": win.SlidingWindower(clicks.SIZE, clicks.STEP, clicks.START),
        "session": win.SessionWindower(clicks.GAP),
    }
    clock = win.EventClock(attrgetter("time"), clicks.LATENESS)
    delivered: list[clicks.Activity] = []
    flow = Dataflow("windows")
    source = op.input("clicks", flow, _Rows(clicks.Click, list(clicks.clicks(trial.size))))
    keyed = op.flat_map_batch("key", source, lambda batch: [(click.user, click) for click in batch])
    # `ordered=False` folds in arrival order, which spares Bytewax its buffer and sort.
    folded = win.fold_window("add", keyed, clock, windowers[kind], clicks.Tally, clicks.add, clicks.combine, False)
    activity = op.map("activity", folded.down, lambda pair: clicks.activity(pair[0], pair[1][1]))
    op.output("sink", activity, _Calls(delivered.append))
    _run(trial, flow, history, clicks=source, activity=activity)
    return clicks.answer_of(delivered)


# `op.filter_map` and `op.key_on` do the same as these two, at several Python calls an event.
def _present(events: Iterable[work.Event | None]) -> list[work.Event]:
    return [event for event in events if event is not None]


def _by_account(events: list[Any]) -> list[tuple[str, Any]]:
    return [(event.account_id, event) for event in events]
