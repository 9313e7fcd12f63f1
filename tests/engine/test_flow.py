import pytest
from scripted import Note

import notebookflow as nf


@pytest.fixture
def flow():
    return nf.Flow("notes", nf.source("notes", Note, [Note(text="a")]))


@pytest.mark.parametrize(
    "change",
    [
        {"name": "../up"},
        {"on_error": "skip"},
        {"max_batch": 0},
        {"max_rounds": None},
        {"middleware": 3},
        {"jornals": "x"},
    ],
)
def test_changed_refuses_what_a_new_flow_would(flow, change):
    with pytest.raises(nf.WiringError):
        flow.changed(**change)


def test_changed_takes_a_folder_as_text_and_leaves_the_first_flow_alone(flow, tmp_path):
    folder = tmp_path / "elsewhere"
    assert flow.changed(journals=str(folder)).run().path.is_relative_to(folder)
    assert flow.journals != folder


def test_a_playing_run_that_lost_its_variable_is_named_and_can_be_stopped(caplog):
    def cell():
        return nf.Flow("notes", nf.source("notes", Note, nf.inbox())).start().play()

    first = cell().archive
    assert not caplog.records
    with cell() as run, run.flow.changed(name="other").start():
        assert [each.getMessage().count(first.path.name) for each in caplog.records] == [1]
        for earlier in run.flow.open_runs[:-1]:
            earlier.stop()
        assert (first.status, run.flow.open_runs) == ("cancelled", [run])
