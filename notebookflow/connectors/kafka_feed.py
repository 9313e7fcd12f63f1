"""`read_kafka`. The journal says where each partition stands; the consumer group is only told afterwards."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from notebookflow.connectors.kafka_client import LOG, Topic
from notebookflow.connectors.messages import whole_chunks
from notebookflow.errors import Problem, ResumeError, WiringError
from notebookflow.graph.durations import Duration
from notebookflow.graph.feeds import Chunk, Feed, FeedContext, Reader, Rejected

POLL_SECONDS = 0.05
FETCH_WAIT_MILLISECONDS = 100
BATCH_BYTES_MAX = 16 << 20


def read_kafka(
    topic: str,
    brokers: str | Sequence[str] | None = None,
    *,
    group: str | None = None,
    start: Literal["earliest", "latest"] = "earliest",
    config: Mapping[str, Any] | None = None,
    timeout: Duration = "10s",
) -> Feed:
    """A live feed of every partition of a topic, whose messages are JSON objects. `config` goes to librdkafka.

    A new run begins at `start`, and a resumed one where its journal ends. Offsets are committed to `group`.
    """
    if start not in ("earliest", "latest"):
        raise WiringError(f'start= takes "earliest" or "latest", not {start!r}.')
    found = Topic(topic, brokers, config, timeout)
    found.require({"enable.auto.commit": False, "auto.offset.reset": "error", "enable.partition.eof": True})
    if group:
        found.config["group.id"] = group
    return KafkaFeed(found, start == "latest")


class KafkaFeed(Feed):
    live = True
    rereads = False  # Partitions interleave differently each time.

    def __init__(self, topic: Topic, from_latest: bool) -> None:
        self._topic, self._from_latest, self.label = topic, from_latest, topic.label

    def __repr__(self) -> str:
        return f"<read_kafka {self.label}>"

    def open(self, context: FeedContext) -> Reader:
        if context.position and (recorded := context.position["topic"]) != self._topic.name:
            raise ResumeError(f"{context.source!r} has offsets of the topic {recorded!r}, not {self._topic.name!r}.")
        return _Consumer(self._topic, context, self._from_latest and not context.position)


def _on_commit(error: Any, partitions: Any) -> None:
    if error:
        LOG.warning("Offsets are in the journal, but the consumer group did not take them: %s", error.str())


class _Consumer(Reader):
    def __init__(self, topic: Topic, context: FeedContext, from_latest: bool) -> None:
        self._topic, self._validator = topic, context.validator
        recorded = context.position["offsets"] if context.position else {}
        self._offsets = {int(partition): offset for partition, offset in recorded.items()}
        self._assigned: set[int] = set()
        self._behind: set[int] = set()
        self._chunks: Iterator[Chunk] = iter(())
        self._is_stopping = False
        defaults = {
            "group.id": f"notebookflow-{context.identity}",
            "fetch.wait.max.ms": FETCH_WAIT_MILLISECONDS,
            "session.timeout.ms": max(int(topic.timeout * 1000), 1000),  # Bounds the wait for a commit on closing.
            "on_commit": _on_commit,
        }
        self._consumer = topic.client("Consumer", defaults)
        try:
            self._assign(from_latest)
        except BaseException:
            self.close()
            raise

    def _assign(self, from_latest: bool = False) -> None:
        """Take up partitions that are new. This also shows that a broker still answers."""
        topic, added = self._topic, []
        for partition in topic.partitions(self._consumer):
            if partition not in self._assigned:
                low, high = self._watermarks(partition)
                offset = self._offsets.setdefault(partition, high if from_latest else low)
                if not low <= offset <= high:
                    raise self._lost(partition)
                if offset < high:
                    self._behind.add(partition)
                added.append(topic.kafka.TopicPartition(topic.name, partition, offset))
                self._assigned.add(partition)
        if added:
            self._consumer.incremental_assign(added)
        self._checked = time.monotonic()

    def _watermarks(self, partition: int) -> tuple[int, int]:
        topic = self._topic
        try:
            place = topic.kafka.TopicPartition(topic.name, partition)
            low, high = self._consumer.get_watermark_offsets(place, timeout=topic.timeout)
        except topic.kafka.KafkaException as error:
            raise topic.error(f"partition {partition} cannot be reached: {error.args[0].str()}") from None
        return low, high

    def _lost(self, partition: int) -> Exception:
        low, high = self._watermarks(partition)
        return self._topic.error(
            f"partition {partition} is to go on at offset {self._offsets[partition]}, but now runs from {low} to "
            f"{high}. Messages were lost to retention, or the topic was made anew. A new run reads what is left."
        )

    def _position(self) -> dict[str, Any]:
        return {"topic": self._topic.name, "offsets": {str(key): value for key, value in self._offsets.items()}}

    def read(self, limit: int) -> Chunk:
        while (chunk := next(self._chunks, None)) is None:
            if time.monotonic() - self._checked > self._topic.timeout:
                self._assign()
            if messages := self._poll(limit):
                self._chunks = self._chunked(messages, limit)
            elif self._is_stopping or not self._behind:  # An empty chunk says that the feed has caught up.
                return Chunk([], self._position())
        return chunk

    def _poll(self, limit: int) -> list[Any]:
        messages: list[Any] = []
        size = 0
        while len(messages) < limit and size < BATCH_BYTES_MAX:
            if (message := self._consumer.poll(0 if messages else POLL_SECONDS)) is None:
                break
            messages.append(message)
            size += len(message)
            if message.error():
                break
        return messages

    def _chunked(self, messages: list[Any], limit: int) -> Iterator[Chunk]:
        notice = messages.pop() if messages[-1].error() else None
        done = 0

        def position(count: int) -> Any:
            nonlocal done
            for message in messages[done:count]:
                self._offsets[message.partition()] = message.offset() + 1
                self._behind.add(message.partition())
            done = count
            return self._position()

        items = [self._parse(message) for message in messages]
        yield from whole_chunks(self._validator, items, limit, lambda row: self._place(messages[row]), position)
        if notice is not None:
            self._heed(notice)

    def _heed(self, notice: Any) -> None:
        codes, error, partition = self._topic.kafka.KafkaError, notice.error(), notice.partition()
        if error.code() == codes._PARTITION_EOF:
            self._behind.discard(partition)
            self._offsets[partition] = max(self._offsets[partition], notice.offset())  # Past transaction markers.
        elif error.code() in (codes._AUTO_OFFSET_RESET, codes.OFFSET_OUT_OF_RANGE):
            raise self._lost(partition)
        else:
            raise self._topic.error(error.str())

    def _place(self, message: Any) -> str:
        return f"topic {self._topic.name!r}, partition {message.partition()}, offset {message.offset()}"

    def _parse(self, message: Any) -> Any:
        if (value := message.value()) is None:
            return Rejected(self._place(message), [Problem(0, "", "the message has no value")])
        try:
            return self._validator.parse_json(value)
        except (ValueError, RecursionError) as error:
            problem = Problem(0, "", f"it is not JSON: {error}")
            return Rejected(self._place(message), [problem], value.decode(errors="backslashreplace"))

    def acknowledge(self, position: Any) -> None:
        topic = self._topic
        offsets = [topic.kafka.TopicPartition(topic.name, int(key), at) for key, at in position["offsets"].items()]
        if offsets:
            self._consumer.commit(offsets=offsets, asynchronous=True)

    def stop(self) -> bool:
        self._is_stopping = True
        return False

    def close(self) -> None:
        self._consumer.close()
