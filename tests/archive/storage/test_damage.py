"""Every byte of every file, cut there or flipped: it reads as a true prefix, or is refused by file and offset."""

import re
import shutil
from dataclasses import dataclass

import pytest

import notebookflow as nf
from notebookflow.archive.storage import effects, layout
from notebookflow.errors import ArchiveError


@dataclass
class Row:
    n: int


@nf.effect
def pay(n: int) -> int:
    return n


@nf.sink
def out(row: Row) -> None:
    pay(row.n)


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    """One run as a crash would have left it, with its last commit not yet synced, and as it completed."""
    folder = tmp_path_factory.mktemp("damage")
    run = nf.Flow("f", nf.source("rows", Row, nf.inbox()) >> out, journals=folder).start()
    run.runner.writer.sync_soon = lambda: None
    for n in (1, 2):
        run.runner.writer.sync()
        run.send("rows", Row(n))
        run.step()
    crashed = shutil.copytree(run.archive.path, folder / "crashed")
    return {"crashed": crashed, "completed": run.finish().path}


def content(folder):
    """All that an archive says, as lists that grow with the run."""
    history = nf.Archive(folder).history()
    said = {
        name: [row for rows in each.batches() for row in rows.to_pylist()] for name, each in history.journals.items()
    }
    said["calls"] = [line.record for line in effects.lines(folder, history.manifest) if "id" in line.record]
    said["inputs"] = [(span.kind, span.stage) for span in history.spans for _ in range(span.count)]
    counts = {**history.counts, "delivered": history.delivered.get("out", 0)}
    return said | {name: list(range(count)) for name, count in counts.items()} | {"manifest": [history.manifest]}


def cut(data, offset):
    return data[:offset]


def flipped(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1 << offset % 8]) + data[offset + 1 :]


@pytest.mark.parametrize("damage", [cut, flipped])
@pytest.mark.parametrize("status", ["completed", "crashed"])
def test_damage_at_any_byte_gives_a_true_prefix_or_a_refusal(archives, tmp_path, status, damage):
    folder = shutil.copytree(archives[status], tmp_path / "copy")
    truth, outcomes = content(folder), set()
    assert (nf.Archive(folder).status, len(truth["out"]), len(truth["calls"])) == (status, 2, 2)
    for path in sorted(folder.iterdir()):
        data = path.read_bytes()
        with path.open("r+b", buffering=0) as file:
            for offset in range(len(data)):
                file.seek(0)
                file.truncate(file.write(damage(data, offset)))
                try:
                    found = content(folder)
                except ArchiveError as error:
                    place = re.match(rf"{re.escape(str(path))} .*offset (\d+)", str(error))
                    assert place, (path.name, offset, error)
                    assert int(place[1]) <= offset or path.name == layout.MANIFEST, (path.name, offset, error)
                    outcomes.add("refused")
                else:
                    assert all(rows == truth[name][: len(rows)] for name, rows in found.items()), (path.name, offset)
                    assert status == "crashed", (path.name, offset)
                    outcomes.add("whole" if found == truth else "prefix")
        path.write_bytes(data)
    assert outcomes == ({"refused"} if status == "completed" else {"refused", "prefix", "whole"})


@pytest.mark.parametrize("edit", ["remove", "extend"])
def test_a_completed_archive_with_a_file_removed_or_extended_is_refused(archives, tmp_path, edit):
    folder = shutil.copytree(archives["completed"], tmp_path / "copy")
    for path in sorted(each for each in folder.iterdir() if each.name != layout.LOCK):
        data = path.read_bytes()
        path.unlink() if edit == "remove" else path.write_bytes(data + b"\n")
        with pytest.raises(ArchiveError, match=re.escape(path.name)):
            nf.Archive(folder).check_integrity()
        path.write_bytes(data)
    nf.Archive(folder).check_integrity()
