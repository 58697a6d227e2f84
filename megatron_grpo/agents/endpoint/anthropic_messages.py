"""Anthropic's Messages, in which a message is a list of blocks, and a tool's result is a block of a user's."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, AliasPath, BaseModel, Field, field_validator

from megatron_grpo.agents.conversation.dialogue import Turn
from megatron_grpo.agents.endpoint.api import Api, Json, named_event, refuse_chat_calls
from megatron_grpo.agents.endpoint.request import (
    MAX_TOOLS,
    ChatRequest,
    Content,
    RequestError,
    ResponseFormat,
    Stops,
    TranslatedRequest,
    type_of,
    validate,
)
from megatron_grpo.chat.template import reasoning_of
from megatron_grpo.records import Message

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}


class _Request(TranslatedRequest):
    refused: ClassVar = {
        **dict.fromkeys(("mcp_servers", "container"), "hosted tools are not supported"),
        **dict.fromkeys(("thread", "compaction"), "it is not supported; send the whole conversation each time"),
    }
    function_types, schema_field = (None, "custom"), "input_schema"

    stop: Stops | None = Field(None, validation_alias="stop_sequences")
    response_format: ResponseFormat | None = Field(
        None, validation_alias=AliasChoices(AliasPath("output_config", "format"), "output_format")
    )


class _Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[Any], Field(max_length=2 * MAX_TOOLS)]

    @field_validator("content", mode="before")
    @classmethod
    def _read_text(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _ToolUse(BaseModel):
    id: str
    name: str
    input: Any = None


class _ToolResult(BaseModel):
    tool_use_id: str
    content: Content = ""


class _Blocks(BaseModel):
    content: Content


class AnthropicMessages(Api):
    request_type, id_prefix = _Request, "msg_"

    def _add(self, messages: list[Message], sent: Any, place: str) -> None:
        refuse_chat_calls(sent, place, "a tool_use block")
        given, length = validate(_Message, sent, place), len(messages)
        shown, thoughts, calls = list[Json](), list[Json](), []
        for index, block in enumerate(given.content):
            kind, is_reply, here = type_of(block), given.role == "assistant", f"{place}.content.{index}"
            if kind == "text" or (kind == "thinking" and is_reply):
                if not isinstance(block.get(kind), str):
                    raise RequestError(f"{here}.{kind}", "it must be a string")
                (shown if kind == "text" else thoughts).append(block)
            elif kind == "image" and not is_reply:
                shown.append(block)
            elif kind == "tool_use" and is_reply:
                use = validate(_ToolUse, block, here)
                calls.append(self._tool_call(use.id, use.name, use.input))
            elif kind == "tool_result" and not is_reply:
                result = validate(_ToolResult, block, here)
                messages.append(self._message(role="tool", **result.content, tool_call_id=result.tool_use_id))
            else:
                raise RequestError(here, f"{kind} is not supported in a message of the role {given.role}")
        content = validate(_Blocks, {"content": shown}, place).content
        thought = "".join(block["thinking"] for block in thoughts)
        if content["content"] or len(messages) == length:
            messages.append(self._message(role=given.role, **content, reasoning_content=thought, tool_calls=calls))

    def answer(self, request: ChatRequest, turns: Sequence[Turn], reply_id: str) -> Json:
        (turn,) = turns
        message, blocks = turn.message, list[Json]()
        if thought := reasoning_of(message):  # clients drop thinking that has no signature
            blocks.append({"type": "thinking", "thinking": thought, "signature": reply_id})
        if message["content"] or "tool_calls" not in message:
            blocks.append({"type": "text", "text": message["content"]})
        for call in message.get("tool_calls", ()):
            function = call["function"]
            blocks.append(
                {"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]}
            )
        return {
            "id": reply_id,
            "type": "message",
            "role": "assistant",
            "model": request.model,
            "content": blocks,
            **_ending(turn),
            "usage": {"input_tokens": turn.prompt_tokens, "output_tokens": turn.completion_tokens},
        }

    def events(self, request: ChatRequest, answer: Json) -> Iterator[str]:
        ending = {name: answer[name] for name in ("stop_reason", "stop_sequence")}
        begun: Json = answer | dict.fromkeys(ending) | {"content": [], "usage": answer["usage"] | {"output_tokens": 0}}
        yield named_event("message_start", message=begun)
        for index, block in enumerate(answer["content"]):
            empty: Json = {name: "" for name in ("text", "thinking", "signature") if name in block}
            deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
            if "input" in block:
                empty, deltas = (
                    {"input": {}},
                    [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}],
                )
            yield named_event("content_block_start", index=index, content_block=block | empty)
            yield from (named_event("content_block_delta", index=index, delta=delta) for delta in deltas)
            yield named_event("content_block_stop", index=index)
        yield named_event("message_delta", delta=ending, usage=answer["usage"])
        yield named_event("message_stop")

    @staticmethod
    def error(status: int, code: str, message: str, field: str | None) -> Json:
        if code == "context_length_exceeded":  # this API has no codes, so its clients look for these words
            message = f"prompt is too long: {message}"
        error: Json = {"type": _ERROR_TYPES.get(status, "invalid_request_error"), "message": message}
        if field == "thread":  # with this, the client's tool runner goes on without one
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error}


def _ending(turn: Turn) -> Json:
    if "tool_calls" in turn.message:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    reason = "stop_sequence" if turn.stop else "max_tokens" if turn.finish_reason == "length" else "end_turn"
    return {"stop_reason": reason, "stop_sequence": turn.stop}


def refuse_prefill(request: ChatRequest) -> None:
    """The client would join its text to a reply that does not continue it."""
    if request.messages[-1]["role"] == "assistant":
        raise RequestError("messages", "prefill is not supported, so the last message must not be the assistant's")
