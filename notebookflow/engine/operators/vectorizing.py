"""The operator of a vectorized stage. A batch that fails is halved until the rows that fail stand alone."""

from __future__ import annotations

import datetime as dt
from typing import Any

import numpy as np
import pandas as pd

from notebookflow.engine.batches import LINK, Inputs, Operator, Outcome, Refs, failure_at
from notebookflow.engine.operators.emission import Errors
from notebookflow.engine.operators.framing import Rows, frame_of, has_blank_moments, positions_in, uniform_rows
from notebookflow.events.codec import Codec, Events, Indices, concat
from notebookflow.events.records import record_class
from notebookflow.events.tables import frame_runs, with_named_index
from notebookflow.events.validation import invalid_input, validator_for
from notebookflow.graph.vectorized import Vectorized

Made = list[tuple[Events, Indices]]  # Outputs, each with the place of its input.


class Vectorizing(Operator):
    is_columnar = True

    def __init__(self, stage: Vectorized, codec: Codec) -> None:
        assert codec.only is not None
        self._function = stage.handler.function
        self._names = record_class(stage.takes[0]).fields
        self._validator = validator_for(codec.only.cls)
        self._codec = codec
        fields = getattr(codec.only.cls, "__pydantic_fields__", {})
        by_alias = getattr(codec.only.cls, "model_config", {}).get("validate_by_alias", True)
        aliases = {name: field.validation_alias for name, field in fields.items()}
        self._aliases = {name: alias for name, alias in aliases.items() if by_alias and isinstance(alias, str)}

    def advance(self, inputs: Inputs) -> list[Outcome]:
        made: Made = []
        errors: Errors = {}
        for rows in uniform_rows(inputs, self._names):
            self._narrow(rows, made, errors)
        return [self._outcome(inputs.refs, made, errors)]

    def _narrow(self, rows: Rows, made: Made, errors: Errors) -> None:
        if errors and not self.keep_going and min(errors) < rows.places[0]:
            return
        count = len(rows.places)
        try:
            frame, positions = self._call(rows)
        except Exception as error:
            if count == 1:
                errors[int(rows.places[0])] = error
                return
        else:
            self._check(frame, rows.places[positions], made, errors)
            return
        # Outside the `except`, so that the error of a row is not chained to those of its batches.
        self._narrow(rows.slice(0, count // 2), made, errors)
        self._narrow(rows.slice(count // 2, count), made, errors)

    def _call(self, rows: Rows) -> tuple[pd.DataFrame, Indices]:
        """What the handler returns, in the order of its inputs, and the position of each row's input."""
        frame = self._result(rows)
        if not isinstance(frame, pd.DataFrame):
            raise TypeError(f"a vectorized handler returns a DataFrame, not {type(frame).__name__}.")
        if not len(frame):
            return frame, np.empty(0, np.int64)
        positions = positions_in(rows, frame.index)
        if (positions[1:] < positions[:-1]).any():
            order = np.argsort(positions, kind="stable")
            frame, positions = frame.take(order), positions[order]
        if renamed := {name: alias for name, alias in self._aliases.items() if alias not in frame.columns}:
            frame = frame.rename(columns=renamed)
        return with_named_index(frame.rename_axis(None) if frame.index.name else frame, self._validator.cls), positions

    def _result(self, rows: Rows) -> Any:
        fields = rows.fields(self._names)
        try:
            return self._function(frame_of(rows.labels, fields))
        except TypeError:
            if not has_blank_moments(fields):
                raise
        # Beside aware rows these nulls would have been aware, and a batch's size must not matter.
        return self._function(frame_of(rows.labels, fields, dt.UTC))

    def _check(self, frame: pd.DataFrame, makers: Indices, made: Made, errors: Errors) -> None:
        start = 0
        for events, problems, _ in frame_runs(self._validator, frame) if len(frame) else ():
            if len(events):
                made.append((events.recast(self._codec), makers[start : start + len(events)]))
            start += len(events)
            if problems:
                place = f"its output is not a valid {self._validator.cls.__name__}"
                # As InvalidInput it would blame the source, and the fault is the handler's.
                errors.setdefault(int(makers[start]), ValueError(str(invalid_input(place, problems))))
                if not self.keep_going:
                    return
                start += 1

    def _outcome(self, refs: Refs, made: Made, errors: Errors) -> Outcome:
        count = refs.shape[1]
        events = concat([each for each, _ in made]) if made else None
        makers = np.concatenate([np.empty(0, np.int64), *(each for _, each in made)])
        if events and (errors or len(made) > 1):
            order = np.argsort(makers, kind="stable")
            order = order[~np.isin(makers[order], list(errors))]  # An input fails whole.
            events, makers = events.take(order), makers[order]
        silent = np.ones(count, np.bool_)
        silent[makers] = False
        if len(makers) == count and not silent.any():
            return Outcome(events, refs, refs)
        lineage = refs.take(makers, axis=1)
        has_repeats = len(makers) + np.count_nonzero(silent) > count
        processed = refs.compress(~silent, axis=1) if has_repeats else lineage
        silent[list(errors)] = False
        failures = [failure_at(refs, place, errors[place]) for place in sorted(errors)]
        dropped = [("filtered", refs[:LINK].compress(silent, axis=1))]
        return Outcome(events or None, lineage, processed, dropped, failures)
