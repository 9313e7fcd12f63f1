"""Every control is clicked in a real JupyterLab, and the journals say whether it worked."""

import re

import notebookflow as nf

BANK = """
import itertools
from typing import Literal
from pydantic import BaseModel, NonNegativeInt
import notebookflow as nf

class Entry(BaseModel):
    account: str
    kind: Literal["Credit", "Debit"]
    cents: NonNegativeInt
    note: str | None = None

class Balance(BaseModel):
    account: str
    cents: int = 0

@nf.transform
def checked(entry: Entry) -> Entry | None:
    if entry.note == "boom":
        raise ValueError("<b>no good</b>")
    return entry if entry.cents else None

@nf.stateful(key="account", initial_from=lambda entry: Balance(account=entry.account), emit=nf.always)
def balances(balance: Balance, entry: Entry) -> None:
    balance.cents += entry.cents if entry.kind == "Credit" else -entry.cents

printer = nf.console("printer", Balance, format=lambda balance: f"{balance.account} has {balance.cents}")

def bank(name, feed):
    return nf.Flow(name, nf.source("entries", Entry, feed) >> checked >> balances >> printer)

def endless():
    for n in itertools.count():
        yield {"account": f"a{n % 3}", "kind": "Credit", "cents": 0 if 4 <= n < 7 else 5}
"""
PATIENCE_MS = 20_000


class Board:
    def __init__(self, lab, name, cell, *more):
        self.notebook = lab.new(BANK, cell, *more)
        self.notebook.run(0)
        self.output = self.notebook.run(1).locator(".nf-panel")
        self._runs = lab.folder / "journals" / name / "flows"

    def click(self, label):
        self.output.locator("button").get_by_text(label, exact=True).click()

    def shows(self, part, text):
        from playwright.sync_api import expect

        expect(self.output.locator(part)).to_contain_text(text, timeout=PATIENCE_MS)

    def field(self, name):
        return self.output.locator(".nf-field").filter(has=self.notebook.page.get_by_text(name, exact=True))

    def archives(self):
        return [nf.Archive(path) for path in sorted(self._runs.iterdir())]


def test_stepping_playing_and_stopping(lab):
    board = Board(lab, "driven", "run = bank('driven', endless).start()\nrun")
    board.shows(".nf-header", "0 source events")
    (archive,) = board.archives()

    board.click("Step")
    board.shows(".nf-console", "a0 has 5")
    board.shows(".nf-state", "1 of 1 keys")
    assert board.output.locator(".nf-lit").count() == 4
    count = board.output.locator(".nf-count input")
    count.fill("3")
    board.click("Step n")
    board.shows(".nf-header", "4 source events")
    assert archive.frame("printer")["cents"].tolist() == [5, 5, 5, 10]

    board.output.locator(".nf-target select").select_option("balances")
    board.click("Run until")
    board.shows(".nf-header", "8 source events")
    board.shows(".nf-graph", "3 dropped")
    assert (len(archive.frame("entries")), len(archive.frame("balances"))) == (8, 5)
    board.click("entries")
    board.shows(".nf-events", "5 of 8")

    board.click("Play")
    board.shows(".nf-header", "up to 10/s")
    board.output.locator(".nf-speed .noUi-handle").press("ArrowRight")
    board.shows(".nf-header", "up to 100/s")
    board.click("Pause")
    board.shows(".nf-badge", "paused")

    count.fill("1000000000")
    board.click("Step n")
    board.shows(".nf-badge", "stepping")
    board.click("Pause")
    board.shows(".nf-badge", "paused")
    board.click("Stop")
    board.shows(".nf-badge", "cancelled")
    board.shows(".nf-header", f"{len(archive.frame('entries')):,} source events")
    assert archive.status == "cancelled"
    assert board.output.get_by_role("button", name="Play").is_disabled()
    assert (
        board.notebook.page.locator(".jp-OutputArea-output").filter(visible=True).count() == 1
    )  # Nothing printed beside it.


def test_the_form_finishing_and_a_failure(lab):
    board = Board(lab, "typed", "nf.dashboard(bank('typed', nf.inbox()).start())")
    script = "<script>window.ran = 1</script><img src=x> $1 or $2"

    def send(cents, note):
        board.field("account").locator("input").fill(script)
        board.field("kind").locator("select").select_option("Credit")
        board.field("cents").locator("input").fill(cents)
        board.field("note").locator("input").fill(note)
        board.click("Send")

    send("-1", "")
    board.shows(".nf-field:has-text('cents')", "greater than or equal to 0")
    send(str(2**60 + 1), "")
    board.shows(".nf-outcome", "1 sent")
    board.click("Finish")
    board.shows(".nf-badge", "completed")
    for part in (".nf-console", ".nf-events", ".nf-state"):
        board.shows(part, script)
    assert board.output.locator("script, img").count() == 0
    (archive,) = board.archives()
    assert archive.status == "completed"
    assert archive.frame("printer").to_dict("records") == [{"account": script, "cents": 2**60 + 1}]

    board.notebook.run(1)
    send("1", "boom")
    board.shows(".nf-outcome", "1 sent")
    board.click("Step")
    for text in ("checked failed", "note='boom'", 'raise ValueError("<b>no good</b>")'):
        board.shows(".nf-failure", text)
    assert board.archives()[-1].status == "failed"

    board.notebook.command("docmanager:save")
    saved = lab.folder.parent / "saved.ipynb"
    saved.write_bytes(max(lab.folder.glob("notebook_*.ipynb"), key=lambda path: path.stat().st_mtime).read_bytes())
    copy = lab.open(saved).page.locator(".nf-saved")  # Its new kernel knows nothing of the widget.
    assert copy.locator("img").evaluate("async image => { await image.decode(); return image.naturalWidth }") > 100
    assert copy.locator("table").is_visible()


MEASURE = """
import gc, ipywidgets, psutil, threading
for thread in threading.enumerate():
    if thread.name.startswith("notebookflow-re") or thread.name == "notebookflow-stop":
        thread.join()
gc.collect()
threads = sum(thread.name.startswith("notebookflow") for thread in threading.enumerate())
files = sum("journals" in file.path for file in psutil.Process().open_files())
print(threads, files, len(ipywidgets.widgets.widget._instances), len(run.runner.observers))
"""


def test_running_the_cell_again_leaks_nothing(lab):
    board = Board(lab, "again", "flow = bank('again', nf.inbox())", "run = flow.start()\nrun", MEASURE)

    def after(times):
        for _ in range(times):
            board.notebook.run(2)
        return board.notebook.run(3).get_by_text(re.compile(r"\d+ \d+ \d+ \d+")).inner_text()

    assert after(4) == after(4)  # IPython itself keeps the last three results.
    assert [archive.status for archive in board.archives()][:5] == ["cancelled"] * 5
