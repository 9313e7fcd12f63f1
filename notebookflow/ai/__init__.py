"""Language models in a flow: a recorded chat effect, token budgets, and map-reduce."""

from notebookflow.ai.chatting import Chat, chat
from notebookflow.ai.endpoint import InvalidReply, ModelError, ModelUnavailable
from notebookflow.ai.reducing import map_reduce
from notebookflow.ai.tokens import chunk, estimate_tokens

__all__ = ["Chat", "InvalidReply", "ModelError", "ModelUnavailable", "chat", "chunk", "estimate_tokens", "map_reduce"]
