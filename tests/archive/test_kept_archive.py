"""Every release must read the archive of format 1 that is kept here. Do not rewrite it to make these tests pass."""

import math
import shutil
import warnings
from decimal import Decimal

import pytest
from ledgers import ENTRIES, KEPT, Total, entry, ledger, sent

import notebookflow as nf

AMOUNTS = [Decimal("2.20"), Decimal("0.2469135780246913578024"), Decimal("4.40")]


@pytest.fixture
def archive(tmp_path):
    (folder,) = shutil.copytree(KEPT, tmp_path / "flows").iterdir()
    return nf.Archive(folder)


def test_it_opens_whole(archive):
    archive.check_integrity()
    manifest = archive.manifest
    assert (manifest["format_version"], archive.status, archive.digest) == (1, "cancelled", manifest["digest"])
    assert manifest["resume"]["resume_generation"] == 1 and all(manifest["packs"].values())
    emitted = {"entries": 5, "accounts": 2, "posted": 3, "totals": 3, "notify": 3, "hourly": 2}
    assert archive.summary()["emitted"].to_dict() == emitted
    assert archive.frame("totals")["amount"].tolist() == AMOUNTS
    assert archive.dropped()[["stage", "reason", "seq"]].to_numpy().tolist() == [["posted", "unmatched", 1]]
    assert archive.errors()[["error", "message", "seq"]].to_numpy().tolist() == [["ValueError", "overdrawn", 3]]
    assert archive.effects()["result"].tolist() == [AMOUNTS[0], AMOUNTS[1], AMOUNTS[0]]
    assert archive.trace("notify", 2, to="entries").index.tolist() == [0, 4]


def test_its_values_are_exact(archive):
    for seq, expected in enumerate(ENTRIES):
        (found,) = archive.trace("entries", seq)["event"]
        assert repr(found) == repr(vars(expected))
    assert math.isnan(ENTRIES[0].ratio) and ENTRIES[0].at.fold


def test_it_verifies_and_resumes(archive, tmp_path):
    calls, delivered = [], []
    flow = ledger(tmp_path, calls, delivered)
    assert flow.verify(archive).matches
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Resuming with changed code")  # Another Python may fingerprint it otherwise.
        resumed = sent(flow.resume(archive), [entry(5)])
    assert (calls, delivered) == ([Decimal("1.10")], [Total("Ann", Decimal("6.60"))])
    assert resumed.frame("hourly")["amount"].tolist() == [AMOUNTS[0], AMOUNTS[1], AMOUNTS[0]]
