"""Resume never rewrites history; replay and fork never touch it."""

import uuid
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from counting import Number, Total, collector, counting_flow, numbers, totals, values
from pydantic import BaseModel, Field

import notebookflow as nf


def stopped_after(count, flow):
    run = flow.start()
    run.step(count)
    return run.stop()


def archives():
    return sorted(Path("journals").glob("*/flows/*/"))


def contents(archive):
    return {path.name: path.read_bytes() for path in archive.path.iterdir() if path.suffix in (".arrows", ".log")}


def assert_refused(flow, archive, match):
    before = archives()
    with pytest.raises(nf.ResumeError, match=match) as caught:
        flow.resume(archive).step()
    assert "fork" in str(caught.value)
    assert archives() == before


@nf.stateful(name="total", initial=Total(), emit=nf.always)
def tripled_total(state: Total, number: Number) -> None:
    state.value += number.value * 3


def test_resume_reruns_no_transform_and_writes_no_earlier_file():
    seen = []
    flow = counting_flow(numbers(6), before_doubling=seen.append)
    first = stopped_after(4, flow)
    before = contents(first)
    seen.clear()
    run = flow.resume(str(first.path))
    assert run.state("total") == Total(value=12)
    second = run.finish()
    assert (seen, values(second, "total")) == ([4, 5], totals(6))
    assert contents(first) == before
    assert second.manifest["identity"] == first.manifest["identity"]
    assert second.manifest["resume"]["resumed_from"] == first.manifest["run_id"]
    assert first.manifest["resumed_by"] == second.manifest["run_id"]


@pytest.mark.filterwarnings("ignore:.*has been resumed since")
def test_an_archive_that_was_resumed_continues_from_its_newest_successor():
    delivered = []
    flow = counting_flow(numbers(9), delivered)
    first = stopped_after(2, flow)
    for _ in range(2):
        with flow.resume(first) as run:
            run.step(2)
    assert flow.resume(first).finish().manifest["resume"]["resume_generation"] == 3
    assert delivered == totals(9)


def test_the_default_archive_is_the_newest_that_is_not_a_replay():
    flow = counting_flow(numbers(5))
    flow.run()
    newest = stopped_after(2, flow)
    flow.replay().finish()
    assert flow.resume().finish().manifest["resume"]["resumed_from"] == newest.manifest["run_id"]


def test_with_no_run_to_resume_the_error_says_so():
    with pytest.raises(nf.FlowError, match="counting"):
        counting_flow(numbers(1)).resume().step()


def test_a_completed_run_is_refused():
    flow = counting_flow(numbers(3))
    assert_refused(flow, flow.run(), "completed")


@pytest.mark.parametrize("feed", [[*numbers(2), {"value": 77}, *numbers(3, 3)], numbers(2)], ids=["edited", "cut"])
def test_a_changed_input_is_refused_and_the_right_one_still_resumes(feed):
    archive = stopped_after(4, counting_flow(numbers(6)))
    assert_refused(counting_flow(feed), archive, r"'numbers'.*\b2\b|\b2\b.*'numbers'")
    assert values(counting_flow(numbers(8)).resume(archive).finish(), "total") == totals(8)


def ticket_flow(cls, first=0):
    return nf.Flow(
        "tickets", nf.source("tickets", cls, [{"n": n} for n in range(first, 4)]) >> nf.console("shown", cls)
    )


def test_a_field_that_a_models_factory_filled_may_differ_on_resume():
    class Ticket(BaseModel):
        n: int
        id: uuid.UUID = Field(default_factory=uuid.uuid4)

    archive = stopped_after(2, ticket_flow(Ticket))
    resumed = ticket_flow(Ticket).resume(archive).finish().frame("tickets")
    assert resumed["n"].tolist() == [0, 1, 2, 3]
    assert resumed["id"].tolist()[:2] == archive.frame("tickets")["id"].tolist()


def test_a_field_that_a_dataclass_may_have_filled_is_refused_with_the_cause_and_can_be_forked():
    @dataclass
    class Ticket:
        n: int
        id: uuid.UUID = field(default_factory=uuid.uuid4)

    archive = stopped_after(2, ticket_flow(Ticket))
    assert_refused(ticket_flow(Ticket), archive, "field 'id' of seq 0 .* default factory .* pydantic model")
    assert_refused(ticket_flow(Ticket, first=1), archive, r"field 'n' of seq 0 was 0 and is now 1\. A resume")
    forked = ticket_flow(Ticket).fork(archive).finish().frame("tickets")
    assert forked["n"].tolist() == [0, 1, 2, 3]
    assert forked["id"].tolist()[:2] == archive.frame("tickets")["id"].tolist()


@pytest.mark.filterwarnings("ignore::notebookflow.FlowWarning")
def test_a_fold_that_now_gives_other_outputs_is_refused():
    flow = counting_flow(numbers(6))
    assert_refused(flow.replace(tripled_total), stopped_after(4, flow), "'total'")


def test_a_changed_topology_is_refused():
    source, out = nf.source("numbers", Number, numbers(4)), collector([])
    archive = stopped_after(2, nf.Flow("f", source >> out))
    assert_refused(nf.Flow("f", source >> [out, collector([], name="extra")]), archive, "extra")


@pytest.mark.filterwarnings("ignore:.*has been resumed since")
def test_only_one_of_two_resumers_goes_ahead():
    flow = counting_flow(numbers(6))
    archive = stopped_after(2, flow)
    with flow.resume(archive) as first:
        first.step()
        with pytest.raises(nf.ResumeError):
            flow.resume(archive).step()
        assert values(first.finish(), "total") == totals(6)


def test_damage_to_synced_history_is_refused_with_file_and_offset():
    flow = counting_flow(numbers(6))
    archive = stopped_after(4, flow)
    (journal,) = archive.path.glob("doubled.*.arrows")
    data = bytearray(journal.read_bytes())
    data[-5] ^= 1
    journal.write_bytes(data)
    with pytest.raises(nf.ArchiveError, match=r"doubled\..*offset"):
        flow.resume(archive).step()


def test_delivery_ids_are_never_shared_between_events_sinks_runs_or_forks():
    ids = []

    def noting(name):
        @nf.sink(name=name)
        def note(number: Number, delivery) -> None:
            ids.append(delivery.id)

        return note

    flow = nf.Flow("f", nf.source("numbers", Number, numbers(3)) >> [noting("a"), noting("b")])
    flow.resume(stopped_after(1, flow)).finish()
    flow.fork(flow.run(), upto=1).finish()
    assert len(set(ids)) == len(ids) == 2 * (3 + 3 + 2)


def test_a_replay_reads_no_feed_and_calls_no_sink_unless_asked():
    archive = counting_flow(numbers(4)).run()
    delivered = []
    flow = counting_flow(numbers(9, 100), delivered)
    assert values(flow.replay(archive).finish(), "out") == totals(4)
    assert flow.verify(archive).matches
    assert delivered == []
    flow.replay(archive, deliver=True).finish()
    assert delivered == totals(4)


def test_upto_counts_source_events():
    flow = counting_flow(numbers(6))
    assert values(flow.replay(flow.run(), upto=2).finish(), "total") == totals(2)


def test_a_replay_of_a_stopped_run_flushes_nothing_either():
    flow = counting_flow(numbers(6), emit=nf.on_eof)
    assert flow.verify(stopped_after(3, flow)).matches


def test_verify_shows_what_todays_code_changes():
    flow = counting_flow(numbers(3))
    diff = flow.replace(tripled_total).verify(flow.run())
    changes = diff.frame().query("stage == 'total'")[["seq", "before", "after"]]
    assert not diff.matches
    assert changes.values.tolist() == [[1, 2, 6], [2, 6, 18]]


def test_a_fork_replays_with_todays_code_and_delivers_only_what_is_new():
    delivered = []
    original = counting_flow(numbers(5)).run()
    before = contents(original)
    fork = counting_flow(numbers(5), delivered).replace(tripled_total).fork(original, upto=3).finish()
    assert values(fork, "total") == [3 * total for total in totals(5)]
    assert delivered == values(fork, "total")[3:]
    assert fork.frame("total", envelope=True)["_replayed"].tolist() == [True] * 3 + [False] * 2
    assert fork.manifest["identity"] != original.manifest["identity"]
    assert contents(original) == before


def test_a_fork_stopped_in_its_replayed_part_never_delivers_that_part():
    delivered = []
    flow = counting_flow(numbers(6), delivered)
    fork = flow.fork(counting_flow(numbers(6)).run(), upto=4)
    fork.step()
    assert values(flow.resume(fork.stop()).finish(), "total") == totals(6)
    assert delivered == totals(6)[4:]


def test_a_console_marks_what_it_shows_again(capsys):
    console = nf.console("printer", Number, format=lambda number: f"got {number.value}")
    flow = nf.Flow("f", nf.source("numbers", Number, numbers(2)) >> console)
    archive = flow.run()
    assert capsys.readouterr().out == "got 0\ngot 1\n"
    flow.replay(archive).finish()
    lines = capsys.readouterr().out.splitlines()
    assert ["[replayed]" in line and f"got {value}" in line for value, line in enumerate(lines)] == [True, True]
