"""Cells can be re-run, in a real IPython shell."""

import sys
import warnings

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import notebookflow as nf

CLASSES = """
import enum
from dataclasses import dataclass
from pydantic import BaseModel
import notebookflow as nf

class Kind(enum.Enum):
    CREDIT = "credit"
    DEBIT = "debit"

class Entry(BaseModel):
    kind: Kind
    amount: int

@dataclass
class Balance:
    amount: int
    last: Kind
"""
SIGNED = """
@nf.transform
def signed(entry: Entry) -> Entry:
    assert isinstance(entry, Entry)
    return Entry(kind=entry.kind, amount=entry.amount if entry.kind is Kind.CREDIT else -entry.amount)
"""
FLOW = """
@nf.stateful(initial=Balance(0, Kind.CREDIT), emit=nf.always)
def balance(state: Balance, entry: Entry) -> Balance:
    assert isinstance(state, Balance)
    return Balance(state.amount + entry.amount + (100 if state.last is Kind.CREDIT else 0), entry.kind)

entries = [Entry(kind=Kind.CREDIT, amount=5), {"kind": Kind.DEBIT, "amount": 2}, Entry(kind=Kind.DEBIT, amount=1)]
flow = nf.Flow("bank", nf.source("entries", Entry, entries) >> signed >> balance)
"""
BALANCES = [105, 203, 202]
AMOUNTS = ".frame('balance')['amount'].tolist()"


@pytest.fixture
def cell(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # The shell takes it over.
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))

    def run_cell(code):
        result = shell.run_cell(code, store_history=True)
        result.raise_error()
        return result.result

    with warnings.catch_warnings():
        warnings.simplefilter("error", nf.FlowWarning)
        for code in (CLASSES, SIGNED, FLOW):
            run_cell(code)
        yield run_cell
    InteractiveShell.clear_instance()
    shell.cleanup()


def test_rerunning_the_classes_changes_no_result(cell):
    assert cell(f"before = flow.run(); before{AMOUNTS}") == BALANCES
    cell(CLASSES)
    assert cell(f"flow.run(){AMOUNTS}") == BALANCES
    assert cell("flow.verify(before).matches")


def test_stages_from_before_and_after_a_rerun_wire_together(cell):
    cell(CLASSES)
    cell(FLOW)
    assert cell(f"flow.run(){AMOUNTS}") == BALANCES


def test_a_run_resumes_after_the_classes_are_rerun(cell):
    cell("run = flow.start(); run.step(); run.stop();")
    cell(CLASSES)
    assert cell(f"flow.resume().finish(){AMOUNTS}") == BALANCES


def test_an_instance_of_the_old_class_can_be_sent(cell):
    cell(CLASSES)
    cell("run = flow.replace(nf.source('entries', Entry, nf.inbox())).start(); run.send('entries', *entries)")
    assert cell(f"run.finish(){AMOUNTS}") == BALANCES


def test_a_class_that_gained_a_field_resumes_its_old_journal(cell):
    cell("run = flow.start(); run.step(); run.stop();")
    cell(CLASSES.replace("kind: Kind\n", "kind: Kind\n    note: str = ''\n"))
    cell(FLOW)
    assert cell(f"flow.resume().finish(){AMOUNTS}") == BALANCES


def test_starting_a_flow_whose_handler_was_redefined_warns(cell):
    cell(SIGNED.replace("-entry.amount", "0"))
    with pytest.warns(nf.FlowWarning, match="signed"):
        assert cell(f"flow.run(){AMOUNTS}") == BALANCES
    assert cell(f"flow.replace(signed).run(){AMOUNTS}") == [105, 205, 205]


def test_a_flow_that_a_redefined_class_no_longer_fits_says_so(cell):
    cell("flow = nf.Flow('kinds', nf.source('entries', Entry, entries) >> nf.latest('last', Entry, key='kind'))")
    cell("class Entry(BaseModel):\n    cents: int")
    with pytest.raises(nf.WiringError, match=r"keyed by 'kind'.*today's Entry, redefined since"):
        cell("flow.start()")


@pytest.mark.parametrize("mode", ["Plain", "Context", "Verbose"])
def test_an_error_shows_the_users_frames_and_ours_only_when_verbose(cell, capsys, mode):
    cell(f"from notebookflow.viz.formatters import register; register()\n%xmode {mode}")
    cell("@nf.transform\ndef signed(entry: Entry) -> Entry:\n    return divide_by_nothing(entry)")
    with pytest.raises(nf.HandlerError):
        cell("outcome_of_the_run = flow.replace(signed).run()")
    shown = capsys.readouterr().out
    assert "divide_by_nothing" in shown and "outcome_of_the_run" in shown and "'signed' failed" in shown
    assert ("runner.py" in shown) == (mode == "Verbose")


def test_a_new_comment_is_no_change_to_a_resume(cell):
    cell("run = flow.start(); run.step(); run.stop();")
    cell(SIGNED.replace("    return", "    # Debits count down.\n\n    return"))
    cell(FLOW)
    assert cell(f"archive = flow.resume().finish(); archive{AMOUNTS}") == BALANCES
    assert cell("archive.manifest['resume']['changed_handlers']") == []


def test_displaying_changes_nothing(cell):
    cell("run = flow.start(); step = run.step(); digest = run.archive.digest")
    for name in ("flow", "signed", "signed >> balance", "run", "step", "run.archive"):
        cell(name)
    assert cell("run.status, run.archive.digest == digest, len(nf.runs(flow))") == ("paused", True, 1)
    assert cell(f"run.finish(){AMOUNTS}") == BALANCES
