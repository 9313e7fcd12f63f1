from dataclasses import dataclass

import pytest
from real_parts import ROOT

import notebookflow as nf
from notebookflow.viz.markup import CELL_CHARACTERS_MAX
from notebookflow.viz.static import STEP_EVENTS_MAX, step_html


@dataclass
class Word:
    text: str


@nf.transform(on_error="record")
def checked(word: Word) -> Word | None:
    if word.text == "bad":
        raise ValueError(word.text)
    return word if word.text else None


@nf.sink
def later(word: Word) -> None: ...


def words(*texts):
    return nf.Flow("words", nf.source("typed", Word, [Word(text) for text in texts]) >> checked >> later)


def shown(*texts):
    with words(*texts).start() as run:
        return step_html(run.step(len(texts)))


def test_a_step_shows_events_losses_and_placeholders():
    page = shown("good", "", "", "bad")
    assert "4 source events" in page
    assert page.count("Word(text=&#x27;good&#x27;)") >= 2
    assert "(2 filtered, 1 failed)" in page
    assert page.count("(placeholder)") == 1


def test_a_step_is_bounded_and_says_what_it_left_out():
    page = shown(*["x" * 10_000] * (STEP_EVENTS_MAX + 7))
    assert "… and 7 more" in page
    assert len(page) < 4 * STEP_EVENTS_MAX * CELL_CHARACTERS_MAX


def test_an_archive_draws_as_its_flow_did():
    flow = words("a")
    archive = flow.run()
    assert nf.draw(flow).source == nf.draw(archive).source == nf.draw(str(archive.path)).source


def test_drawing_something_else_says_what_to_pass():
    with pytest.raises(TypeError, match=r"nf\.Flow"):
        nf.draw(checked >> later)


CELLS = [
    """
from dataclasses import dataclass
import notebookflow as nf

@dataclass
class Word:
    text: str

flow = nf.Flow("words", nf.source("typed", Word, [Word("<b>$1 or $2</b>")]) >> nf.console("printer", Word))
flow
""",
    "flow.start().step()",
]


def test_flows_and_steps_display_in_jupyterlab(lab):
    notebook = lab.new(*CELLS)
    graph = notebook.run(0)
    assert graph.locator("img").evaluate("async image => { await image.decode(); return image.naturalWidth }") > 100
    assert graph.locator(".jp-OutputArea-output").count() == 1  # No warning beside it.
    assert "Word(text='<b>$1 or $2</b>')" in notebook.run(1).locator("tbody tr").first.inner_text()


def test_a_saved_notebook_shows_its_graph_and_diff_before_it_is_run_or_trusted(lab):
    page = lab.open(ROOT / "notebooks" / "audit.ipynb").page
    graph = page.get_by_alt_text("The stages of takings")
    assert graph.evaluate("async image => { await image.decode(); return image.naturalWidth }") > 100
    fixed = page.locator(".jp-OutputArea ins").last
    assert fixed.inner_text() == "Decimal('120.00')"
    assert fixed.evaluate("cell => getComputedStyle(cell).backgroundColor") != "rgba(0, 0, 0, 0)"
