import random
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest
from pydantic import BaseModel, Field, field_validator

import notebookflow as nf


@dataclass
class Score:
    player: str
    points: float | None
    game: int = 0


def ranked(scores, n=2, **options):
    best = nf.top_n("best", Score, n, by="points", **options)
    return nf.Flow("f", nf.source("scores", Score, [Score(*each) for each in scores]) >> best).run().frame("best")


def table(frame):
    return frame[["rank", "player", "points"]].values.tolist()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"key": "player"}, [[1, "b", 8], [2, "a", 4]]),
        ({"key": "player", "agg": "sum"}, [[1, "a", 14], [2, "b", 8]]),
        ({"key": lambda score: score.player, "agg": "sum"}, [[1, "a", 14], [2, "b", 8]]),
        ({}, [[1, "a", 10], [2, "b", 8]]),
    ],
)
def test_a_score_is_the_latest_the_sum_or_each_events_own(options, expected):
    assert table(ranked([("a", 10), ("b", 8), ("a", 4), ("b", None), ("c", float("nan"))], **options)) == expected


def test_a_leader_that_falls_makes_room_for_one_that_was_passed_over():
    frame = ranked([("a", 10), ("b", 8), ("a", 4)], 1, key="player", emit=nf.always)
    assert table(frame) == [[1, "a", 10], [1, "a", 10], [1, "b", 8]]


@pytest.mark.parametrize("keep", ["first", "all"])
@pytest.mark.parametrize("agg", [None, "last", "sum"])
def test_it_agrees_with_pandas_in_every_group_ties_included(agg, keep):
    draw = random.Random(1)
    scores = [(draw.choice("abcdefg"), draw.randint(-3, 3), draw.randrange(60)) for _ in range(1200)]
    frame = pd.DataFrame(scores, columns=["player", "points", "game"])
    if agg:
        frame = frame.groupby(["game", "player"], sort=False, as_index=False).agg(agg)
    frame["rank"] = frame.groupby("game")["points"].rank(method="min" if keep == "all" else "first", ascending=False)
    expected = frame[frame["rank"] <= 3].sort_values(["game", "rank"], kind="stable")
    found = ranked(scores, 3, per="game", keep=keep, **({"key": "player", "agg": agg} if agg else {}))
    assert table(found.sort_values("game", kind="stable")) == table(expected)


def test_each_window_has_its_own_ranking_and_an_events_own_rank_is_kept():
    Lap = nf.model("Lap", Score, time=datetime, rank=str)
    start = datetime(2026, 1, 1, tzinfo=UTC)
    laps = [Lap("a", second % 7, time=start + timedelta(seconds=second), rank="pro") for second in range(20)]
    best = nf.top_n("best", Lap, 1, by="points", window=nf.tumbling("10s", time="time"))
    frame = nf.Flow("f", nf.source("laps", Lap, laps) >> best).run().frame("best")
    assert (frame["time"] - frame["window_start"]).dt.seconds.tolist() == [6, 3]
    assert frame[["best_rank", "rank"]].values.tolist() == [[1, "pro"]] * 2


def test_a_total_is_not_held_to_the_rules_of_one_event():
    class Tip(BaseModel):
        waiter: str
        note: str = ""
        cents: int = Field(le=5)

        @field_validator("cents")
        @classmethod
        def from_dollars(cls, dollars):
            return dollars * 100

    best = nf.top_n("best", Tip, 1, by="cents", key="waiter", agg="sum")
    archive = nf.Flow("f", nf.source("tips", Tip, [{"waiter": "w", "cents": 4}] * 2) >> best).run()
    assert archive.frame("best").to_dict("records") == [{"rank": 1, "waiter": "w", "cents": 800}]


@pytest.mark.parametrize("stop_after", range(4))
def test_both_shortcuts_resume_when_declared_again(stop_after):
    def flow():
        scores = nf.source("scores", Score, [Score("a", 10), Score("b", 8), Score("a", 4)])
        best = nf.top_n("best", Score, 2, by="points", key="player")
        return nf.Flow("f", scores >> [best, nf.latest("latest", Score, key="player")])

    with flow().start() as run:
        for _ in range(stop_after):
            run.step()
    archive = flow().resume().finish()
    assert table(archive.frame("best")) == [[1, "b", 8], [2, "a", 4]]
    assert archive.frame("latest").values.tolist() == [["a", 4, 0], ["b", 8, 0]]
    assert flow().verify(archive).matches


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "pts"}, "ranks by 'pts', but Score has no such field. It has player, points, game"),
        ({"key": "who"}, "no such field"),
        ({"agg": "sum"}, "needs key="),
        ({"agg": "sum", "key": "game", "by": "player"}, "not a number"),
        ({"agg": "mean"}, "'last', 'sum'"),
        ({"n": 0}, "1 or more"),
    ],
)
def test_a_ranking_that_cannot_work_is_refused(options, message):
    with pytest.raises(nf.WiringError, match=message):
        nf.top_n("best", Score, **({"n": 2, "by": "points"} | options))
