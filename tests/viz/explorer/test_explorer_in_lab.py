"""Every control of the explorer, clicked in JupyterLab. The journals are then read from this process."""

import pytest
from jupyter_lab import KERNEL_IS_IDLE

import notebookflow as nf

FLOW = """
import pathlib, threading
from pydantic import BaseModel
import notebookflow as nf

class Entry(BaseModel):
    account: str
    cents: int
    note: str

class Balance(BaseModel):
    cents: int = 0

gate = threading.Event()
gate.set()
notes = ["rent", "<script>window.hacked = 1</script>", "costs $5 or $6"]
rows = [{"account": ["ada", "bo"][n % 2], "cents": n, "note": notes[n % 3]} for n in range(45)]

@nf.stateful(key="account", initial=Balance(), emit=nf.always)
def balance(state: Balance, entry: Entry) -> None:
    gate.wait()
    state.cents += entry.cents

@nf.stateful(initial=Balance())
def tally(state: Balance, entry: Entry) -> None:
    state.cents += 1

@nf.sink
def out(event: Balance) -> None:
    with pathlib.Path("NAME.txt").open("a") as file:
        print(event.cents, file=file)

entries = nf.source("entries", Entry, rows)
flow = nf.Flow("NAME", entries >> balance >> out, entries >> tally)
"""
BALANCES = [sum(range(n % 2, n + 1, 2)) for n in range(45)]


@pytest.fixture
def expect(lab):
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect


def delivered(lab, name):
    return [int(line) for line in (lab.folder / f"{name}.txt").read_text().split()]


def button(view, name):
    return view.get_by_role("button", name=name).locator("visible=true").first


def titled(view, title):
    return view.locator(f'button[title="{title}"]:visible')


def test_every_control(lab, expect):
    notebook = lab.new(
        FLOW.replace("NAME", "bank") + "for _ in range(7): flow.run()",
        "from notebookflow.viz.explorer import rows as search\nsearch.SCAN_MATCHES_MAX = 2\nnf.explore(flow)",
        "gate.clear()",
        "gate.set()",
        "_ = flow.run()",
        "nf.explore('journals')",
    )
    notebook.run(0)
    view, journals = notebook.run(1), lab.folder / "journals" / "bank"
    table, pager = view.locator(".nf-view .nf-sheet"), view.locator(".nf-view")
    expect(table).to_contain_text("<script>window.hacked = 1</script>")
    expect(table).to_contain_text("costs $5 or $6")
    for title, seq in [("Next page", 10), ("Last page", 44), ("Previous page", 30), ("First page", 0)]:
        titled(pager, title).click()
        expect(titled(view, f"Trace row {seq}")).to_be_visible()
    pager.locator(".nf-pager input").fill("3")
    pager.locator(".nf-pager input").press("Enter")
    expect(titled(view, "Trace row 20")).to_be_visible()

    view.locator("select:visible").select_option("balance")
    expect(table).not_to_contain_text("note")
    view.get_by_placeholder("Filter").fill("cents > 450")
    view.get_by_placeholder("Filter").press("Enter")
    expect(view).to_contain_text("2 found in the first 44 of 45 rows")
    button(view, "Search on").click()
    expect(view).to_contain_text("3 of 45 rows match")
    # The pointer goes to the row's text, so this fails if the clear buttons slip out of line with their rows.
    last = table.get_by_text("506", exact=True)
    last.scroll_into_view_if_needed()
    last.click(force=True)
    expect(view.locator(".nf-trace")).to_contain_text("Trace of balance 44")
    expect(view.locator(".nf-trace")).to_contain_text("entries")
    button(view, "Summary").click()
    expect(view.get_by_text("received").locator("visible=true")).to_be_visible()
    button(view, "History").click()
    expect(view.locator(".nf-past-state")).to_contain_text("ada506")

    first = nf.runs(journals).run_id[0]
    titled(view.locator(".nf-explorer > .nf-row"), "Next page").click()
    titled(view, f"Show run {first}").click()
    expect(titled(view, f"Show run {first}")).to_contain_class("mod-info")
    view.locator(".nf-timeline .noUi-base").click()
    expect(view).to_contain_text("after 2")
    view.locator(".noUi-handle").press("Home")
    expect(view).to_contain_text("after 0 of 45")
    for title, position in [("One event on", 1), ("One event on", 2), ("One event on", 3), ("One event back", 2)]:
        titled(view, title).click()
        expect(view).to_contain_text(f"after {position} of 45")
    expect(view.locator(".nf-past-state")).to_contain_text("ada0bo1")
    view.locator("select:visible").select_option("tally")
    expect(view.locator(".nf-past-state")).to_contain_text("cents2")
    expect(button(view, "Resume")).to_be_disabled()
    expect(view.get_by_text("This run completed.")).to_be_visible()
    assert len(nf.runs(journals)) == 7

    button(view, "Verify").click()
    expect(view.get_by_text("output matched the original run, 0 differences")).to_be_visible()
    button(view, "Replay").click()
    expect(view.locator(".nf-view .nf-panel .nf-completed")).to_be_visible()
    button(view, "Fork from here").click()
    expect(view.locator(".nf-view .nf-panel .nf-paused")).to_be_visible()
    button(view, "Events").click()
    expect(table).to_be_visible()
    button(view, "Result").click()
    expect(table).to_be_hidden()
    made = nf.runs(journals)[7:]
    assert made[["kind", "parent", "events"]].values.tolist() == [["replay", first, 45]] * 2 + [["fork", first, 2]]
    assert delivered(lab, "bank") == BALANCES * 7

    notebook.run(2)
    button(view, "Replay").click()
    expect(view.get_by_text("Replay is under way.").first).to_be_visible()
    button(view, "Cancel").click()
    notebook.run(3)
    expect(view).to_contain_text("Replay was cancelled.")
    assert nf.runs(journals).status.iloc[-1] == "cancelled"
    notebook.run(4)
    button(view, "Refresh").click()
    expect(view).to_contain_text("12 runs")

    folder = notebook.run(5)
    expect(folder.get_by_text("No flow given: use nf.explore(flow).", exact=True)).to_have_count(4)
    expect(button(folder, "Replay")).to_be_disabled()
    assert notebook.page.evaluate("window.hacked") is None
    notebook.page.close()


def test_a_stopped_run_resumes_after_the_kernel_restarts(lab, expect):
    notebook = lab.new(FLOW.replace("NAME", "shop"), "run = flow.start()\nrun.step(20)\nrun.stop()", "nf.explore(flow)")
    notebook.run(0)
    notebook.run(1)
    assert delivered(lab, "shop") == BALANCES[:20]
    notebook.page.evaluate("async () => { await jupyterapp.shell.currentWidget.sessionContext.restartKernel() }")
    notebook.page.wait_for_function(KERNEL_IS_IDLE)
    notebook.run(0)
    expect(notebook.page.locator(".jp-InputPrompt").first).to_have_text("[1]:")
    view = notebook.run(2)
    button(view, "Resume").click()
    expect(view.locator(".nf-runs")).to_contain_text("completedresume of #1")
    expect(view.get_by_text("This run was already resumed.")).to_be_visible()
    runs = nf.runs(lab.folder / "journals" / "shop")
    assert runs[["status", "kind"]].values.tolist() == [["cancelled", "run"], ["completed", "resume"]]
    assert nf.Archive(runs.path[1]).frame("balance").cents.tolist() == delivered(lab, "shop") == BALANCES
    notebook.page.close()


HELD = """
import gc, os, ipywidgets
ex.wait()
gc.collect()
ours = [each for each in threading.enumerate() if each.name.startswith("notebookflow")]
# The kernel's own sockets come and go.
files = [name for name in os.listdir("/dev/fd") if "journals" in os.path.realpath(f"/dev/fd/{name}")]
print(len(ours), len(files), len(ipywidgets.widgets.widget._instances), "held")
"""


def test_running_its_cell_again_closes_the_last_explorer(lab, expect):
    notebook = lab.new(FLOW.replace("NAME", "again") + "_ = flow.run()", "ex = nf.explore(flow)\nex", HELD, HELD)
    notebook.run(0)
    notebook.run(1)
    before = notebook.run(2).get_by_text("held").inner_text()
    for _ in range(3):
        view = notebook.run(1)
    expect(notebook.run(3)).to_have_text(before)
    titled(view, "Next page").click()
    expect(titled(view, "Trace row 10")).to_be_visible()
    notebook.page.close()
