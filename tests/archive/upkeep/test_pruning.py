import datetime as dt
import shutil
from dataclasses import dataclass

import pytest
from typer.testing import CliRunner

import notebookflow as nf
from notebookflow.archive.storage.manifest import write_manifest
from notebookflow.archive.upkeep.pruning import prune
from notebookflow.cli.archives import app


@dataclass
class Row:
    n: int


@pytest.fixture
def flow(tmp_path):
    return nf.Flow("rows", nf.source("rows", Row, [Row(n) for n in range(3)]), journals=tmp_path / "rows")


def stopped(run):
    run.stop()
    return run.archive.path


def left(flow):
    return sorted(path for path in (flow.journals / "flows").iterdir() if path.name != ".gitignore")


def call(*arguments):
    result = CliRunner().invoke(app, ["prune", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.output


def test_the_newest_of_each_flow_are_kept_and_a_dry_run_removes_nothing(flow, tmp_path):
    other = flow.changed(name="other", journals=tmp_path / "other").run().path
    paths = [flow.run().path for _ in range(3)] + [flow.replay().finish().path]
    code, output = call(tmp_path, "--keep", 1, "--dry-run")
    assert (code, left(flow)) == (0, paths) and "Would remove 2 of 5" in output
    assert call(tmp_path, "--keep", 1)[0] == 0 and left(flow) == paths[2:] and other.exists()


def test_it_must_be_told_what_is_old(flow):
    path = flow.run().path
    assert [call(*each)[0] for each in ([flow.journals], [path, "--keep", 0], [flow.journals, "--older-than", 3])] == [
        2
    ] * 3
    assert path.exists()


def test_age_counts_from_the_end_of_a_run(flow):
    old, young = flow.run(), flow.run()
    long_ago = (dt.datetime.now(dt.UTC) - dt.timedelta(days=40)).isoformat()
    write_manifest(old.path, old.manifest | {"started": long_ago, "ended": long_ago})
    write_manifest(young.path, young.manifest | {"started": long_ago})
    call(flow.journals, "--older-than", "30d")
    assert left(flow) == [young.path]


def test_a_running_run_and_the_newest_unfinished_one_stay(flow):
    with flow.start() as running:
        stopped(flow.start())
        stopped(flow.start())
        resumed = stopped(flow.resume())
        flow.run()
        prune(flow.journals, keep=0)
        assert left(flow) == [running.archive.path, resumed]
    assert len(flow.resume().finish().frame("rows")) == 3


def test_a_kept_run_keeps_its_successor(flow):
    first = stopped(flow.start())
    (first / "notes.txt").write_text("mine")
    last = flow.resume().finish().path
    prune(flow.journals, keep=0)
    assert left(flow) == [first, last]
    with pytest.warns(nf.FlowWarning), pytest.raises(nf.ResumeError, match="completed"):
        flow.resume(first)


def test_a_fork_keeps_its_parent_until_it_has_replayed_it(flow):
    parent = flow.run()
    fork = stopped(flow.fork(parent))
    prune(flow.journals, keep=1)
    assert left(flow) == [parent.path, fork]
    last = flow.resume().finish()
    prune(flow.journals, keep=1)
    assert left(flow) == [last.path] and len(last.frame("rows")) == 3


def test_a_run_stays_until_its_stopped_follower_has_read_it(flow, tmp_path):
    producer = flow.start()
    producer.step()
    stopped(producer)
    follower = nf.Flow("follower", nf.source("rows", Row, nf.follow(flow, "rows", capacity=1)), journals=tmp_path / "f")
    with follower.start() as run:
        run.step()
    produced = flow.resume().finish().path
    _, (_, reason) = prune(flow.journals, keep=0)
    assert produced.exists() and "has not finished following" in reason
    assert len(follower.resume().drain(wait_for_feeds=True).frame("rows")) == 3
    prune(flow.journals, keep=0)
    assert left(flow) == []


def test_nothing_but_an_archive_is_removed(flow, tmp_path):
    path, damaged = flow.run().path, flow.run().path
    (damaged / "run_manifest.json").write_text("{")
    shutil.copytree(path, path.with_name("backup"))
    elsewhere = flow.changed(journals=tmp_path / "elsewhere").run().path
    path.with_name(elsewhere.name).symlink_to(elsewhere)
    path.with_name("photos").mkdir()
    before = left(flow)
    prune(flow.journals, keep=0)
    assert left(flow) == [each for each in before if each != path]
    nf.Archive(elsewhere).check_integrity()
