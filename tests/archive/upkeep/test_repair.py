import random
import shutil
import warnings

import pytest
from flipping import flip, flip_block
from ledgers import ENTRIES, ledger, sent
from serving import cents, entry, flow_of, served
from typer.testing import CliRunner

import notebookflow as nf
from notebookflow.archive.storage import compactor
from notebookflow.archive.upkeep.repair import repair
from notebookflow.cli.archives import app

SERIALS = [each.serial for each in ENTRIES]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def serials(folder):
    return nf.Archive(folder).frame("entries")["serial"].tolist()


@pytest.fixture
def archive(tmp_path):
    return sent(ledger(tmp_path).start(), ENTRIES)


def test_an_intact_archive_and_an_open_one_are_left_alone(archive, tmp_path):
    assert repair(archive.path) is None
    with ledger(tmp_path).start() as run, pytest.raises(nf.ArchiveError, match="still open"):
        repair(run.archive.path)


def test_results_that_were_lost_are_made_again_without_paying_twice_or_delivering_silently(archive, tmp_path):
    expected = archive.frame("totals")
    flip_block(archive, "totals", 1)
    before = files(archive.path)
    result = CliRunner().invoke(app, ["repair", str(tmp_path)], catch_exceptions=False)
    assert result.exit_code == 0 and files(archive.path) == before
    for text in ("totals.000000.arrows, at offset", "the first 4 of 7", "'notify' will again be given 2 events"):
        assert text in result.output
    calls, delivered = [], []
    flow = ledger(tmp_path, calls, delivered)
    assert flow.verify().matches
    with pytest.raises(nf.ResumeError, match="only a fork"):
        flow.resume()
    with pytest.warns(nf.FlowWarning, match="again be given 2 events"):
        fork = flow.fork().finish()
    assert fork.frame("totals").equals(expected) and (calls, len(delivered)) == ([], 2)


def test_a_repair_that_repeats_nothing_is_resumed_in_place_of_the_original(tmp_path):
    archive = sent(ledger(tmp_path).start(), ENTRIES[:4])
    flip_block(archive, "posted/errors", 0)
    assert repair(archive.path).repeats == []
    calls, delivered = [], []
    with pytest.warns(nf.FlowWarning, match="Continuing from its successor"):
        resumed = sent(ledger(tmp_path, calls, delivered).resume(archive), ENTRIES[4:])
    assert (len(calls), len(delivered), len(resumed.errors())) == (1, 1, 1)
    assert "repair" not in resumed.manifest and ledger(tmp_path).verify(resumed).matches


def test_admitted_events_after_a_damaged_one_are_kept(archive):
    flip_block(archive, "entries", 1)
    result = repair(archive.path)
    assert serials(result.path) == SERIALS[:1] + SERIALS[2:]
    assert "1 admitted event of 'entries': seq 1" in result.lost and "up to 2 calls" in result.repeats[1]


def test_admitted_events_after_a_damaged_record_are_kept(archive):
    log = archive.path / "admissions.000000.log"
    flip(log, log.read_bytes().index(b"inputs", log.read_bytes().index(b"synced")))
    result = repair(archive.path)
    assert serials(result.path) == SERIALS[:1] + SERIALS[2:] and "after the first 1 of 'entries'" in result.lost[0]


def test_a_crashed_archive_counts_its_deliveries_and_not_its_torn_tail(tmp_path):
    with ledger(tmp_path / "live").start() as run:
        run.send("entries", *ENTRIES)
        run.play()
        run.wait_idle()
        run.runner.writer.sync()
        crashed = nf.Archive(shutil.copytree(run.archive.path, tmp_path / "flows" / run.archive.path.name))
    flip_block(crashed, "posted", 0)
    with (crashed.path / "admissions.000000.log").open("ab") as log:
        log.write(b"0123")
    before, result = files(crashed.path), repair(crashed.path)
    assert (list(result.faults), serials(result.path)) == (["posted.000000.arrows"], SERIALS)
    assert result.repeats == ["'notify' will again be given 3 events"] and files(crashed.path) == before


def test_a_damaged_schema_of_a_live_source_loses_nothing(archive):
    flip(archive.path / "entries.000000.arrows", 100)
    result = repair(archive.path)
    assert (result.lost, result.repeats, serials(result.path)) == ([], [], SERIALS)


def test_the_key_of_a_lost_event_is_forgotten_and_the_others_still_hold(tmp_path):
    def post_three(run):
        run.step()  # A resume that is still catching up answers 503.
        with served(run) as client:
            for n in range(3):
                assert client.post("/tx/events", json=entry(n), headers={"idempotency-key": str(n)}).status_code == 200
        return run

    flow = flow_of(tmp_path)
    flip_block(archive := post_three(flow.start()).archive, "tx", 1)
    repair(archive.path)
    assert cents(post_three(flow.resume())) == [0, 2, 1]


def test_a_damaged_manifest_is_replaced_by_that_of_a_like_run(archive, tmp_path):
    other = ledger(tmp_path / "other").run()
    flip(archive.path / "run_manifest.json", 500)
    with pytest.raises(nf.ArchiveError, match="--like"):
        repair(archive.path)
    result = repair(archive.path, other.path)
    assert serials(result.path) == SERIALS and not result.can_resume and ledger(tmp_path).verify(result.path).matches


@pytest.mark.parametrize("compacted", [False, True])
def test_whichever_file_is_damaged_the_repair_goes_on_and_owns_up(tmp_path, monkeypatch, compacted):
    if compacted:
        monkeypatch.setattr(compactor, "LOOSE_LOG_BYTES_MAX", 0)
    archive = sent(ledger(tmp_path / "original").start(), ENTRIES)
    whole, chance = files(archive.path), random.Random(compacted)
    for number, name in enumerate(sorted(archive.manifest["files"])):
        (folder := tmp_path / str(number) / "flows" / archive.path.name).mkdir(parents=True)
        for each, data in whole.items():
            (folder / each).write_bytes(data)
        offset = chance.randrange(len(whole[name]))
        flip(folder / name, offset) if chance.random() < 0.6 else (folder / name).write_bytes(whole[name][:offset])
        result, calls, delivered = repair(folder), [], []
        flow, kept = ledger(folder.parent.parent, calls, delivered), serials(result.path)
        assert list(result.faults) == [name]
        assert kept == [each for each in SERIALS if each in kept]
        assert kept == SERIALS or "admitted event" in result.lost[0], name
        if any("records of effects" in each for each in result.lost):
            continue
        assert flow.verify(result.path).matches, name
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            (flow.resume if result.can_resume else flow.fork)(result.path).finish()
        said = " ".join(str(each.message) for each in warned)
        assert (not calls or "call" in said) and (not delivered or "again be given" in said), name
