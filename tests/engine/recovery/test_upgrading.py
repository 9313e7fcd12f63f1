"""Archives written by one version of a model, continued by another."""

import datetime as dt
import json
import shutil
import uuid
from dataclasses import field, make_dataclass
from enum import Enum
from typing import Literal

import pandas as pd
import pytest
from pydantic import BaseModel, Field, create_model, field_validator

import notebookflow as nf


def model(cls="Order", base=BaseModel, **fields):
    made = create_model(cls, __base__=base, **fields)
    if cls != "Order" and "id" in fields:
        made.event_type = "Order"
    return made


class Total(BaseModel):
    total: int = 0


@pytest.fixture
def shop(tmp_path):
    def build(order, seen=None, feed=None, sink=None, **options):
        def passed(event):
            return event

        def summed(state, event):
            return Total(total=state.total + event.id)

        def kept(event):
            if seen is not None:
                seen.append(event)

        passed.__annotations__ = {"event": order, "return": order}
        summed.__annotations__ = {"state": Total, "event": order, "return": Total}
        kept.__annotations__ = {"event": order, "return": None}
        source = nf.source("orders", order, nf.inbox() if feed is None else feed)
        ends = [nf.stateful(initial=Total(), emit=nf.always)(summed), sink or nf.sink(kept)]
        return nf.Flow("shop", source >> nf.transform(passed) >> ends, journals=tmp_path / "journals", **options)

    return build


def stopped(run, *rows, steps=None):
    run.send("orders", *rows)
    run.step(steps or 100)
    return run.stop()


V1 = model(id=int, note=str)
ROWS = [{"id": 1, "note": "a"}, {"id": 2, "note": "b"}]


def test_a_resume_adds_removes_and_renames_and_shows_every_row(shop, tmp_path):
    first = stopped(shop(V1).start(), *ROWS, steps=1)
    seen, purchase = [], model("Purchase", unit=(str, "EUR"), id=int)
    run = shop(purchase, seen).resume()
    run.send("orders", {"id": 4, "unit": "USD"})
    archive = nf.Archive(run.finish().path)
    assert seen == [purchase(id=2), purchase(id=4, unit="USD")]
    assert seen[0].model_fields_set == {"id"}
    assert archive.frame("summed")["total"].tolist() == [1, 3, 7]
    rows = [("EUR", 1, "a"), ("EUR", 2, "b"), ("USD", 4, "-")]
    tables = [archive.frame("orders"), archive.sql("select unit, id, note from orders order by seq")]
    tables.append(pd.read_parquet(archive.export(tmp_path / "out")["orders"])[["unit", "id", "note"]])
    for table in tables:
        assert list(table.fillna({"note": "-"}).itertuples(index=False, name=None)) == rows
    assert archive.trace("summed", 2, to="orders")["unit"].tolist() == ["EUR", "EUR", "USD"]
    assert archive.frame("passed", envelope=True)["_origin"].tolist() == [0, 1, 2]
    assert archive.frame("orders", rows=[2, 0])["id"].tolist() == [4, 1]
    assert archive.diff(archive).matches
    assert {"unit", "(event)"} == set(first.diff(archive, stage="orders").frame()["field"])
    assert shop(purchase).verify(archive).matches
    archive.check_integrity()


def test_an_unchanged_model_records_nothing(shop):
    stopped(shop(V1).start(), *ROWS)
    assert "earlier_schemas" not in shop(V1).resume().finish().manifest


def test_old_rows_keep_the_default_that_was_recorded(shop):
    stopped(shop(V1).start(), ROWS[0])
    stopped(shop(model(id=int, unit=(str, "EUR"))).resume(), {"id": 2, "unit": "USD"})
    seen, third = [], model(id=int, unit=(str, "GBP"), note=(str, "none"))
    archive = stopped(shop(third).resume(), {"id": 3})
    shop(third, seen).replay(archive, deliver=True).finish()
    rows = [(1, "EUR", "a"), (2, "USD", "none"), (3, "GBP", "none")]
    assert [(each.id, each.unit, each.note) for each in seen] == rows
    assert list(archive.frame("kept").itertuples(index=False, name=None)) == rows


OldColor, NewColor = Enum("Color", {"R": "r", "G": "g"}), Enum("Color", {"B": "b", "R": "r"})
OldPart, NewPart = model("Part", a=int, b=(int, 0)), model("Piece", c=(list[int], [7]), b=(int, 0), a=int)
Other = model("Other", z=str)
SameName = model("Part", a=int, c=(bool, True))
NOON = dt.datetime(2026, 1, 1, 12, tzinfo=dt.UTC)
CHANGES = {
    "nested": (OldPart, NewPart, {"a": 1, "b": 2}),
    "optional": (list[OldPart | None], list[NewPart | None], [None, {"a": 1}, None]),
    "dict": (dict[str, OldPart], dict[str, NewPart], {"k": {"a": 1}}),
    "union": (OldPart | Other, Other | SameName, {"a": 1}),
    "untyped": (tuple[OldPart, int], tuple[SameName, int], ({"a": 1}, 2)),
    "enum": (OldColor, NewColor, "r"),
    "literal": (Literal["x"], Literal["y", "x"], "x"),
    "default added": (int, (int, 5), 2**70),
    "default dropped": ((int, 5), int, 6),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("way", ["replay", "fork", "resume"])
def test_compatible_changes(shop, change, way):
    before, after, value = CHANGES[change]
    rows = [{"id": number, "x": value} for number in (1, 2, 3)]
    old = stopped(shop(model(id=int, x=before)).start(), *rows)
    seen, new = [], model(x=after, at=(dt.datetime, NOON), id=int, tags=(set[str], Field(default_factory=set)))
    flow = shop(new, seen)
    if way == "resume":
        old = stopped(flow.resume(), rows[0])
        assert old.frame("summed")["total"].tolist() == [1, 3, 6, 7]
        assert old.frame("orders")["at"].tolist() == [NOON] * 4
        seen.clear()
    (flow.fork if way == "fork" else flow.replay)(old, deliver=True).finish()
    assert seen[:3] == [new(**row) for row in rows]


def test_reordered_fields_of_one_type_are_not_swapped(shop):
    stopped(shop(model(id=int, other=int)).start(), {"id": 1, "other": 10})
    archive = stopped(shop(model(other=int, id=int)).resume(), {"id": 2, "other": 20})
    assert archive.frame("passed").to_dict("list") == {"other": [10, 20], "id": [1, 2]}


def test_dataclasses(shop):
    stopped(shop(make_dataclass("Order", [("id", int), ("note", str)])).start(), *ROWS, steps=1)
    seen, new = [], make_dataclass("Order", [("id", int), ("tags", list[str], field(default_factory=list))])
    shop(new, seen).resume().finish()
    assert seen == [new(2)]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"unit": str}, "'unit' is new and has no default"),
        ({"note": int}, "'note' was str and is now int"),
        ({"color": NewColor}, "'color' holds 'g'"),
        ({"key": (uuid.UUID, Field(default_factory=uuid.uuid4))}, "'key' is new, and its default factory"),
    ],
)
def test_other_changes_are_refused(shop, fields, cause):
    old = stopped(shop(model(id=int, note=str, color=OldColor)).start(), ROWS[0] | {"color": "g"})
    flow = shop(model(id=int, **fields))
    for start, error in ((flow.replay, nf.WiringError), (flow.fork, nf.WiringError), (flow.resume, nf.ResumeError)):
        with pytest.raises(error, match=f"'orders'.*{cause}.*upgrade=.Order: function"):
            start(old)
    assert len(nf.runs(flow)) == 1


class Doubling(BaseModel):
    @field_validator("id", check_fields=False)
    @classmethod
    def double(cls, value):
        return value * 2


def test_an_upgrade_function_and_no_validator(shop):
    old = stopped(shop(V1).start(), *ROWS, steps=1)
    seen, new = [], model(base=Doubling, id=int, note=int, color=NewColor, part=NewPart)
    upgrade = {new: lambda row: row | {"note": ord(row["note"]), "color": "b", "part": {"a": 1}}}
    flow = shop(new, seen, upgrade=upgrade)
    assert flow.verify(old).matches
    archive = flow.resume(old).finish()
    assert seen == [new(id=1, note=98, color="b", part={"a": 1})]
    assert archive.frame("passed")["note"].tolist() == ["a", 98]
    assert flow.verify(archive).matches


@pytest.mark.parametrize(
    ("upgrade", "cause"),
    [
        (lambda row: row["absent"], "raised KeyError"),
        (lambda row: row, "'note' is declared int but holds the str 'a'"),
        (lambda row: None, "holds None"),
    ],
)
def test_a_faulty_upgrade_changes_nothing(shop, upgrade, cause):
    old, new = stopped(shop(V1).start(), *ROWS), model(id=int, note=int)
    with pytest.raises(nf.ResumeError, match=cause):
        shop(new, upgrade={new: upgrade}).resume()
    assert "resumed_by" not in nf.Archive(old.path).manifest


def test_upgrade_must_name_an_event_of_the_flow(shop):
    with pytest.raises(nf.WiringError, match="Other, which no stage emits"):
        shop(V1, upgrade={Other: dict})


def test_a_finite_input_is_compared_on_the_fields_of_both(shop):
    rows = [{"id": number, "unit": "USD"} for number in (1, 2)]
    run = shop(model(id=int), feed=rows).start()
    run.step()
    run.stop()
    new = model(id=int, unit=(str, "EUR"))
    with pytest.raises(nf.ResumeError, match="'id' of seq 0"):
        shop(new, feed=rows[::-1]).resume().step()
    assert shop(new, feed=rows).resume().finish().frame("kept")["unit"].tolist() == ["EUR", "USD"]


def test_a_catalog_and_a_join_whose_output_gains_a_field(tmp_path):
    def build(item, line):
        def priced(order, reference):
            return line(id=order.id, unit=getattr(reference, "unit", None))

        priced.__annotations__ = {"order": V1, "reference": item, "return": line | Other}
        items = nf.source("items", item, [{"id": 1}, {"id": 2}])
        joined = nf.join(catalog=items, on="id")(priced)
        return nf.Flow("shop", nf.source("orders", V1, nf.inbox()) >> joined, journals=tmp_path)

    item, line = create_model("Item", id=int), create_model("Line", id=int)
    old = stopped(build(item, line).start(), ROWS[0])
    flow = build(create_model("Item", id=int, unit=(str, "kg")), create_model("Line", id=int, unit=(str, "?")))
    assert flow.verify(old).frame()[["field", "before", "after"]].values.tolist() == [["unit", "?", "kg"]]
    assert stopped(flow.resume(), ROWS[1]).frame("priced")["unit"].tolist() == ["?", "kg"]


def test_a_sink_backlog(shop):
    class Down(list):
        def append(self, event):
            raise ConnectionError

    with pytest.raises(nf.HandlerError):
        stopped(shop(V1, Down()).start(), *ROWS)
    seen, new = [], model(id=int, unit=(str, "EUR"))
    shop(new, seen).resume().finish()
    assert seen == [new(id=1), new(id=2)]


@pytest.mark.parametrize("crashed", [False, True])
@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_file_sinks(shop, tmp_path, kind, crashed):
    path, new = tmp_path / f"out.{kind}", model(id=int, unit=(str, "EUR"))
    run = shop(V1, sink=getattr(nf, f"to_{kind}")("saved", V1, path)).start()
    run.send("orders", *ROWS)
    run.step(2)
    run.pause()
    folder = run.archive.path
    copies = {folder: shutil.copytree(folder, tmp_path / "copy"), path: path.read_bytes()}
    run.stop()
    if crashed:
        shutil.rmtree(folder)
        copies[folder].rename(folder)
        path.write_bytes(copies[path])
    stopped(shop(new, sink=getattr(nf, f"to_{kind}")("saved", new, path)).resume(), {"id": 3, "unit": "USD"})
    if kind == "jsonl":
        assert list(map(json.loads, path.read_text().splitlines())) == [*ROWS, {"id": 3, "unit": "USD"}]
    else:
        assert getattr(pd, f"read_{kind}")(path).to_dict("list") == {"id": [1, 2, 3], "unit": ["EUR", "EUR", "USD"]}


def test_a_follower_reads_a_producer_whose_model_changed(shop, tmp_path):
    stopped(shop(model(id=int, other=int)).start(), {"id": 1, "other": 10})
    new = model(other=int, id=int, unit=(str, "EUR"))
    stopped(shop(new).resume(), {"id": 2, "other": 20, "unit": "USD"})
    shop(new).resume().finish()
    source = nf.source("copied", new, nf.follow(tmp_path / "journals", "passed"))
    copied = nf.Flow("follower", source, journals=tmp_path / "follower").run().frame("copied")
    assert copied.to_dict("list") == {"other": [10, 20], "id": [1, 2], "unit": ["EUR", "USD"]}


class Open(BaseModel, extra="allow"):
    pass


def test_extra_fields(shop):
    stopped(shop(V1).start(), ROWS[0])
    archive = stopped(shop(model(base=Open, id=int)).resume(), {"id": 2, "size": 5})
    assert archive.frame("kept")["size"].fillna(0).tolist() == [0, 5]
    with pytest.raises(nf.ResumeError, match="'size' is now declared"):
        shop(model(base=Open, id=int, size=(int, 0))).resume()
    seen = []
    shop(model(id=int), seen).replay(deliver=True).finish()
    assert [each.model_dump() for each in seen] == [{"id": 1}, {"id": 2}]


def test_an_upgrade_may_return_an_event_but_not_make_values_up(shop):
    old = stopped(shop(model(id=int, x=int)).start(), {"id": 1, "x": 2**70})
    new = model(id=int, x=str, key=(uuid.UUID, Field(default_factory=uuid.uuid4)))
    with pytest.raises(nf.WiringError, match="'key' is new, and its default factory"):
        shop(new, upgrade={new: lambda row: new(id=row["id"], x="")}).replay(old)
    flow = shop(new, upgrade={new: lambda row: new(id=row["id"], x=str(row["x"]), key=uuid.UUID(int=row["id"]))})
    assert flow.replay(old).finish().frame("orders")["x"].tolist() == [str(2**70)]
    archive = stopped(flow.resume(old), {"id": 2, "x": "b"})
    assert archive.frame("orders")["x"].tolist() == [2**70, "b"]
    assert archive.sql("select count(x) as n from orders")["n"].tolist() == [2]
    assert flow.state(archive, "summed") == Total(total=3)
