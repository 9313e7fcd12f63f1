"""A few stored bytes never become many in memory, and whatever is written can be read."""

import random
import shutil
import tracemalloc
import zlib

import ledgers
import pyarrow as pa
import pytest
from forgery import forge_journal

import notebookflow as nf
from notebookflow.archive.storage import compression, layout
from notebookflow.archive.storage.compression import compress_block, deflate, inflate, read_block

LIMIT = 1 << 16


@pytest.fixture
def lower_limit(monkeypatch):
    return lambda limit=LIMIT: monkeypatch.setattr(compression, "EXPANDED_BYTES_MAX", limit)


def zeros(size, columns=4):
    return pa.record_batch({str(each): pa.repeat(0, size // 8 // columns) for each in range(columns)})


def test_a_block_is_refused_once_its_buffers_together_pass_the_limit(lower_limit):
    fits, over = zeros(LIMIT), zeros(LIMIT + 256)
    stored = compress_block(over)
    lower_limit()
    assert len(compress_block(fits)) < LIMIT / 16
    assert read_block(compress_block(fits), fits.schema) == fits
    with pytest.raises(pa.ArrowInvalid, match="limit of 65,536"):
        read_block(stored, over.schema)


def test_a_section_is_refused_without_being_expanded(lower_limit):
    lower_limit()
    stored = zlib.compress(bytes(LIMIT * 50))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="limit of 65,536"):
            inflate(stored)
        assert tracemalloc.get_traced_memory()[1] < LIMIT * 10
    finally:
        tracemalloc.stop()
    with pytest.raises(zlib.error, match="cut short"):
        inflate(deflate(b"[1, 2, 3]")[:-1])


@pytest.mark.parametrize("size", [LIMIT, LIMIT + 256, LIMIT * 20])
def test_whatever_is_written_is_read(lower_limit, size):
    lower_limit()
    assert inflate(deflate(bytes(size))) == bytes(size)
    assert read_block(compress_block(zeros(size)), zeros(size).schema) == zeros(size)


def test_what_shrinks_a_little_is_compressed_at_any_size(lower_limit):
    lower_limit()
    data = random.Random(0).randbytes(LIMIT).hex().encode()
    assert len(deflate(data)) < 0.7 * len(data) and inflate(deflate(data)) == data


def test_an_archive_whose_block_claims_a_terabyte_is_refused(tmp_path):
    def boasting(batch):
        stored, start = compress_block(batch).to_pybytes(), b"\x28\xb5\x2f\xfd"  # Of every zstd frame.
        at = stored.index(start)
        return stored[: at - 8] + (1 << 40).to_bytes(8, "little") + stored[at:]

    folder = ledgers.sent(ledgers.ledger(tmp_path).start(), ledgers.ENTRIES).path
    forge_journal(folder, "entries", lambda batch: batch, boasting)
    with pytest.raises(nf.ArchiveError, match=rf"{layout.journal_file('entries', 0)}.*limit of 67,108,864"):
        nf.Archive(folder).frame("entries")


def test_an_archive_whose_summary_expands_too_far_is_refused(tmp_path, lower_limit, monkeypatch):
    (kept,) = ledgers.KEPT.iterdir()
    folder = shutil.copytree(kept, tmp_path / kept.name)
    lower_limit(8)
    monkeypatch.setattr(compression, "EXPANSION_MAX", 0)
    with pytest.raises(nf.ArchiveError, match=r"\.log.*limit of 8"):
        nf.Archive(folder).check_integrity()
