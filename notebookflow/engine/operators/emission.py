"""Calling handlers, and making values of what they return.

An emitted object, or a part of one, is copied at once if its reference count shows a second holder, which could still
change it. A new event, which is nearly every one, is never copied.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from itertools import chain, compress, repeat
from operator import is_not
from sys import getrefcount
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from notebookflow.engine.batches import LINK, Outcome, Refs, failure_at
from notebookflow.engine.effects.crew import Crew
from notebookflow.engine.effects.sites import here
from notebookflow.events.buffers import positions
from notebookflow.events.codec import Codec, Events, Indices
from notebookflow.events.tagged import Unstorable
from notebookflow.graph.handlers import Returns

Errors = dict[int, BaseException]


def _count_of_one_holder() -> int:
    """What `getrefcount` says of an object that only a local variable holds. It differs between Python versions."""
    alone = object()
    return min(getrefcount(alone), 2)  # A debugger's view of these locals holds it too, but may be gone later.


def extend(results: list[Any], calls: Iterator[Any], errors: Errors, filler: Any) -> None:
    """Add each call's result to `results`. One that raises adds `filler`, and its error under its position."""
    while True:
        try:
            results.extend(calls)
            return
        except Exception as error:
            errors[len(results)] = error
            results.append(filler)


class Packed(NamedTuple):
    events: Events | None
    makers: Indices | None  # For each event, the position of the result that it is from; None if one to one.


class Emitter:
    def __init__(self, codec: Codec, returns: Returns) -> None:
        self._codec = codec
        self._returns = returns
        self.copy = codec.copy_one
        # An object whose reference count is above this is copied. Any other has only its shared parts copied.
        self._alone = _count_of_one_holder() if codec.mutable else sys.maxsize
        # The same for a call's result. Several events in one have been seen to by `listing`.
        self.alone, self.detach = (sys.maxsize, None) if returns.many else (self._alone, codec.detach)

    def listing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, with several results taken as they come: a generator may change one before the next."""
        if not self._returns.many:
            return function
        alone, copy, detach = self._alone, self.copy, self._codec.detach

        def listed(*arguments: Any) -> list[Any]:
            items = function(*arguments) or ()
            # A list that nothing else holds is one more holder of each of its items, and a harmless one.
            most = alone + (type(items) is list and getrefcount(items) <= alone)
            return [
                copy(item) if getrefcount(item) > most else detach(item) if detach else item
                for item in items
                if item is not None
            ]

        return listed

    def value_of(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The result of one call, sharing nothing that could change."""
        result = function(*arguments)
        return self.copy(result) if getrefcount(result) > self.alone else self.detach(result) if self.detach else result

    def call(
        self, function: Callable[..., Any], columns: list[list[Any]], keep_going: bool, may_spread: bool = False
    ) -> tuple[list[Any], Errors]:
        """One result for each row of arguments; None where it failed, or was not reached.

        The one or two columns are used up as it goes, so that each result can take the memory of an input just freed.
        """
        site, count = here(), len(columns[0])
        results: list[Any] = []
        errors: Errors = {}
        for column in columns:
            column.reverse()

        def spread(size: int) -> Crew:
            rest = list(zip(*columns, strict=True))
            columns[0].clear()  # The loop in `_in_turn` then ends with the handler that it is in.

            def work(index: int) -> Any:
                return self.value_of(function, *rest[count - 1 - index])

            return Crew(site, work, range(count - len(rest), count), size, keep_going)

        site.follow(results.__len__)
        site.spread = spread if may_spread else None
        try:
            self._in_turn(function, columns, results, errors, keep_going)
            if site.crew and (keep_going or not errors):
                site.crew.work()
        finally:
            crew, site.crew, site.spread = site.crew, None, None
            site.follow(None)
            if crew:
                crew.disband()
        if crew and (keep_going or not errors):
            results += map(crew.results.get, range(len(results), count))
            errors |= crew.errors
            if errors and not keep_going:
                errors = {min(errors): errors[min(errors)]}
        results += [None] * (count - len(results))
        return results, errors

    def _in_turn(
        self, function: Callable[..., Any], columns: list[list[Any]], results: list[Any], errors: Errors, go_on: bool
    ) -> None:
        alone, copy, detach = self.alone, self.copy, self.detach
        firsts, seconds, has_one = columns[0], columns[-1], len(columns) == 1
        while firsts and (go_on or not errors):
            try:
                while firsts:  # This is `value_of`, without the cost of calling it.
                    result = function(firsts.pop()) if has_one else function(firsts.pop(), seconds.pop())
                    if result is not None:
                        if getrefcount(result) > alone:
                            result = copy(result)
                        elif detach:
                            result = detach(result)
                    results.append(result)
            except Exception as error:
                errors[len(results)] = error
                results.append(None)

    def pack(self, results: list[Any], errors: Errors, stored: pa.Array | None = None) -> Packed:
        """Encode the results. One that cannot be stored is left out whole, and joins `errors`.

        A filter's results are its inputs, unchanged, and are taken from the array that has those `stored`.
        """
        flat, makers = self._flatten(results, errors)
        if stored is not None and flat and makers is not None and self._returns.optional:
            return Packed(Events(self._codec, stored.take(positions(makers)), flat), makers)
        try:
            return Packed(self._codec.encode(flat) if flat else None, makers)
        except Unstorable:
            for place, error in sorted(self._codec.refusals(flat).items()):
                errors.setdefault(place if makers is None else int(makers[place]), error)
            return self.pack([None if index in errors else result for index, result in enumerate(results)], errors)

    def _flatten(self, results: list[Any], errors: Errors) -> tuple[list[Any], Indices | None]:
        if self._returns.many:
            groups = [result or () for result in results] if errors else results
            sizes = np.fromiter(map(len, groups), np.int64, len(groups))
            return list(chain.from_iterable(groups)), np.repeat(np.arange(len(groups)), sizes)
        if not errors and not self._returns.optional:
            return results, None
        if self._returns.optional:
            kept = bytes(map(is_not, results, repeat(None)))
        else:  # A None that the annotation does not allow stays in, to be refused.
            kept = bytes(index not in errors for index in range(len(results)))
        return list(compress(results, kept)), np.flatnonzero(np.frombuffer(kept, np.bool_))

    def map(
        self,
        function: Callable[..., Any],
        columns: list[list[Any]],
        refs: Refs,
        keep_going: bool,
        stored: pa.Array | None = None,
    ) -> Outcome:
        """Call a handler for each row, and account for every one. A failure is given without its event."""
        here().refs = refs
        results, errors = self.call(function, columns, keep_going, may_spread=True)
        if errors and not keep_going:
            del results[min(errors) + 1 :]
        events, makers = self.pack(results, errors, stored)
        if makers is None:
            return Outcome(events, refs, refs)
        failures = [failure_at(refs, index, errors[index]) for index in sorted(errors)]
        lineage = refs.take(makers, axis=1)
        silent = np.ones(len(results), np.bool_)
        silent[makers] = False
        processed = refs.take(np.flatnonzero(~silent), axis=1) if self._returns.many else lineage
        silent[list(errors)] = False
        return Outcome(
            events, lineage, processed, [("filtered", refs[:LINK].take(np.flatnonzero(silent), axis=1))], failures
        )
