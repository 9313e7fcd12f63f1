"""The world outside the run. It remembers every delivery and call, and objects to a repeat that is not allowed."""

from collections import Counter


class Witness:
    def __init__(self):
        self.objections = []  # Not raised: a run that records errors would record them.
        self.deliveries = {}  # By delivery id.
        self.reached = Counter()  # By sink: the seq after its latest delivery.
        self._lowest = Counter()  # By sink: the lowest seq that may come next.
        self._synced = Counter()
        self.calls = []
        self._synced_calls = 0
        self._repeatable = set()

    def deliver(self, sink, seq, delivery_id=None, event=None):
        if not self._lowest[sink] <= seq <= self.reached[sink]:
            self.objections.append(f"{sink} got seq {seq}, not one of {self._lowest[sink]}..{self.reached[sink]}")
        self._lowest[sink] = self.reached[sink] = seq + 1
        if delivery_id and self.deliveries.setdefault(delivery_id, event) != event:
            self.objections.append(f"{delivery_id} was {self.deliveries[delivery_id]}, and is now {event}")

    def call(self, key):
        """A result that no other call gives, so that a call which is made again shows in all that follows from it."""
        if key in self.calls and key not in self._repeatable:
            self.objections.append(f"the call {key} was paid for again")
        self._repeatable.discard(key)
        self.calls.append(key)
        return len(self.calls)

    def synced(self):
        self._synced, self._synced_calls = self._lowest.copy(), len(self.calls)

    def broke_off(self, calls_before):
        """Allow one delivery a sink again, the call that was in flight, and calls made while the disk was failing."""
        for sink, seq in self.reached.items():
            self._lowest[sink] = min(self._lowest[sink], seq - 1)
        self._repeatable.update(self.calls[max(0, calls_before - 1) :])

    def lost_power(self):
        """Allow everything since the last sync again."""
        for sink in self.reached:
            self._lowest[sink] = min(self._lowest[sink], self._synced[sink])
        self._repeatable.update(self.calls[self._synced_calls :])
