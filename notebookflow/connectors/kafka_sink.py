"""`to_kafka`. A row counts as delivered once the broker has acknowledged it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from notebookflow.connectors.kafka_client import Topic
from notebookflow.connectors.messages import json_messages
from notebookflow.events.codec import Events
from notebookflow.graph.declare import to_destination
from notebookflow.graph.durations import Duration
from notebookflow.graph.keys import Key, KeyLike
from notebookflow.graph.middleware import MiddlewareLike
from notebookflow.graph.sinks import Destination, Outlet, RowFailed, SinkContext
from notebookflow.graph.stages import OnError, Sink

DELIVERY_HEADER = "delivery-id"
REPORT_SECONDS = 2.0  # librdkafka looks for expired messages once a second.


def to_kafka(
    name: str,
    event: Any,
    topic: str,
    brokers: str | Sequence[str] | None = None,
    *,
    key: KeyLike | None = None,
    config: Mapping[str, Any] | None = None,
    timeout: Duration = "30s",
    on_error: OnError | None = None,
    middleware: MiddlewareLike = None,
) -> Sink:
    """A sink that produces each event as JSON, with a `delivery-id` header. Events with one `key` keep their order."""
    found = Topic(topic, brokers, config, timeout)
    found.require({"enable.idempotence": True})  # Which implies acks=all.
    keyed = None if key is None else Key(key)
    if keyed and isinstance(event, type):
        keyed.schemas(name, event)
    return to_destination(name, event, _Kafka(found, keyed), on_error=on_error, middleware=middleware)


class _Kafka(Destination):
    def __init__(self, topic: Topic, key: Key | None) -> None:
        self._topic, self._key = topic, key

    def describe(self) -> str:
        return self._topic.label

    def open(self, context: SinkContext) -> Outlet:
        return _Producer(self._topic, self._key, context)


def _key_bytes(key: Any) -> bytes | None:
    if key is None or isinstance(key, bytes):
        return key
    return (json.dumps(key, default=str) if isinstance(key, tuple) else str(key)).encode()


class _Producer(Outlet):
    def __init__(self, topic: Topic, key: Key | None, context: SinkContext) -> None:
        self._topic, self._key, self._context = topic, key, context
        self._failure: str | None = None
        # murmur2 puts a key in the partition that Java clients would choose.
        defaults = {"message.timeout.ms": int(topic.timeout * 1000), "partitioner": "murmur2_random"}
        self._producer = topic.client("Producer", defaults)

    def write(self, events: Events, first: int) -> None:
        kafka, self._failure = self._topic.kafka, None
        objects = events.decode() if self._key else []
        for row, value in enumerate(json_messages(events)):
            try:
                key = _key_bytes(self._key.of(objects[row])) if self._key else None
            except Exception as error:
                self._flush()
                raise RowFailed(first + row, error) from None
            try:
                self._produce(value, key, first + row)
            except kafka.KafkaException as error:
                self._flush()
                cause = self._topic.error(error.args[0].str())
                if error.args[0].code() == kafka.KafkaError.MSG_SIZE_TOO_LARGE:
                    raise RowFailed(first + row, cause) from None
                raise cause from None
        self._flush()

    def _produce(self, value: bytes, key: bytes | None, seq: int) -> None:
        options = {"headers": {DELIVERY_HEADER: self._context.delivery_id(seq)}, "on_delivery": self._report}
        try:
            self._producer.produce(self._topic.name, value, key, **options)
        except BufferError:
            self._flush()
            self._producer.produce(self._topic.name, value, key, **options)

    def _report(self, error: Any, message: Any) -> None:
        if error and not self._failure:
            self._failure = error.str()

    def _flush(self) -> None:
        if self._producer.flush(self._topic.timeout + REPORT_SECONDS) or self._failure:
            self._producer.purge()
            self._producer.flush(0)
            raise self._topic.error(f"no broker acknowledged the messages: {self._failure}")

    def close(self, status: str) -> None:
        self._producer.purge()
        self._producer = None
