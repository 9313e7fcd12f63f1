import datetime as dt
import math
import signal
import sys
from decimal import Decimal
from uuid import UUID

import pytest
import sqlalchemy as sa
from children import python
from postgres import PASSWORD, running_postgres
from pydantic import BaseModel

import notebookflow as nf
from notebookflow.testing import DestinationContract, FeedContract, Sample


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as url:
        yield url


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/shop.db"
    url = request.getfixturevalue("postgres")
    sql(url, "drop schema public cascade; create schema public")
    return url


def sql(url, text, rows=None):
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        result = connection.execute(sa.text(text), rows)
        return list(map(tuple, result)) if result.returns_rows else None


def saving(url, events, table="t", **options):
    event = type(events[0])
    return nf.Flow("saving", nf.source("fed", event, events) >> nf.to_sql("saved", event, table, url, **options))


def reading(url, event=Sample, what="t", **options):
    return nf.Flow("reading", nf.source("fed", event, nf.read_sql(what, url, **options)))


def samples(ids):
    return [Sample(id=number, text="x") for number in ids]


class TestReading(FeedContract):
    @pytest.fixture(
        params=[("t", None), ("select * from t where text <> ' :a%' -- all", "10ms")], ids=["table", "live"]
    )
    def feed(self, request, url, events):
        sql(url, "create table t (id int primary key, text text, day int)")
        sql(url, "insert into t values (:id, :text, :id / 5)", list(map(dict, reversed(events))))
        return nf.read_sql(request.param[0], url, cursor="day", poll=request.param[1])


class TestWriting(DestinationContract):
    @pytest.fixture
    def destination(self, url):
        return nf.to_sql("saved", Sample, "t", url)

    @pytest.fixture
    def written(self, url):
        return lambda: [Sample(id=id, text=text) for id, text in sql(url, "select * from t order by id")]


@pytest.mark.parametrize("what", ["t", "select * from t;"])
def test_a_tie_longer_than_a_page_survives_a_resume(url, what, monkeypatch):
    monkeypatch.setattr("notebookflow.connectors.sql_feed.PAGE_ROWS_MAX", 7)
    monkeypatch.setattr("notebookflow.connectors.sql_feed.TIES_REMEMBERED_MAX", 10)
    sql(url, "create table t (id int primary key, text text, at real)")
    sql(url, "insert into t values (:id, 'x', :at)", [{"id": n, "at": 0.1 + n // 40} for n in range(90)])
    flow = reading(url, what=what, cursor="at")
    with flow.start() as run:
        run.step(25)
    assert flow.resume().finish().frame("fed")["id"].tolist() == list(range(90))


@pytest.mark.parametrize("what", ["t", "select * from t"])
@pytest.mark.parametrize(("ahead_bytes", "queries"), [(2**20, range(5, 15)), (1, range(40, 80))])
def test_a_long_read_fetches_ahead_within_its_bound(url, what, ahead_bytes, queries, monkeypatch):
    for name, limit in (("PAGE_ROWS_MAX", 7), ("TIES_REMEMBERED_MAX", 10), ("AHEAD_BYTES_MAX", ahead_bytes)):
        monkeypatch.setattr(f"notebookflow.connectors.sql_feed.{name}", limit)
    sql(url, "create table t (id int primary key, text text, at int)")
    sql(url, "insert into t values (:id, 'x', :at)", [{"id": n, "at": math.isqrt(n)} for n in range(300)])
    engine, statements = sa.create_engine(url, poolclass=sa.NullPool), []
    sa.event.listen(engine, "before_cursor_execute", lambda *arguments: statements.append(arguments[2]))
    assert reading(engine, what=what, cursor="at").run().frame("fed")["id"].tolist() == list(range(300))
    assert sum("ORDER BY at" in each for each in statements) in queries


@pytest.mark.parametrize("what", ["t", "select * from t"])
def test_a_row_that_joins_the_last_tie_is_read_wherever_it_sorts(url, what):
    sql(url, "create table t (id int primary key, text text, at timestamp)")
    flow = reading(url, what=what, cursor="at", live=True)
    for number, begin in ((5, flow.start), (2, flow.resume), (9, flow.resume)):
        sql(url, "insert into t values (:id, 'x', '2026-01-01 10:00:00')", {"id": number})
        with begin() as run:
            run.play()
            run.wait_idle(timeout=20)
    assert run.archive.frame("fed")["id"].tolist() == [5, 2, 9]


def test_null_and_unknown_cursors_are_refused(url):
    sql(url, "create table t (id int, text text)")
    sql(url, "insert into t values (1, 'a'), (null, 'b')")
    for cursor, message in (("id", "NULL in 'id'"), ("id; --", "no column 'id; --'")):
        with pytest.raises(nf.FlowError, match=message):
            reading(url, cursor=cursor).run()


def test_rows_that_differ_at_each_reading_need_a_key(url):
    saving(url, samples([1])).run()
    query = "select id, cast(random() as text) as text from t"
    with pytest.raises(nf.FlowError, match="key="):
        reading(url, what=query, cursor="id").run()
    assert len(reading(url, what=query, cursor="id", key="id").run().frame("fed")) == 1


def test_a_cursor_that_ignores_case_repeats_no_row(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sql(url := "sqlite:///shop.db", "create table t (id int primary key, text text collate nocase)")
    sql(url, "insert into t values (1, 'a'), (2, 'A'), (3, 'a')")
    with reading(url, cursor="text").start() as run:
        assert [event.id for event in run.step(9)["fed"]] == [2, 1, 3]


class Exact(BaseModel):
    id: int
    big: int | None
    price: Decimal
    ratio: float
    aware: dt.datetime
    naive: dt.datetime
    day: dt.date
    took: dt.timedelta
    flag: bool
    blob: bytes
    uuid: UUID
    parts: list[Sample]
    prices: dict[str, Decimal]


def test_values_come_back_exactly_under_any_table_name(url):
    at, table = dt.datetime(2026, 3, 1, 1, 2, 3, 456), 'x"; drop table y; -- 100% :a'
    shared = {
        "price": Decimal("0.12345678901234567890120"),
        "aware": at.replace(tzinfo=dt.timezone(dt.timedelta(hours=2))),
        "naive": at,
        "day": at.date(),
        "took": dt.timedelta(days=-400, microseconds=1),
        "flag": True,
        "blob": b"\xff\x00",
        "uuid": UUID(int=7),
        "parts": samples([2**70]),
        "prices": {"a": Decimal("1.10")},
    }
    pairs = [(2**60 + 1, 0.1), (None, float("inf")), (2**70 + 1, float("nan"))]
    events = [Exact(id=n, big=big, ratio=ratio, **shared) for n, (big, ratio) in enumerate(pairs)]
    saving(url, events, table).run()
    with reading(url, Exact, table, cursor="aware").start() as run:
        found = run.step(3)["fed"]
    for before, after in zip(events, found, strict=True):
        assert after.aware == before.aware
        assert repr(after.model_copy(update={"aware": before.aware})) == repr(before)


def test_extra_fields_come_back(url):
    class Loose(BaseModel, extra="allow"):
        id: int

    saving(url, events := [Loose(id=1, colour="red"), Loose(id=2)]).run()
    with reading(url, Loose, cursor="id").start() as run:
        assert run.step(2)["fed"] == events


def test_the_last_row_of_a_key_wins(url):
    saving(url, [Sample(id=n % 2, text=str(n)) for n in range(5)], key="id").run()
    saving(url, [Sample(id=1, text="later")], key="id").run()
    assert sql(url, "select * from t order by id") == [(0, "4"), (1, "later")]


def test_a_violated_constraint_blames_its_row(url):
    sql(url, "create table t (id int primary key check (id <> 6), text text)")
    flow = saving(url, samples([*range(9), 3, 9]))
    with pytest.raises(nf.HandlerError) as caught:
        flow.run()
    assert caught.value.event.id == 6
    assert sql(url, "select count(*) from t") == [(6,)]
    assert len(flow.resume(on_error="record").finish().errors().drop_duplicates("origin")) == 2
    assert sql(url, "select id from t order by id") == [(n,) for n in range(10) if n != 6]


def test_a_column_that_would_round_refuses_the_row(url):
    class Price(BaseModel):
        price: Decimal

    sql(url, "create table t (price numeric(10, 2))")
    with pytest.raises(nf.HandlerError, match="would round"):
        saving(url, [Price(price="1.10"), Price(price="0.1234567890123456789012")]).run()
    assert sql(url, "select count(*) from t") == [(1,)]


KILLED = """
import os, signal, sys, sqlalchemy as sa, notebookflow as nf
from notebookflow.testing import Sample
engine, left = sa.create_engine(sys.argv[1]), [3]
commit = engine.dialect.do_commit
def doomed(connection):
    left[0] -= is_writing
    if left[0] or sys.argv[2] == "after":
        commit(connection)
    if not left[0]:
        os.kill(os.getpid(), signal.SIGKILL)
is_writing, engine.dialect.do_commit = False, doomed
rows = [Sample(id=n, text="x") for n in range(20)]
run = nf.Flow("saving", nf.source("fed", Sample, rows) >> nf.to_sql("saved", Sample, "t", engine)).start()
run.step(2)
is_writing = True
for _ in range(9):
    run.step(2)
"""


@pytest.mark.parametrize(("moment", "kept"), [("before", 6), ("after", 8)])
def test_a_kill_around_the_commit_repeats_and_loses_nothing(url, moment, kept):
    with python("-c", KILLED, url, moment) as child:
        assert child.wait(60) == -signal.SIGKILL
    assert sql(url, "select count(*) from t") == [(kept,)]
    saving(url, samples(range(20))).resume().finish()
    assert sql(url, "select id from t order by id") == [(n,) for n in range(20)]


def test_the_password_is_written_nowhere(postgres, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flow, wrong = saving(postgres, samples([1]), "secretive"), postgres.replace(PASSWORD, PASSWORD + "x")
    shown = [repr(flow), repr(flow.run())]
    for failing in (reading(wrong, cursor="id"), saving(wrong, samples([1]))):
        with pytest.raises(nf.FlowError, match="authentication failed") as caught:
            failing.run()
        shown.append(str(caught.getrepr(style="native")))
    shown += [file.read_text("latin-1") for file in tmp_path.rglob("*") if file.is_file()]
    assert PASSWORD not in "".join(shown)


def test_mistakes_are_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for con, message in (("shop.db", "not a database URL"), ("sqlite://", "in-memory"), (3, "not a int")):
        with pytest.raises(nf.WiringError, match=message):
            nf.to_sql("saved", Sample, "t", con)
    with pytest.raises(nf.InvalidInput, match="no file"):
        reading("sqlite:///absent.db", cursor="id").run()
    with pytest.raises(nf.WiringError, match="'nope'"):
        saving("sqlite:///shop.db", samples([1]), key="nope").run()
    monkeypatch.setitem(sys.modules, "sqlalchemy", None)
    with pytest.raises(nf.WiringError, match="`sql` extra"):
        nf.read_sql("t", "sqlite:///shop.db", cursor="id")
