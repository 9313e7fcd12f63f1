"""Shortcuts that keep some events and let the rest go: each key's latest, or the best few."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from decimal import Decimal
from heapq import nlargest
from typing import TYPE_CHECKING, Any, Literal

from notebookflow.errors import WiringError
from notebookflow.events.records import Current, record_class
from notebookflow.events.schema import alternatives
from notebookflow.graph.declare import stateful
from notebookflow.graph.derived import fields_of, output_model
from notebookflow.graph.keys import Key, KeyLike
from notebookflow.graph.middleware import MiddlewareLike
from notebookflow.graph.options import check_choice, no_such_field, positive
from notebookflow.graph.stages import OnError
from notebookflow.graph.stateful import Stateful
from notebookflow.graph.triggers import Emit, on_eof

if TYPE_CHECKING:
    from notebookflow.graph.windows import Windows

Entry = tuple[Any, int, Any]  # A score, minus its place in the order of arrival, and the event. Greater is better.


def latest(
    name: str,
    event: type,
    *,
    key: KeyLike | None = None,
    emit: Emit = on_eof,
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
) -> Stateful:
    """The latest event of each key. With `emit=nf.within("1s")`, a busy stream gives one event a key a second.

    >>> from dataclasses import make_dataclass
    >>> latest("quotes", make_dataclass("Quote", [("symbol", str), ("price", float)]), key="symbol")
    <stateful 'quotes'>
    """

    def keep_latest(kept: Any, event: Any) -> Any:
        return event

    declare = stateful(
        name=name, initial_from=_itself, key=key, emit=emit, emits=event, on_error=on_error, middleware=middleware
    )
    return replace(declare(keep_latest), declared_takes=event)


def _itself(event: Any) -> Any:
    return event


@dataclass
class Ranking:
    """The best `n` entries and, with `ties`, those level with the last of them."""

    n: int
    ties: bool
    leaders: list[Entry] = field(default_factory=list)  # Worst first.
    entries: dict[Any, Entry] = field(default_factory=dict)  # By key: any of them may lead once a leader falls.
    arrivals: int = 0

    def add(self, score: Any, event: Any) -> Entry:
        self.arrivals += 1
        self._offer(entry := (score, -self.arrivals, event))
        return entry

    def update(self, key: Any, score: Any, event: Any, summed: bool) -> None:
        if (old := self.entries.get(key)) is None:
            self.entries[key] = self.add(score, event)
            return
        new = self.entries[key] = (old[0] + score if summed else score, old[1], event)
        led = old[:2] >= self.leaders[0][:2]
        if led and new[0] < old[0]:
            best = nlargest(self.n, self.entries.values())
            self.leaders = sorted([it for it in self.entries.values() if it[0] >= best[-1][0]] if self.ties else best)
            return
        if led:
            del self.leaders[bisect_left(self.leaders, old[:2])]
        self._offer(new)

    def _offer(self, entry: Entry) -> None:
        leaders = self.leaders
        if len(leaders) < self.n or entry[0] >= leaders[0][0]:
            insort(leaders, entry)
            if len(leaders) > self.n:
                del leaders[: bisect_left(leaders, leaders[-self.n][:1]) if self.ties else -self.n]

    def ranks(self) -> list[int]:
        """Those of the leaders, best first. With `ties`, equal scores share one."""
        count = len(self.leaders)
        if not self.ties:
            return list(range(1, count + 1))
        return [count + 1 - bisect_left(self.leaders, (score, 0)) for score, _, _ in reversed(self.leaders)]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TopN(Stateful):
    row_of: Callable[[type], type]  # The output model for a definition of the event class.

    def emitted(self, current: Current) -> tuple[type, ...]:
        event = current(self.declared_takes)
        return self.returns.classes if event is self.declared_takes else (self.row_of(event),)


def top_n(
    name: str,
    event: type,
    n: int,
    *,
    by: str,
    key: KeyLike | None = None,
    per: KeyLike | None = None,
    agg: Literal["last", "sum"] = "last",
    keep: Literal["first", "all"] = "first",
    window: Windows | None = None,
    emit: Emit = on_eof,
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
) -> Stateful:
    """The `n` events with the greatest `by`, best first, each with its `rank` from 1. None and NaN are skipped.

    With `key`, keys compete, each by its latest score or, with `agg="sum"`, its total. `per` ranks each group apart.
    A tie goes to the event or key that arrived first, unless `keep="all"` lets those tied share a rank.

    >>> from dataclasses import make_dataclass
    >>> Score = make_dataclass("Score", [("player", str), ("points", int)])
    >>> list(top_n("best", Score, 2, by="points", key="player").emits.model_fields)
    ['rank', 'player', 'points']
    """
    from notebookflow.events.models import field_name  # It loads most of pydantic.

    check_choice("agg", agg, "last", "sum")
    check_choice("keep", keep, "first", "all")
    fields = {part: annotation for part, (annotation, _) in fields_of(name, event).items()}
    if by not in fields:
        raise no_such_field(name, "ranks by", by, event, fields)
    who, keys = None if key is None else Key(key), [Key(each) for each in (per, key) if each is not None]
    for each in keys:
        each.schemas(name, event)
    if summed := agg == "sum":
        if who is None:
            raise WiringError(f"{name!r} sums scores, so it needs key=: the field that says whose they are.")
        if not set(alternatives(fields[by])) <= {bool, int, float, Decimal, timedelta, type(None)}:
            raise WiringError(f"{name!r} cannot sum {by!r}, which is not a number.")
        named = [part for each in keys for part in each.fields or [None]]
        if set(named) <= set(fields):  # A total has no other fields of its own.
            fields = {part: fields[part] for part in (*named, by) if part}
    own = {"rank": int} | ({"window_start": datetime, "window_end": datetime} if window else {})
    own = {field_name(f"{name}_{part}", fields) if part in fields else part: kind for part, kind in own.items()}

    def row_of(event: type) -> type:
        kinds = {part: annotation for part, (annotation, _) in fields_of(name, event).items() if part in fields}
        counted = {by: int} if summed and bool in alternatives(fields[by]) else {}
        return output_model(name, own | kinds | counted, event)

    row = row_of(event)

    def rank(ranking: Ranking, event: Any) -> None:
        score = getattr(event, by)
        if score is None or score != score:
            return
        if who is None:
            ranking.add(score, event)
        else:
            ranking.update(who.of(event), +score if summed else score, event, summed)  # `+True` is 1.

    def rows(*parts: Any) -> list[Any]:
        ranking = parts[per is not None]
        best = ranking.leaders[::-1]
        bounds = [[parts[-1].start] * len(best), [parts[-1].end] * len(best)] if window else []
        values = dict(zip(own, [ranking.ranks(), *bounds], strict=True))
        values |= {part: [getattr(event, part) for _, _, event in best] for part in fields}
        # Built without validation: these values have passed their own model's already.
        return record_class(row).build(values | {by: [score for score, _, _ in best]}, len(best))

    declare = stateful(
        name=name,
        initial=Ranking(positive("n", n), keep == "all"),
        key=per,
        output=rows,
        emit=emit,
        window=window,
        emits=list[row],  # type: ignore[valid-type]
        on_error=on_error,
        middleware=middleware,
    )
    return TopN(**vars(replace(declare(rank), declared_takes=event)), row_of=row_of)
