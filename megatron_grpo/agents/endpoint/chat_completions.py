"""OpenAI's chat completions."""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from megatron_grpo.agents.conversation.dialogue import Turn
from megatron_grpo.agents.endpoint.api import Api, Json
from megatron_grpo.agents.endpoint.request import MAX_TOOLS, Arguments, ChatRequest, Content, validate
from megatron_grpo.chat.template import reasoning_of
from megatron_grpo.records import Message


class _Function(BaseModel):
    name: str
    arguments: Arguments = None


class _ToolCall(BaseModel):
    type: Literal["function"] = "function"
    id: str = "000000000"
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: Annotated[list[_ToolCall], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    tool_call_id: str | None = None


class ChatCompletions(Api):
    request_type, id_prefix = ChatRequest, "chatcmpl-"

    def _add(self, messages: list[Message], sent: Any, place: str) -> None:
        given = validate(_Message, sent, place)
        calls = [self._tool_call(call.id, **vars(call.function)) for call in given.tool_calls or ()]
        messages.append(self._message(**vars(given) | given.content | {"tool_calls": calls}))

    def answer(self, request: ChatRequest, turns: Sequence[Turn], reply_id: str) -> Json:
        choices = [
            {"index": index, "message": _shown(turn.message), "logprobs": None, "finish_reason": _finish_reason(turn)}
            for index, turn in enumerate(turns)
        ]
        prompt, sampled = turns[0].prompt_tokens, sum(turn.completion_tokens for turn in turns)
        return {
            "id": reply_id,
            "object": "chat.completion",
            "created": int(time.time()),
            "model": request.model,
            "choices": choices,
            "usage": {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled},
        }

    def events(self, request: ChatRequest, answer: Json) -> Iterator[str]:
        def event(choices: list[Json], usage: dict[str, int] | None = None) -> str:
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


def _shown(message: Message) -> Message:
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
