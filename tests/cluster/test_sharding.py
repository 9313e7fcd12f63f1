"""Sharded runs on a real cluster give the rows of a local run, whatever happens to a worker."""

import datetime as dt
import os
import signal
import sqlite3
import uuid
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel, Field, create_model, field_validator

import notebookflow as nf
from notebookflow.cli.job import Job
from notebookflow.cli.settings import Settings
from notebookflow.cluster.partition import key_hashes
from notebookflow.events.codec import codec_for
from notebookflow.graph.keys import Key
from notebookflow.viz.lineage import lineage_html
from notebookflow.viz.static import archive_html


class Sale(BaseModel):
    account: str
    shop: int
    cents: int
    at: dt.datetime = dt.datetime(2024, 1, 1)


class Shop(BaseModel):
    shop: int
    city: str


SALES = [{"account": f"a{n % 11}", "shop": n % 4, "cents": n} for n in range(200)]
SHOPS = [{"shop": n, "city": f"c{n}"} for n in (0, 1, 2, 2)]
STAGES = ("sales", "shops", "checked", "placed", "running", "totals")


def bank(folder, feed=SALES, check=lambda sale: sale, **options):
    @nf.transform
    def checked(sale: Sale) -> Sale | None:
        return check(sale)

    sales, shops = nf.source("sales", Sale, feed), nf.source("shops", Shop, SHOPS)
    placed = nf.merge("placed", Sale, catalog=shops, on="shop")
    running = nf.aggregate("running", placed.emits, key="account", emit=nf.always, total=("cents", "sum"))
    totals = nf.aggregate("totals", placed.emits, key=["account", "city"], total=("cents", "sum"))
    return nf.Flow("bank", sales >> checked >> placed >> [running, totals], journals=folder, **options)


def assert_same(sharded, local):
    for stage in STAGES:
        pd.testing.assert_frame_equal(sharded.frame(stage), local.frame(stage))
    pd.testing.assert_frame_equal(sharded.summary(), local.summary())
    assert sharded.diff(local).matches
    assert local.diff(sharded).matches
    sharded.check_integrity()


def test_it_reads_as_the_local_run_does(dask_client, tmp_path):
    pd.DataFrame([*SALES[:50], {"account": "a1", "shop": 1, "cents": "x"}, *SALES[50:]]).to_csv(tmp_path / "s.csv")
    flow = bank(
        tmp_path, nf.read_csv(tmp_path / "s.csv"), lambda sale: 1 / (sale.cents - 7) and sale, on_error="record"
    )
    local, sharded = flow.run(), nf.Archive(flow.run(cluster=dask_client, partition_by="account", shards=3).path)
    assert [0 < len(shard.frame("sales")) < 200 for shard in sharded.shards.values()] == [True] * 3
    assert_same(sharded, local)
    for read in (
        lambda it: it.frame("running", envelope=True, rows=[9, 2, 77]).drop(columns="_time"),
        lambda it: it.summary(edges=True),
        lambda it: it.errors().drop(columns="traceback"),
        lambda it: it.dropped(),
        lambda it: it.trace("running", 100),
        lambda it: it.trace("running", 100, to="sales"),
        lambda it: it.fate("shops", 1, to="running"),
        lambda it: it.sql("select seq, total, _line from running order by seq"),
        lambda it: pd.read_parquet(it.export(tmp_path / it.path.name)["placed"]),
    ):
        pd.testing.assert_frame_equal(pd.DataFrame(read(sharded)), pd.DataFrame(read(local)), check_index_type=False)
    assert repr(sharded) == repr(local)
    assert nf.runs(flow)[["status", "events"]].to_numpy().tolist() == [["completed", 204]] * 2
    assert flow.verify().matches
    changed = bank(tmp_path, check=lambda sale: None if sale.cents in (7, 151) else sale).verify(sharded)
    assert changed.frame()[["stage", "seq", "field"]].to_numpy().tolist() == [["checked", 150, "(event)"]]
    assert changed.after.diff(local, "checked").frame().seq.tolist() == [150]
    with pytest.raises(nf.ArchiveError, match="is sharded"):
        flow.replay(sharded)
    assert len({sharded.digest, changed.after.digest, sharded.shards[0].digest}) == 3
    assert "204 source events · 3 shards by account" in archive_html(sharded)
    assert lineage_html(sharded.fate("sales", 3)) == lineage_html(local.fate("sales", 3))
    explorer = nf.explore(flow)
    explorer.show(sharded, "running", page=1)
    explorer.choose(12)
    assert "Trace of running 12" in explorer.events.trace.value
    assert all(button.disabled for button in explorer.toolbar.buttons.values())
    explorer.close()
    (sharded.path / "shards" / "1").rename(tmp_path / "moved")
    with pytest.raises(nf.ArchiveError, match="missing its completed run"):
        sharded.check_integrity()


@pytest.mark.parametrize("on_cluster", [True, False])
def test_a_failed_run_resumes(dask_client, tmp_path, on_cluster):
    with pytest.raises(nf.HandlerError, match=r"\(origin 95\): ZeroDivisionError") as raised:
        bank(tmp_path, check=lambda sale: 1 / (sale.cents - 90) and sale).run(dask_client, "account")
    assert (raised.value.origin, raised.value.event) == (95, Sale(**SALES[90]))
    failed = nf.Archive(nf.runs(tmp_path).path[0])
    assert (failed.status, failed.errors()[["origin", "fatal"]].to_numpy().tolist()) == ("failed", [[95, True]])
    assert "Stopped by ZeroDivisionError in 'checked'" in repr(failed)
    cluster = dask_client if on_cluster else None
    with pytest.raises(nf.ResumeError, match="gained rows"):
        bank(tmp_path, SALES * 2, lambda sale: 1 / (sale.cents - 90) and sale).resume(failed, "record").finish()
    sharded = bank(tmp_path / "again")
    with pytest.raises(nf.InvalidInput):
        bank(tmp_path / "again", [*SALES[:60], {}]).run(dask_client, "account")
    assert_same(sharded.resume(cluster=cluster).finish(), sharded.run())


def test_a_model_cannot_change_once_a_shard_has_completed(dask_client, tmp_path):
    def flow(model):
        @nf.transform
        def checked(sale: model) -> model:
            return 1 / (sale.cents - 90) and sale

        return nf.Flow("f", nf.source("sales", model, SALES) >> checked, journals=tmp_path)

    with pytest.raises(nf.HandlerError) as raised:
        flow(create_model("Order", __base__=Sale)).run(dask_client, "account")
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    with pytest.raises(nf.ResumeError, match="a model has changed"):
        flow(create_model("Order", __base__=Sale, note=(str, ""))).resume(on_error="record").finish()


@pytest.mark.parametrize("bad", [(40, 41, 42, 43), (43, 44, 45, 46)])
def test_the_earliest_failure_is_raised_and_generated_fields_do_not_bar_a_resume(dask_client, tmp_path, bad):
    class Ticketed(Sale):  # Its namespace has the client, which cannot be pickled.
        ticket: uuid.UUID = Field(default_factory=uuid.uuid4)

        @field_validator("cents")
        @classmethod
        def doubled(cls, cents):
            return cents * 2

    def flow(bad):
        @nf.transform
        def checked(sale: Ticketed) -> Ticketed:
            return 1 / (sale.cents // 2 not in bad) and sale

        return nf.Flow("f", nf.source("sales", Ticketed, SALES) >> checked, journals=tmp_path)

    with pytest.raises(nf.HandlerError) as raised:
        flow(bad).run(dask_client, "account")
    assert (raised.value.origin, type(raised.value.event), raised.value.event.cents) == (bad[0], Ticketed, 2 * bad[0])
    done = flow(()).resume(cluster=dask_client).finish()
    assert done.frame("checked").cents.tolist() == list(range(0, 400, 2))
    assert done.frame("checked").ticket.tolist() == done.frame("sales").ticket.tolist()


def test_totals_are_never_of_two_versions_of_a_fold(dask_client, tmp_path):
    def flow(rate, bad):
        @nf.stateful(key="account", initial_from=lambda sale: Payment(sale.account, 0))
        def balance(state: Payment, sale: Sale) -> None:
            state.cents += sale.cents * rate // (sale.cents != bad)

        return nf.Flow("f", nf.source("sales", Sale, SALES) >> balance, journals=tmp_path)

    with pytest.raises(nf.HandlerError):
        flow(1, 90).run(dask_client, "account")
    with pytest.raises(nf.ResumeError, match=r"'balance' no longer emits .* flow\.run\(\) starts a new run"):
        flow(2, None).resume(cluster=dask_client).finish()
    assert Job(flow(1, None), None, Settings(resume_from="latest")).do() == 0
    assert nf.Archive(nf.runs(tmp_path).path[0]).frame("balance").cents.sum() == sum(range(200))


def test_rows_of_the_end_of_input_are_in_the_order_of_a_local_run(dask_client, tmp_path):
    @nf.stateful(
        key="account", initial_from=lambda sale: Payment(sale.account, 0), emit=lambda state, sale: not sale.cents % 7
    )
    def counted(state: Payment, sale: Sale) -> None:
        state.cents += 1

    sales = [nf.source("few", Sale, SALES[8:11]), nf.source("sales", Sale, SALES)]
    by_shop = nf.aggregate("by_shop", Sale, key=["account", "shop"], total=("cents", "sum"))
    later = [
        nf.aggregate(name, by_shop.emits, key="account", emit=emit, total=("total", "sum"))
        for name, emit in (("each", nf.always), ("final", nf.on_eof))
    ]
    flow = nf.Flow("f", sales >> by_shop >> later, sales >> counted, journals=tmp_path)
    sharded, local = flow.run(dask_client, "account", shards=3), flow.run()
    for stage in ("counted", "by_shop", "each", "final"):
        pd.testing.assert_frame_equal(sharded.frame(stage), local.frame(stage))


def test_a_catalog_that_differs_between_shards_fails_the_run(dask_client, tmp_path):
    @nf.transform
    def named(shop: Shop) -> Shop:
        return Shop(shop=shop.shop, city=str(nf.uuid()))

    placed = nf.merge("placed", Sale, catalog=named, on="shop")
    paths = nf.source("shops", Shop, SHOPS) >> named, nf.source("sales", Sale, SALES) >> placed
    with pytest.raises(nf.WiringError, match="every shard runs 'named', and shard 1 did not get the rows of shard 0"):
        nf.Flow("f", *paths, journals=tmp_path).run(dask_client, "account")


def test_a_console_prints_where_its_shard_runs(dask_client, tmp_path, capsys):
    def flow(rows):
        shown = nf.console("shown", Sale, lambda sale: sale.cents)
        return nf.Flow("f", nf.source("sales", Sale, rows) >> shown, journals=tmp_path)

    with pytest.raises(nf.InvalidInput):
        flow([{}]).run(dask_client, "account")
    flow(SALES[:3]).resume().finish()
    assert sorted(capsys.readouterr().out.split()) == ["0", "1", "2"]


def test_a_changed_key_fails_the_run(dask_client, tmp_path):
    flow = bank(tmp_path, check=lambda sale: sale.model_copy(update={"account": "all"}), on_error="record")
    with pytest.raises(nf.WiringError, match="'running' was given the key 'all'"):
        flow.run(cluster=dask_client, partition_by="account")
    assert nf.runs(flow).status.tolist() == ["failed"]


def noting(log):
    """A model that writes down which process validated which row."""

    class Noted(Sale):
        ticket: uuid.UUID = Field(default_factory=uuid.uuid4)

        @field_validator("cents")
        @classmethod
        def note(cls, cents):
            with log.open("a") as file:
                file.write(f"{os.getpid()} {cents}\n")
            return cents

    return Noted


@pytest.mark.parametrize("kind", ["jsonl", "generator", "sql"])
def test_each_row_is_validated_once_and_on_a_worker(dask_client, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)  # The workers stay where they are.
    pd.DataFrame(SALES).to_json("s.jsonl", orient="records", lines=True)
    pd.DataFrame(SALES).to_sql("sales", url := "sqlite:///s.db")
    feeds = {"jsonl": nf.read_jsonl("s.jsonl"), "generator": lambda: (sale for sale in SALES)}
    feed, model = feeds.get(kind) or nf.read_sql("sales", url, cursor="cents"), noting(log := tmp_path / "log")
    archive = nf.Flow("f", nf.source("sales", model, feed), journals=tmp_path).run(dask_client, "ticket", shards=3)
    pids, rows = np.loadtxt(log, int).T
    assert (sorted(rows), os.getpid() in pids) == (list(range(200)), False)
    frame = archive.frame("sales", envelope=True)
    assert frame.cents.tolist() == list(range(200))
    if kind == "jsonl":
        assert (set(frame._file), frame._line.tolist()) == ({"s.jsonl"}, list(range(1, 201)))
    assert sorted(each.name for each in archive.path.iterdir() if each.is_dir()) == ["shards"]


def test_an_invalid_row_stops_it_where_it_stops_a_local_run(dask_client, tmp_path):
    def write(rows):
        pd.DataFrame(rows[:50]).to_csv(tmp_path / "a.csv", index=False)
        pd.DataFrame(rows[50:]).to_csv(tmp_path / "b.csv", index=False)

    write([*SALES[:120], SALES[120] | {"cents": "x"}, *SALES[121:170], SALES[170] | {"shop": "y"}, *SALES[171:]])
    flow, errors = bank(tmp_path, nf.read_csv(tmp_path / "*.csv")), []
    for options in ({}, {"cluster": dask_client, "partition_by": "account"}):
        with pytest.raises(nf.InvalidInput, match=r"b\.csv, line 72") as raised:
            flow.run(**options)
        errors.append((str(raised.value), raised.value.problems))
    local, sharded = map(nf.Archive, nf.runs(flow).sort_values("started").path)
    assert errors[0] == errors[1]
    assert_same(sharded, local)
    pd.testing.assert_frame_equal(sharded.errors(), local.errors())
    for changed in ([SALES[0] | {"cents": 5}, *SALES[1:]], SALES[1:]):
        write(changed)
        with pytest.raises(nf.ResumeError, match="has changed"):
            flow.resume(sharded).finish()
        assert sharded.events == local.events
    write(SALES)
    assert_same(flow.resume(sharded, cluster=dask_client).finish(), flow.run())


def test_a_feed_that_raises_fails_the_run_after_its_rows(dask_client, tmp_path):
    def flaky():
        yield from SALES[:30]
        raise ConnectionError("the line dropped")

    with pytest.raises(nf.HandlerError, match="ConnectionError: the line dropped") as raised:
        bank(tmp_path, flaky).run(dask_client, "account")
    assert "in flaky" in raised.value.traceback
    assert nf.runs(tmp_path).events.tolist() == [34]


def test_a_file_that_changes_while_it_is_read_is_not_used(dask_client, tmp_path):
    pd.DataFrame(SALES).to_json(file := tmp_path / "s.jsonl", orient="records", lines=True)

    def key(sale):
        os.utime(file, ns=(0, 0))
        return sale.account

    with pytest.raises(nf.InvalidInput, match="changed while workers were reading"):
        nf.Flow("f", nf.source("sales", Sale, nf.read_jsonl(file)), journals=tmp_path).run(dask_client, key)


def total(**options):
    return nf.aggregate("total", Sale, total=("cents", "sum"), **options)


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        (lambda sales: sales >> total(), "one state for all"),
        (lambda sales: sales >> total(key="shop"), "keeps its state by shop"),
        (lambda sales: sales >> total(key="account", emit=nf.every(5)), "emit=every"),
        (lambda sales: sales >> total(key="account", window=nf.tumbling("1h", time="at", lateness="1h")), "watermark"),
        (lambda sales: sales >> nf.merge("m", Sale, catalog=sales, on="shop", columns={"cents": "c"}), "sharded too"),
        (lambda sales: nf.source("inbox", Sale, nf.inbox()), "is live"),
        (lambda sales: nf.source("shops", Shop, SHOPS), "no such field"),
        (lambda sales: nf.source("once", Sale, (sale for sale in SALES)), "cannot be sent"),
    ],
)
def test_what_would_differ_is_refused_before_anything_is_written(dask_client, tmp_path, path, reason):
    flow = nf.Flow("f", path(nf.source("sales", Sale, SALES)), journals=tmp_path / "journals")
    with pytest.raises(nf.WiringError, match=reason):
        flow.run(cluster=dask_client, partition_by="account")
    assert not flow.journals.exists()


def test_equal_keys_hash_alike_in_every_process():
    @dataclass
    class Row:
        whole: int
        real: float
        exact: Decimal

    events = codec_for(Row).encode([Row(12, 12.0, Decimal("12.00"))])
    keys = ["whole", "real", "exact", lambda row: row.whole]
    assert {int(key_hashes(Key(key), events)[0]) for key in keys} == {0x06B9DF6F * 0x9E3779B97F4A7C15 % 2**64}
    sets = [lambda row: frozenset([0, 8, dt.time(9)]), lambda row: frozenset([dt.time(9), 8, 0])]
    assert len({int(key_hashes(Key(key), events)[0]) for key in sets}) == 1


def test_a_killed_workers_part_or_shard_goes_on_elsewhere(dask_client, tmp_path):
    client = os.getpid()

    def die_once(phase, cents):
        if cents == 150 and os.getpid() != client and not (tmp_path / phase).exists():
            (tmp_path / phase).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return True

    def read():
        return (sale for sale in SALES if die_once("reading", sale["cents"]))

    flow = bank(tmp_path, read, lambda sale: die_once("running", sale.cents) and sale, max_batch=10)
    sharded = flow.run(cluster=dask_client, partition_by="account")
    assert (tmp_path / "reading").exists()
    (resumed,) = [shard for shard in sharded.shards.values() if "resume" in shard.manifest]
    crashed = nf.Archive(resumed.path.with_name(resumed.manifest["resume"]["resumed_from"]))
    assert (crashed.status, len(crashed.frame("running")) > 0) == ("crashed", True)
    assert_same(sharded, flow.run())
    dask_client.wait_for_workers(2)


@dataclass
class Payment:
    account: str
    cents: int


@dataclass
class Refund:
    account: str


PAYMENTS = [Payment(f"a{n % 11}", n) for n in range(600)]


def test_files_and_tables_are_those_of_a_local_run_though_the_writer_is_killed(dask_client, tmp_path):
    client, marker = os.getpid(), tmp_path / "killed"

    def die_after_writing(call, proceed):
        proceed()
        if os.getpid() != client and not marker.exists() and len(pd.read_csv(tmp_path / "sharded/s.csv")) > 100:
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    @nf.transform
    def sort(sale: Payment) -> Payment | Refund:
        return sale if sale.cents % 3 else Refund(sale.account)

    def run(folder, **options):
        folder.mkdir(exist_ok=True)
        sinks = [
            nf.to_csv("csv", Payment, folder / "s.csv", middleware=die_after_writing),
            nf.to_jsonl("jsonl", Payment | Refund, folder / "s.jsonl"),
            nf.to_parquet("parquet", Refund, folder / "s.parquet"),
            nf.to_sql("sql", Payment, "sales", f"sqlite:///{folder}/s.db"),
        ]
        flow = nf.Flow("f", nf.source("sales", Payment, PAYMENTS) >> sort >> sinks, journals=folder, max_batch=100)
        archive = flow.run(**options)
        assert flow.verify(archive).matches
        archive.check_integrity()
        tables = pd.read_parquet(folder / "s.parquet"), pd.read_sql("sales", f"sqlite:///{folder}/s.db")
        texts = [(folder / name).read_text() for name in ("s.csv", "s.jsonl")]
        return texts + [table.to_csv() for table in (*tables, archive.frame("csv"), archive.summary())]

    assert run(tmp_path / "sharded", cluster=dask_client, partition_by="account") == run(tmp_path / "local")
    assert marker.exists()
    with pytest.raises(FileExistsError):
        run(tmp_path / "sharded", cluster=dask_client, partition_by="account")
    assert len(nf.runs(tmp_path / "sharded")) == 2  # The run and its replay.


def test_a_row_that_a_destination_refuses_is_as_in_a_local_run(dask_client, tmp_path):
    def run(folder, **options):
        folder.mkdir()
        with closing(sqlite3.connect(folder / "s.db")) as database:
            database.execute("create table sales (account text, cents integer check (cents not in (7, 300)))")
        sink = nf.to_sql("sql", Payment, "sales", f"sqlite:///{folder}/s.db")
        flow = nf.Flow("f", nf.source("sales", Payment, PAYMENTS) >> sink, journals=folder)
        with pytest.raises(nf.HandlerError, match="cents=7"):
            flow.run(**options)
        failed = nf.Archive(nf.runs(flow).path[0])
        done = flow.resume(failed, "record").finish()
        return (
            done.frame("sql"),
            done.summary(),
            done.errors().drop(columns="traceback"),
            pd.read_sql("sales", f"sqlite:///{folder}/s.db"),
        )

    sharded = run(tmp_path / "sharded", cluster=dask_client, partition_by="account")
    for frames in zip(sharded, run(tmp_path / "local"), strict=True):
        pd.testing.assert_frame_equal(*frames)
    assert len(sharded[-1]) == 598
