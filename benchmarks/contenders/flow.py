"""The workloads as notebookflow flows. Every setting is the default, apart from where the journals go."""

from collections.abc import Callable

import notebookflow as nf
from benchmarks import clicks, shapes
from benchmarks import workloads as work
from benchmarks.harness import Trial
from notebookflow.graph.paths import Path
from notebookflow.graph.stages import Source


def _run(trial: Trial, flow: nf.Flow, stages: list[str]) -> nf.Archive:
    with trial.clock():
        archive = flow.run()
    trial.notes["events kept"] = sum(archive.history().journal(stage).rows for stage in stages)
    return archive


def chain(trial: Trial, generated: bool = False) -> object:
    deliver, answer = work.summing_sink()
    readings = nf.source("readings", work.Reading, work.prepared(work.readings(trial.size), generated))
    path = readings >> nf.transform(work.double) >> nf.sink(deliver)
    _run(trial, nf.Flow("chain", path, journals=trial.folder), ["readings", "double"])
    return answer


def bank(trial: Trial, generated: bool = False) -> object:
    flow, answer = bank_flow(trial, generated)
    _run(trial, flow, ["accounts", "entries", "post", "book"])
    return answer


def bank_flow(trial: Trial, generated: bool) -> tuple[nf.Flow, object]:
    deliver, answer = work.snapshot_sink()
    entries = nf.source("entries", work.Entry, work.prepared(work.entries(trial.size), generated))
    return nf.Flow("bank", bank_path(entries, deliver), journals=trial.folder), answer


def bank_path(entries: Source, deliver: Callable[[work.Snapshot], None]) -> Path:
    accounts = nf.source("accounts", work.Account, work.accounts())
    post = nf.join(catalog=accounts, on="account_id")(work.post)
    book = nf.stateful(key="account_id", initial_from=work.open_ledger, output=work.snapshot, emit=nf.always)(work.book)
    return entries >> post >> book >> nf.sink(deliver)


def rollup(trial: Trial, generated: bool = False) -> object:
    deliver, answer = work.total_sink()
    entries = nf.source("entries", work.Entry, work.prepared(work.entries(trial.size), generated))
    add_credit = nf.stateful(key="account_id", initial=0, output=work.total)(work.add_credit)
    path = entries >> nf.transform(work.keep_credit) >> add_credit >> nf.sink(deliver)
    _run(trial, nf.Flow("rollup", path, journals=trial.folder), ["entries", "keep_credit", "add_credit"])
    return answer


def shaped(trial: Trial, name: str) -> object:
    shape = shapes.SHAPES[name]
    paths, answer = shaped_paths(shape, nf.source("events", shape.model, shape.rows(trial.size)))
    stages = ["events", *(stage for branch in shape.branches() for stage in branch)]
    _run(trial, nf.Flow("shaped", *paths, journals=trial.folder), stages)
    return answer


def shaped_paths(shape: shapes.Shape, source: Source) -> tuple[list[Path], object]:
    deliver, answer = work.summing_sink()
    deliver.__annotations__["reading"] = shape.model
    paths = []
    for branch in shape.branches():
        path: Path | Source = source
        for stage in branch:
            if shape.keyed:
                path >>= nf.stateful(name=stage, key="key", initial=0, output=shapes.report, emit=nf.always)(shapes.add)
            else:
                path >>= nf.transform(shape.handler(), name=stage)
        paths.append(path >> nf.sink(deliver, name=f"{branch[-1]}_sink"))
    return paths, answer


def columnar(trial: Trial) -> object:
    from benchmarks import orders  # It loads pandas, which the memory suite's processes must not.

    @nf.vectorized
    def priced(batch: nf.Frame[orders.Order]) -> nf.Frame[orders.Priced]:
        return orders.price(batch)

    source = nf.source("orders", orders.Order, nf.read_parquet(orders.write_orders(trial)))
    located = nf.merge("located", orders.Priced, catalog=nf.source("shops", orders.Shop, orders.shops()), on="shop")
    takings = nf.aggregate("takings", located.emits, key="region", orders=("cents", "count"), cents=("cents", "sum"))
    flow = nf.Flow("columnar", source >> priced >> located >> takings, journals=trial.folder)
    return orders.answer_of(_run(trial, flow, ["shops", "orders", "priced", "located", "takings"]).frame("takings"))


def windows(trial: Trial, kind: str) -> object:
    sizes = {"tumbling": [clicks.SIZE], "sliding": [clicks.SIZE, clicks.STEP], "session": [clicks.GAP]}[kind]
    window = getattr(nf, kind)(*sizes, time="time", lateness=clicks.LATENESS)
    delivered: list[clicks.Activity] = []

    def keep(activity: clicks.Activity) -> None:
        delivered.append(activity)

    source = nf.source("clicks", clicks.Click, list(clicks.clicks(trial.size)))
    add = nf.stateful(key="user", window=window, initial=clicks.Tally(), output=clicks.activity)(clicks.add)
    _run(trial, nf.Flow("windows", source >> add >> nf.sink(keep), journals=trial.folder), ["clicks", "add"])
    return clicks.answer_of(delivered)
