"""What is promised about time: a sync within a second, and a resume that says when it is catching up."""

import threading

from counting import PATIENCE_S, Number, Total, counting_flow, numbers, totals, values

import notebookflow as nf
from notebookflow.archive.storage import disk
from notebookflow.archive.storage.manifest import write_manifest


def test_a_paused_run_syncs_its_steps_by_itself(monkeypatch):
    with counting_flow(numbers(5)).start() as run:
        synced, sync = threading.Event(), disk.sync
        monkeypatch.setattr(disk, "sync", lambda file: (sync(file), synced.set()))
        run.step()
        assert synced.wait(PATIENCE_S)


def test_a_resume_says_that_it_is_catching_up_and_can_be_stopped_meanwhile():
    entered, released = threading.Event(), threading.Event()
    released.set()

    @nf.stateful(initial=Total())
    def total(state: Total, number: Number) -> None:
        entered.set()
        assert released.wait(PATIENCE_S)
        state.value += number.value

    flow = nf.Flow("slow", nf.source("numbers", Number, numbers(5)) >> total)
    with flow.start() as first:
        first.step(3)
    entered.clear(), released.clear()
    run = flow.resume().play()
    assert entered.wait(PATIENCE_S)
    assert run.status == "catching_up"
    released.set()
    run.stop()
    archive = run.archive if run.status == "completed" else flow.resume().finish()
    assert values(archive, "total") == [10]


def test_a_run_written_under_other_library_versions_resumes():
    flow = counting_flow(numbers(6))
    with flow.start() as run:
        run.step(3)
    versions = dict.fromkeys(run.archive.manifest["versions"], "0.0.1")
    write_manifest(run.archive.path, run.archive.manifest | {"versions": versions})
    assert values(flow.resume().finish(), "total") == totals(6)
