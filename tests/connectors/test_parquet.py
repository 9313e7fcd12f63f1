import gzip
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel, Field, model_validator

import notebookflow as nf
from notebookflow.connectors import parquet


class Stop(BaseModel):
    city: str


class Trip(BaseModel):
    id: int = Field(alias="Trip ID", ge=0)
    at: datetime
    fare: Decimal
    paid: bool
    note: str | None = None
    stops: list[Stop] = []


def trips(count):
    at = datetime(2026, 1, 1, tzinfo=UTC)
    return [
        {"Trip ID": n, "at": at, "fare": Decimal("1.50") + n, "paid": n % 2 == 0, "note": "x" * n or None}
        | {"stops": [{"city": "Oslo"}] * (n % 3), "unused": n}
        for n in range(count)
    ]


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(parquet, "CHUNK_ROWS_MAX", 4)


def write(rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), "trips.parquet", **options)


def flow(path="trips.parquet", model=Trip):
    return nf.Flow("trips", nf.source("trips", model, nf.read_parquet(path)))


def stopped():
    write(trips(10))
    with flow().start() as run:
        run.step(9)
    return run.archive


def test_a_file_written_anew_in_another_layout_resumes_to_the_same_events():
    archive = stopped()
    write([row | {"unused": 0} for row in trips(12)], row_group_size=3, compression="gzip")
    listed = nf.Flow("listed", nf.source("trips", Trip, trips(12))).run()
    assert flow().resume(archive).finish().frame("trips").equals(listed.frame("trips"))


@pytest.mark.parametrize(
    "change", [{"note": "y"}, {"note": None}, {"paid": True}, {"fare": Decimal("9.00")}, {"stops": [{"city": "Rome"}]}]
)
def test_a_changed_value_of_any_type_is_refused(change):
    archive, rows = stopped(), trips(10)
    rows[1] |= change
    write(rows)
    with pytest.raises(nf.ResumeError, match=r"trips\.parquet has changed .* row 8"):
        flow().resume(archive).finish()


def test_a_bad_value_is_named_by_row():
    rows = trips(7)
    rows[5]["Trip ID"] = -3
    write(rows)
    with pytest.raises(nf.InvalidInput, match=r"trips\.parquet, row 6: field 'Trip ID'.*-3"):
        flow().run()


def test_a_model_that_looks_at_the_whole_row_is_given_every_column():
    class Renamed(BaseModel):
        id: int
        paid: bool

        @model_validator(mode="before")
        @classmethod
        def rename(cls, row):
            return row | {"id": row["unused"]}

    write(trips(2))
    assert list(flow(model=Renamed).run().frame("trips")["id"]) == [0, 1]


def test_a_compressed_file(tmp_path):
    write(trips(5))
    (tmp_path / "trips.parquet.gz").write_bytes(gzip.compress((tmp_path / "trips.parquet").read_bytes()))
    assert list(flow("trips.parquet.gz").run().frame("trips")["id"]) == list(range(5))


def test_a_file_of_another_format_is_named(tmp_path):
    (tmp_path / "trips.parquet").write_text("id,fare\n1,2\n")
    with pytest.raises(nf.InvalidInput, match=r"trips\.parquet: it cannot be read"):
        flow().run()
