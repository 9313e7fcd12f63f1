import gc
import os
import re
import threading

import ipywidgets
import pytest
from counting import PATIENCE_S, Number, Total, counting_flow, numbers, raise_at, totals, values
from pydantic import BaseModel

import notebookflow as nf
from notebookflow.archive.storage.journal import Journal
from notebookflow.viz.explorer import rows

HOSTILE = "<script>alert(1)</script>"


class Note(BaseModel):
    text: str
    score: float | None = None
    seen: bool = False


@pytest.fixture
def explore():
    opened = []
    yield lambda source: opened.append(nf.explore(source)) or opened[-1]
    for explorer in opened:
        explorer.wait(PATIENCE_S)
        explorer.close()


def stopped(flow, events):
    with flow.start() as run:
        run.step(events)
    return run.archive


def click(explorer, action):
    explorer.toolbar.buttons[action].click()
    explorer.wait(PATIENCE_S)


def set_to(explorer, control, value):
    control.value = value
    explorer.wait(PATIENCE_S)


def text(widget):
    return " ".join(re.sub(r"<style>.*?</style>|<[^>]*>", " ", widget.value).split())


def refusals(explorer):
    toolbar = explorer.toolbar
    return {name: text(toolbar.reasons[name]) for name, button in toolbar.buttons.items() if button.disabled}


def files(folder):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in folder.rglob("*")}


def test_looking_at_everything_changes_nothing_on_disk(tmp_path, explore):
    delivered = []
    flow = counting_flow(numbers(25), delivered, journals=tmp_path)
    flow.run()
    before, explorer = files(tmp_path), explore(flow)
    explorer.show(stage="total", page=2)
    assert explorer.events.rows.keys == [20, 21, 22, 23, 24]
    explorer.choose(3)
    assert explorer.events.rows.page == 0
    assert "doubled" in text(explorer.events.trace)
    set_to(explorer, explorer.moment.slider, 5)
    assert text(explorer.moment.state) == "State value 20"
    assert "total stateful 5 of 25 0 0 4 value=20 3 value=12" in text(explorer.moment.counts)
    explorer.tabs["Summary"].click()
    assert "25 source events" in explorer._repr_mimebundle_()["text/html"]
    assert (files(tmp_path), len(delivered), explorer.alert.value) == (before, 25, "")


def test_the_history_counts_failures_up_to_its_point(tmp_path, explore):
    flow = counting_flow(numbers(9), before_doubling=raise_at(3), journals=tmp_path, on_error="record")
    flow.run()
    explorer = explore(flow)
    for upto, counts in [(3, "3 of 8 0 0"), (4, "3 of 8 0 1"), (9, "8 of 8 0 1")]:
        set_to(explorer, explorer.moment.slider, upto)
        assert f"doubled transform {counts}" in text(explorer.moment.counts)


def test_a_page_reads_only_its_blocks(tmp_path, explore, monkeypatch):
    flow = counting_flow(numbers(1000), journals=tmp_path, max_batch=10)
    flow.run()
    blocks, read = [], Journal.read
    monkeypatch.setattr(Journal, "read", lambda self, block, *rest: blocks.append(block) or read(self, block, *rest))
    explorer = explore(flow)
    explorer.show(page=70)
    assert explorer.events.rows.keys[0] == 700
    assert 0 < len(blocks) <= 8


def test_bad_arguments_name_the_cause(tmp_path, explore):
    with pytest.raises(nf.ArchiveError, match="not a folder"):
        nf.explore(tmp_path / "absent")
    with pytest.raises(TypeError, match="not int"):
        nf.explore(3)
    counting_flow(numbers(3), journals=tmp_path).run()
    explorer = explore(tmp_path)
    for options, message in [({"run": "nope"}, "no run 'nope'"), ({"stage": "nope"}, "no stage 'nope'")]:
        with pytest.raises(nf.ArchiveError, match=message):
            explorer.show(**options)
    with pytest.raises(nf.ArchiveError, match="no seq 3"):
        explorer.choose(3)


@pytest.mark.parametrize(
    ("query", "seqs"),
    [
        ("SCRIPT", [0]),
        ("1.5", [1]),
        ("score > 1.5", [2]),
        ("score != 1.5", [0, 2]),
        ("score = None", [0]),
        ("text = 007", [1]),
        ("text = 7", []),
        ("seen = true", [2]),
        ('"a = b"', [2]),
    ],
)
def test_filters(tmp_path, explore, query, seqs):
    notes = [Note(text=HOSTILE), Note(text="007", score=1.5), Note(text="a = b", score=10, seen=True)]
    nf.Flow("notes", nf.source("notes", Note, notes), journals=tmp_path).run()
    explorer = explore(tmp_path)
    assert "&lt;script&gt;" in explorer.events.rows.table.value
    assert "<script" not in explorer._repr_mimebundle_()["text/html"]
    set_to(explorer, explorer.events.filter, query)
    assert explorer.events.rows.keys == seqs


def test_a_search_is_bounded_and_can_go_on(tmp_path, explore, monkeypatch):
    monkeypatch.setattr(rows, "SCAN_ROWS_MAX", 20)
    monkeypatch.setattr(rows, "SCAN_MATCHES_MAX", 7)
    counting_flow(numbers(30), journals=tmp_path).run()
    explorer = explore(tmp_path)
    events = explorer.events
    set_to(explorer, events.filter, "value >= 18")
    for status in ("2 found in the first 20 of 30 rows", "9 found in the first 27 of 30 rows", "12 of 30 rows match"):
        assert status in text(events.status)
        events.more.click()
        explorer.wait(PATIENCE_S)
    explorer.show(page=1)
    assert events.rows.keys == [28, 29]
    for query, message in [("size > 1", "no column"), ("value > many", "holds numbers")]:
        set_to(explorer, events.filter, query)
        assert message in text(events.status)


def test_a_button_that_does_not_apply_says_why(tmp_path, explore):
    flow = counting_flow(numbers(5), journals=tmp_path)
    assert set(refusals(explore(flow)).values()) == {"There is no run yet."}
    completed, cancelled = flow.run(), stopped(flow, 2)
    replay, other = flow.replay(completed).finish(), stopped(flow.changed(name="other"), 1)
    assert list(refusals(explore(tmp_path)).values()) == ["No flow given: use nf.explore(flow)."] * 4
    explorer = explore(flow)
    assert (explorer.archive.path, refusals(explorer)) == (cancelled.path, {})
    with flow.resume(cancelled) as resumed:
        click(explorer, "Resume")  # The list was out of date.
        assert "already resumed" in explorer.alert.value
        for run, expected in [
            (completed, {"Resume": "This run completed."}),
            (replay, {"Resume": "This run is a replay."}),
            (cancelled, {"Resume": "This run was already resumed."}),
            (resumed, dict.fromkeys(["Verify", "Resume"], "This run is still running.")),
        ]:
            explorer.show(run)
            assert refusals(explorer) == expected
    explorer.show(other)
    assert "another flow" in refusals(explorer)["Replay"]
    assert all(part in text(explorer.runs.table) for part in ("replay of #1", "resume of #2", "resumed as #5"))


def test_a_damaged_run_hides_no_other(tmp_path, explore):
    flow = counting_flow(numbers(5), journals=tmp_path)
    good, bad = flow.run(), flow.run()
    (bad.path / "run_manifest.json").write_text("{")
    explorer = explore(flow)
    assert explorer.archive.path == good.path
    explorer.show(bad.path)
    assert (explorer.archive, refusals(explorer)["Replay"]) == (None, "This run cannot be read.")


def test_the_actions_hand_over_their_runs(tmp_path, explore):
    delivered = []
    flow = counting_flow(numbers(9), delivered, journals=tmp_path)
    stopped(flow, 6)
    explorer = explore(flow)
    click(explorer, "Replay")
    assert (explorer.run.status, values(explorer.run.archive, "total")) == ("completed", totals(6))
    click(explorer, "Verify")
    assert explorer.diff.matches
    set_to(explorer, explorer.moment.slider, 4)
    click(explorer, "Fork from here")
    assert (explorer.run.status, explorer.run.state("total"), explorer.diff) == ("paused", Total(value=12), None)
    explorer.run.stop()
    assert delivered == totals(6)
    click(explorer, "Resume")
    explorer.run.wait_idle(PATIENCE_S)
    assert (explorer.run.status, delivered, explorer.alert.value) == ("completed", totals(9), "")


def test_changed_code_is_a_message_and_a_difference(tmp_path, explore):
    @nf.stateful(initial=Total(), emit=nf.always)
    def total(state: Total, number: Number) -> None:
        state.value -= number.value

    flow = counting_flow(numbers(9), journals=tmp_path)
    stopped(flow, 4)
    explorer = explore(flow.replace(total))
    set_to(explorer, explorer.moment.slider, 3)
    assert "The state cannot be rebuilt" in text(explorer.moment.state)
    click(explorer, "Resume")
    assert "no longer emits" in explorer.alert.value
    assert (explorer.run, len(nf.runs(flow)), refusals(explorer)) == (None, 1, {})
    click(explorer, "Verify")
    assert not explorer.diff.matches


def test_a_failure_in_the_background_is_shown(tmp_path, explore):
    counting_flow(numbers(5), journals=tmp_path).run()
    explorer = explore(counting_flow([], before_doubling=raise_at(3), journals=tmp_path))
    click(explorer, "Replay")
    assert "cannot take 3" in explorer.alert.value
    assert explorer.run.status == "failed"


def test_an_action_can_be_cancelled(tmp_path, explore):
    counting_flow(numbers(5000), journals=tmp_path).run()
    entered, go_on = threading.Event(), threading.Event()
    flow = counting_flow([], before_doubling=lambda _: (entered.set(), go_on.wait()), journals=tmp_path, max_batch=1)
    explorer = explore(flow)
    explorer.toolbar.buttons["Verify"].click()
    assert entered.wait(PATIENCE_S)
    assert refusals(explorer)["Replay"] == "Verify is under way."
    explorer.toolbar.cancel.click()
    go_on.set()
    explorer.wait(PATIENCE_S)
    assert (explorer.run.status, explorer.diff, explorer.alert.value) == ("cancelled", None, "")


def test_a_playing_run_is_found_again_by_the_next_explorer(tmp_path, explore):
    flow = counting_flow(nf.inbox(), journals=tmp_path)
    flow.start().stop()
    first = explore(flow)
    click(first, "Resume")
    with first.run as run:
        assert explore(flow).run is run
        assert (first.is_closed, run.status) == (True, "playing")


def test_making_it_fifty_times_leaks_nothing(tmp_path):
    flow = counting_flow(numbers(30), journals=tmp_path)
    flow.run()

    def after_use():
        explorer = nf.explore(flow)
        set_to(explorer, explorer.events.filter, "1")
        set_to(explorer, explorer.moment.slider, 3)
        return explorer

    def held():
        gc.collect()
        return threading.active_count(), len(os.listdir("/dev/fd")), len(ipywidgets.widgets.widget._instances)

    after_use()
    before = held()
    for _ in range(50):
        explorer = after_use()
    assert all(now <= then for now, then in zip(held(), before, strict=True))
    click(explorer, "Fork from here")
    with explorer.run as run:
        assert run.runner.observers
        explorer.close()
        assert run.runner.observers == ()


def test_the_flow_gives_the_state_at_each_point(tmp_path):
    flow = counting_flow(numbers(6), journals=tmp_path, emit=nf.on_eof)
    archive = flow.run()
    assert [flow.state(archive, "total", upto).value for upto in range(7)] == [0, *totals(6)]
    assert flow.state(None, "total").value == totals(6)[-1]
    with pytest.raises(nf.FlowError, match="keeps no state"):
        flow.state(archive, "doubled")
