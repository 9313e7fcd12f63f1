import datetime as dt
from dataclasses import dataclass

import pandas as pd
import pytest

import notebookflow as nf


@dataclass
class Account:
    id: int


@dataclass
class Entry:
    id: int
    cents: int


def cells(table, *columns):
    return [tuple(None if cell is pd.NA else cell for cell in row) for row in table[list(columns)].values.tolist()]


@nf.transform
def checked(entry: Entry) -> Entry | None:
    if entry.cents < 0:
        raise ValueError("negative")
    return entry if entry.cents else None


def bank(journals, **options):
    accounts = nf.source("accounts", Account, [Account(1), Account(1)])
    entries = nf.source("entries", Entry, [Entry(1, 5), Entry(1, 0), Entry(2, 7), Entry(1, -1), Entry(1, 9)])

    @nf.join(catalog=accounts, on="id")
    def posted(entry: Entry, account: Account) -> Entry:
        return entry

    @nf.sink
    def out(entry: Entry) -> None:
        return None

    @nf.transform
    def later(entry: Entry) -> Entry: ...

    return nf.Flow("bank", entries >> checked >> posted >> [out, later], journals=journals, **options)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return bank(tmp_path_factory.mktemp("bank"), on_error="record").run()


def test_the_summary_accounts_for_every_event(archive):
    summary = archive.summary()
    assert list(summary.columns) == [
        *["kind", "placeholder", "received", "processed", "emitted", "dropped", "failed", "pending"],
        *["filtered", "unmatched", "duplicate", "to_placeholder"],
    ]
    assert summary.loc["entries"].tolist() == ["source", False, 5, 5, 5, 0, 0, 0, 0, 0, 0, 0]
    assert summary.loc["checked"].tolist() == ["transform", False, 5, 3, 3, 1, 1, 0, 1, 0, 0, 0]
    assert summary.loc["posted"].tolist() == ["join", False, 5, 3, 2, 2, 0, 0, 0, 1, 1, 0]
    assert summary.loc["out"].tolist() == ["sink", False, 2, 2, 2, 0, 0, 0, 0, 0, 0, 0]
    assert summary.loc["later"].tolist() == ["transform", True, 2, 0, 0, 2, 0, 0, 0, 0, 0, 2]
    edges = archive.summary(edges=True).set_index(["upstream", "stage"])
    assert edges.loc[("accounts", "posted"), ["kind", "received", "duplicate"]].tolist() == ["catalog", 2, 1]
    assert edges["received"].equals(edges["processed"] + edges["dropped"] + edges["failed"])


def test_drops_and_errors_name_their_events(archive):
    columns = ["stage", "reason", "upstream", "seq", "origin", "event"]
    assert cells(archive.dropped("posted"), *columns) == [
        ("posted", "duplicate", "accounts", 0, 1, {"id": 1}),
        ("posted", "unmatched", "checked", 1, 5, {"id": 2, "cents": 7}),
    ]
    assert len(archive.dropped()) == archive.summary()["dropped"].sum()
    assert list(archive.dropped("entries").columns) == columns
    assert cells(archive.errors(), "stage", "error", "upstream", "seq", "origin", "event", "fatal") == [
        ("checked", "ValueError", "entries", 3, 6, {"id": 1, "cents": -1}, False)
    ]


def test_the_failure_that_stopped_a_run_is_among_its_errors(tmp_path):
    with pytest.raises(nf.HandlerError):
        bank(tmp_path).run()
    failed = nf.Archive(nf.runs(tmp_path)["path"].item())
    assert cells(failed.errors(), "stage", "origin", "event", "fatal") == [("checked", 6, {"id": 1, "cents": -1}, True)]
    assert 'raise ValueError("negative")' in failed.errors()["traceback"].item()
    assert "Stopped by ValueError in 'checked'" in repr(failed)


def test_the_text_is_the_same_for_every_run(archive):
    assert sorted(repr(archive).splitlines()) == [
        "  accounts  2 emitted",
        "  checked   3 emitted, 1 dropped (1 filtered), 1 failed",
        "  entries   5 emitted",
        "  later     0 emitted, 2 dropped (2 placeholder) [placeholder]",
        "  out       2 delivered",
        "  posted    2 emitted, 2 dropped (1 unmatched, 1 duplicate)",
        "Archive of 'bank': completed, 7 source events",
    ]


def test_the_envelope_reaches_derived_events_through_their_origin(tmp_path):
    left, right = nf.source("left", Entry, nf.inbox()), nf.source("right", Entry, nf.inbox())

    @nf.stateful(initial=Entry(0, 0))
    def total(state: Entry, entry: Entry) -> None:
        state.cents += entry.cents

    began = dt.datetime.now(dt.UTC)
    flow = nf.Flow("live", [left, right] >> checked >> total, journals=tmp_path)
    run = flow.start()
    run.send("right", Entry(1, 1), actor="till", intent="pay", metadata={"try": 1})
    run.send("left", Entry(1, 2))
    run.step()
    assert cells(run.archive.frame("left", envelope=True), "cents", "_origin") == [(2, None)]
    assert run.archive.summary().loc["left", ["received", "processed", "pending"]].tolist() == [1, 0, 1]
    archive = run.finish()

    frame = archive.frame("checked", envelope=True)
    assert cells(frame, "_origin", "_parent", "_parent_stage", "_type", "_actor", "_intent", "_metadata") == [
        (0, 0, "right", "Entry", "till", "pay", {"try": 1}),
        (1, 0, "left", "Entry", None, None, None),
    ]
    assert frame["_time"][1] == archive.frame("left", envelope=True)["_time"].item()
    assert began <= frame["_time"][0] <= archive.frame("total", envelope=True)["_time"].item()
    assert frame["_replayed"].tolist() == [False, False]
    assert flow.replay(archive).finish().frame("checked", envelope=True)["_replayed"].tolist() == [True, True]


def test_a_sinks_frame_has_only_what_was_delivered(tmp_path):
    @nf.sink
    def out(entry: Entry) -> None:
        if entry.id == 2:
            raise OSError("down")

    flow = nf.Flow("sunk", nf.source("entries", Entry, [Entry(n, n) for n in range(3)]) >> out, journals=tmp_path)
    with pytest.raises(nf.HandlerError):
        flow.run()
    failed = nf.Archive(nf.runs(flow)["path"].item())
    assert failed.frame("out")["id"].tolist() == [0, 1]
    assert failed.summary().loc["out", ["received", "processed", "pending"]].tolist() == [3, 2, 1]
    assert flow.verify(failed).matches


def test_a_delivery_that_failed_and_was_passed_over_is_not_in_the_frame(tmp_path):
    @nf.sink(on_error="record")
    def out(entry: Entry) -> None:
        if entry == Entry(1, 1):
            raise OSError("down")

    sources = [nf.source(f"s{id}", Entry, [Entry(id, cents) for cents in range(3)]) for id in range(2)]
    archive = nf.Flow("sunk", sources >> out, journals=tmp_path).run()
    assert archive.frame("out", envelope=True).index.tolist() == [0, 1, 2, 3, 5]
    assert archive.summary().loc["out", ["received", "processed", "emitted", "failed"]].tolist() == [6, 5, 5, 1]
    assert cells(archive.errors(), "upstream", "seq", "event") == [("s1", 1, {"id": 1, "cents": 1})]


def test_repeats_held_events_and_unrouted_outputs(tmp_path):
    accounts = nf.source("accounts", Account, nf.inbox())
    entries = nf.source("entries", Entry, nf.inbox(unique="id"))

    @nf.join(catalog=accounts, on="id", how="wait")
    def posted(entry: Entry, account: Account) -> Entry | Account:
        return account

    with nf.Flow("held", entries >> posted >> checked, journals=tmp_path).start() as run:
        run.send("accounts", Account(1))
        for id in (1, 2, 1):
            run.send("entries", Entry(id, 5))
        run.step(3)
    summary = run.archive.summary()
    assert summary.loc["entries", ["received", "processed", "duplicate"]].tolist() == [3, 2, 1]
    assert summary.loc["posted", ["received", "processed", "pending", "unrouted"]].tolist() == [3, 2, 1, 1]
    assert cells(run.archive.dropped(), "reason", "upstream", "seq", "event") == [
        ("duplicate", "entries", 0, {"id": 1, "cents": 5}),
        ("unrouted", "posted", 0, {"_type": "Account", "id": 1}),
    ]


def test_runs_lists_each_kind_from_any_of_the_folders(tmp_path):
    flow = bank(tmp_path / "bank", on_error="record")
    with flow.start() as run:
        run.step(2)
    resumed = flow.resume(run.archive).finish()
    flow.verify(resumed)
    flow.fork(resumed, upto=1).finish()
    table = nf.runs(flow)
    ids = table["run_id"].tolist()
    assert cells(table, "kind", "status", "parent", "successor", "events") == [
        ("run", "cancelled", None, ids[1], 2),
        ("resume", "completed", ids[0], None, 7),
        ("replay", "completed", ids[1], None, 7),
        ("fork", "completed", ids[1], None, 7),
    ]
    for folder in (tmp_path, tmp_path / "bank", str(tmp_path / "bank" / "flows")):
        assert nf.runs(folder).equals(table)

    (resumed.path / "run_manifest.json").write_text("{")
    assert nf.runs(flow)["status"].tolist() == ["cancelled", "unreadable", "completed", "completed"]
    assert "damaged at offset" in nf.runs(flow)["problem"][1]
    assert nf.runs(bank(tmp_path / "never")).dtypes.equals(table.dtypes)
    with pytest.raises(nf.ArchiveError, match="is not a folder"):
        nf.runs(tmp_path / "typo")


def test_what_is_not_an_archive_is_refused_with_the_way_to_one(tmp_path):
    flow = bank(tmp_path / "bank", on_error="record")
    archive = flow.run()
    with pytest.raises(nf.ArchiveError, match=f"holds a flow's runs.*{archive.path.name}"):
        nf.Archive(flow.journals)
    with pytest.raises(nf.ArchiveError, match="no such folder"):
        nf.Archive(tmp_path / "bnak")
    with pytest.raises(TypeError, match="in place of this Flow"):
        archive.diff(flow)
    with pytest.raises(nf.ArchiveError, match="Give the stage's name"):
        archive.frame(checked)
