import bz2
import gzip
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel, field_validator

import notebookflow as nf
from notebookflow.connectors import jsonl, parquet

validated = []


class Sale(BaseModel):
    n: int

    @field_validator("n")
    @classmethod
    def note(cls, n):
        validated.append(n)
        return n


class Total(BaseModel):
    n: int = 0


@nf.transform
def odd(sale: Sale) -> Sale | None:
    return sale if sale.n % 2 else None


@nf.stateful(initial=Total())
def total(state: Total, sale: Sale) -> None:
    state.n += sale.n


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jsonl, "CHUNK_CHARACTERS", 25)
    monkeypatch.setattr(parquet, "CHUNK_ROWS_MAX", 3)


def text(numbers):
    return "".join(json.dumps({"n": n}) + "\n" for n in numbers)


def write(name, numbers):
    if name.endswith("parquet"):
        pq.write_table(pa.table({"n": list(numbers)}), name, row_group_size=7)
    else:
        with open(name, "w") as file:
            file.write(text(numbers))


def flow(path, **options):
    feed = path if isinstance(path, list) else (nf.read_parquet if "parquet" in path else nf.read_jsonl)(path)
    return nf.Flow("sales", nf.source("sales", Sale, feed) >> odd >> total, **options)


def stopped(path, after, **options):
    with flow(path, **options).start() as run:
        run.step(after)
    return run.archive


def places(frame):
    return list(zip(frame["_file"], frame["_line"], strict=True))


both = pytest.mark.parametrize("kind", ["jsonl", "parquet"])


@both
@pytest.mark.parametrize("after", range(9))
def test_stopping_anywhere_changes_neither_rows_nor_places(kind, after):
    write(f"b.{kind}", range(4, 8))
    write(f"a.{kind}", range(4))
    write(f"aa.{kind}", [])
    archive = flow(f"*.{kind}").resume(stopped(f"*.{kind}", after)).finish()
    frame = archive.frame("sales", envelope=True)
    assert list(frame["n"]) == list(range(8))
    assert places(frame) == [(f"{name}.{kind}", line) for name in "ab" for line in range(1, 5)]


@both
def test_a_resume_validates_only_what_follows_its_position(kind):
    write(f"a.{kind}", range(30))
    archive = stopped(f"a.{kind}", 20)
    validated.clear()
    flow(f"a.{kind}").resume(archive).finish()
    assert 17 <= min(validated) <= 20


@both
def test_added_rows_and_later_files_are_read(kind):
    write(f"a.{kind}", range(5))
    archive = stopped(f"*.{kind}", 5)
    write(f"a.{kind}", range(9))
    write(f"b.{kind}", [9])
    assert list(flow(f"*.{kind}").resume(archive).finish().frame("sales")["n"]) == list(range(10))


@both
@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("b", [9, 1, 2]),
        ("b", range(4)),
        ("a", [1]),
        ("bb", [1]),
        ("c", [9, 1, 2, 3, 4]),
        ("c", [0, 1, 2, 9, 4]),
        ("c", [0]),
    ],
)
def test_a_change_to_what_was_read_is_refused_by_name(kind, name, numbers):
    write(f"b.{kind}", range(3))
    write(f"c.{kind}", range(6))
    archive = stopped(f"*.{kind}", 7)
    write(f"{name}.{kind}", numbers)
    with pytest.raises(nf.ResumeError, match=rf"\b{name}\.{kind}.*fork"):
        flow(f"*.{kind}").resume(archive).finish()


def test_a_file_that_is_gone_is_refused(tmp_path):
    write("a.jsonl", range(3))
    write("b.jsonl", range(6))
    archive = stopped("*.jsonl", 7)
    (tmp_path / "a.jsonl").unlink()
    with pytest.raises(nf.ResumeError, match=r"a\.jsonl.*not among its files"):
        flow("*.jsonl").resume(archive).finish()


def test_a_folder_can_be_moved_between_runs(tmp_path):
    (tmp_path / "old").mkdir()
    write("old/a.jsonl", range(3))
    write("old/b.jsonl", range(3, 9))
    archive = stopped("old/*.jsonl", 7)
    (tmp_path / "old").rename("new")
    assert list(flow("new/*.jsonl").resume(archive).finish().frame("sales")["n"]) == list(range(9))


@both
def test_a_bad_row_can_be_mended_and_the_run_resumed(kind):
    write(f"a.{kind}", [0, 1, 2, 3, None, 5])
    with pytest.raises(nf.InvalidInput, match=rf"a\.{kind}, (line|row) 5: field 'n'.*None"):
        flow(f"a.{kind}").run()
    write(f"a.{kind}", range(6))
    assert list(flow(f"a.{kind}").resume().finish().frame("sales")["n"]) == list(range(6))


@pytest.mark.parametrize("after", range(6))
def test_malformed_rows_are_recorded_once_across_a_resume(tmp_path, after):
    (tmp_path / "a.jsonl").write_text("{\n" + text([0, 1]) + '[1]\n{"n": "x"}\n' + text([2, 3, 4]) + '{"n":')
    archive = flow("a.jsonl", on_error="record").resume(stopped("a.jsonl", after, on_error="record")).finish()
    assert places(archive.frame("sales", envelope=True)) == [("a.jsonl", line) for line in (2, 3, 6, 7, 8)]
    assert list(archive.errors()["message"].str.extract(r"a\.jsonl, line (\d+)")[0]) == ["1", "4", "5", "9"]


def test_lineage_reaches_the_file_and_line():
    write("a.jsonl", [0, 1])
    write("b.jsonl", [3])
    archive = flow("*.jsonl").run()
    expected = [("a.jsonl", 2), ("b.jsonl", 1)]
    assert places(archive.frame("odd", envelope=True)) == expected
    assert places(archive.frame("odd", columns=["_file", "_line"], rows=[1, 0])) == expected[::-1]
    assert places(archive.trace("total", 0, to="sales")) == expected
    assert places(archive.trace("odd", 1)) == [("b.jsonl", 1)] * 2
    assert places(archive.sql("select _file, _line from odd")) == expected
    assert archive.frame("total", envelope=True)["_file"].isna().all()
    assert "_file" not in archive.frame("odd")
    assert places(flow("*.jsonl").replay(archive).finish().frame("odd", envelope=True)) == expected


def test_a_file_name_is_found_blocks_after_it_was_stored():
    write("a.parquet", range(3))
    with flow("a.parquet").replay(flow("a.parquet").run()) as run:
        for _ in range(3):
            run.step()
    assert places(run.archive.frame("sales", envelope=True, rows=[2])) == [("a.parquet", 3)]


@pytest.mark.parametrize("how", ["fork", "resume"])
def test_a_list_can_be_continued_by_a_file(how):
    write("a.jsonl", range(4))
    archive = getattr(flow("a.jsonl"), how)(stopped([{"n": 0}, {"n": 1}, {"n": 2}], 2)).finish()
    archive.check_integrity()
    frame = archive.frame("sales", envelope=True, rows=[3, 2, 1, 0])
    assert places(frame[:2]) == [("a.jsonl", 4), ("a.jsonl", 3)]
    assert frame["_file"][2:].isna().all()


def test_a_fork_onto_another_file_names_each_rows_own():
    write("a.parquet", range(3))
    write("b.parquet", range(3))
    frame = flow("b.parquet").fork(stopped("a.parquet", 1)).finish().frame("sales", envelope=True)
    assert places(frame) == [("a.parquet", 1), ("b.parquet", 2), ("b.parquet", 3)]


def test_a_fork_goes_on_past_a_change():
    write("a.jsonl", range(6))
    archive = stopped("a.jsonl", 4)
    write("a.jsonl", [9, 1, 2, 3, 4, 5])
    frame = flow("a.jsonl").fork(archive).finish().frame("sales", envelope=True)
    assert list(frame["n"]) == list(range(6))
    assert places(frame) == [("a.jsonl", line) for line in range(1, 7)]


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
    ],
)
def test_compressed_files_resume_and_a_cut_one_is_an_error(tmp_path, suffix, pack):
    name, data = f"a.jsonl.{suffix}", pack(text(range(9)).encode())
    (tmp_path / name).write_bytes(data)
    assert list(flow(name).resume(stopped(name, 5)).finish().frame("sales")["n"]) == list(range(9))
    (tmp_path / name).write_bytes(data[:-12])
    with pytest.raises(nf.InvalidInput, match=f"{name}: it cannot be read"):
        flow(name).run()


@pytest.mark.parametrize(("path", "cause"), [("*.jsonl", "no file matches"), ("a", "is no file a"), (".", "a folder")])
def test_nothing_to_read_is_an_error(path, cause):
    with pytest.raises(nf.InvalidInput, match=cause):
        flow(path).run()


def test_a_name_with_brackets_is_not_a_glob():
    write("a[1].jsonl", [7])
    assert list(flow("a[1].jsonl").run().frame("sales")["n"]) == [7]
