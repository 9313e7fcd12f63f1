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
