"""Finding recorded calls. An archive's are read as the run reaches their origins, and forgotten behind it."""

from __future__ import annotations

from collections import defaultdict

from notebookflow.archive.storage import effects
from notebookflow.archive.storage.commitlog import Record
from notebookflow.archive.storage.history import History


class Held:
    """Records by origin and id."""

    def __init__(self) -> None:
        self._origins: dict[int, dict[str, Record]] = {}
        self.floor = 0

    def add(self, record: Record) -> None:
        if "id" in record:
            self._origins.setdefault(record["origin"], {})[record["id"]] = record
        for each in record.get("retry", ()):
            self._origins.get(record["origin"], {}).pop(each, None)

    def get(self, origin: int, call_id: str) -> Record | None:
        return self._origins[origin].get(call_id) if origin in self._origins else None

    def forget_before(self, floor: int) -> None:
        passed = range(self.floor, floor)
        for origin in passed if len(passed) < len(self._origins) else [o for o in self._origins if o < floor]:
            self._origins.pop(origin, None)
        self.floor = floor


class Recall:
    """The calls of one archive. With `lends`, a result that no call has claimed can go to an equal call elsewhere."""

    def __init__(self, history: History, lends: bool = False) -> None:
        self._folder, self._manifest, self._lends = history.folder, history.manifest, lends
        self._lines = effects.lines(self._folder, self._manifest)
        self._reached = 0
        self.held = Held()
        self._used: set[str] = set()
        self._places: dict[str, tuple[int, int]] | None = None  # Built at the first call that is not in its turn.
        self._spare: defaultdict[str, list[str]] = defaultdict(list)

    def find(self, origin: int, call_id: str, call: str | None) -> Record | None:
        """The record of that very call or else, if `call` is given, an unused one of the same arguments."""
        record = self._in_turn(origin, call_id) if self._places is None else None
        if record is None:
            places = self._index()
            spare = self._spare.get(call or "", [])
            while spare and (call_id not in places or call_id in self._used):
                call_id = spare.pop()
            if call_id not in places or call_id in self._used:
                return None
            record = effects.record_at(self._folder, self._manifest, *places[call_id])
        if self._lends:
            self._used.add(call_id)
        return record

    def _in_turn(self, origin: int, call_id: str) -> Record | None:
        while self._reached <= origin and (line := next(self._lines, None)):
            self._reached = line.record.get("floor", self._reached)
            if line.record.get("origin", -1) >= self.held.floor:
                self.held.add(line.record)
        return self.held.get(origin, call_id)

    def _index(self) -> dict[str, tuple[int, int]]:
        if self._places is None:
            self._places = {}
            for record, log, start, end, _ in effects.lines(self._folder, self._manifest):
                if "id" in record:
                    self._places[record["id"]] = log.base + start, end - start
                    if self._lends and "result" in record:
                        self._spare[record["call"]].append(record["id"])
                for each in record.get("retry", ()):
                    self._places.pop(each, None)
            for spare in self._spare.values():
                spare.reverse()
        return self._places
