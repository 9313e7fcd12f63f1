"""What Windows and macOS do differently, acted out on any system."""

import errno
import os
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import notebookflow as nf
from notebookflow.archive.storage import disk
from notebookflow.testing import Sample


def pretend(monkeypatch, platform):
    monkeypatch.setattr(disk, "sys", SimpleNamespace(platform=platform))


@pytest.mark.parametrize(("name", "stem"), [("aux", "%61ux"), ("COM1", "%43OM1"), ("auxiliary", "auxiliary")])
def test_no_file_is_named_after_a_device(name, stem):
    archive = nf.Flow(name, nf.source(name, Sample, [Sample(id=1, text="")])).run()
    [journal] = archive.path.glob("*.arrows")
    names = [archive.path.parent.parent.name, journal.name, archive.export("out")[name].name]
    assert {each.partition(".")[0] for each in names} == {stem}
    assert archive.frame(name)["id"].tolist() == [1]


def test_a_rename_outwaits_a_reader_on_windows(tmp_path, monkeypatch):
    pretend(monkeypatch, "win32")
    monkeypatch.setattr(os, "replace", Mock(side_effect=[PermissionError, PermissionError, None]))
    disk.rename(tmp_path / "draft", tmp_path / "file")
    assert os.replace.call_count == 3


@pytest.mark.parametrize(("platform", "patience_seconds"), [("win32", -1), ("linux", 60)])
def test_a_refusal_that_lasts_is_raised(tmp_path, monkeypatch, platform, patience_seconds):
    pretend(monkeypatch, platform)
    monkeypatch.setattr(disk, "READER_PATIENCE_SECONDS", patience_seconds)
    monkeypatch.setattr(os, "replace", Mock(side_effect=[PermissionError, None]))
    with pytest.raises(PermissionError):
        disk.rename(tmp_path / "draft", tmp_path / "file")


def test_macos_falls_back_to_fsync_only_where_a_full_sync_is_unsupported(monkeypatch):
    pretend(monkeypatch, "darwin")
    monkeypatch.setitem(sys.modules, "fcntl", fcntl := Mock())
    monkeypatch.setattr(os, "fsync", Mock())
    fcntl.fcntl.side_effect = [0, OSError(errno.EIO, "failed"), OSError(errno.ENOTSUP, "unsupported")]
    disk.sync(7)
    with pytest.raises(OSError, match="failed"):
        disk.sync(8)
    disk.sync(9)
    os.fsync.assert_called_once_with(9)
