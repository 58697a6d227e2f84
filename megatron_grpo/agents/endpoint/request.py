"""What a client may ask, in the words of chat completions. The other APIs are translated into these."""

import json
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from megatron_grpo.chat.image_parts import is_image_part, read_parts
from megatron_grpo.chat.parsing.arguments import read_json
from megatron_grpo.chat.tools import Tool
from megatron_grpo.records import Message, Sampling

_Model = TypeVar("_Model", bound=BaseModel)
# Settings that we do not follow, with the values that ask for nothing else than we do.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "top_k": (-1,),
    "repetition_penalty": (1,),
    "parallel_tool_calls": (True,),
    "tool_choice": ("auto", "none", {"type": "auto"}, {"type": "none"}),
    "truncation": ("disabled",),
}
_HARMLESS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "include"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
}
MAX_MESSAGES, MAX_TOOLS, MAX_FIELDS = 32_768, 1024, 256  # of a request; far more would hold up every other episode


class RequestError(Exception):
    def __init__(self, field: str | None, problem: str) -> None:
        super().__init__(f"{field or 'the body'}: {problem}")
        self.field = field


def validate(kind: type[_Model], value: Any, place: str = "") -> _Model:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        raise RequestError(".".join(map(str, (place, *problem["loc"]))).lstrip(".") or None, problem["msg"]) from None


def type_of(part: Any) -> str:
    """Its `type`, cut to fit in an error."""
    return str(part.get("type") if isinstance(part, dict) else type(part).__name__)[:60]


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    for part in content:
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            raise ValueError(f"only text is supported, not {type_of(part)}")
    return "".join(part["text"] for part in content)


def _read_content(content: Any) -> Message:
    if not isinstance(content, list):
        if not isinstance(content, str | None):
            raise ValueError("it must be a string or a list of parts")
        return {"content": content or ""}
    for part in content:
        if not is_image_part(part) and not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            raise ValueError(f"only text and images are supported, not {type_of(part)}")
    return read_parts(content)


def _read_arguments(arguments: Any) -> Any:
    """Chat templates expect an object."""
    with suppress(ValueError):
        return read_json(arguments) if isinstance(arguments, str) else arguments
    return arguments


Text = Annotated[str, BeforeValidator(_join_parts)]
Content = Annotated[Any, BeforeValidator(_read_content), Field(validate_default=True)]  # as `joined` gives it
Arguments = Annotated[Any, BeforeValidator(_read_arguments)]
_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Stops = Annotated[list[_Stop], Field(max_length=64, fail_fast=True)]


class _Schema(BaseModel):
    description: str | None = None
    definition: Any = Field(None, alias="schema")


class ResponseFormat(_Schema):
    """Chat completions have the schema under `json_schema`, and the other APIs beside `type`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None

    def instruction(self) -> str:
        if self.type == "text":
            return ""
        if (schema := self.json_schema or self).definition is None:
            return "Give your answer as one JSON object, and nothing else."
        lines = ["Give your answer as JSON that follows this schema, and nothing else.", schema.description]
        return "\n".join([*filter(None, lines), json.dumps(schema.definition, ensure_ascii=False)])


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")
    refused: ClassVar[dict[str, str]] = {"functions": "send them as tools"}  # fields, each with the advice

    model: str = ""
    messages: list[Any] = Field(min_length=1, max_length=MAX_MESSAGES)  # `Api.read` checks each
    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    response_format: ResponseFormat | None = None
    stop: _Stop | Stops | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int | None = Field(None, ge=1)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @field_validator("tools")
    @classmethod
    def _check_tools(cls, tools: list[Tool] | None) -> list[Tool] | None:
        translated = list(map(cls._as_chat_tool, tools or ()))
        for sent, tool in zip(tools or (), translated, strict=True):
            if not isinstance(tool.get("function"), dict) or not isinstance(tool["function"].get("name"), str):
                raise ValueError(f"each tool must be a function with a name, unlike one of the type {type_of(sent)}")
        return translated or None

    @classmethod
    def _as_chat_tool(cls, tool: Tool) -> Tool:
        return tool

    @property
    def conversation(self) -> list[Message]:
        return self.messages

    def role(self, served: str) -> str | None:
        """What follows our model's name. An agent may send any other name, such as `qwen2.5:7b`, which has none."""
        name, _, role = self.model.partition(":")
        return role if role and name.rpartition("/")[2] == served else None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def may_call_tools(self) -> bool:
        return (self.model_extra or {}).get("tool_choice") not in ("none", {"type": "none"})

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


class TranslatedRequest(ChatRequest):
    """Responses and Messages have one reply, a system prompt apart from the messages, and tools that are not nested."""

    function_types: ClassVar[tuple[str | None, ...]]  # of the tools that the client runs itself
    schema_field: ClassVar[str]

    system: Text = ""
    n: Literal[1] | None = None

    @classmethod
    def _as_chat_tool(cls, tool: Tool) -> Tool:
        if "function" in tool:
            raise ValueError(f"a tool has its name and {cls.schema_field} at its top, not under `function`")
        if tool.get("type") not in cls.function_types:
            return {}
        function = {
            "name": tool.get("name"),
            "description": tool.get("description"),
            "parameters": tool.get(cls.schema_field),
            "strict": tool.get("strict") or None,
        }
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}

    @property
    def conversation(self) -> list[Message]:
        return [{"role": "system", "content": self.system}, *self.messages] if self.system else self.messages
