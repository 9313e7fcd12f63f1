"""An auditor has the folders and nothing else: each question is asked in a process that never saw the flow."""

import datetime as dt
import json
import subprocess
import sys

import pytest
from pydantic import BaseModel

import notebookflow as nf

AUDIT = """
import json, sys, pandas as pd, notebookflow as nf
first, replay = map(nf.Archive, sys.argv[1:])
changes = lambda **how: first.diff(replay, stage="charged", **how).frame()[["seq", "field"]].values.tolist()
print(json.dumps({
    "first": first.frame("charged", envelope=True).to_dict("list"),
    "replay": replay.frame("charged", envelope=True).to_dict("list"),
    "by cause": changes(),
    "tolerant": changes(rtol=1e-6),
    "by key": changes(key="item", rtol=1e-6),
    "code": [change.stage for change in first.diff(replay).changed_code()],
    "sql": first.sql("select _actor, sum(cost) from charged group by 1 order by 1").values.tolist(),
    "export": pd.read_parquet(first.export("out", envelope=True)["charged"])["_intent"].tolist(),
}, default=str))
"""


class Order(BaseModel):
    item: str
    cost: float


@nf.transform
def charged(order: Order) -> Order | None:
    return order if order.cost else None


@nf.transform(name="charged")
def revised(order: Order) -> Order:
    return Order(item=order.item.upper() if order.cost > 5 else order.item, cost=order.cost * (1 + 1e-9))


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    flow = nf.Flow("shop", nf.source("orders", Order, nf.inbox()) >> charged, journals=folder)
    started = dt.datetime.now(dt.UTC)
    with flow.start() as run:
        run.send("orders", Order(item="bag", cost=0), Order(item="tea", cost=2), actor="till", intent="sale")
        run.send("orders", Order(item="pot", cost=9), actor="web", intent="gift", metadata={"cart": 7})
        first = run.finish()
    sent = {"between": (started, dt.datetime.now(dt.UTC))}
    command = [sys.executable, "-I", "-c", AUDIT, first, flow.replace(revised).replay(first).finish()]
    return json.loads(subprocess.check_output(command, cwd=folder)) | sent


def test_the_envelope_says_who_why_when_and_from_what(answers):
    rows, (started, ended) = answers["first"], answers["between"]
    assert (rows["_actor"], rows["_intent"]) == (["till", "web"], ["sale", "gift"])
    assert (rows["_parent_stage"], rows["_parent"]) == (["orders", "orders"], [1, 2])
    assert (rows["_metadata"], rows["_replayed"]) == ([None, {"cart": 7}], [False, False])
    assert [started <= dt.datetime.fromisoformat(time) <= ended for time in rows["_time"]] == [True, True]


def test_a_replay_is_marked_and_keeps_the_original_envelope(answers):
    assert answers["replay"]["_replayed"] == [True] * 3
    for name in ("_actor", "_intent", "_time", "_metadata"):
        assert answers["replay"][name][1:] == answers["first"][name]


def test_diff_by_cause_by_key_and_with_a_tolerance(answers):
    assert answers["by cause"] == [[0, "cost"], [0, "(event)"], [1, "item"], [1, "cost"]]
    assert answers["tolerant"] == [[0, "(event)"], [1, "item"]]
    assert answers["by key"] == [[0, "(event)"], [1, "(event)"], [2, "(event)"]]
    assert answers["code"] == ["charged"]


def test_sql_and_export(answers):
    assert answers["sql"] == [["till", 2], ["web", 9]]
    assert answers["export"] == ["sale", "gift"]
