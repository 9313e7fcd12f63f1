"""A long batch of a simple model takes a shorter way in, and must give what single rows give."""

from decimal import Decimal
from typing import Literal

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel

from notebookflow.events.validation import LOOK_AFTER_ROWS_MIN, validator_for


class Simple(BaseModel):
    name: str = "a"
    kind: Literal["x", "y"] = "x"
    count: int = 1
    maybe: int | None = None
    ratio: float | None = 0.5


ODD = [np.int64(2**60 + 1), np.int64(-(2**53) - 1), np.uint64(2**64 - 1), np.int32(7), 2**70, np.float32(0.1)]
ODD += [np.float64("nan"), np.str_("y"), np.bool_(True), pd.NA, pd.NaT, None, Decimal("1.5"), "7", np.array([1.0])]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("field", Simple.model_fields)
@pytest.mark.parametrize("value", ODD, ids=repr)
def test_a_row_is_taken_alike_alone_and_in_a_long_batch(field, value):
    validator = validator_for(Simple)
    alone, problems = validator.prefix([{field: value}])
    among, more_problems = validator.prefix([{}] * LOOK_AFTER_ROWS_MIN + [{field: value}])
    assert repr(among.decode()[LOOK_AFTER_ROWS_MIN:]) == repr(alone.decode())
    assert [each[1:] for each in more_problems] == [each[1:] for each in problems]
