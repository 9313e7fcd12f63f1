from decimal import Decimal

import pytest
from pydantic import BaseModel

import notebookflow as nf
from notebookflow.connectors import jsonl


class Order(BaseModel):
    id: int
    price: Decimal = Decimal(0)
    note: str | None = None


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "orders.jsonl").write_bytes(data)
        source = nf.source("orders", Order, nf.read_jsonl(tmp_path / "orders.jsonl", **options))
        return nf.Flow("orders", source, journals=tmp_path / "journals").run().frame("orders", envelope=True)

    return read


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_as_it_is_really_saved(read, ending, encoding):
    frame = read(ending.join(['{"id": 1}', "", "  ", '{"id": 2, "note": "é\u2028"}']).encode(encoding))
    assert (list(frame["id"]), list(frame["_line"]), frame["note"][1]) == ([1, 2], [1, 4], "é\u2028")


def test_numbers_keep_every_digit(read):
    frame = read(b'{"id": 123456789012345678901234567890, "price": 0.12345678901234567890120}')
    assert (frame["id"][0], str(frame["price"][0])) == (123456789012345678901234567890, "0.12345678901234567890120")


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1), ("utf-16-le", 1)])
def test_another_encoding_is_an_option_that_the_error_names(read, encoding, line):
    data = '{"id": 1}\n{"id": 2, "note": "é"}\n'.encode(encoding)
    with pytest.raises(nf.InvalidInput, match=rf"orders\.jsonl, line {line}: .*encoding="):
        read(data)
    assert read(data, encoding=encoding)["note"][1] == "é"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"id": oops}', "not JSON.*column 8.*oops"),
        (b'{"id": "x"}', "field 'id'.*'x'"),
        (b'[{"id": 1}]', "one object on each line"),
        (b"[" * 100_000, "cannot be read"),
    ],
    ids=["syntax", "value", "array", "deep"],
)
def test_a_bad_line_is_named_and_those_before_it_are_kept(read, tmp_path, line, cause):
    with pytest.raises(nf.InvalidInput, match=rf"orders\.jsonl, line 2: .*{cause}"):
        read(b'{"id": 1}\n' + line)
    (run,) = (tmp_path / "journals" / "flows").iterdir()
    assert list(nf.Archive(run).frame("orders")["id"]) == [1]


def test_a_line_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(jsonl, "LINE_CHARACTERS_MAX", 5)
    with pytest.raises(nf.InvalidInput, match="line 1: it is longer than the limit of 5"):
        read(b'{"id": 1}')


def test_an_unknown_encoding_is_refused_at_once():
    with pytest.raises(nf.WiringError, match="encoding='ansi-ish'"):
        nf.read_jsonl("a.jsonl", encoding="ansi-ish")
