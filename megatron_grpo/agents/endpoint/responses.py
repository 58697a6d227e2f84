"""OpenAI's Responses, in which a reply is several items: its thinking, its text and each of its calls."""

import json
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, ClassVar, Literal

from pydantic import AliasPath, BaseModel, Field, field_validator

from megatron_grpo.agents.conversation.dialogue import Turn
from megatron_grpo.agents.endpoint.api import Api, Json, named_event, refuse_chat_calls
from megatron_grpo.agents.endpoint.request import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Arguments,
    ChatRequest,
    Content,
    RequestError,
    ResponseFormat,
    Text,
    TranslatedRequest,
    type_of,
    validate,
)
from megatron_grpo.chat.template import reasoning_of
from megatron_grpo.records import Message

# The lists of parts in each kind of item, with the names of the events that open a part and carry its text.
_PARTS = {
    "message": [("content", "content_part", "output_text")],
    "reasoning": [
        ("summary", "reasoning_summary_part", "reasoning_summary_text"),
        ("content", "content_part", "reasoning_text"),
    ],
    "function_call": [],
}


class _Request(TranslatedRequest):
    refused: ClassVar = {
        "conversation": "stored conversations are not supported; use previous_response_id",
        "prompt": "stored prompts are not supported; use instructions",
        "background": "it is not supported",
    }
    function_types, schema_field = ("function",), "parameters"

    messages: list[Any] = Field([], max_length=MAX_MESSAGES, validation_alias="input")
    system: Text = Field("", validation_alias="instructions")
    max_tokens: int | None = Field(None, ge=1, validation_alias="max_output_tokens")
    response_format: ResponseFormat | None = Field(None, validation_alias=AliasPath("text", "format"))
    previous_response_id: str | None = None

    @field_validator("messages", mode="before")
    @classmethod
    def _read_text(cls, sent: Any) -> Any:
        return [{"role": "user", "content": sent}] if isinstance(sent, str) else sent


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = ""


class _Reasoning(BaseModel):
    content: Text = ""
    summary: Text = ""


class _Call(BaseModel):
    call_id: str
    name: str
    arguments: Arguments = None


class _Result(BaseModel):
    call_id: str
    output: Content


class Responses(Api):
    request_type, id_prefix, messages_field = _Request, "resp_", "input"

    def __init__(self) -> None:
        super().__init__()
        self._history: list[Message] = []  # it only grows, so that the responses of one conversation can share it
        self._responses: dict[str, tuple[list[Message], int, list[Json]]] = {}  # a history, its length, the output
        self._items: dict[str, Json] = {}
        self._call_before: dict[str, str] = {}  # in the same reply

    def _messages_of(self, request: ChatRequest) -> list[Message]:
        assert isinstance(request, _Request)
        if request.previous_response_id is None:
            return super()._messages_of(request)
        if request.previous_response_id not in self._responses:
            raise RequestError("previous_response_id", "it is not the id of a response in this episode")
        history, length, output = self._responses[request.previous_response_id]
        return self._extended(history[:length] + self._extended([], output), request.messages)

    def _add(self, messages: list[Message], sent: Any, place: str) -> None:
        kind = sent.get("type") if isinstance(sent, dict) else "message"
        if kind == "item_reference" or (kind is None and sent.keys() == {"id"}):
            if str(sent.get("id")) not in self._items:
                raise RequestError(f"{place}.id", "it is not the id of an item in this episode")
            self._add(messages, self._items[sent["id"]], place)
        elif kind in (None, "message"):
            refuse_chat_calls(sent, place, "a function_call item")
            given = validate(_Message, sent, place)
            if given.role == "assistant" and _lacks_text(messages):
                messages[-1] = messages[-1] | given.content
            else:
                messages.append(self._message(role=given.role, **given.content))
        elif kind == "reasoning":
            thought = validate(_Reasoning, sent, place)
            if text := thought.content or thought.summary:
                messages.append(self._message(role="assistant", content="", reasoning_content=text))
        elif kind == "function_call":
            self._add_call(messages, self._tool_call(**vars(validate(_Call, sent, place))), place)
        elif kind == "function_call_output":
            result = validate(_Result, sent, place)
            messages.append(self._message(role="tool", **result.output, tool_call_id=result.call_id))
        else:
            raise RequestError(f"{place}.type", f"{type_of(sent)} is not supported")

    def _add_call(self, messages: list[Message], call: Message, place: str) -> None:
        """Some clients put each result right after its call. The calls of one reply are joined again."""
        at = len(messages) - 1
        if before := self._call_before.get(call["id"]):
            reply = next((index for index in range(at, -1, -1) if messages[index]["role"] != "tool"), None)
            if reply is not None and any(each["id"] == before for each in messages[reply].get("tool_calls", [])[-1:]):
                at = reply
        if at < 0 or messages[at]["role"] != "assistant":
            messages.append(self._message(role="assistant", content="", tool_calls=[call]))
        elif len(calls := messages[at].get("tool_calls", [])) < MAX_TOOLS:
            messages[at] = messages[at] | {"tool_calls": [*calls, call]}
        else:
            raise RequestError(place, f"a reply may have {MAX_TOOLS} calls")

    def answer(self, request: ChatRequest, turns: Sequence[Turn], reply_id: str) -> Json:
        assert isinstance(request, _Request)
        (turn,) = turns
        status = "incomplete" if turn.finish_reason == "length" else "completed"
        output = [
            item | {"id": f"{prefix}_{reply_id.removeprefix(self.id_prefix)}{index}", "status": status}
            for index, (prefix, item) in enumerate(_output_items(turn.message))
        ]
        self._remember(reply_id, request.messages, output)
        return {
            "id": reply_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": request.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "previous_response_id": request.previous_response_id,
            "output": output,
            "parallel_tool_calls": True,
            "tool_choice": "auto" if request.may_call_tools else "none",
            "tools": [],  # not repeated, as every answer is kept for a retry
            "usage": {
                "input_tokens": turn.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": turn.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": turn.prompt_tokens + turn.completion_tokens,
            },
        }

    def events(self, request: ChatRequest, answer: Json) -> Iterator[str]:
        begun: Json = answer | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
        events: list[tuple[str, Json]] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
        for index, item in enumerate(answer["output"]):
            events += [(kind, fields | {"output_index": index}) for kind, fields in _item_events(item)]
        events.append((answer["status"], {"response": answer}))
        for number, (kind, fields) in enumerate(events):
            yield named_event(f"response.{kind}", sequence_number=number, **fields)

    def _remember(self, reply_id: str, messages: list[Message], output: list[Json]) -> None:
        if messages[: len(self._history)] != self._history:
            self._history = []
        self._history += messages[len(self._history) :]
        self._responses[reply_id] = self._history, len(messages), output
        self._items |= {item["id"]: item for item in output}
        calls = [item["call_id"] for item in output if "call_id" in item]
        self._call_before |= {call: before for before, call in pairwise(calls)}


def _lacks_text(messages: list[Message]) -> bool:
    """Whether the last message is a reply of which only the thinking or the calls have come."""
    last = messages[-1] if messages else {}
    return not last.get("content") and ("reasoning_content" in last or "tool_calls" in last)


def _output_items(message: Message) -> Iterator[tuple[str, Json]]:
    """Each with the prefix of its id. Some clients read thinking from `summary`, and others from `content`."""
    if thought := reasoning_of(message):
        summary, content = ([{"type": kind, "text": thought}] for kind in ("summary_text", "reasoning_text"))
        yield "rs", {"type": "reasoning", "summary": summary, "content": content}
    if message["content"] or "tool_calls" not in message:
        text = {"type": "output_text", "text": message["content"], "annotations": [], "logprobs": []}
        yield "msg", {"type": "message", "role": "assistant", "content": [text]}
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], json.dumps(call["function"]["arguments"])
        yield "fc", {"type": "function_call", "call_id": call["id"], "name": name, "arguments": arguments}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    lists, arguments = _PARTS[item["type"]], item.get("arguments")
    empty: Json = {"arguments": ""} if arguments else {field: [] for field, _, _ in lists}
    yield "output_item.added", {"item": item | empty | {"status": "in_progress"}}
    for field, part_event, text_event in lists:
        (part,), place = item[field], {"item_id": item["id"], f"{field}_index": 0}
        yield f"{part_event}.added", place | {"part": part | {"text": ""}}
        yield f"{text_event}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{text_event}.done", place | {"text": part["text"], "logprobs": []}
        yield f"{part_event}.done", place | {"part": part}
    if arguments:
        yield "function_call_arguments.delta", {"item_id": item["id"], "delta": arguments}
        yield "function_call_arguments.done", {"item_id": item["id"], "name": item["name"], "arguments": arguments}
    yield "output_item.done", {"item": item}
