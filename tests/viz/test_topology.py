import subprocess
import sys
from xml.etree import ElementTree

import graphviz
import pytest

from notebookflow.viz import picture
from notebookflow.viz.topology import STAGES_ACROSS_MAX, topology

SVG = "{http://www.w3.org/2000/svg}"


def described(stages, edges, flow="bank", placeholders=()):
    return {
        "flow": flow,
        "stages": {name: {"kind": kind, "placeholder": name in placeholders} for name, kind in stages.items()},
        "edges": [{"from": start, "to": end, "kind": kind, "types": types} for start, end, kind, types in edges],
    }


BANK = described(
    {"accounts": "source", "tx": "source", "posted": "join", "book": "stateful", "fees": "transform", "out": "sink"},
    [
        ("accounts", "posted", "catalog", ["Account"]),
        ("tx", "posted", "stream", ["Entry"]),
        ("posted", "book", "stream", ["Posted"]),
        ("book", "fees", "stream", ["Snapshot", "Overdraft"]),
        ("fees", "book", "feedback", ["Posted"]),
        ("book", "out", "stream", ["Snapshot"]),
    ],
    placeholders={"accounts"},
)


def drawn(graph):
    """The nodes and edges of the SVG that Jupyter gets, by title."""
    root = ElementTree.fromstring(graph._repr_mimebundle_()["image/svg+xml"])
    return {g.findtext(f"{SVG}title"): g for g in root.iter(f"{SVG}g") if g.get("class") in ("node", "edge")}


def texts(group):
    return [text.text.strip() for text in group.iter(f"{SVG}text")]


def outline(group):
    return group[1].attrib


def test_it_is_a_digraph_that_displays_with_no_dot_program(monkeypatch):
    monkeypatch.setenv("PATH", "")
    graph = topology(BANK)
    assert isinstance(graph, graphviz.Digraph)
    assert len(drawn(graph)) == 12
    assert graph.pipe("png").startswith(b"\x89PNG")


def test_kinds_are_told_apart_by_word_and_by_colour():
    parts = drawn(topology(BANK))
    names = ["tx", "posted", "book", "fees", "out"]
    assert [texts(parts[name]) for name in names] == [[name, BANK["stages"][name]["kind"]] for name in names]
    assert len({outline(parts[name])["fill"] for name in names}) == 5


def test_edges_show_their_types_and_kind():
    parts = drawn(topology(BANK))
    edges = [parts["book->fees"], parts["accounts->posted"], parts["fees->book"]]
    assert list(map(texts, edges)) == [["Snapshot", "Overdraft"], ["Account", "(catalog)"], ["Posted", "(feedback)"]]
    assert len({outline(edge).get("stroke-dasharray") for edge in edges}) == 3


def test_placeholders_are_marked():
    parts = drawn(topology(BANK))
    assert texts(parts["accounts"]) == ["accounts", "source", "placeholder"]
    assert "stroke-dasharray" in outline(parts["accounts"])
    assert "stroke-dasharray" not in outline(parts["tx"])


def test_notes_and_a_highlighted_path():
    plain, marked = drawn(topology(BANK)), drawn(topology(BANK, {"tx": "<3 events"}, {"tx", "posted"}))
    assert texts(marked["tx"]) == ["tx", "source", "<3 events"]
    changed = {title for title in plain if outline(plain[title])["stroke"] != outline(marked[title])["stroke"]}
    assert changed == {"tx", "posted", "tx->posted"}


@pytest.mark.parametrize(
    "name", ["<script>alert(1)</script>", 'it\'s "x"', "a\\", r"\N\n\G", "a:b", "&amp;", "node", "<b>", "größe", "]]>"]
)
def test_names_stay_text(name):
    description = described({name: "source", "end": "sink"}, [(name, "end", "stream", [name])], flow=name)
    assert sorted(map(texts, drawn(topology(description)).values())) == sorted(
        [[name, "source"], ["end", "sink"], [name]]
    )


def test_control_characters_are_spelled_out():
    [node] = drawn(topology(described({"a\x00\n": "source"}, []))).values()
    assert texts(node) == [r"a\x00\n", "source"]


@pytest.mark.parametrize(("length", "direction"), [(STAGES_ACROSS_MAX, "LR"), (STAGES_ACROSS_MAX + 1, "TB")])
def test_a_long_path_is_drawn_downwards(length, direction):
    edges = [(f"s{n}", f"s{n + 1}", "stream", []) for n in reversed(range(length - 1))]
    graph = topology(described({f"s{n}": "transform" for n in range(length)}, edges))
    assert graph.graph_attr.get("rankdir", "TB") == direction
    assert len(drawn(graph)) == 2 * length - 1


def test_a_table_stands_in_when_the_library_cannot_load(monkeypatch):
    picture._library.cache_clear()
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    description = described({"<i>": "source", "end": "sink"}, [("<i>", "end", "stream", ["Tick"])])
    [(kind, page)] = topology(description)._repr_mimebundle_().items()
    assert kind == "text/html"
    assert "&lt;i&gt;: Tick" in page
    assert "<i>" not in page


def test_the_first_drawing_is_silent_and_leaves_stderr_working():
    code = f"from notebookflow.viz.topology import topology; topology({BANK}).pipe('svg'); raise SystemExit('after')"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr == "after\n"
