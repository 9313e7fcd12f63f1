import csv
import datetime as dt
import json
import os
import subprocess
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import pyarrow.csv
import pyarrow.parquet
import pytest
from children import TESTS, python
from counting import Number, numbers
from pydantic import BaseModel
from saving import COUNT, FORMATS, saving_flow

import notebookflow as nf
from notebookflow.archive.storage import disk
from notebookflow.engine.lifecycle import Status

ALL = [row["value"] for row in numbers(COUNT)]
each_format = pytest.mark.parametrize("format", FORMATS)


@pytest.fixture(autouse=True)
def _inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(format):
    if format == "jsonl":
        return [json.loads(line)["value"] for line in Path("out.jsonl").read_text().splitlines()]
    read = pyarrow.csv.read_csv if format == "csv" else pyarrow.parquet.read_table
    return read(f"out.{format}")["value"].to_pylist()


def assert_whole(archive):
    for format in FORMATS:
        assert saved(format) == ALL == archive.frame(format)["value"].tolist()


def test_a_kill_in_any_write_repeats_and_loses_nothing(tmp_path):
    with python(TESTS / "saving.py", *os.environ.get("KILL_CALLS", "3 13").split(), stdout=subprocess.PIPE) as child:
        calls = child.communicate()[0].split()
    assert calls
    assert child.returncode == 0
    for call in calls:
        os.chdir(tmp_path / call)
        assert_whole(saving_flow().resume().finish())
        assert not list(Path().glob(".*"))


def crash_after(events):
    """Files as a kill would leave them."""
    run = saving_flow().start()
    run.step(events)
    run.runner.writer._stop_timer()
    run.runner.writer._release()
    run.runner.status = Status.FAILED


def test_pages_lost_to_a_power_cut_are_written_again():
    crash_after(600)
    data = Path("out.csv").read_bytes()
    Path("out.csv").write_bytes(data[:100] + bytes(500) + data[600:-7])
    Path("out.jsonl").write_bytes(b"")
    assert_whole(saving_flow().resume().finish())


@pytest.mark.parametrize("crashes", [False, True])
@each_format
def test_an_edited_file_is_refused_until_told(format, crashes):
    if crashes:
        crash_after(300)
    else:
        with saving_flow().start() as run:
            run.step(300)
    path = Path(f"out.{format}")
    path.write_bytes(edited := path.read_bytes() + b"mine\n")
    with pytest.raises(nf.ResumeError, match=r"has changed.*overwrite=True"):
        saving_flow().resume().finish()
    assert path.read_bytes() == edited
    assert_whole(saving_flow(overwrite=True).resume().finish())


@each_format
def test_anothers_file_is_refused_before_the_run_exists(format):
    (path := Path(f"out.{format}")).write_text("mine")
    with pytest.raises(nf.OutputExists, match="overwrite=True"):
        saving_flow().run()
    assert (path.read_text(), list(Path().iterdir())) == ("mine", [path])
    assert_whole(saving_flow(overwrite=True).run())


def test_rows_show_as_the_run_goes_and_a_deleted_file_is_rebuilt():
    with saving_flow().start() as run:
        run.step(3)
        assert saved("csv") == saved("jsonl") == ALL[:3]
    assert saved("parquet") == ALL[:3]
    for format in FORMATS:
        Path(f"out.{format}").unlink()
    assert_whole(saving_flow().resume().finish())


def test_a_failed_run_leaves_valid_files():
    with pytest.raises(nf.InvalidInput):
        saving_flow([*numbers(600), {"value": "x"}]).run()
    assert [saved(format) for format in FORMATS] == [ALL[:600]] * 3


def test_an_empty_run_writes_the_columns():
    saving_flow([]).run()
    assert [saved(format) for format in FORMATS] == [[]] * 3


def test_only_delivering_replays_touch_the_files():
    flow = saving_flow(overwrite=True)
    archive = flow.run()
    for format in FORMATS:
        Path(f"out.{format}").unlink()
    assert flow.verify(archive).matches
    flow.fork(archive).finish()
    fork = flow.fork(archive, upto=10)
    fork.step(10)
    assert not list(Path().glob("out.*"))
    fork.step(5)
    flow.resume(fork.stop()).finish()
    assert [saved(format) for format in FORMATS] == [ALL[10:]] * 3
    assert_whole(flow.replay(archive, deliver=True).finish())


def test_a_full_disk_stops_even_a_recording_run(monkeypatch):
    run, write = saving_flow(on_error="record").start(), disk.write

    def full(file, data):
        if os.path.samestat(os.fstat(file), os.stat("out.csv")):
            write(file, data[:3])
            raise OSError("No space left on device")
        write(file, data)

    run.step(2)
    with monkeypatch.context() as patch, pytest.raises(nf.HandlerError, match="No space"):
        patch.setattr(disk, "write", full)
        run.finish()
    assert saved("csv") == ALL[:2] == run.archive.frame("csv")["value"].tolist()
    assert_whole(saving_flow().resume().finish())


class Mixed(BaseModel, extra="allow"):
    text: str | None
    number: float | None
    price: Decimal
    at: dt.datetime | None


def test_values_are_exact_and_formulas_stay_text():
    times = [
        dt.datetime(2026, 7, 1, 2, 3, 4, 500, ZoneInfo("America/St_Johns")),
        dt.datetime(5, 1, 1),
        None,
        dt.datetime(2026, 1, 1, tzinfo=dt.UTC),
    ]
    texts, floats = ["=1+1", 'a"\\\né', None, "'-x"], [1.0, float("-inf"), None, 1e300]
    rows = [Mixed(text=a, number=b, price="-1.10", at=c) for a, b, c in zip(texts, floats, times, strict=True)]
    rows[1] = rows[1].model_copy(update={"tag": 7})
    sinks = [getattr(nf, f"to_{each}")(each, Mixed, f"out.{each}") for each in FORMATS]
    nf.Flow("mixed", nf.source("rows", Mixed, rows) >> sinks).run()
    lines = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert [line["text"] for line in lines] == texts
    assert repr([line["number"] for line in lines]) == "[1.0, '-Infinity', None, 1e+300]"
    assert [line["at"] for line in lines] == [time and time.isoformat() for time in times]
    with open("out.csv", newline="") as file:
        cells = list(csv.DictReader(file))
    assert [row["text"] for row in cells] == ["'=1+1", texts[1], "", "''-x"]
    assert (cells[1]["price"], cells[1]["_extra"]) == ("-1.10", '{"tag":7}')
    assert pyarrow.parquet.read_table("out.parquet")["tag"].to_pylist() == [None, 7, None, None]


class Table(nf.Destination, nf.Outlet):
    """Like a database that commits its cursor with the rows."""

    def __init__(self, rejects=()):
        self.rows, self.rejects, self.statuses, self.loses_answer = {}, rejects, [], False

    def open(self, context):
        return self

    def held(self):
        return max(self.rows, default=-1) + 1

    def write(self, events, first):
        for seq, event in enumerate(events.decode(), first):
            if seq in self.rejects:
                raise nf.RowFailed(seq, ValueError("rejected"))
            assert seq not in self.rows
            self.rows[seq] = event.value
        if self.loses_answer:
            raise ConnectionError

    def close(self, status):
        self.statuses.append(status)


def table_flow(table, count=10):
    sink = nf.to_destination("table", Number, table)
    return nf.Flow("own", nf.source("numbers", Number, list(numbers(count))) >> sink, on_error="record")


def test_a_destination_that_is_ahead_wins():
    flow = table_flow(table := Table())
    table.loses_answer = True
    with pytest.raises(nf.HandlerError):
        flow.start().step(4)
    table.loses_answer = False
    assert len(flow.resume().finish().frame("table")) == 10
    assert (list(table.rows.values()), table.statuses) == (ALL[:10], ["failed", "completed"])


def test_a_destination_that_is_behind_wins_and_failures_are_recorded_once():
    flow = table_flow(table := Table(rejects={3}))
    with flow.start() as run:
        run.step(6)
    table.rows.clear()
    assert len(flow.resume().finish().errors()) == 1
    assert list(table.rows) == [0, 1, 2, 4, 5, 6, 7, 8, 9]


def test_a_destination_gets_only_durable_rows_and_ticks_share_a_sync(monkeypatch):
    monkeypatch.setattr("notebookflow.engine.sinks.QUEUED_SECONDS_MAX", 3600)
    run = table_flow(table := Table(), 20_000).changed(max_batch=256).start()
    writer, durable, syncs = run.runner.writer, [], []
    sync = writer.sync
    monkeypatch.setattr(writer, "sync", lambda: (sync(), syncs.append(run.runner.emitted["table"])))
    monkeypatch.setattr(table, "write", lambda events, first: durable.append(first + len(events) <= syncs[-1]))
    run.finish()
    assert all(durable)
    assert len(syncs) * 4 < len(durable)
