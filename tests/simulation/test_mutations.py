"""The simulation can fail: with any one safeguard taken out, some power cut shows it."""

import random

import pytest

import notebookflow as nf
from notebookflow.archive.storage import commitlog, disk, history
from notebookflow.archive.storage.lane import Lane
from notebookflow.archive.storage.layout import ADMISSIONS
from notebookflow.archive.storage.writer import Writer
from simulation.schedules import smallest


def no_journal_sync(patch):
    create, sync, paths = disk.create, disk.sync, {}

    def noting(path):
        paths[file := create(path)] = path
        return file

    patch(disk, "create", noting)
    patch(disk, "sync", lambda file: None if str(paths.get(file)).endswith("drawn.000000.arrows") else sync(file))


def no_admission_sync(patch):
    sync = Lane.sync
    patch(Lane, "sync", lambda lane, *more: None if lane._name == ADMISSIONS else sync(lane, *more))


def no_folder_sync(patch):
    patch(disk, "sync_folder", lambda folder: None)


def no_sync_before_a_delivery(patch):
    patch(Writer, "sync", lambda writer: None)


class _AnySum:
    def __eq__(self, other):
        return True


def no_block_checksum(patch):
    patch(history, "checksum", lambda data: _AnySum())


def no_record_checksum(patch):
    patch(commitlog, "chain", lambda head, body: head)


def no_check_of_a_commits_calls(patch):
    patch(history.effects, "is_intact", lambda *span: True)


@pytest.mark.parametrize(
    ("mutate", "victims"),
    [
        (no_journal_sync, "drawn"),
        (no_admission_sync, "admissions"),
        (no_folder_sync, ""),
        (no_sync_before_a_delivery, ""),
        (no_block_checksum, "drawn"),
        (no_record_checksum, "commits"),
        (no_check_of_a_commits_calls, "effects"),
    ],
)
def test_removing_a_safeguard_is_noticed(mutate, victims, root, monkeypatch):
    """Aiming the cuts at some `victims` only shortens the search."""
    trials = smallest(root)
    cuts = trials.at_every("power", "sync")
    schedules = [each._replace(seed=each.seed * 10 + n, victims=victims) for each in cuts for n in range(10)]
    random.Random(0).shuffle(schedules)
    with monkeypatch.context() as patched:
        mutate(patched.setattr)
        noticed = next((schedule for schedule in schedules if fails(trials, schedule)), None)
    assert noticed
    trials.check(noticed)


def fails(trials, schedule):
    try:
        trials.check(schedule)
    except (AssertionError, nf.FlowError):
        return True
    return False
