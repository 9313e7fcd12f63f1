import gc
import threading
import weakref
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from enum import Enum
from itertools import count

import psutil
import pytest
from counting import PATIENCE_S, Number, counting_flow, numbers, raise_at
from ipywidgets.widgets.widget import _instances
from pydantic import BaseModel, Field, model_validator

import notebookflow as nf
from notebookflow.viz.dashboard import views
from notebookflow.viz.dashboard.refreshing import Rates


def click(board, button):
    button.click()
    board.wait(PATIENCE_S)
    board.refresh()


def settle():
    for thread in threading.enumerate():
        if thread.name in ("notebookflow-refresh", "notebookflow-stop"):
            thread.join(PATIENCE_S)
            assert not thread.is_alive()


def test_displaying_a_resume_does_not_make_it_catch_up():
    seen = []
    flow = counting_flow(numbers(9), seen)
    with flow.start() as first:
        first.step(3)
    with flow.resume() as run:
        board = nf.dashboard(run)
        board.refresh()
        saved = board._repr_mimebundle_()["text/html"]
        assert "<img" in saved and "<table" in saved
        assert "3 source events" in board.header.value and "caught up" in board.state.value
        assert run.runner.catch_up is not None
        click(board, board.controls.step)
        assert ">12<" in board.state.value and seen == [0, 2, 6, 12]


@pytest.mark.parametrize("same_run", [True, False])
def test_fifty_dashboards_leak_nothing(same_run):
    flow = counting_flow(nf.inbox())
    kept = flow.start()

    def after(times):
        for _ in range(times):
            nf.dashboard(kept if same_run else flow.start())
        gc.collect()
        settle()
        files = [file for file in psutil.Process().open_files() if str(kept.archive.path.parent) in file.path]
        return len(files), len(_instances), len(kept.runner.observers)

    assert after(1) == after(50)


def test_closing_lets_go_of_the_run_and_gives_the_console_back(capsys):
    run = nf.Flow("printing", nf.source("numbers", Number, numbers(5)) >> nf.console("printer", Number)).start()
    board = nf.dashboard(run)
    click(board, board.controls.step)
    assert "value=0" in board.console.value and capsys.readouterr().out == ""
    board.close()
    run.step()
    assert "value=1" in capsys.readouterr().out
    settle()
    alive, archive = weakref.ref(run), run.archive
    del run
    assert alive() is None and archive.status == "cancelled"


@pytest.mark.parametrize("control", ["until", "finish"])
def test_long_work_can_be_paused(control):
    started = threading.Event()
    feed = ({"value": n} for n in count())
    with counting_flow(feed, before_doubling=lambda _: started.set(), emit=nf.on_eof).start() as run:
        board = nf.dashboard(run)
        getattr(board.controls, control).click()
        assert started.wait(PATIENCE_S)
        click(board, board.controls.pause)
        assert run.status == "paused" and board.alert.value == ""


def test_a_recorded_failure_shows_its_event_and_traceback():
    with counting_flow(numbers(20), before_doubling=raise_at(7), on_error="record").start() as run:
        board = nf.dashboard(run)
        board.stage.value = "doubled"
        click(board, board.controls.step_n)
        assert "cannot take 7" in board.recorded.value and "1 failed" in board.graph.value


def test_a_refused_resume_and_a_full_inbox_are_shown():
    with counting_flow(numbers(5)).start() as first:
        first.step(3)
    board = nf.dashboard(counting_flow(numbers(5, start=1)).resume())
    click(board, board.controls.step)
    assert "ResumeError" in board.failure.value

    with counting_flow(nf.inbox(capacity=1)).start() as run:
        run.send("numbers", {"value": 1})
        board = nf.dashboard(run)
        board.forms["numbers"].fields["value"].input.value = "2"
        click(board, board.forms["numbers"].send)
        assert "CapacityExceeded" in board.alert.value


def test_a_large_state_is_shown_in_part():
    def counted(key: int, state: int) -> Number:
        return Number(value=state)

    @nf.stateful(key="value", initial=0, output=counted)
    def seen(state: int, number: Number) -> int:
        return state + 1

    with nf.Flow("keys", nf.source("numbers", Number, numbers(3000)) >> seen).start() as run:
        run.step(2000)
        board = nf.dashboard(run)
        board.refresh()
        assert "20 of 2,000 keys" in board.state.value and board.state.value.count("<tr>") == 21
    assert views.brief([dict.fromkeys(range(10**5))]).endswith("7: None, … 99,992 more}]")


def test_rates_leave_out_idle_time_and_fall_to_zero():
    rates = Rates()
    noted = [rates.note(now, {"a": total})["a"] for now, total in [(0, 0), (600, 10), (601, 30), (602, 30)]]
    assert noted == [0, 10, 20, 0]


class Colour(Enum):
    RED = 1


@dataclass
class Part:
    size: int
    tags: list[str] = field(default_factory=list)


class Order(BaseModel):
    big: int = Field(alias="Big", strict=True)
    price: Decimal
    day: date
    colour: Colour
    part: Part
    note: str | None
    rush: bool = True

    @model_validator(mode="after")
    def is_not_free(self):
        assert self.price, "nothing is free"
        return self


def fill(board, **entries):
    (form,) = board.forms.values()
    for name, entry in entries.items():
        setattr(form.fields[name].input, "label" if name == "colour" else "value", entry)
    click(board, form.send)
    return {name: each.problem.value for name, each in form.fields.items() if each.problem.value}


def test_a_form_sends_exact_values_and_puts_errors_beside_fields():
    with nf.Flow("orders", nf.source("orders", Order, nf.inbox()) >> nf.console("out", Order)).start() as run:
        board = nf.dashboard(run)
        assert list(fill(board)) == ["big", "price", "day", "colour", "part"]
        assert "Not valid JSON" in fill(board, part="{")["part"]
        problems = fill(board, big="1.5", price="0", day="2026-03-04", colour="RED", part='{"size": "x"}')
        assert list(problems) == ["big", "part"] and problems["part"].startswith("size: ")
        assert fill(board, big=str(2**70), part='{"size": 2}') == {}
        assert "nothing is free" in board.forms["orders"].outcome.value
        fill(board, price="0.1234567890123456789012")
        price, day = Decimal("0.1234567890123456789012"), date(2026, 3, 4)
        sent = Order(Big=2**70, price=price, day=day, colour=Colour.RED, part=Part(2), note=None)
        assert run.step(9)["orders"] == [sent]


def test_a_dataclass_has_a_form_too():
    with nf.Flow("parts", nf.source("parts", Part, nf.inbox()) >> nf.console("out", Part)).start() as run:
        assert fill(nf.dashboard(run), size="3") == {}
        assert run.step()["parts"] == [Part(3)]


def test_something_else_than_a_run_is_refused():
    with pytest.raises(TypeError, match=r"flow\.start\(\)"):
        nf.dashboard(counting_flow([]))
