"""OpenAI's chat completions: what a client may ask, and the form of the answer."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from megatron_grpo.agents.dialogue import Turn
from megatron_grpo.records import Message, Sampling

# Settings that we do not follow, with the values that ask for nothing else than we do.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "top_k": (-1,),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "parallel_tool_calls": (True,),
    "tool_choice": ("auto", "none"),
}
_HARMLESS = {"user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}


class _Function(BaseModel):
    name: str
    arguments: Any = None

    @field_validator("arguments")
    @classmethod
    def _read_json(cls, arguments: Any) -> Any:
        """Chat templates expect an object."""
        with suppress(ValueError, TypeError, RecursionError):
            return json.loads(arguments)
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
    tool_calls: list[_ToolCall] | None = None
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


_Stop = Annotated[str, Field(min_length=1, max_length=1024)]


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str = ""
    messages: list[_Message] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=64)] | None = None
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
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def may_call_tools(self) -> bool:
        return (self.model_extra or {}).get("tool_choice") != "none"

    def conversation(self, knows_developer: bool) -> list[Message]:
        messages = [
            {key: value for key, value in message.model_dump().items() if value or key == "content"}
            for message in self.messages
        ]
        names = {call["id"]: call["function"]["name"] for message in messages for call in message.get("tool_calls", ())}
        for message in messages:
            if message["role"] == "developer" and not knows_developer:
                message["role"] = "system"
            if message.get("tool_call_id") in names:
                message.setdefault("name", names[message["tool_call_id"]])
        return messages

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
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"content": message["content"] or None, "tool_calls": calls} if calls else message


def _finish_reason(turn: Turn) -> str:
    return "tool_calls" if "tool_calls" in turn.message else turn.finish_reason
