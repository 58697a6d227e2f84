"""OpenAI's chat completions: what a client may ask, and the form of the answer."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import from_json

from megatron_grpo.agents.conversation.dialogue import Turn
from megatron_grpo.chat.parsing.arguments import read_json
from megatron_grpo.chat.template import reasoning_of
from megatron_grpo.records import Message, Sampling

_Model = TypeVar("_Model", bound=BaseModel)
# Settings that we do not follow, with the values that ask for nothing else than we do.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "top_k": (-1,),
    "repetition_penalty": (1,),
    "parallel_tool_calls": (True,),
    "tool_choice": ("auto", "none"),
}
_HARMLESS = {"user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}
MAX_MESSAGES, MAX_TOOLS, MAX_FIELDS = 32_768, 1024, 256  # of a request; far more would hold up every other episode


class RequestError(Exception):
    def __init__(self, field: str | None, problem: str) -> None:
        super().__init__(f"{field or 'the body'}: {problem}")
        self.field = field


class _Function(BaseModel):
    name: str
    arguments: Any = None

    @field_validator("arguments")
    @classmethod
    def _read_json(cls, arguments: Any) -> Any:
        """Chat templates expect an object."""
        with suppress(ValueError):
            return read_json(arguments) if isinstance(arguments, str) else arguments
        return arguments


class _ToolCall(BaseModel):
    type: Literal["function"] = "function"
    id: str = "000000000"
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: Annotated[list[_ToolCall], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return "" if content is None else content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("only text is supported")
        return "".join(part["text"] for part in content)


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Schema(BaseModel):
    description: str | None = None
    definition: Any = Field(None, alias="schema")


class _ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None

    def instruction(self) -> str:
        if self.type == "text":
            return ""
        if not self.json_schema or self.json_schema.definition is None:
            return "Give your answer as one JSON object, and nothing else."
        schema = json.dumps(self.json_schema.definition, ensure_ascii=False)
        lines = ["Give your answer as JSON that follows this schema, and nothing else.", self.json_schema.description]
        return "\n".join([*filter(None, lines), schema])


_Stop = Annotated[str, Field(min_length=1, max_length=1024)]


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str = ""
    messages: list[Any] = Field(min_length=1, max_length=MAX_MESSAGES)  # `RequestReader` checks each
    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    response_format: _ResponseFormat | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=64, fail_fast=True)] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int | None = Field(None, ge=1)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @field_validator("tools")
    @classmethod
    def _check_tools(cls, tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        for tool in tools or ():
            if not isinstance(tool.get("function"), dict) or not isinstance(tool["function"].get("name"), str):
                raise ValueError("each tool must be a function with a name")
        return tools or None

    @property
    def role(self) -> str | None:
        return self.model.partition(":")[2] or None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def may_call_tools(self) -> bool:
        return (self.model_extra or {}).get("tool_choice") != "none"

    def with_format(self, messages: list[Message]) -> list[Message]:
        """Forcing the format on the sampler would bias the update, so the first message asks for it."""
        if not (instruction := self.response_format and self.response_format.instruction()):
            return messages
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{instruction}"}, *messages[1:]]

    def overridden(self, sampling: Sampling) -> set[str]:
        """The settings that ask for other samples than the run draws."""
        followed = _NEUTRAL | {"temperature": (sampling.temperature,), "top_p": (sampling.top_p,)}
        return {
            name
            for name, value in (self.model_extra or {}).items()
            if value is not None
            and name not in _HARMLESS
            and value not in followed.get(name, () if name == "seed" else (0, {}, []))
        }


class RequestReader:
    """Reads one episode's requests. Each repeats the messages of the one before, which are not checked again."""

    def __init__(self) -> None:
        self._sent: list[Any] = []
        self._read: list[Message] = []
        self._names: dict[str, str] = {}  # of tools, by the id of a call

    def read(self, body: bytes) -> ChatRequest:
        try:
            fields = from_json(body)
        except ValueError as error:
            raise RequestError(None, f"invalid JSON: {error}") from None
        if isinstance(fields, dict) and len(fields) > MAX_FIELDS:
            raise RequestError(None, f"it has over {MAX_FIELDS} fields")
        request = _validate(ChatRequest, fields)
        if (request.model_extra or {}).get("functions"):
            raise RequestError("functions", "send them as tools")
        sent = request.messages
        messages = self._read[:] if sent[: len(self._sent)] == self._sent else []
        calls = 0
        for index in range(len(messages), len(sent)):
            messages.append(self._message(sent[index], index))
            if (calls := calls + len(messages[-1].get("tool_calls", ()))) > MAX_MESSAGES:
                raise RequestError("messages", f"they have over {MAX_MESSAGES} tool calls")
        self._sent, self._read = sent, messages
        request.messages = messages
        return request

    def _message(self, sent: Any, index: int) -> Message:
        fields = _validate(_Message, sent, "messages", index).model_dump()
        message = {key: value for key, value in fields.items() if value or key == "content"}
        self._names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message.get("tool_call_id") in self._names:
            message.setdefault("name", self._names[message["tool_call_id"]])
        return message


def _validate(kind: type[_Model], value: Any, *place: str | int) -> _Model:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        raise RequestError(".".join(map(str, (*place, *problem["loc"]))) or None, problem["msg"]) from None


def completion(request: ChatRequest, turns: Sequence[Turn], identifier: str) -> dict[str, Any]:
    choices = [
        {"index": index, "message": _message(turn.message), "logprobs": None, "finish_reason": _finish_reason(turn)}
        for index, turn in enumerate(turns)
    ]
    prompt, sampled = turns[0].prompt_tokens, sum(turn.completion_tokens for turn in turns)
    return {
        "id": identifier,
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": choices,
        "usage": {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled},
    }


def events(request: ChatRequest, answer: dict[str, Any]) -> Iterator[str]:
    """The same answer as a stream."""

    def event(choices: list[dict[str, Any]], usage: dict[str, int] | None = None) -> str:
        chunk = answer | {"object": "chat.completion.chunk", "choices": choices, "usage": usage}
        return f"data: {json.dumps(chunk)}\n\n"

    for choice in answer["choices"]:
        calls = [call | {"index": index} for index, call in enumerate(choice["message"].get("tool_calls", ()))]
        delta = choice["message"] | ({"tool_calls": calls} if calls else {})
        yield event([{"index": choice["index"], "delta": delta, "finish_reason": None}])
        yield event([{"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}])
    if request.stream_options and request.stream_options.include_usage:
        yield event([], answer["usage"])
    yield "data: [DONE]\n\n"


def _message(message: Message) -> Message:
    """Each client reads the thinking under a name of its own."""
    if reasoning := reasoning_of(message):
        message = message | dict.fromkeys(("reasoning", "reasoning_content"), reasoning)
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"content": message["content"] or None, "tool_calls": calls} if calls else message


def _finish_reason(turn: Turn) -> str:
    return "tool_calls" if "tool_calls" in turn.message else turn.finish_reason
