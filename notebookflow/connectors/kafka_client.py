"""What the Kafka feed and sink share: the library, its settings, and a wait for the broker that ends."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from notebookflow.errors import FlowError, WiringError
from notebookflow.graph.durations import Duration, seconds
from notebookflow.secrecy import is_secret_name, is_wrapped, remember, scrub, unwrapped

LOG = logging.getLogger("notebookflow.kafka")


class Topic:
    def __init__(
        self, name: str, brokers: str | Sequence[str] | None, config: Mapping[str, Any] | None, timeout: Duration
    ) -> None:
        try:
            self.kafka: Any = importlib.import_module("confluent_kafka")
        except ImportError as error:
            raise WiringError("Kafka needs confluent-kafka. Install notebookflow with its `kafka` extra.") from error
        if not isinstance(name, str) or not name:
            raise WiringError(f"A Kafka topic is named by a string, not {name!r}.")
        self.name = name
        self.timeout = seconds("timeout=", timeout)
        self.config = dict(config or {})
        for key, value in self.config.items():
            if is_wrapped(value) or is_secret_name(key) or key in ("ssl.key.pem", "sasl.oauthbearer.config"):
                remember(value)
            self.config[key] = unwrapped(value)
        if brokers:
            self.config["bootstrap.servers"] = brokers if isinstance(brokers, str) else ",".join(brokers)
        if not self.config.get("bootstrap.servers"):
            raise WiringError(f'The Kafka topic {name!r} needs brokers=, such as "localhost:9092".')
        self.label = scrub(f"Kafka topic {name!r} at {self.config['bootstrap.servers']}")

    def require(self, settings: Mapping[str, Any]) -> None:
        """Settings that the guarantees rest on."""
        for key, value in settings.items():
            if str(self.config.get(key, value)).lower() != str(value).lower():
                raise WiringError(f"{self.label}: config= cannot change {key}, or messages could be lost.")
        self.config |= settings

    def client(self, kind: str, defaults: Mapping[str, Any]) -> Any:
        try:
            return getattr(self.kafka, kind)({"logger": LOG, **defaults, **self.config})
        except self.kafka.KafkaException as error:
            raise self.error(f"its settings were refused: {error}") from None

    def error(self, cause: str) -> FlowError:
        return FlowError(scrub(f"{self.label}: {cause}"))

    def partitions(self, client: Any) -> list[int]:
        try:
            found = client.list_topics(self.name, timeout=self.timeout).topics[self.name]
        except self.kafka.KafkaException as error:
            raise self.error(f"no broker could be reached in {self.timeout:g} s: {error.args[0].str()}") from None
        if found.error and found.error.code() != self.kafka.KafkaError.LEADER_NOT_AVAILABLE:
            raise self.error(found.error.str())
        return sorted(found.partitions)
