"""What the three APIs share: reading one episode's requests into messages, as a chat template takes them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from pydantic_core import from_json

from megatron_grpo.agents.conversation.dialogue import Turn
from megatron_grpo.agents.endpoint.request import MAX_FIELDS, MAX_MESSAGES, ChatRequest, RequestError, validate
from megatron_grpo.records import Message

Json = dict[str, Any]


class Api(ABC):
    """Each request repeats the messages of the one before, which are not checked again."""

    request_type: ClassVar[type[ChatRequest]]
    id_prefix: ClassVar[str]
    messages_field: ClassVar[str] = "messages"

    def __init__(self) -> None:
        self._sent: list[Any] = []
        self._read: list[Message] = []
        self._names: dict[str, str] = {}  # of tools, by the id of a call
        self._new_calls = 0  # in the request that is being read

    def read(self, body: bytes) -> ChatRequest:
        try:
            fields = from_json(body)
        except ValueError as error:
            raise RequestError(None, f"invalid JSON: {error}") from None
        if isinstance(fields, dict) and len(fields) > MAX_FIELDS:
            raise RequestError(None, f"it has over {MAX_FIELDS} fields")
        request = validate(self.request_type, fields)
        for name, advice in request.refused.items():
            if fields.get(name):
                raise RequestError(name, advice)
        request.messages = self._messages_of(request)
        if not request.messages:
            raise RequestError(self.messages_field, "it has no message")
        return request

    @abstractmethod
    def answer(self, request: ChatRequest, turns: Sequence[Turn], reply_id: str) -> Json: ...

    @abstractmethod
    def events(self, request: ChatRequest, answer: Json) -> Iterator[str]:
        """The same answer as a stream."""

    @staticmethod
    def error(status: int, code: str, message: str, field: str | None) -> Json:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": field, "code": code}}

    @abstractmethod
    def _add(self, messages: list[Message], sent: Any, place: str) -> None:
        """Add what one entry of the request says. Earlier requests share the messages, so replace one to change it."""

    def _messages_of(self, request: ChatRequest) -> list[Message]:
        sent = request.messages
        known = len(self._sent) if sent[: len(self._sent)] == self._sent else 0
        self._sent, self._read = sent, self._extended(self._read if known else [], sent, known)
        return self._read

    def _extended(self, messages: list[Message], sent: list[Any], start: int = 0) -> list[Message]:
        messages, self._new_calls = messages[:], 0
        for index in range(start, len(sent)):
            self._add(messages, sent[index], f"{self.messages_field}.{index}")
            if len(messages) > MAX_MESSAGES:
                raise RequestError(self.messages_field, f"they make over {MAX_MESSAGES} messages")
        return messages

    def _tool_call(self, call_id: str, name: str, arguments: Any) -> Message:
        self._names[call_id] = name
        self._new_calls += 1
        if self._new_calls > MAX_MESSAGES:
            raise RequestError(self.messages_field, f"they have over {MAX_MESSAGES} tool calls")
        return {"type": "function", "id": call_id, "function": {"name": name, "arguments": arguments}}

    def _message(self, **fields: Any) -> Message:
        """Without its empty fields. A tool's result gets the tool's name, which some templates show."""
        message = {key: value for key, value in fields.items() if value or key == "content"}
        if message.get("tool_call_id") in self._names:
            message.setdefault("name", self._names[message["tool_call_id"]])
        return message


def refuse_chat_calls(sent: Any, place: str, own_form: str) -> None:
    """A message in the form of chat completions would otherwise lose its calls."""
    if isinstance(sent, dict) and sent.get("tool_calls"):
        raise RequestError(f"{place}.tool_calls", f"this API takes each call as {own_form}")


def named_event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"
