"""Each query's answer equals DuckDB's, worked out in one batch from the generator's events."""

import runpy
from collections import Counter

import duckdb
import pandas as pd
import pytest
from real_parts import ROOT

EVENTS = 8_000
VIEWS = """
CREATE VIEW sale AS
    SELECT auction, seller, category, expires, max(price) AS price FROM auction a JOIN bid b USING (auction)
    WHERE b.time >= a.time AND b.time < expires AND price >= reserve GROUP BY ALL;
CREATE MACRO ten_seconds(t) AS time_bucket(INTERVAL 10 SECOND, t);
"""
QUERIES = {
    "q0": "SELECT * FROM bid",
    "q1": "SELECT * REPLACE (floor(price * 0.908)::BIGINT AS price) FROM bid",
    "q2": "SELECT * FROM bid WHERE auction % 123 = 0",
    "q3": """SELECT name, state, auction FROM auction JOIN person ON seller = person
             WHERE category = 10 AND state IN ('OR', 'ID', 'CA')""",
    "q4": "SELECT category, avg(price) AS mean_price FROM sale GROUP BY ALL",
    "q5": """FROM (SELECT time_bucket(INTERVAL 2 SECOND, time) - to_seconds(back) AS window_start, auction,
                          count(*) AS bids FROM bid, range(0, 10, 2) AS steps(back) GROUP BY ALL)
             QUALIFY bids = max(bids) OVER (PARTITION BY window_start)""",
    "q6": """SELECT seller, avg(price) AS mean_price FROM (
                 FROM sale QUALIFY row_number() OVER (PARTITION BY seller ORDER BY expires DESC, auction DESC) <= 10
             ) GROUP BY ALL""",
    "q7": """SELECT ten_seconds(time) AS window_start, * FROM bid
             QUALIFY price = max(price) OVER (PARTITION BY window_start)""",
    "q8": """SELECT person, name, count(*) AS auctions, ten_seconds(p.time) AS window_start
             FROM person p JOIN auction a ON seller = person AND ten_seconds(p.time) = ten_seconds(a.time)
             GROUP BY ALL""",
}
RUNNING = {"q4": "category", "q6": "seller"}  # These emit after every sale, so a key's last row is its answer.


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(ROOT / "examples" / "nexmark.py"))


@pytest.fixture(scope="module")
def archive(example, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("nexmark"))
        return example["nexmark"](EVENTS, seed=7).run()


def without_zones(frame):
    return frame.assign(**{name: frame[name].dt.tz_convert(None) for name in frame.select_dtypes("datetimetz")})


@pytest.fixture(scope="module")
def batch(example):
    bodies = [event.body for event in example["generate"](EVENTS, seed=7)]
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        for kind in ("Person", "Auction", "Bid"):
            rows = [vars(body) for body in bodies if type(body).__name__ == kind]
            database.register(kind.lower(), without_zones(pd.DataFrame(rows)))
        yield database.execute(VIEWS)


def rows(frame):
    return Counter(frame.round(dict.fromkeys(["mean_price"], 6)).itertuples(index=False, name=None))


@pytest.mark.parametrize("query", QUERIES)
def test_the_answer_equals_the_batch_answer(query, archive, batch):
    expected, found = batch.sql(QUERIES[query]).df(), without_zones(archive.frame(query))
    if query in RUNNING:
        found = found.drop_duplicates(RUNNING[query], keep="last")
    assert len(expected) >= 5
    assert rows(found[list(expected)]) == rows(expected)


@pytest.mark.parametrize(
    "case",
    [
        f"{QUERIES['q3']} AND auction.time < person.time",
        f"{QUERIES['q3']} AND auction.time > person.time",
        "SELECT seller FROM sale GROUP BY ALL HAVING count(*) > 10",
        "FROM bid JOIN auction USING (auction) WHERE bid.time >= expires",
        f"SELECT window_start FROM ({QUERIES['q5']}) GROUP BY ALL HAVING count(*) > 1",
        f"SELECT window_start FROM ({QUERIES['q7']}) GROUP BY ALL HAVING count(*) > 1",
    ],
    ids=["auction first", "seller first", "over ten sales", "bid after the close", "tied auctions", "tied bids"],
)
def test_the_input_has_the_hard_cases(case, batch):
    assert batch.sql(case).fetchall()


def test_no_event_is_late(archive):
    assert "late" not in set(archive.dropped()["reason"])
