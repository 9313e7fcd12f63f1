from collections.abc import Iterator
from dataclasses import dataclass

import pytest

import notebookflow as nf

WORDS = ["a b", "b c", "d", "a"]


@dataclass
class Line:
    text: str


@dataclass
class Word:
    word: str


@dataclass
class Total:
    word: str
    total: int


@pytest.fixture
def build(tmp_path):
    def build(lines=WORDS, extra=None, bonus=0, live=False):
        @nf.transform
        def split(line: Line) -> Iterator[Word]:
            yield from map(Word, (extra or {}).get(line.text, line.text).split())

        def report(word: str, total: int) -> Total:
            return Total(word, total + bonus)

        @nf.stateful(key="word", initial=0, output=report)
        def count(total: int, word: Word) -> int:
            return total + 1

        source = nf.source("lines", Line, nf.inbox() if live else [Line(text) for text in lines])
        return nf.Flow("words", source >> split >> count, journals=tmp_path)

    return build


def listed(diff):
    return list(diff.frame().itertuples(index=False, name=None))


def test_equal_runs_match(build):
    before, after = build().run(), build().run()
    diff = before.diff(str(after.path))
    assert (diff.matches, diff.before, diff.after.path) == (True, before, after.path)
    assert str(diff) == "output matched the original run, 0 differences"
    assert list(diff.frame().columns) == ["stage", "seq", "field", "before", "after"]
    with pytest.raises(TypeError, match="matches"):
        bool(diff)


def test_an_extra_output_and_an_extra_key_are_one_difference_each(build):
    before, after = build().run(), build(extra={"b c": "b new c"}).run()
    assert listed(before.diff(after)) == [
        ("split", 3, "(event)", None, {"word": "new"}),
        ("count", 2, "(event)", None, {"word": "new", "total": 1}),
    ]
    assert listed(after.diff(before, stage="split")) == [("split", 3, "(event)", {"word": "new"}, None)]


def test_an_extra_event_in_the_middle_of_a_source(build):
    before, after = build().run(), build(["a b", "d", "b c", "d", "a"]).run()
    assert listed(before.diff(after, stage="split")) == [("split", 2, "(event)", None, {"word": "d"})]
    assert listed(before.diff(after, stage="lines")) == [("lines", 1, "(event)", None, {"text": "d"})]


def test_an_extra_key_among_totals_that_all_changed(build):
    diff = build().run().diff(build(extra={"a b": "new a b"}, bonus=10).run(), stage="count")
    assert repr(diff).splitlines() == [
        "output differs from the original run, 5 differences",
        "  count: 5 differences",
        "    seq 0 added: {'word': 'new', 'total': 11}",
        "    seq 0, total: 2 -> 12",
        "    seq 1, total: 2 -> 12",
        "    and 2 more in frame()",
    ]


def test_a_key_pairs_rows_in_any_order(build):
    before, after = build().run(), build(WORDS[::-1]).run()
    assert not before.diff(after, stage="count").matches
    assert before.diff(after, stage="count", key="word").matches
    with pytest.raises(nf.ArchiveError, match=r"no field 'wrd'\. Its fields are 'word', 'total'"):
        before.diff(after, stage="count", key="wrd")
    with pytest.raises(nf.ArchiveError, match="no stage 'counts'"):
        before.diff(after, stage="counts")


def test_changed_schemas_and_stages(build, tmp_path):
    @dataclass
    class Line:
        text: str
        note: str | None = None

    after = nf.Flow("words", nf.source("lines", Line, [{"text": "a"}]) >> nf.console("out", Line), journals=tmp_path)
    assert [repr(row) for row in build(["a"]).run().diff(after.run()).differences] == [
        "Difference(stage='lines', seq=0, field='note', before=(absent), after=None)",
        "Difference(stage='split', seq=None, field='(stage)', before='1 event', after=None)",
        "Difference(stage='count', seq=None, field='(stage)', before='1 event', after=None)",
        "Difference(stage='out', seq=None, field='(stage)', before=None, after='1 event')",
    ]


def test_a_replay_of_the_start_is_compared_with_the_start(build):
    original = build().run()
    same = build().replay(original, upto=2).finish()
    assert original.diff(same).matches
    assert same.diff(original).matches
    changed = build(extra={"b c": "b", "d": "e"}).replay(original, upto=2).finish()
    assert listed(original.diff(changed)) == [("split", 3, "(event)", {"word": "c"}, None)]


def test_events_that_were_only_admitted_are_left_out(build):
    archives = []
    for lines in (["a"], ["a", "b"]):
        with build(live=True).start() as run:
            run.send("lines", *map(Line, lines))
            run.step()
        archives.append(run.archive)
    assert archives[0].diff(archives[1]).matches
