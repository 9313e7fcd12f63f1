"""A thread for each live feed, which admits its events as `send` would."""

from __future__ import annotations

import threading
from collections.abc import Callable

from notebookflow.engine.batches import OWN, Failure
from notebookflow.engine.inputs.admission import Admissions
from notebookflow.engine.inputs.feeding import End, Fault, Feeder, Piece
from notebookflow.graph.middleware import Interrupted

AHEAD_EVENTS_MAX = 4096
FULL_POLL_SECONDS = 0.02


class Pump:
    def __init__(self, feeder: Feeder, admissions: Admissions, records: Callable[[str], bool]) -> None:
        self._feeder = feeder
        self._admissions = admissions
        self._records = records
        self._stopping = threading.Event()
        self.caught_up = threading.Event()  # Its last read found nothing, or it reads no more.
        self.has_read = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"notebookflow-feed-{feeder.source}", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            while self._pump():
                pass
        except Interrupted:
            pass
        except Exception as error:
            self._admissions.announce(Fault(self._feeder.source, Failure(OWN, OWN, OWN, error), is_row=False))
        finally:
            self.has_read.set()
            self.caught_up.set()
            self._feeder.close()

    def _pump(self) -> bool:
        feeder, was_in_chunk = self._feeder, self._feeder.in_chunk
        if self._stopping.is_set():
            if not (feeder.reader and feeder.reader.stop()) and not was_in_chunk:
                return False
        elif self._admissions.waiting(feeder.source) >= AHEAD_EVENTS_MAX:
            self._stopping.wait(FULL_POLL_SECONDS)
            return True
        item = feeder.take(AHEAD_EVENTS_MAX)
        if isinstance(item, Fault) and item.is_row:
            self._admissions.reject(item, is_recorded := self._records(item.source))
            return is_recorded
        if isinstance(item, End | Fault):
            self._admissions.announce(item)
            return False
        if len(item.events):
            self.caught_up.clear()
        self._admit(item)
        if not len(item.events) and not was_in_chunk:
            self.caught_up.set()
        self.has_read.set()
        return True

    def _admit(self, piece: Piece) -> None:
        if len(piece.events) or (piece.position and piece.position != self._feeder.recorded):
            self._admissions.admit(piece)
            if piece.position and self._feeder.reader:
                self._feeder.recorded = piece.position
                self._feeder.reader.acknowledge(piece.position.token)

    def stop(self) -> None:
        """Return once everything that was taken from the feed is admitted."""
        self._stopping.set()
        if reader := self._feeder.reader:
            reader.stop()
        self._thread.join()
