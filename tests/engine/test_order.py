"""One order, one origin at a time: small cases whose answers can be read off the page."""

import pytest
from counting import Number, Total, collector, numbers, values
from pydantic import BaseModel

import notebookflow as nf


class Row(BaseModel):
    key: str
    value: int = 0


def rows(text):
    return [{"key": word[0], "value": int(word[1:] or 0)} for word in text.split()]


def origins(archive, stage):
    return archive.frame(stage, envelope=True)["_origin"].tolist()


def lookup_in(table, how="inner"):
    found = Row | None if how == "left" else Row

    @nf.join(catalog=table, on="key", how=how)
    def lookup(row: Row, reference: found) -> Row:
        return Row(key=row.key, value=-1 if reference is None else reference.value)

    return lookup


def reasons(archive):
    return sorted(archive.dropped()["reason"])


def test_catalogs_come_first_then_finite_sources_as_declared_then_live_ones():
    live, first, second = (
        nf.source(name, Row, feed) for name, feed in [("live", nf.inbox()), ("z", rows("a a")), ("b", rows("a"))]
    )
    run = nf.Flow("f", [live, first, second] >> lookup_in(nf.source("table", Row, rows("a1 b2")))).start()
    run.send("live", *rows("b"))
    archive = run.finish()
    assert [origins(archive, name) for name in ("table", "z", "b", "live")] == [[0, 1], [3, 4], [6], [8]]
    assert values(archive, "lookup") == [1, 1, 1, 2]


def test_a_catalog_that_is_also_printed_must_be_declared_first_and_its_duplicates_count():
    table = nf.source("table", Row, rows("a1 a2"))
    joined, printed = nf.source("rows", Row, rows("a")) >> lookup_in(table), table >> collector([], Row)
    with pytest.raises(nf.WiringError, match="Declare a path from 'table' first"):
        nf.Flow("f", joined, printed)
    archive = nf.Flow("f", printed, joined).run()
    assert (values(archive, "lookup"), reasons(archive)) == ([2], ["duplicate"])


def test_a_diamond_interleaves_by_origin_and_then_by_declared_edge():
    def adding(name, amount):
        @nf.transform(name=name)
        def add(number: Number) -> Number:
            return Number(value=number.value + amount)

        return add

    seen = []
    nf.Flow(
        "f", nf.source("numbers", Number, numbers(2)) >> [adding("z", 20), adding("a", 10)] >> collector(seen)
    ).run()
    assert seen == [20, 10, 21, 11]


def test_feedback_drains_before_the_next_origin():
    @nf.transform
    def head(number: Number) -> Number:
        return number

    @nf.transform
    def less(number: Number) -> Number | None:
        return Number(value=number.value - 1) if number.value else None

    archive = nf.Flow(
        "f", nf.source("numbers", Number, [{"value": 2}, {"value": 1}]) >> head >> less, head << less
    ).run()
    assert (values(archive, "head"), origins(archive, "head")) == ([2, 1, 0, 1, 0], [0, 0, 0, 1, 1])


@pytest.mark.parametrize(
    ("emit", "expected"),
    [
        (nf.on_eof, "b4 a7 c4"),
        (nf.always, "b1 a2 b4 c4 a7"),
        (nf.every(3), "b4 a2 c4 a7"),
        (lambda state, row: state.value == 4, "b4 c4 a7"),
    ],
)
def test_only_changed_keys_are_emitted_in_first_changed_order(emit, expected):
    def report(key: str, state: Total) -> Row:
        return Row(key=key, value=state.value)

    @nf.stateful(key="key", initial=Total(), output=report, emit=emit)
    def total(state: Total, row: Row) -> None:
        state.value += row.value

    archive = nf.Flow("f", nf.source("rows", Row, rows("b1 a2 b3 c4 a5")) >> total).run()
    assert archive.frame("total").to_dict("records") == rows(expected)


@pytest.mark.parametrize(
    ("key", "expected"),
    [("key", {"a": 2, "b": 1}), (["key", "value"], {("a", 1): 2, ("b", 2): 1}), (lambda row: row.value, {1: 2, 2: 1})],
)
def test_a_key_is_a_field_several_fields_or_a_function(key, expected):
    def report(key, count: int) -> Number:
        return Number(value=count)

    @nf.stateful(key=key, initial=0, output=report)
    def count(state: int, row: Row) -> int:
        return state + 1

    with nf.Flow("f", nf.source("rows", Row, rows("a1 b2 a1 c3")) >> count).start() as run:
        run.step(3)
        assert run.state("count") == expected


@pytest.mark.parametrize(("key", "expected"), [(None, [5]), ("key", [])])
def test_with_no_input_only_an_unkeyed_initial_is_emitted(key, expected):
    @nf.stateful(key=key, initial=Total(value=5))
    def total(state: Total, row: Row) -> None:
        state.value += 1

    assert values(nf.Flow("f", nf.source("rows", Row, []) >> total).run(), "total") == expected


def test_a_stage_ends_when_the_last_of_its_sources_does():
    @nf.stateful(initial=Total())
    def total(state: Total, number: Number) -> None:
        state.value += number.value

    archive = nf.Flow("f", [nf.source("a", Number, numbers(3)), nf.source("b", Number, numbers(4))] >> total).run()
    assert (values(archive, "total"), origins(archive, "total")) == ([9], [8])


@pytest.mark.parametrize(
    ("how", "expected", "dropped"),
    [
        ("inner", [3], ["duplicate", "unmatched"]),
        ("left", [3, -1], ["duplicate"]),
        ("wait", [3], ["duplicate", "unmatched"]),
    ],
)
def test_misses_and_duplicate_catalog_keys_are_counted(how, expected, dropped):
    table = nf.source("table", Row, rows("a1 a3"))
    archive = nf.Flow("f", nf.source("rows", Row, rows("a x")) >> lookup_in(table, how)).run()
    assert (values(archive, "lookup"), reasons(archive)) == (expected, dropped)
    summary = archive.summary()
    assert [summary[reason].sum() for reason in dropped] == [1] * len(dropped)


def test_a_strict_miss_fails_and_names_the_key():
    flow = nf.Flow("f", nf.source("rows", Row, rows("a x")) >> lookup_in(nf.source("table", Row, rows("a")), "strict"))
    with pytest.raises(nf.HandlerError, match="'x'") as caught:
        flow.run()
    assert (caught.value.stage, caught.value.event) == ("lookup", Row(key="x"))


def live_join(how, *sends):
    run = nf.Flow(
        "f", nf.source("rows", Row, nf.inbox()) >> lookup_in(nf.source("table", Row, nf.inbox()), how)
    ).start()
    for source, text in sends:
        run.send(source, *rows(text))
    return run.finish()


def test_an_updated_catalog_row_posts_nothing_again():
    archive = live_join("inner", ("table", "a1"), ("rows", "a"), ("table", "a2"), ("rows", "a"))
    assert (values(archive, "lookup"), reasons(archive)) == ([1, 2], [])


def test_a_waiting_event_is_released_at_the_origin_of_its_match():
    archive = live_join("wait", ("rows", "a x b a"), ("table", "b2 a1 a5"))
    assert (values(archive, "lookup"), origins(archive, "lookup")) == ([2, 1, 1], [4, 5, 5])
    assert reasons(archive) == ["unmatched"]


def test_events_are_routed_by_type_and_the_rest_are_counted():
    @nf.transform
    def split(number: Number) -> Number | Total | Row | None:
        return [number, Total(value=7), Row(key="a"), None][number.value]

    plain, summed = [], []
    sinks = [collector(plain), collector(summed, Total, "sums")]
    archive = nf.Flow("f", nf.source("numbers", Number, numbers(4)) >> split >> sinks).run()
    assert (plain, summed, reasons(archive)) == ([0], [7], ["filtered", "unrouted"])


def test_placeholders_run_and_emit_nothing():
    @nf.transform
    def later(number: Number) -> Total: ...

    sources = [nf.source("numbers", Number, numbers(2)), nf.source("unfed", Number)]
    archive = nf.Flow("f", sources >> later >> collector([], Total)).run()
    assert (archive.status, values(archive, "out"), reasons(archive)) == ("completed", [], ["placeholder"] * 2)
    assert {name for name, stage in archive.manifest["stages"].items() if stage["placeholder"]} == {"later", "unfed"}
