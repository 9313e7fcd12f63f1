"""A flow that could never work is refused when it is built, and the error names what is wrong."""

from pathlib import Path

import pytest
from counting import Number, Total, collector, numbers, values
from pydantic import BaseModel, SecretStr

import notebookflow as nf

finite = nf.source("finite", Number, numbers(3))
live = nf.source("live", Number, nf.inbox())


@nf.transform
def first(number: Number) -> Number:
    return number


@nf.transform
def second(number: Number) -> Number | None:
    return None


@nf.transform
def summed(number: Number) -> Total:
    return Total(value=number.value)


@nf.stateful(initial=Number(value=0))
def at_end(state: Number, number: Number) -> Number:
    return number


def lookup_in(catalog, reference=Number, **options):
    @nf.join(catalog=catalog, **({"on": "value"} | options))
    def lookup(number: Number, row: reference) -> Number:
        return number

    return lookup


def keyed_by(key):
    @nf.stateful(key=key, initial=Total())
    def keyed(state: Total, number: Number) -> None:
        state.value += 1

    return keyed


def unannotated():
    @nf.transform
    def bare(number):
        return number

    return [finite >> bare]


def leaking():
    class Login(BaseModel):
        password: SecretStr

    return [nf.source("logins", Login, []) >> collector([], Login)]


MISWIRED = {
    "wrong type": (lambda: [finite >> summed >> first], "summed first Total Number"),
    "wrong type on one branch": (lambda: [finite >> [first, collector([], Total)]], "finite out Total Number"),
    "wrong type fed back": (lambda: [finite >> first >> summed, first << summed], "summed first Total Number"),
    "wrong catalog type": (lambda: [live >> lookup_in(finite, Total)], "finite lookup Total Number"),
    "into a source": (lambda: [finite >> first >> live], "live"),
    "out of a sink": (lambda: [finite >> collector([]) >> first], "out"),
    "no input": (lambda: [finite >> first, second >> summed], "second"),
    "one name twice": (lambda: [finite >> [collector([]), collector([])]], "out"),
    "cycle without feedback": (lambda: [finite >> first >> second, second >> first], "first second <<"),
    "end of input in a cycle": (lambda: [finite >> first >> at_end, first << at_end], "at_end"),
    "live catalog, finite stream": (lambda: [finite >> lookup_in(live)], "lookup live"),
    "catalog fills at its stream's end": (lambda: [finite >> at_end, finite >> lookup_in(at_end)], "lookup at_end"),
    "catalog fills at a live end": (
        lambda: [live >> at_end, nf.source("other", Number, nf.inbox()) >> lookup_in(at_end)],
        "lookup at_end",
    ),
    "misspelt key": (lambda: [finite >> keyed_by("vlue")], "keyed vlue Number"),
    "misspelt join field": (lambda: [live >> lookup_in(finite, on="vlue")], "lookup vlue Number"),
    "unknown join mode": (lambda: [live >> lookup_in(finite, how="outer")], "outer inner"),
    "no annotations": (unannotated, "bare"),
    "a secret": (leaking, "password"),
    "a plain function": (lambda: [finite >> numbers], "numbers"),
    "a file's name as a feed": (lambda: [nf.source("rows", Number, "rows.csv")], "rows nf.read_csv"),
    "an inbox that is not called": (lambda: [nf.source("rows", Number, nf.inbox)], "rows nf.inbox()"),
    "no name": (lambda: [nf.source(Number, numbers(1))], "Number name first"),
}


@pytest.mark.parametrize("fault", MISWIRED)
def test_a_miswired_flow_is_refused(fault):
    paths, words = MISWIRED[fault]
    with pytest.raises(nf.WiringError) as caught:
        nf.Flow("f", *paths())
    assert [word for word in words.split() if word not in str(caught.value)] == [], caught.value
    assert not Path("journals").exists()


@pytest.mark.parametrize("options", [{"on_error": "ignore"}, {"max_batch": 0}, {"max_rounds": -1}], ids=str)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(nf.WiringError, match=next(iter(options))):
        nf.Flow("f", finite >> first, **options)


def test_a_waiting_join_may_have_a_catalog_that_fills_late():
    archive = nf.Flow("f", finite >> at_end, finite >> lookup_in(at_end, how="wait")).run()
    assert values(archive, "lookup") == [2]


@pytest.mark.parametrize("is_live", [False, True])
def test_joins_in_a_row_may_each_have_a_catalog_of_their_own(is_live):
    feed = nf.inbox if is_live else lambda: numbers(2, 1)
    stream, table = nf.source("stream", Number, feed()), nf.source("table", Number, feed())
    run = nf.Flow("f", stream >> lookup_in(finite) >> lookup_in(table, name="again")).start()
    for name in ("table", "stream") if is_live else ():
        run.send(name, *numbers(2, 1))
    assert values(run.finish(), "again") == [1, 2]


def test_paths_are_values_and_a_stage_can_be_in_several_flows():
    head = finite >> first
    one, other = nf.Flow("one", head >> second), nf.Flow("other", head >> summed)
    assert list(one.run().manifest["stages"]) == ["finite", "first", "second"]
    assert list(other.run().manifest["stages"]) == ["finite", "first", "summed"]


def test_an_edge_declared_twice_carries_each_event_once():
    assert values(nf.Flow("f", finite >> first >> second, finite >> first >> summed).run(), "summed") == [0, 1, 2]


def test_a_decorated_handler_stays_callable():
    assert summed(Number(value=4)) == Total(value=4)


def test_replace_gives_a_new_flow_and_checks_it():
    flow = nf.Flow("f", live >> lookup_in(finite))
    changed = flow.replace(nf.source("live", Number, numbers(9))).replace(nf.source("finite", Number, numbers(2)))
    assert values(changed.run(), "lookup") == [0, 1]
    assert values(flow.start().finish(), "finite") == [0, 1, 2]
    with pytest.raises(nf.WiringError, match="Total"):
        flow.replace(nf.source("live", Total, []))
    with pytest.raises(nf.WiringError, match="summed"):
        flow.replace(summed)


@pytest.mark.parametrize("name", ["../../escaped", "..", "a/b", "/absolute"])
def test_no_name_leaves_the_journals_folder(name, tmp_path, monkeypatch):
    home = tmp_path / "deep" / "down" / "home"
    home.mkdir(parents=True)
    monkeypatch.chdir(home)
    try:
        archive = nf.Flow(name, finite >> collector([], name=name)).run()
    except nf.WiringError as error:
        assert name in str(error)
    else:
        assert values(archive, name) == [0, 1, 2]
        assert archive.path.resolve().parents[2] == home / "journals"
    assert [path for path in tmp_path.rglob("*") if path.is_file() and home / "journals" not in path.parents] == []
