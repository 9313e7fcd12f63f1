import json
import shutil
import subprocess
import sys
from dataclasses import dataclass

import pyarrow as pa
import pytest
from flipping import flip
from real_parts import ROOT
from written import append, begin, written

import notebookflow as nf
from notebookflow.archive.archive import Archive
from notebookflow.archive.storage import lane, layout
from notebookflow.errors import ArchiveError

JOURNAL, LOG = "rows.000000.arrows", "commits.000000.log"


@dataclass
class Row:
    n: int


def rows(*numbers):
    return [Row(n) for n in numbers]


def shifted(by):
    def shift(row: Row) -> Row:
        return Row(row.n + by)

    return shift


@pytest.fixture
def closed(tmp_path):
    return written(tmp_path, rows(*range(6)), block=2)


@pytest.fixture
def crashed(tmp_path):
    """What a crash would leave of one synced commit and one that is not, and each file's length in between."""
    writer = begin(tmp_path / "journals", Row)
    writer.sync_soon = lambda: None
    append(writer, [Row], rows(0, 1))
    writer.sync()
    synced = {name: (writer.folder / name).stat().st_size for name in (JOURNAL, LOG)}
    append(writer, [Row], rows(2, 3))
    folder = shutil.copytree(writer.folder, tmp_path / "crashed")
    writer.close("cancelled")
    return folder, synced


@pytest.mark.parametrize("name", [JOURNAL, LOG])
def test_a_tail_torn_anywhere_leaves_the_commits_before_it(crashed, name):
    folder, synced = crashed
    assert (Archive(folder).status, len(Archive(folder).frame("rows"))) == ("crashed", 4)
    data = (folder / name).read_bytes()
    for length in [*range(synced[name], len(data), 23), len(data) - 1]:
        (folder / name).write_bytes(data[:length])
        assert Archive(folder).frame("rows")["n"].tolist() == [0, 1]
        Archive(folder).check_integrity()


@pytest.mark.parametrize("name", [JOURNAL, LOG])
def test_damage_to_synced_history_is_no_torn_tail(crashed, name):
    folder, _ = crashed
    flip(folder / name, 100, mask=1)
    with pytest.raises(ArchiveError, match=f"{name} is damaged at offset 0"):
        Archive(folder).frame("rows")


def test_a_damaged_block_is_refused_with_file_and_offset(closed):
    block = closed.history().journal("rows").blocks[1]
    flip(closed.path / JOURNAL, block.offset + block.length - 1, mask=1)
    for read in (closed.check_integrity, lambda: closed.frame("rows"), lambda: closed.diff(closed)):
        with pytest.raises(ArchiveError, match=f"{JOURNAL} is damaged at offset {block.offset}"):
            read()
    assert closed.frame("rows", rows=[0, 5])["n"].tolist() == [0, 5]


@pytest.mark.parametrize("name", [JOURNAL, LOG, layout.MANIFEST])
def test_a_flipped_bit_anywhere_is_found(closed, name):
    closed.check_integrity()
    for offset in range(0, (closed.path / name).stat().st_size, 37):
        flip(closed.path / name, offset, mask=1)
        with pytest.raises(ArchiveError, match=name):
            Archive(closed.path).check_integrity()
        flip(closed.path / name, offset, mask=1)


@pytest.mark.parametrize("name", [JOURNAL, LOG])
@pytest.mark.parametrize("change", [lambda data: data[:-1], lambda data: data + b"\0"], ids=["cut", "grown"])
def test_a_closed_file_of_another_length_is_refused(closed, name, change):
    (closed.path / name).write_bytes(change((closed.path / name).read_bytes()))
    with pytest.raises(ArchiveError, match=f"{name} is damaged at offset"):
        closed.check_integrity()


def test_an_unknown_format_version_is_refused(closed):
    (closed.path / layout.MANIFEST).write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ArchiveError, match="format version 99, and this release reads version 1"):
        Archive(closed.path)


def test_pyarrow_reads_a_closed_journal_directly(closed):
    assert pa.ipc.open_stream(closed.path / JOURNAL).read_all()["n"].to_pylist() == list(range(6))


@pytest.mark.parametrize("name", ["..", "../../out", "/out", "a\\..\\b", "C:out", "."])
def test_names_cannot_leave_the_folder(tmp_path, name):
    journals = tmp_path / layout.default_journals(name)
    archive = written(journals, rows(1), stage=name)
    assert journals.resolve().parent == tmp_path.resolve() / "journals"
    assert [path.parent for path in tmp_path.rglob("*.arrows")] == [archive.path]
    assert archive.frame(name)["n"].tolist() == [1]


def test_only_a_folder_made_for_journals_is_kept_out_of_git(tmp_path):
    written(tmp_path / "new", rows(1))
    written(tmp_path, rows(1))
    ignores = {path.parent: path.read_text() for path in tmp_path.rglob(".gitignore")}
    assert ignores == {tmp_path / "new": "*\n", tmp_path / "flows": "*\n"}


def test_another_process_follows_a_live_run(tmp_path):
    script = """
import sys
from notebookflow.archive.archive import Archive
archive = Archive(sys.argv[1])
for _ in sys.stdin:
    print(archive.status, archive.frame("rows")["n"].tolist(), flush=True)
"""
    writer = begin(tmp_path, Row)
    command = [sys.executable, "-c", script, writer.folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT) as reader:

        def look():
            print(file=reader.stdin, flush=True)
            return reader.stdout.readline().strip()

        assert look() == "running []"
        append(writer, [Row], rows(1))
        assert look() == "running [1]"
        append(writer, [Row], rows(2))
        writer.close("completed")
        assert look() == "completed [1, 2]"


def test_blocks_that_two_threads_hash_each_get_their_own_checksum(tmp_path, monkeypatch):
    monkeypatch.setattr(lane, "HASHED_ASIDE_BYTES_MIN", 0)
    source = nf.source("rows", Row, rows(*range(20_000)))
    stages = [nf.transform(shifted(by), name=f"by_{by}") for by in range(8)]
    archive = nf.Flow("hashed", source >> stages, journals=tmp_path).run()
    archive.check_integrity()
    assert [archive.frame(f"by_{by}")["n"].iloc[-1] for by in range(8)] == list(range(19_999, 20_007))
