"""A crash is ordinary: real processes, a real SIGKILL, and a resume with no flag."""

import signal
import subprocess

import pytest
from children import python
from counting import PATIENCE_S, values
from doomed import SINKS, delivered, doomed_flow
from pandas.testing import assert_frame_equal

import notebookflow as nf


def die(*arguments):
    with python("-m", "doomed", *arguments) as child:
        assert child.wait(PATIENCE_S) == -signal.SIGKILL


@pytest.mark.parametrize("kills", [[("sink", 501)], [("fold", 333), ("feed", 800, "resume")]], ids=str)
def test_a_killed_run_resumes_to_the_journals_of_an_unbroken_one(kills, tmp_path):
    for kill in kills:
        die(*kill)
    resumed = doomed_flow().resume().finish()
    unbroken = doomed_flow(folder=tmp_path / "unbroken").run()

    resumed.check_integrity()
    assert resumed.manifest["resume"]["resume_generation"] == len(kills)
    for stage in unbroken.manifest["stages"]:
        found, expected = (each.frame(stage, envelope=True) for each in (resumed, unbroken))
        timeless = [column for column in expected if column not in ("_time", "_replayed")]
        assert_frame_equal(found[timeless], expected[timeless])
    assert_frame_equal(resumed.summary(), unbroken.summary())
    for sink in SINKS:
        calls = delivered(sink)
        distinct = list(dict.fromkeys(calls))  # A repeat has the id of its first delivery.
        assert [value for _, value in distinct] == [value for _, value in delivered(sink, tmp_path / "unbroken")]
        assert len(calls) - len(distinct) <= len(kills)
        assert len({delivery_id for delivery_id, _ in distinct}) == len(distinct)


def test_acknowledged_sends_survive_a_kill_and_a_live_writer_cannot_be_resumed():
    with python("-m", "doomed", "send", stdout=subprocess.PIPE) as child:
        acknowledged = [int(child.stdout.readline()) for _ in range(200)]
        with pytest.raises(nf.ResumeError):
            doomed_flow(feed=nf.inbox()).resume().step()
        child.kill()
        acknowledged += [int(line) for line in child.stdout if line.endswith("\n")]

    archive = doomed_flow(feed=nf.inbox()).resume().finish()
    admitted = values(archive, "numbers")
    assert admitted in (acknowledged, [*acknowledged, len(acknowledged)])
    calls = delivered("each")
    assert [int(value) for _, value in dict.fromkeys(calls)] == [value for value in admitted if value % 10]
    assert len(calls) - len(set(calls)) <= 1
