"""A type as the JSON schema that a server is sent, and a reply as a value of that type."""

from __future__ import annotations

import json
import re
from functools import lru_cache
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError, create_model

from notebookflow.errors import WiringError

PROBLEMS_MAX = 5
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


class ReplyType:
    def __init__(self, returns: Any) -> None:
        self.name = getattr(returns, "__name__", str(returns))
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(returns)
            schema = self._adapter.json_schema()
        except PydanticUserError:
            raise WiringError(f"returns= takes a type that has a JSON schema, not {returns!r}.") from None
        self._boxed = "properties" not in schema and not _is_recursive_record(schema)
        if self._boxed:  # Servers want an object at the top.
            self._adapter = TypeAdapter(create_model("Reply", value=(returns, ...)))
            schema = self._adapter.json_schema()
        elif "$ref" in schema:
            schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
        self.schema = json.dumps(schema, ensure_ascii=False)
        self.response_format = {
            "type": "json_schema",
            "json_schema": {"name": "reply", "schema": schema, "strict": _is_strict(schema)},
        }
        if self.response_format["json_schema"]["strict"]:  # type: ignore[index]
            for record in _objects(schema):
                record["additionalProperties"] = False

    def parse(self, text: str) -> Any:
        fenced = _FENCED.fullmatch(text.strip())
        value = self._adapter.validate_json(fenced[1] if fenced else text)
        return value.value if self._boxed else value

    def problems(self, text: str) -> str:
        """What is wrong with a reply, in words for a model or a person. Empty if it is valid."""
        try:
            self.parse(text)
        except ValidationError as error:
            found = error.errors()[:PROBLEMS_MAX]
            return "; ".join(f"{'.'.join(map(str, each['loc'])) or 'reply'}: {each['msg']}" for each in found)
        return ""


@lru_cache(maxsize=256)
def reply_type(returns: Any) -> ReplyType:
    return ReplyType(returns)


def _is_recursive_record(schema: dict[str, Any]) -> bool:
    return "$ref" in schema and "properties" in schema["$defs"][schema["$ref"].rpartition("/")[2]]


def _parts(schema: Any) -> list[dict[str, Any]]:
    """A schema and all those inside it."""
    if not isinstance(schema, dict):
        return []
    inner = [*schema.get("$defs", {}).values(), *schema.get("properties", {}).values(), *schema.get("anyOf", [])]
    return [schema, *(part for each in (*inner, schema.get("items")) for part in _parts(each))]


def _objects(schema: dict[str, Any]) -> list[dict[str, Any]]:
    return [part for part in _parts(schema) if part.get("type") == "object"]


def _is_strict(schema: dict[str, Any]) -> bool:
    """OpenAI enforces a schema only if it has no optional field, open mapping, tuple or set, and refuses others."""
    for part in _parts(schema):
        if part.keys() & {"oneOf", "prefixItems", "uniqueItems"} or ("$ref" in part and len(part) > 1):
            return False
        if not part.keys() & {"type", "anyOf", "$ref"}:
            return False
    return all(
        not each.get("additionalProperties") and set(each.get("required", ())) == set(each.get("properties", ()))
        for each in _objects(schema)
    )
