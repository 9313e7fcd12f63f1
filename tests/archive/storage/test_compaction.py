import errno
import itertools
import shutil
import threading
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import pyarrow as pa
import pytest
from written import append, begin

import notebookflow as nf
from notebookflow.archive.storage import compaction, compactor, disk, effects, lane, layout
from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.journal import Cursor
from notebookflow.archive.storage.layout import ADMISSIONS, EFFECTS
from notebookflow.archive.storage.manifest import read_manifest
from notebookflow.archive.storage.packs import Summary
from notebookflow.archive.storage.writer import Writer


@dataclass
class Row:
    n: int


@dataclass
class Total:
    n: int = 0


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(lane, "SEGMENT_COMMITS_MAX", 3)


def one_by_one(writer, numbers):
    for n in numbers:
        append(writer, [Row], [Row(n)])
    return writer


def numbers(folder):
    return nf.Archive(folder).frame("rows")["n"].tolist()


def data_files(folder):
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.suffix in (".arrows", ".log")}


def resumed(folder):
    return Writer.succeed(History(folder, read_manifest(folder)), {})


def two_inboxes(journals, calls=None):
    @nf.effect
    def double(n: int) -> int:
        if calls is not None:
            calls.append(n)
        return n * 2

    @nf.transform
    def kept(row: Row) -> Row | None:
        return Row(double(row.n)) if row.n % 5 else None

    @nf.stateful(initial=Total(), emit=nf.always)
    def total(state: Total, row: Row) -> None:
        state.n += row.n

    sources = [nf.source(name, Row, nf.inbox()) for name in "ab"]
    return nf.Flow("inboxes", sources >> kept >> total, journals=journals)


def everything(archive):
    frames = [archive.frame(stage, envelope=True) for stage in archive.manifest["stages"]]
    frames += [archive.summary(), archive.dropped(), archive.effects(), archive.trace("total", 9), archive.fate("a", 2)]
    history = archive.history()
    return (
        [each.to_json(date_format="iso", date_unit="us") for each in frames],
        history.spans,
        history.waiting(history.consumed),
        archive.digest,
    )


def test_compaction_changes_no_row_lineage_or_digest(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "BLOCK_BYTES", 200)
    monkeypatch.setattr(compactor, "LOOSE_LOG_BYTES_MAX", 0)
    run = two_inboxes(tmp_path).start()
    for n in range(30):
        run.send("ab"[n % 2], Row(n), actor=f"actor {n}")
        if n < 25:
            run.step()
    plain, tidy = tmp_path / "plain", run.runner.writer.compactor.tidy
    run.runner.writer.compactor.tidy = lambda **how: (shutil.copytree(run.archive.path, plain), tidy(**how))
    archive = run.stop()
    assert "packs" in archive.manifest
    assert "packs" not in read_manifest(plain)
    assert everything(archive) == everything(nf.Archive(plain))
    assert archive.history().waiting(archive.history().consumed) == [(source, 1) for source in "babab"]
    assert sum(data_files(archive.path).values()) < sum(data_files(plain).values())
    archive.check_integrity()


@pytest.mark.parametrize(("limit", "value"), [("SEGMENT_COMMITS_MAX", 3), ("SEGMENT_BYTES_MAX", 1500)])
def test_segments_roll_and_pyarrow_reads_them(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(lane, limit, value)
    writer = one_by_one(begin(tmp_path, Row), range(40))
    writer.compactor.wait()
    writer.close("completed")
    assert writer.manifest["packs"]["commits"][-1]["last"] > 5
    tables = [pa.ipc.open_stream(path).read_all() for path in sorted(writer.folder.glob("rows.*.arrows"))]
    assert pa.concat_tables(tables)["n"].to_pylist() == numbers(writer.folder) == list(range(40))
    assert data_files(writer.folder) == writer.manifest["files"]
    assert len(tables) == 2


def test_large_blocks_are_compressed_only_in_the_background(tmp_path, monkeypatch):
    monkeypatch.setattr(compactor, "LOOSE_LOG_BYTES_MAX", 0)
    writer = begin(tmp_path, Row)
    append(writer, [Row], [Row(1)] * 30_000)
    writer.close("cancelled")
    assert data_files(writer.folder)["rows.000000.arrows"] > 480_000
    assert "commits.000000.log" not in data_files(writer.folder)
    monkeypatch.setattr(lane, "SEGMENT_BYTES_MAX", 1)
    writer = one_by_one(resumed(writer.folder), [2, 3])
    writer.compactor.wait()
    writer.close("completed")
    assert sum(data_files(writer.folder).values()) < 48_000
    assert numbers(writer.folder) == [1] * 30_000 + [2, 3]


def test_a_file_of_many_small_blocks_is_not_opened_for_each(tmp_path, monkeypatch):
    monkeypatch.setattr(compactor, "LOOSE_LOG_BYTES_MAX", 0)
    writer, opened, plain_file = one_by_one(begin(tmp_path, Row), range(50)), [], layout.plain_file
    monkeypatch.setattr(layout, "plain_file", lambda path: opened.append(path.name) or plain_file(path))
    writer.close("completed")
    assert opened.count("rows.000000.arrows") == 2  # For its schema, and for its rows.
    assert "rows.000000.arrows" not in data_files(writer.folder)
    assert numbers(writer.folder) == list(range(50))


def test_many_resumes_leave_few_files_and_every_effect(tmp_path):
    calls = []
    flow = two_inboxes(tmp_path, calls)
    archives = []
    for n in range(1, 31):
        run = flow.resume(archives[-1]) if archives else flow.start()
        run.send("ab"[n % 2], Row(n))
        run.step()
        archives.append(run.stop())
    last, paid = archives[-1], [n for n in range(1, 31) if n % 5]
    assert len(data_files(last.path)) <= 9 * compactor.LOOSE_SEGMENTS_MAX
    assert len(list(last.path.glob("effects.*"))) <= compactor.LOOSE_SEGMENTS_MAX
    assert last.frame("total")["n"].iloc[-1] == 2 * sum(paid)
    assert flow.verify(last).matches
    assert calls == paid
    for archive in archives[::4]:
        archive.check_integrity()


def test_a_run_that_only_crashes_keeps_few_files(tmp_path):
    writer = begin(tmp_path, Row)
    for n in range(20):
        one_by_one(writer, [n])._stop_timer()
        writer._release()
        writer = resumed(writer.folder)
    writer.close("completed")
    assert len(data_files(writer.folder)) < 2 * compactor.LOOSE_SEGMENTS_MAX
    assert numbers(writer.folder) == list(range(20))


def test_merging_is_not_quadratic(tmp_path, monkeypatch):
    monkeypatch.setattr(lane, "SEGMENT_COMMITS_MAX", 1)
    monkeypatch.setattr(compaction, "LIGHT_PACK_BYTES_MAX", 0)
    merged, compressed = [], compaction.compress_block
    monkeypatch.setattr(compaction, "compress_block", lambda batch: merged.append(len(batch)) or compressed(batch))
    writer, scattered = begin(tmp_path, Row), (pow(3, n, 2**61 - 1) for n in itertools.count(99))
    for _ in range(64):
        append(writer, [Row], [Row(next(scattered)) for _ in range(500)])
        writer.compactor.wait()
    writer.close("completed")
    assert sum(merged) < 8 * 64 * 500
    assert 1 < len(writer.manifest["packs"]["commits"]) <= 6


def test_segments_of_different_schemas_are_not_merged(tmp_path, monkeypatch):
    monkeypatch.setattr(lane, "SEGMENT_COMMITS_MAX", 1)
    writer = begin(tmp_path, Row)
    for n, column in enumerate("aabbaaz"):
        writer.commit({"rows": pa.record_batch({column: [n]})}, {})
        writer.compactor.wait()
    writer.close("completed")
    tables = [pa.ipc.open_stream(path).read_all().to_pydict() for path in sorted(writer.folder.glob("rows.*"))]
    assert tables == [{"a": [0, 1]}, {"b": [2, 3]}, {"a": [4, 5]}, {"z": [6]}]


def test_opening_reads_no_section_and_positions_survive(tmp_path, monkeypatch, short_segments):
    writer = begin(tmp_path, Row)
    for n in range(10):
        writer.lanes[ADMISSIONS].commit({}, {"positions": {"rows": [{"at": n}, n, 0]}})
        one_by_one(writer, [n]).compactor.wait()
    writer.close("cancelled")
    with monkeypatch.context() as patched:
        patched.delattr(Summary, "section")
        history = nf.Archive(writer.folder).history()
        assert (history.journal("rows").rows, history.waiting(Counter())) == (10, [])
        assert history.last_positions == {"rows": ({"at": 9}, 9, 0)}
        assert history.spans_reaching(9)[0][2:5] == (9, 1, 9)
    assert history.positions["rows"] == [({"at": n}, n, 0) for n in range(10)]


def test_readers_survive_the_swap(tmp_path, short_segments):
    writer = one_by_one(begin(tmp_path, Row), range(3))
    archive, early = nf.Archive(writer.folder), read_manifest(writer.folder)
    held, stale = archive.history().journal("rows"), History(writer.folder, early).journal("rows")
    cursor, blocks = Cursor(held), held.blocks
    first = cursor.read(1)
    for stop in (10, 20):
        one_by_one(writer, range(max(3, stop - 10), stop)).compactor.wait()
        assert not (writer.folder / blocks[0].file).exists()
        assert [batch["n"].to_pylist() for batch in stale.batches()] == [[0], [1], [2]]
        assert archive.frame("rows")["n"].tolist() == list(range(stop))
        assert archive.history().journal("rows").rows == held.rows == stop
        assert History(writer.folder, early).origins == stop
    assert stale.has_column("n")
    assert [n for batch in first + cursor.read(2) for n in batch["n"].to_pylist()] == [0, 1, 2]
    assert held.read(blocks[1])["n"].to_pylist() == [1]
    writer.close("completed")


def test_a_reader_that_races_with_compaction_sees_only_prefixes(tmp_path, short_segments):
    writer = begin(tmp_path, Row)
    writing = threading.Thread(target=lambda: one_by_one(writer, range(200)).close("completed"))
    archive, seen = nf.Archive(writer.folder), 0
    writing.start()
    while writing.is_alive():
        for reader in (archive, nf.Archive(writer.folder)):
            rows = reader.frame("rows")["n"].tolist()
            assert rows == list(range(max(seen, len(rows))))
            seen = len(rows)
        archive.check_integrity()
    assert archive.frame("rows")["n"].tolist() == list(range(200))


def test_effects_are_read_across_the_swap(tmp_path, monkeypatch):
    monkeypatch.setattr(lane, "SEGMENT_BYTES_MAX", 300)
    writer = begin(tmp_path, Row)

    def record(numbers):
        for n in numbers:
            writer.lanes[EFFECTS].commit({}, {"n": n})
            writer.compactor.wait()

    record(range(10))
    early = read_manifest(writer.folder)
    lines = effects.lines(writer.folder, early)
    read = list(itertools.islice(lines, 2))
    record(range(10, 30))
    read = [line for line in (*read, *lines) if "n" in line.record]
    assert [line.record["n"] for line in read] == list(range(30))
    for line in read:
        assert effects.record_at(writer.folder, early, line.log.base + line.start, line.end - line.start) == line.record
    writer.close("completed")
    nf.Archive(writer.folder).check_integrity()


@pytest.mark.parametrize("step", ["create", "write", "sync", "sync_folder", "rename"])
def test_a_crash_or_a_full_disk_at_any_step_loses_nothing(tmp_path, monkeypatch, short_segments, step):
    real = getattr(disk, step)
    for nth in itertools.count():
        writer, crashed, calls = begin(tmp_path / str(nth), Row), tmp_path / f"{nth}-crashed" / "run", itertools.count()

        def failing(*arguments, nth=nth, writer=writer, crashed=crashed, calls=calls):
            if threading.current_thread().name == "notebookflow compaction" and next(calls) == nth:
                shutil.copytree(writer.folder, crashed)
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*arguments)

        soon, writer.compactor.soon = writer.compactor.soon, lambda lane: None
        one_by_one(writer, range(7)).sync()
        with monkeypatch.context() as patched:
            patched.setattr(disk, step, failing)
            soon("commits")
            writer.compactor.wait()
        writer.compactor.soon = soon
        one_by_one(writer, range(7, 10)).compactor.wait()
        writer.close("completed")
        assert numbers(writer.folder) == list(range(10))
        nf.Archive(writer.folder).check_integrity()
        if not crashed.exists():
            break
        successor = one_by_one(resumed(crashed), [7])
        successor.close("completed")
        assert numbers(successor.folder) == list(range(8))
        assert data_files(crashed) == read_manifest(crashed)["files"]
    assert nth > 0


def test_large_segments_are_compacted_only_once_the_run_has_lasted(tmp_path, monkeypatch, short_segments):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(compactor, "time", clock)
    monkeypatch.setattr(compactor, "BULK_SEGMENT_BYTES_MIN", 1)
    writer = one_by_one(begin(tmp_path, Row), range(7))
    writer.compactor.wait()
    assert "packs" not in writer.manifest
    clock.monotonic = lambda: compactor.BULK_RUN_SECONDS_MAX + 1
    one_by_one(writer, range(7, 10)).compactor.wait()
    assert [(pack["first"], pack["last"]) for pack in writer.manifest["packs"]["commits"]] == [(0, 2)]
    writer.close("completed")
    assert numbers(writer.folder) == list(range(10))


def test_damage_is_never_compacted_into_good_checksums(tmp_path, short_segments):
    writer = one_by_one(begin(tmp_path, Row), range(3))
    path = writer.folder / "rows.000000.arrows"
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    one_by_one(writer, [3]).compactor.wait()
    writer.close("completed")
    with pytest.raises(nf.ArchiveError, match=f"{path.name} is damaged"):
        nf.Archive(writer.folder).check_integrity()


def test_every_byte_of_a_pack_is_checked(tmp_path, short_segments):
    writer = one_by_one(begin(tmp_path, Row), range(4))
    writer.compactor.wait()
    writer.close("completed")
    paths = list(writer.folder.glob("*.000000-*"))
    assert len(paths) == 2
    for path in paths:
        data = path.read_bytes()
        flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(0, len(data), 13)]
        for changed in (*flipped, data[:-1], data + b"\0"):
            path.write_bytes(changed)
            with pytest.raises(nf.ArchiveError, match=f"{path.name} is damaged at offset"):
                nf.Archive(writer.folder).check_integrity()
        path.write_bytes(data)


def test_a_torn_first_record_of_a_segment_does_not_stop_a_resume(tmp_path):
    writer = one_by_one(begin(tmp_path, Row), [0])
    writer._stop_timer()
    writer._release()
    (writer.folder / "commits.000001.log").write_bytes(b"12ab")
    successor = one_by_one(resumed(writer.folder), [1])
    successor.close("completed")
    assert (numbers(writer.folder), numbers(successor.folder)) == ([0], [0, 1])
