import re
import subprocess
import sys
from dataclasses import dataclass

import pandas as pd

import notebookflow as nf
from notebookflow.viz.lineage import STAGE_ROWS_MAX, lineage_graph, lineage_html

SCRIPT = "<script>alert(1)</script>"


@dataclass
class Note:
    text: str
    length: int


@nf.transform(on_error="record")
def checked(note: Note) -> Note:
    if not note.length:
        raise ValueError(note.text)
    return note


@nf.stateful(initial=Note("all", 0), name="<b>total")
def total(state: Note, note: Note) -> Note:
    return Note(state.text, state.length + note.length)


def archive(count):
    notes = nf.source("notes", Note, [Note(SCRIPT, length) for length in range(count)])
    return nf.Flow("notes", notes >> checked >> total).run()


def test_a_long_trace_is_displayed_in_bounded_space():
    trace = archive(2001).trace("<b>total", 0)
    html = lineage_html(trace)
    assert "<img" in html
    assert "2,000 events" in html
    assert f"… {2000 - STAGE_ROWS_MAX:,} more" in html
    assert html.count("<tr") == 2 * (STAGE_ROWS_MAX + 1) + 2
    assert "notes -> checked" in lineage_graph(trace).source


def test_a_fate_shows_where_it_ended_and_text_stays_text():
    run = archive(3)
    fate = run.fate("notes", 0)
    assert "notes -> checked" in lineage_graph(fate).source
    assert "1 failed" in lineage_html(fate)
    for html in lineage_html(fate), lineage_html(run.trace("<b>total", 0)):
        assert "&lt;script&gt;" in html
        assert not re.search("<script|<b>total", html)


def test_a_changed_trace_displays_what_it_now_holds():
    trace = archive(3).trace("checked", 0)
    assert type(trace[trace.stage == "notes"]) is pd.DataFrame
    trace["remark"] = "seen"
    assert "seen" in lineage_html(trace)
    del trace["stage"]
    assert "<img" not in lineage_html(trace)


def test_ipython_displays_it_without_loading_pandas_early():
    code = """
import sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
import notebookflow as nf
assert "pandas" not in sys.modules
print(shell.display_formatter.format(nf.Archive(sys.argv[1]).trace("checked", 0))[0]["text/html"])
"""
    assert "Trace of checked 0" in subprocess.check_output([sys.executable, "-c", code, archive(3).path], text=True)
