"""However a file feed is split, its parts give the rows, places and errors of the whole."""

import gzip
import random
from contextlib import closing
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import notebookflow as nf
from notebookflow.cluster import exchange
from notebookflow.cluster.exchange import Exchange
from notebookflow.cluster.parts import PartFeed, cuts_of, split
from notebookflow.cluster.reading import Job, PartReader
from notebookflow.cluster.shard_feed import Dealt, ShardFeed
from notebookflow.engine.inputs.feeding import End, Fault, Feeder
from notebookflow.events.validation import validator_for
from notebookflow.graph.keys import Key


@dataclass
class Note:
    text: str
    size: float


def read(feed):
    """Each row with its line, and each error."""
    found = []
    with closing(Feeder("notes", feed, validator_for(Note), "")) as feeder:
        while not isinstance(item := feeder.take(100), End):
            if isinstance(item, Fault):
                found.append(str(item.failure.error))
                if not item.is_row:
                    break
            elif len(item.events):
                found += zip(item.events.decode(), item.envelope["_line"].to_pylist(), strict=True)
    return found


def parts_of(feed, count):
    return split(feed, count, lambda surveys: [cuts_of(feed, Note, *each) for each in surveys])


def assert_same(feed, count):
    parts = parts_of(feed, count)
    assert [row for part in parts for row in read(PartFeed(feed, part))] == read(feed)
    return len(parts)


CELLS = ["a", "é€", '"two\n1;2\nlines"', '"cr\r\nlf"', '"say ""hi""\n"', '5" nail', '"open', '"a"b', "", "x;y"]
LINES = ['{"text": "é\u2028", "size": 1}', '\ufeff{"text": "a", "size": 2}', "", "[", '{"text": "a"}']


@pytest.mark.parametrize("seed", range(12))
def test_text_is_cut_only_between_rows(tmp_path, seed):
    pick, end = random.Random(seed).choice, ["\n", "\r\n", "\r"][seed % 3]
    encoding, has_header = ["utf-8", "utf-8-sig", "cp1252", "utf-8-sig"][seed % 4], seed % 4 != 3
    rows = [f"{pick(CELLS)};{pick(['1.234', '7', 'x'])}" for _ in range(30)]
    lines = [*(["Report", "", "text;size"] if has_header else []), '"a\nb";1', *rows, "the decimal mark;2,5"]
    (tmp_path / "n.csv").write_bytes(end.join(lines).encode(encoding))
    feed = nf.read_csv(tmp_path / "n.csv", delimiter=";", header=has_header, encoding=encoding.removesuffix("-sig"))
    assert assert_same(feed, 5) > 1
    (tmp_path / "n.jsonl").write_bytes("".join(pick(LINES) + pick([end, "\n"]) for _ in range(40)).encode())
    assert assert_same(nf.read_jsonl(tmp_path / "n.jsonl"), 5) > 3


@pytest.mark.parametrize("group", [7, 1000])
def test_parquet_is_cut_between_row_groups_or_within_one(tmp_path, group):
    table = pa.table({"text": [None if n % 9 == 0 else str(n) for n in range(100)], "size": range(100)})
    pq.write_table(table, tmp_path / "n.parquet", row_group_size=group)
    assert assert_same(feed := nf.read_parquet(tmp_path / "n.parquet"), 4) == 4
    assert all(span.start.line % 7 == 0 for ((_, span),) in parts_of(feed, 4)) == (group == 7)


def test_small_files_share_a_part_and_what_cannot_be_cut_is_read_whole(tmp_path):
    text = "".join(f'{{"text": "{n}", "size": {n}}}\n' for n in range(50))
    for number in range(12):
        (tmp_path / f"{number:02}.jsonl").write_text(text)
    assert assert_same(nf.read_jsonl(tmp_path / "*.jsonl"), 3) == 3
    (tmp_path / "n.gz").write_bytes(gzip.compress(text.encode()))
    (tmp_path / "n.txt").write_text(text, "utf-16")
    whole = nf.read_jsonl(tmp_path / "n.gz"), nf.read_jsonl(tmp_path / "n.txt", "utf-16")
    assert [assert_same(feed, 3) for feed in (*whole, nf.read_parquet(tmp_path / "n.gz"))] == [1, 1, 1]


def test_a_reader_writes_as_it_goes_and_each_shard_gets_its_rows_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(exchange, "ROUND_BYTES", 200)
    (tmp_path / "n.jsonl").write_text("".join(f'{{"text": "{n}", "size": {n % 9 or "[]"}}}\n' for n in range(99)))
    (tmp_path / "run_manifest.json").touch()
    (folder := Exchange(tmp_path, "first", 3)).folder.mkdir(parents=True)
    (folder.folder / exchange.OPEN).touch()
    feed = nf.read_jsonl(tmp_path / "n.jsonl")
    reader = PartReader(nf.source("notes", Note, feed), Note, Key("text"), stops=False)
    dealt = Dealt([reader.read(Job(folder, part, 0)) for part in parts_of(feed, 2)], 0)
    assert all(pa.ipc.open_file(file).num_record_batches > 3 for file in folder.folder.glob("*.arrow"))
    shards, whole = [read(ShardFeed(folder, dealt, number, True, False)) for number in range(3)], read(feed)
    for rows in shards:
        assert rows == [row for row in whole if isinstance(row, str) or row in rows]
    assert sorted(row[1] for rows in shards for row in rows if isinstance(row, tuple)) == [
        n + 1 for n in range(99) if n % 9
    ]
