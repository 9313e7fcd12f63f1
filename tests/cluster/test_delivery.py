"""A sharded flow's destinations get what a local run gives them, once."""

import os
import signal
import sqlite3
from contextlib import closing
from dataclasses import dataclass

import pandas as pd
import pytest

import notebookflow as nf


@dataclass
class Sale:
    account: str
    cents: int


@dataclass
class Refund:
    account: str


SALES = [Sale(f"a{n % 11}", n) for n in range(600)]


def test_files_and_tables_are_those_of_a_local_run_though_the_writer_is_killed(dask_client, tmp_path):
    client, marker = os.getpid(), tmp_path / "killed"

    def die_after_writing(call, proceed):
        proceed()
        if os.getpid() != client and not marker.exists() and len(pd.read_csv(tmp_path / "sharded/s.csv")) > 100:
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    @nf.transform
    def sort(sale: Sale) -> Sale | Refund:
        return sale if sale.cents % 3 else Refund(sale.account)

    def run(folder, **options):
        folder.mkdir(exist_ok=True)
        sinks = [
            nf.to_csv("csv", Sale, folder / "s.csv", middleware=die_after_writing),
            nf.to_jsonl("jsonl", Sale | Refund, folder / "s.jsonl"),
            nf.to_parquet("parquet", Refund, folder / "s.parquet"),
            nf.to_sql("sql", Sale, "sales", f"sqlite:///{folder}/s.db"),
        ]
        flow = nf.Flow("f", nf.source("sales", Sale, SALES) >> sort >> sinks, journals=folder, max_batch=100)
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
        sink = nf.to_sql("sql", Sale, "sales", f"sqlite:///{folder}/s.db")
        flow = nf.Flow("f", nf.source("sales", Sale, SALES) >> sink, journals=folder)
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
