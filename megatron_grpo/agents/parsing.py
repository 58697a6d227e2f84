"""From the ids that were sampled to an assistant message, with its reasoning and its tool calls."""

import json
import re
from typing import Any, NamedTuple

from megatron_grpo.agents.call_formats import CALL_FORMATS
from megatron_grpo.data import Codec
from megatron_grpo.data.chat import REASONING_FIELDS
from megatron_grpo.data.harmony import HarmonyMessage, said
from megatron_grpo.data.tools import Tool, function_of
from megatron_grpo.records import Completion, Message

_PROMPT_TAIL = 32  # tokens; they hold all that a template writes of a reply
_CALL_TAG = re.compile(r"</?tool_call>|<function[= ]|<｜tool▁calls?▁\w+｜>|<\|tool_calls?_\w+\|>")
_PARAMETER_TAGS = {"<parameter=": "</parameter>", "<arg_key>": "</arg_value>"}
_THINKING = {"open": "<think>", "close": "</think>", "repeats": True, "join": "\n"}


class Parsed(NamedTuple):
    message: Message
    malformed: str | None = None  # what is wrong with a tool call, which then stays in the content


class ReplyParser:
    def __init__(self, codec: Codec) -> None:
        self._codec, self._own_template = codec, getattr(codec.tokenizer, "response_template", None)

    def knows_calls(self, tools: list[Tool]) -> bool:
        return bool(self._codec.harmony or self._own_template or self._call_format(tools))

    def as_text(self, completion: Completion) -> Parsed:
        if harmony := self._codec.harmony:  # its template would show thinking in the content as part of the answer
            parts = harmony.parts(completion.ids)
            return Parsed(_harmony_message(said(parts), [part for part in parts if part.is_thought]))
        return Parsed({"role": "assistant", "content": self._codec.decode(completion.ids)})

    def parse(self, completion: Completion, prompt_ids: list[int], tools: list[Tool] | None) -> Parsed:
        """Calls are looked for only if there are `tools`, and the reply was not cut off."""
        plain = self.as_text(completion).message
        tools = tools if completion.finish_reason == "stop" else None
        try:
            if harmony := self._codec.harmony:
                return Parsed((tools and _harmony_calls(harmony.parts(completion.ids))) or plain)
            found = self._fields(completion.ids, prompt_ids[-_PROMPT_TAIL:], plain["content"], tools)
            calls = [_to_call(call) for item in found.get("tool_calls", ()) for call in _listed(item)]
            if tools and _CALL_TAG.search(source := self._source(tools)):
                _check_tags(found.get("content", ""), plain["content"].rpartition("</think>")[2], source)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            return Parsed(plain, f"{error.__cause__ or error!s:.200}" if tools else None)
        reasoning = {name: found[name] for name in REASONING_FIELDS if name in found}
        if (calls and not tools) or not (calls or reasoning):
            return Parsed(plain)
        content = found.get("content", "")
        if reasoning and not self._own_template and "reasoning_content" not in self._source(tools):
            if not calls:  # a template that does not read the field expects the thinking in the content
                return Parsed(plain)
            reasoning, content = {}, "".join(plain["content"].partition("</think>")[:2]) + content
        return Parsed(plain | {"content": content} | reasoning | ({"tool_calls": calls} if calls else {}))

    def _fields(self, ids: list[int], prompt_tail: list[int], text: str, tools: list[Tool] | None) -> dict[str, Any]:
        tokenizer = self._codec.tokenizer
        if self._own_template:
            known = [token for token in ids if token < len(tokenizer)]
            return dict(tokenizer.parse_response(known, prefix=prompt_tail, tools=tools))
        fields: dict[str, Any] = {}
        if tools:
            fields["tool_calls"] = self._call_format(tools) | {"repeats": True}
        is_open = self._codec.spell(prompt_tail).rstrip().endswith("<think>")
        knows_thinking = any(sign in self._source(tools) for sign in ("reasoning_content", "</think>"))
        thinks = knows_thinking and (is_open or text.lstrip().startswith("<think>"))
        if thinks:
            fields["reasoning_content"] = _THINKING
        if not fields or not (shown := self._codec.without_control_tokens(ids)):
            return {}
        template = {"start_anchor_pattern": r"\A", "fields": fields | {"content": {"repeats": True, "join": ""}}}
        found = tokenizer.parse_response(shown, template, prefix="<think>" if thinks and is_open else "", tools=tools)
        return ({"reasoning_content": ""} if thinks else {}) | dict(found)

    def _call_format(self, tools: list[Tool]) -> dict[str, Any]:
        source = self._source(tools)
        return next((field for sign, field in CALL_FORMATS.items() if sign in source), {})

    def _source(self, tools: list[Tool] | None) -> str:
        return self._codec.template.source(tools)


def _harmony_message(content: str, thoughts: list[HarmonyMessage]) -> Message:
    thinking = "\n".join(part.text for part in thoughts)
    return {"role": "assistant", "content": content} | ({"thinking": thinking} if thinking else {})


def _harmony_calls(parts: list[HarmonyMessage]) -> Message | None:
    """The template takes no content beside thinking and a call, so a preamble joins the thinking."""
    calls = [
        _to_call({"name": part.recipient.removeprefix("functions."), "arguments": part.text})
        for part in parts
        if part.recipient
    ]
    rest = [part for part in parts if not part.recipient]
    return _harmony_message("", rest) | {"tool_calls": calls} if calls else None


def _check_tags(content: str, answer: str, source: str) -> None:
    """The parser passes over a call that does not open as it should, and over a parameter that is never closed."""
    if stray := _CALL_TAG.search(content):
        raise ValueError(f"{stray[0]!r} is not part of a call in the right form")
    for opening, closing in _PARAMETER_TAGS.items():
        if opening in source and _CALL_TAG.search(answer) and answer.count(opening) > answer.count(closing):
            raise ValueError("a parameter is not closed")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) and value else [value]


def _to_call(value: Any) -> dict[str, Any]:
    function = function_of(value) if isinstance(value, dict) else {}
    arguments = function.get("arguments", function.get("parameters")) or {}
    if isinstance(arguments, str):  # as OpenAI writes them
        arguments = json.loads(arguments)
    if not isinstance(function.get("name"), str) or not isinstance(arguments, dict):
        raise ValueError("it needs a name, and an object of arguments")
    call = {"type": "function", "function": {"name": function["name"].strip(), "arguments": arguments}}
    # Kimi finds a call's result by the id that it wrote.
    return call | {"id": value["id"]} if str(value.get("id")).startswith("functions.") else call
