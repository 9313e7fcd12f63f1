"""The events and inputs of the columnar workload, and the job in plain pandas.

Orders are read from Parquet, priced, joined to their shops, and summed for each region.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import BaseModel, NonNegativeInt

from benchmarks.harness import Trial

SHOPS = 1_000
UNKNOWN_SHOPS = 10  # About 1% of the orders name one of these.
REGIONS = 20


class Order(BaseModel):
    shop: int
    quantity: NonNegativeInt
    unit_cents: NonNegativeInt


class Shop(BaseModel):
    shop: int
    region: str


class Priced(BaseModel):
    shop: int
    cents: int


class Located(Priced):
    region: str


class Takings(BaseModel):
    region: str
    orders: int
    cents: int


def shops() -> list[dict[str, Any]]:
    return [{"shop": shop, "region": f"region-{shop % REGIONS}"} for shop in range(SHOPS)]


def write_orders(trial: Trial) -> Path:
    """Seeded input. A smaller file holds the first rows of a larger one."""
    bounds = {"shop": SHOPS + UNKNOWN_SHOPS, "quantity": 10, "unit_cents": 10_000}
    values = np.random.default_rng(3).integers(list(bounds.values()), size=(trial.size, len(bounds)))
    pd.DataFrame(values, columns=list(bounds)).to_parquet(path := trial.folder / "orders.parquet")
    return path


def price(orders: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame({"shop": orders["shop"], "cents": orders["quantity"] * orders["unit_cents"]})


def answer_of(takings: pd.DataFrame) -> dict[str, tuple[int, int]]:
    return {row["region"]: (row["orders"], row["cents"]) for row in takings.to_dict("records")}


def in_pandas(trial: Trial) -> object:
    path, catalog = write_orders(trial), pd.DataFrame(shops())
    with trial.clock():
        located = price(pd.read_parquet(path)).merge(catalog, on="shop")
        takings = located.groupby("region", as_index=False).agg(orders=("cents", "count"), cents=("cents", "sum"))
    return answer_of(takings)
