"""Windows as a user meets them: kinds of time, time zones, late and stray events, and mistakes."""

import datetime as dt
import gc
from dataclasses import dataclass, make_dataclass
from typing import Any
from zoneinfo import ZoneInfo

import pytest
from windowed import DAY, Hit, emitted, flow_of

import notebookflow as nf
from notebookflow.engine.operators.folding import Folding

HOUR = dt.timedelta(hours=1)
NOON = dt.datetime(2024, 5, 1, 12)
Stamped = make_dataclass("Stamped", [("at", dt.datetime | None)])


@dataclass
class Count:
    window: nf.Window
    events: int


def count_of(events: int, window: nf.Window) -> Count:
    return Count(window, events)


def counter(window, event=Stamped):
    def count(events: int, event: event) -> int:
        return events + 1

    return nf.stateful(initial=0, output=count_of, window=window)(count)


def counts(folder, window, times, event=Stamped, **options):
    found = []

    @nf.sink
    def keep(count: Count) -> None:
        found.append((count.window, count.events))

    source = nf.source("events", event, [event(time) for time in times])
    nf.Flow("counts", source >> counter(window, event) >> keep, journals=folder, **options).run()
    return found


def quarter_hours(year, month, day, days):
    return [dt.datetime(year, month, day, tzinfo=dt.UTC) + step * HOUR / 4 for step in range(96 * days)]


@pytest.mark.parametrize(
    ("kind", "time", "start"),
    [
        (dt.datetime, NOON, dt.datetime(2024, 5, 1)),
        (dt.datetime, dt.datetime(1969, 12, 31, 23), dt.datetime(1969, 12, 31)),
        (
            dt.datetime,
            dt.datetime(2024, 5, 2, 1, tzinfo=ZoneInfo("Asia/Tokyo")),
            dt.datetime(2024, 5, 1, tzinfo=dt.UTC),
        ),
        (dt.date, NOON.date(), dt.datetime(2024, 5, 1)),
        (int, DAY + 5, dt.datetime(1970, 1, 2, tzinfo=dt.UTC)),
        (float, -0.5, dt.datetime(1969, 12, 31, tzinfo=dt.UTC)),
        (Any, NOON, dt.datetime(2024, 5, 1)),
    ],
)
@pytest.mark.parametrize("how", ["at", lambda event: event.at])
def test_kinds_of_time(tmp_path, kind, time, start, how):
    [(window, events)] = counts(tmp_path, nf.tumbling("1d", how), [time], make_dataclass("Timed", [("at", kind)]))
    assert (window.start, window.duration, events) == (start, 24 * HOUR, 1)


def test_float_seconds_on_a_boundary_start_their_window(tmp_path):
    times = [1_700_000_000 + tenth / 10 for tenth in range(30)]
    found = counts(tmp_path, nf.tumbling("100ms", "at"), times, make_dataclass("Timed", [("at", float)]))
    assert [events for _, events in found] == [1] * 30


@pytest.mark.parametrize(
    ("zone", "first", "hours"),
    [
        ("America/New_York", (2024, 3, 8), 23),
        ("America/New_York", (2024, 11, 1), 25),
        ("America/Havana", (2024, 3, 8), 23),  # Midnight is skipped.
        ("America/Havana", (2024, 11, 1), 25),  # Midnight comes twice.
        ("America/Santiago", (2024, 4, 4), 25),
        ("Australia/Lord_Howe", (2024, 4, 4), 24.5),
        ("Pacific/Apia", (2011, 12, 28), 24),  # A whole day is skipped.
    ],
)
def test_days_follow_local_midnight(tmp_path, zone, first, hours):
    times = quarter_hours(*first, days=5)
    found = counts(tmp_path, nf.tumbling("1d", "at", tz=zone, lateness="0s"), times)
    dates = [time.astimezone(ZoneInfo(zone)).date() for time in times]
    assert [(window.start.date(), events) for window, events in found] == [
        (date, dates.count(date)) for date in sorted(set(dates))
    ]
    assert {window.duration / HOUR for window, _ in found} == {24, hours}


def test_weeks_start_on_monday(tmp_path):
    found = counts(tmp_path, nf.tumbling("1w", "at", tz="Europe/Berlin"), quarter_hours(2024, 3, 30, days=3))
    assert [(f"{window.start:%a %H:%M}", window.duration / HOUR) for window, _ in found] == [
        ("Mon 00:00", 167),
        ("Mon 00:00", 168),
    ]


def test_a_repeated_hour_is_two_windows(tmp_path):
    found = counts(tmp_path, nf.tumbling("1h", "at", tz="America/New_York"), quarter_hours(2024, 11, 3, days=1))
    assert [(window.duration, events) for window, events in found] == [(HOUR, 4)] * 24
    assert len({window for window, _ in found if window.start.hour == 1}) == 2


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Asia/Kolkata"])
@pytest.mark.parametrize(("size", "step"), [("1h", "1h"), ("2h", "2h"), ("6h", "6h"), ("1d", "3h"), ("2d", "1d")])
@pytest.mark.parametrize("first", [(2024, 3, 30), (2024, 10, 26)])
def test_local_windows_hold_what_lies_between_their_bounds(tmp_path, zone, size, step, first):
    times = quarter_hours(*first, days=2)
    for window, events in counts(tmp_path, nf.sliding(size, step, "at", tz=zone), times):
        assert window.start.minute == 0
        assert events == sum(window.start <= time < window.end for time in times)


@pytest.mark.parametrize("make", [nf.tumbling, nf.session])
@pytest.mark.parametrize(
    ("bad", "message"), [(None, "at, is None"), (NOON.replace(tzinfo=dt.UTC), "earlier ones had none")]
)
def test_a_time_that_cannot_be_used_is_a_failure(tmp_path, make, bad, message):
    with pytest.raises(nf.HandlerError, match=f"origin 1.*{message}"):
        counts(tmp_path, make("1h", "at"), [NOON, bad, NOON])
    assert [events for _, events in counts(tmp_path, make("1h", "at"), [NOON, bad, NOON], on_error="record")] == [2]


def test_a_zone_needs_aware_times(tmp_path):
    with pytest.raises(nf.HandlerError, match="has no time zone, so tz= cannot place it"):
        counts(tmp_path, nf.tumbling("1d", "at", tz="Europe/Berlin"), [NOON])


@pytest.mark.parametrize("at", [1_700_000_000_000, 10**30])
def test_a_number_in_another_unit_is_a_failure(tmp_path, at):
    with pytest.raises(nf.HandlerError, match="seconds since 1970"):
        flow_of(tmp_path, [Hit("a", at)], nf.tumbling("1h", "at")).run()


def test_late_events_show_in_the_displays(tmp_path):
    run = flow_of(tmp_path, [Hit("a", at) for at in (1, 30, 2)], nf.tumbling("10s", "at", lateness="5s")).start()
    run.step(3)
    assert "1 late at gather" in repr(run)
    archive = run.finish()
    assert "1 late" in repr(archive)
    assert archive.dropped()["reason"].tolist() == ["late"]


@pytest.mark.parametrize("make", [nf.tumbling, nf.session])
@pytest.mark.parametrize("place", [0, 3])
def test_one_time_far_in_the_future_makes_nothing_late(tmp_path, make, place):
    hits = [Hit("a", at) for at in range(0, 100, 20)]
    hits.insert(place, Hit("a", 9000 * DAY))
    with pytest.warns(nf.FlowWarning, match="1994-08-23 00:00:00, far ahead"):
        archive = flow_of(tmp_path, hits, make("10s", "at", lateness="0s")).run()
    assert [row[2] for row in emitted(archive)] == sorted(hit.at for hit in hits)
    assert emitted(archive)[0][0] < 3


@pytest.mark.parametrize("max_batch", [7, 1000])
def test_a_long_streak_of_late_events_warns(tmp_path, max_batch):
    hits = [Hit("a", at) for at in (0, 3600, *range(100))]
    with pytest.warns(nf.FlowWarning, match="01:00:00, and has since dropped 100 events in a row"):
        flow_of(tmp_path, hits, nf.tumbling("10s", "at", lateness="0s"), max_batch=max_batch).run()


@pytest.mark.parametrize(("make", "held"), [(nf.tumbling, [5]), (nf.session, [Hit("a", 20, 5)])])
def test_state_has_only_the_open_windows(tmp_path, make, held):
    run = flow_of(tmp_path, [Hit("a", 0), Hit("a", 20, 5)], make("10s", "at", lateness="0s")).start()
    run.step(2)
    window = nf.Window(*(dt.datetime.fromtimestamp(at, dt.UTC) for at in (20, 30)))
    assert run.state("gather") == {("a", window): held}
    run.stop()


def test_closed_windows_are_let_go(tmp_path):
    def folds():
        gc.collect()
        return sum(type(each) is Folding for each in gc.get_objects())

    before = folds()
    run = flow_of(tmp_path, [Hit("a", at) for at in range(500)], nf.sliding("3s", "1s", "at", lateness="0s")).start()
    run.step(400)
    assert folds() - before <= 3
    run.stop()


@pytest.mark.parametrize("window", [nf.tumbling("1h", "at"), nf.sliding("2h", "1h", "at"), nf.session("1h", "at")])
def test_several_inputs_of_several_types(tmp_path, window):
    Other = make_dataclass("Other", [("note", str), ("at", dt.datetime)])

    @nf.transform
    def both(event: Stamped) -> list[Stamped | Other]:
        return [event, Other("", event.at)]

    source, count = nf.source("events", Stamped, [Stamped(NOON)] * 3), counter(window, Stamped | Other)
    archive = nf.Flow("mixed", source >> count, source >> both >> count, journals=tmp_path).run()
    assert set(archive.frame("count")["events"]) == {9}


def test_no_input_opens_no_window(tmp_path):
    assert counts(tmp_path, nf.tumbling("1h", "at"), []) == []


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: flow_of(".", nf.inbox(), nf.tumbling("1h", "at")), "never close.*lateness="),
        (lambda: flow_of(".", [], nf.tumbling("1h", "when")), "Hit has no such field"),
        (lambda: flow_of(".", [], nf.tumbling("1h", "key")), "which is str"),
        (lambda: flow_of(".", [], nf.session("1h", "at"), nf.always), "cannot take emit="),
        (lambda: flow_of(".", [], "1h"), "window= takes nf.tumbling"),
        (lambda: nf.tumbling("1h", "at", tz="Mars/Olympus"), "tz= takes"),
        (lambda: nf.sliding("1s", "2s", "at"), "longer than the size"),
        (lambda: nf.sliding("1d", "1s", "at"), "86,400 windows"),
        (lambda: nf.session("99999d", "at"), "the limit is"),
    ],
)
def test_mistakes_are_refused_before_a_run(build, message):
    with pytest.raises(nf.WiringError, match=message):
        build()


def test_overlapping_windows_do_not_share_the_mutable_parts_of_an_event(tmp_path):
    Basket = make_dataclass("Basket", [("at", int), ("items", list[str])])

    @nf.stateful(initial=0, output=count_of, window=nf.sliding("3s", "1s", "at"))
    def count(events: int, basket: Basket) -> int:
        basket.items.append("bag")
        return events + len(basket.items)

    archive = nf.Flow("baskets", nf.source("baskets", Basket, [Basket(0, [])]) >> count, journals=tmp_path).run()
    assert archive.frame("count")["events"].tolist() == [1, 1, 1]


def test_an_input_of_an_open_session_is_waiting(tmp_path):
    with flow_of(tmp_path, [Hit("a", 0), Hit("a", 20)], nf.session("10s", "at", lateness="0s")).start() as run:
        run.step(2)
        assert run.archive.fate("hits", 0)["stage"].tolist() == ["hits", "gather"]
        assert run.archive.fate("hits", 1)["outcome"].tolist() == ["waiting"]
