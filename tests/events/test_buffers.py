"""Arrays made from buffers are those that `pa.array` would make, and a small run does without pandas."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
from hypothesis import example, given
from hypothesis import strategies as st

from notebookflow.events import buffers

SMALL_RUN = """
import sys
from pydantic import BaseModel
import notebookflow as nf

class Sale(BaseModel):
    shop: str
    cents: int
    is_paid: bool = True
    note: str | None = None

@nf.transform
def paid(sale: Sale) -> Sale | None:
    return sale if sale.is_paid else None

@nf.stateful(key="shop", initial_from=lambda sale: sale)
def first(earlier: Sale, sale: Sale) -> Sale:
    return earlier

rows = [{"shop": "a", "cents": n, "is_paid": n % 2, "note": "late" if n % 3 else None} for n in range(200)]
print(nf.Flow("f", nf.source("sales", Sale, rows) >> paid >> first).run().status, "pandas" in sys.modules)
"""


def assert_same(made, wanted):
    made.validate(full=True)
    assert made.equals(wanted)


@given(st.lists(st.text()))
@example(["", "plain", "\0", "é", "日本", "🙂"])
def test_texts(values):
    assert_same(buffers.texts(values), pa.array(values, buffers.TEXT))


@given(st.lists(st.tuples(st.integers(-(2**63), 2**63 - 1), st.booleans()), min_size=1))
def test_numbers_and_flags(pairs):
    numbers, flags = zip(*pairs, strict=True)
    assert_same(buffers.booleans(bytes(flags)), pa.array(flags))
    made = buffers.positions(buffers.to_indices(numbers), np.array(flags))
    assert_same(made, pa.array([number if flag else None for number, flag in pairs], pa.int64()))
    assert buffers.integers(pa.array(numbers)[1:]).tolist() == list(numbers[1:])


def test_a_small_run_of_plain_events_loads_no_pandas():
    assert subprocess.check_output([sys.executable, "-c", SMALL_RUN], text=True).split() == ["completed", "False"]
