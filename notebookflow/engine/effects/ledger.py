"""An effect is paid for once: a call is looked up first, and journaled as it returns, outside its tick."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable
from hashlib import blake2b
from typing import Any, NamedTuple, NoReturn
from uuid import UUID

from notebookflow.archive.storage import effects
from notebookflow.archive.storage.commitlog import Record
from notebookflow.archive.storage.history import History
from notebookflow.archive.storage.layout import EFFECTS
from notebookflow.archive.storage.writer import Writer
from notebookflow.engine.effects.performing import Performance, performer
from notebookflow.engine.effects.raising import error_record, recorded_error
from notebookflow.engine.effects.recall import Held, Recall
from notebookflow.engine.effects.sites import Site
from notebookflow.engine.recovery.comparing import refusal
from notebookflow.errors import ArchiveError, CallLimitReached, FlowError, MissingEffect, WiringError
from notebookflow.events import tagged
from notebookflow.events.tagged import Unstorable
from notebookflow.graph.arguments import identifying, shown
from notebookflow.graph.effects import CALLER, Effect, classes_in
from notebookflow.graph.stages import Sink
from notebookflow.graph.topology import Topology
from notebookflow.secrecy import MASK

SHOWN_CHARACTERS_MAX = 300
_RAISED = "raised"  # In a held record, the exception itself. It is never written.


class Halt(NamedTuple):
    """What stops the run at an origin, whatever its handler or its `on_error` makes of it."""

    stage: str
    origin: int
    error: FlowError


class Halted(BaseException):
    """Takes a halt through a sink, whose delivery would count as made if it caught the error and returned."""


class _Prepared(NamedTuple):
    perform: Callable[..., Any]
    slots: threading.Semaphore
    classes: dict[str, type]


class _Named(dict[str, type]):
    """Refuses to read a record as a dict for want of its class."""

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self:
            raise Unstorable(f"holds a {name}, which its return annotation does not name")
        return self[name]


def _digest(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


class Ledger:
    """The effects of one run. With no writer it is a refold's, which only reads `past`."""

    def __init__(self, topology: Topology, writer: Writer | None, past: Recall | None = None) -> None:
        self._topology = topology
        self._writer = writer
        self.past = past
        manifest = writer.manifest if writer else {}
        self._replayed: int = (manifest.get("replay") or manifest.get("fork") or {}).get("origins", 0)
        self._may_call = writer is not None and manifest.get("replay", {}).get("call_effects", "replay" not in manifest)
        self._held = Held()
        self._prepared: dict[Effect[..., Any], _Prepared] = {}
        self._calls: Counter[str] = Counter()
        self._last_raised: dict[tuple[str, int], dict[str, list[str]]] = {}
        self.halt: Halt | None = None
        self.missing: list[tuple[str, str]] | None = None  # If a list, it takes the missing calls, and the run goes on.
        self.concurrency = 1

    def begin(self, origin: int) -> None:
        """Everything before this origin is committed."""
        self._held.forget_before(origin)
        self._last_raised.clear()
        if self.past:
            self.past.held.forget_before(origin)

    def restore(self, history: History) -> None:
        """Take up the calls that were made for origins that never committed, and for deliveries that are still due."""
        for line in effects.lines(history.folder, history.manifest):
            record = line.record
            is_delivery = isinstance(self._topology.stages.get(record.get("stage", "")), Sink)
            if is_delivery and "id" in record:
                if int(record["input"].partition("/")[2]) >= history.delivered.get(record["stage"], 0):
                    self._held.add(record)
            elif "retry" in record or record.get("origin", -1) >= history.origins:
                self._held.add(record)

    def is_replaying(self, site: Site) -> bool:
        if self._writer is None or not self._replayed:
            return self._writer is None
        invocation = site.invocation
        return (invocation.origin if invocation else self._held.floor) < self._replayed

    def call(self, site: Site, effect: Effect[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stage, invocation = site.stage, site.invocation
        if invocation is None:
            self._stop(site, self._held.floor, _misplaced(stage, effect))
        origin, place = invocation.origin, invocation.place
        if self.halt and origin >= self.halt.origin:
            self._stop(site, origin, self.halt.error)
        arguments = effect.arguments(args, kwargs)
        try:
            call = _digest(f"{stage!r} {effect.name!r} {effect.version!r} {identifying(arguments)}")
        except (Unstorable, RecursionError) as error:
            cause = getattr(error, "cause", "contains itself")
            message = f"An argument of {effect.name} {cause}. Give an effect values, and let it find its client itself."
            self._stop(site, origin, WiringError(f"{stage!r}: {message}"))
        occurrence = _digest(f"{call} {origin} {place} {invocation.made[call]}")
        invocation.made[call] += 1
        ids = [f"{occurrence}.{each}" for each in range(invocation.failed[occurrence] + 1)]
        record = self._held.get(origin, ids[-1])
        if record is None:
            head: Record = {"id": ids[-1], "call": call, "stage": stage, "origin": origin, "input": place}
            record = self._answer(site, effect, head, arguments, (args, kwargs))
            self._held.add(record)
        if "error" in record:
            invocation.failed[occurrence] += 1
            self._last_raised.setdefault((stage, origin), {})[place] = ids
            raise record.get(_RAISED) or recorded_error(record["error"], effect.handler.globals)
        if self._last_raised and not effect.is_tied_to_input:
            self._last_raised.get((stage, origin), {}).pop(place, None)
        return self._result(site, effect, record, arguments)

    def _answer(
        self, site: Site, effect: Effect[..., Any], head: Record, arguments: dict[str, Any], given: tuple[Any, Any]
    ) -> Record:
        """The record of a call that this run has not had before."""
        stage, origin = site.stage, head["origin"]
        if found := self._recalled(effect, head, arguments):
            kept = {name: value for name, value in found.items() if name not in ("time", "blocks")}
            record = kept | head | {"reused": True, "floor": self._held.floor}
            self._write(site, record)
            return record
        text = shown(arguments)
        record = head | {"name": effect.name, "version": effect.version, "arguments": text}
        if not self._may_call:
            self._miss(site, origin, f"{effect.name}({text[1:-1][:SHOWN_CHARACTERS_MAX]})")
        if effect.max_calls is not None and self._calls[effect.name] >= effect.max_calls:
            advice = "" if self._replayed and origin < self._replayed else " flow.resume() allows as many again."
            message = f"{stage!r} stopped at origin {origin}: {effect.name} has reached max_calls={effect.max_calls}."
            self._stop(site, origin, CallLimitReached(message + advice))
        self._calls[effect.name] += 1
        prepared = self._prepare(effect)
        if effect.concurrency > 1 and site.spread and not site.crew:
            self.concurrency = max(self.concurrency, effect.concurrency)
            site.crew = site.spread(effect.concurrency)
            site.crew.start()
        if site.crew is None or effect.is_tied_to_input:
            failure = self._perform(prepared, record, *given)
        else:
            with site.crew.away(), prepared.slots:
                failure = self._perform(prepared, record, *given)
        if failure:
            self._stop(site, origin, failure)
        return record

    def _recalled(self, effect: Effect[..., Any], head: Record, arguments: dict[str, Any]) -> Record | None:
        if self.past is None:
            return None
        if self._writer is None or head["origin"] < self._replayed:
            # What is masked may be all that tells two calls apart, as a card's token would.
            is_tied = effect.is_tied_to_input or f'"{MASK}"' in identifying(arguments)
            return self.past.find(head["origin"], head["id"], None if is_tied else head["call"])
        # Past a fork's replayed part, finite input is still what it was. Live input is new, however alike it looks.
        is_finite = self._topology.sources_of[head["stage"]] <= set(self._topology.finite_sources)
        # But the events that a repair left waiting are the very ones that its calls were made for.
        is_same = is_finite or self._writer.manifest.get("fork", {}).get("after_repair")
        return self.past.find(head["origin"], head["id"], None) if is_same else None

    def _prepare(self, effect: Effect[..., Any]) -> _Prepared:
        if effect not in self._prepared:
            classes = classes_in(effect.handler.hint(effect.name, None), self._topology.definitions.current)
            named = {cls.__name__: cls for cls in classes}
            self._prepared[effect] = _Prepared(performer(effect), threading.Semaphore(effect.concurrency), named)
        return self._prepared[effect]

    def _perform(self, prepared: _Prepared, record: Record, args: Any, kwargs: Any) -> FlowError | None:
        """Make the call, complete its record and write that. It runs without the baton."""
        assert self._writer is not None
        key = _digest(f"{self._writer.manifest['identity']} {record['id'].partition('.')[0]}")
        performance, raised = Performance(str(UUID(key, version=4))), None
        token, started = CALLER.set(performance), time.perf_counter()
        try:
            record["result"] = _stored(record["name"], prepared.perform(*args, **kwargs))
        except Exception as error:
            record["error"], raised = error_record(error), error
        finally:
            CALLER.reset(token)
        record["seconds"] = round(time.perf_counter() - started, 6)
        record |= {"attempts": performance.attempts, "key": performance.key, "floor": self._held.floor}
        if performance.details:
            try:
                record["details"] = shown(performance.details)
            except Unstorable as error:
                record["details"] = shown({"unrecorded": f"a detail {error.cause}"})
        failure = self._append(record)
        record[_RAISED] = raised
        return failure

    def _append(self, record: Record) -> FlowError | None:
        if self._writer:
            try:
                self._writer.lanes[EFFECTS].commit({}, record)
            except OSError as error:
                failure = ArchiveError(f"A call in {record['stage']!r} could not be journaled: {error}.")
                failure.__cause__ = error
                return failure
            self._writer.sync_soon()
        return None

    def _write(self, site: Site, record: Record) -> None:
        if failure := self._append(record):
            self._stop(site, record["origin"], failure)

    def _result(self, site: Site, effect: Effect[..., Any], record: Record, arguments: dict[str, Any]) -> Any:
        classes = _Named(self._prepare(effect).classes)
        for value in arguments.values():
            if isinstance(value, type) or hasattr(value, "__origin__"):
                classes |= {cls.__name__: cls for cls in classes_in(value, lambda cls: cls)}
        try:
            return tagged.loads(record["result"], classes)
        except (ValueError, KeyError, TypeError) as error:
            cause = getattr(error, "cause", f"does not fit its return annotation ({error!r})")
            advice = "The call is recorded. Correct the annotation, or give the effect a new version."
            self._stop(site, record["origin"], WiringError(f"The result of {effect.name} {cause}. {advice}"))

    def _miss(self, site: Site, origin: int, call: str) -> NoReturn:
        what = f"{site.stage!r} calls {call} at origin {origin}, which was not recorded"
        if self._writer is None:
            self._stop(site, origin, refusal(what))
        error = MissingEffect(f"{what}. Replay with call_effects=True to make the calls that are new.")
        if self.missing is None:
            self._stop(site, origin, error)
        self.missing.append((site.stage, call))
        raise error

    def _stop(self, site: Site, origin: int, error: FlowError) -> NoReturn:
        if self.halt is None or origin < self.halt.origin:
            self.halt = Halt(site.stage, origin, error)
        if site.crew:
            site.crew.is_stopping = True
        raise Halted if isinstance(self._topology.stages[site.stage], Sink) else error

    def retry_later(self, stage: str, origin: int) -> None:
        """A handler failed, and the run will stop. If its last call raised, a resume makes that call again."""
        if ids := [each for ids in self._last_raised.pop((stage, origin), {}).values() for each in ids]:
            self._append({"retry": ids, "stage": stage, "origin": origin})


def _stored(name: str, result: Any) -> str:
    try:
        return tagged.dumps(result, None)
    except Unstorable as error:
        raise TypeError(f"{name} was called, but its result {error.cause}. Return plain values or events") from None


def _misplaced(stage: str, effect: Effect[..., Any]) -> WiringError:
    return WiringError(
        f"{stage!r} calls {effect.name} where there is no one input to record it for: in a vectorized handler, a key, "
        "a time or a console's format. Call it in a transform before this stage."
    )
