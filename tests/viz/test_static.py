import html
import re
from dataclasses import dataclass
from urllib.parse import unquote

import pytest

import notebookflow as nf
from notebookflow.viz.changes import ROWS_PER_STAGE_MAX
from notebookflow.viz.static import archive_html, diff_html

SCRIPT = "<script>alert(1)</script>"


@dataclass
class Word:
    text: str
    size: int = 0


@nf.transform
def measured(word: Word) -> Word | None:
    if word.text == SCRIPT:
        raise ValueError(word.text)
    return Word(word.text, len(word.text)) if word.text else None


@nf.transform(name="measured")
def shouted(word: Word) -> Word | None:
    return Word(f"{word.text}<script>", len(word.text))


@pytest.fixture
def words(tmp_path):
    def build(*texts, name="words"):
        path = nf.source("typed", Word, [Word(text) for text in texts]) >> measured >> nf.console(name, Word)
        return nf.Flow(name, path, journals=tmp_path)

    return build


def text(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


def marked(page, tag):
    return [html.unescape(found) for found in re.findall(f"<{tag} [^>]*>(.*?)</{tag}>", page)]


def revised(flow):
    return flow.replace(shouted).verify(flow.run())


def test_an_archive_shows_its_status_graph_and_counts_and_is_the_same_for_every_run(words):
    flow = words("a", "", "b")
    page = archive_html(flow.run())
    assert text(page).startswith("words completed 3 source events")
    assert "2 delivered" in text(unquote(re.search("src='(.*?)'", page)[1]))
    assert "measured transform 3 2 1 0 0 1 filtered" in text(page)
    assert page == archive_html(flow.run())


def test_a_failure_shows_its_stage_event_and_traceback_as_text_with_no_folder(words, tmp_path):
    flow = words("a", SCRIPT, name="<script>")
    with pytest.raises(nf.HandlerError):
        flow.run()
    page = archive_html(nf.Archive(next(tmp_path.rglob("run_manifest.json")).parent))
    assert f"Stopped by ValueError in 'measured' {SCRIPT} event: {{'text': '{SCRIPT}', 'size': 0}}" in text(page)
    assert re.search(r" test_static.py, line \d+, in measured raise ValueError", text(page))
    assert "<script" not in page and __file__ not in page


def test_a_match_says_so_and_verify_prints_nothing(words, capsys):
    flow = words("a")
    archive = flow.run()
    capsys.readouterr()
    assert text(diff_html(flow.verify(archive))) == "output matched the original run, 0 differences"
    assert capsys.readouterr().out == ""
    flow.replay(archive).finish()
    assert "Word(text='a', size=1)" in capsys.readouterr().out


def test_a_diff_marks_changed_cells_new_rows_and_changed_lines(words):
    page = diff_html(revised(words("", "ab")))
    assert (marked(page, "del"), marked(page, "ins")) == (["'ab'"] * 2, ["'ab<script>'"] * 2)
    assert "0 'ab' → 'ab<script>' 2 0 added '<script>' 0" in text(page)
    assert "- raise ValueError(word.text)" in text(page)
    assert '+ return Word(f"{word.text}<script>", len(word.text))' in text(page)
    assert "<script" not in page


def test_a_diff_is_bounded_and_shows_a_change_at_the_end_of_a_long_value(words):
    page = diff_html(revised(words(*["x" * 10_000] * (ROWS_PER_STAGE_MAX + 7))))
    assert "… and 7 more in frame()" in page
    assert marked(page, "ins")[0].endswith("xx<script>'")
    assert len(page) < 40_000


def test_a_stage_that_one_run_lacks_is_named(words):
    assert "shown stage added, with 1 event" in text(diff_html(words("a").run().diff(words("a", name="shown").run())))
