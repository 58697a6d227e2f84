"""From the ids that were sampled to an assistant message, with its reasoning and its tool calls."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from megatron_grpo.chat.codec import Codec
from megatron_grpo.chat.harmony import HarmonyMessage, said
from megatron_grpo.chat.parsing.arguments import read_json
from megatron_grpo.chat.parsing.call_formats import CALL_FORMATS, CallFormat, Cursor, ToolCall, calls_in, to_call
from megatron_grpo.chat.template import REASONING_FIELDS
from megatron_grpo.chat.tools import Tool
from megatron_grpo.records import Completion, Message

_PROMPT_TAIL = 32  # tokens; they hold all that a template writes of a reply
_THOUGHT_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
}
_REASONING_TAGS = ("<think>", "<|channel>thought")  # those that templates write around `reasoning_content`
_THOUGHT_TAG = "|".join(map(re.escape, [*_THOUGHT_TAGS, *_THOUGHT_TAGS.values()]))


class Parsed(NamedTuple):
    message: Message
    malformed: str | None = None  # what is wrong with a tool call, which then stays in the content


class _Parts(NamedTuple):
    thought: str  # the think block with which the reply begins, tags and all
    answer: str  # the rest, without the calls
    calls: list[ToolCall]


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
        read: Callable[..., Message] = self._read_by_grammar
        if self._codec.harmony:
            read = self._read_harmony
        elif self._own_template and not self._has_grammar(tools):
            read = self._read_by_own_template
        try:
            return Parsed(plain | read(completion.ids, prompt_ids[-_PROMPT_TAIL:], tools))
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            return Parsed(plain, f"{error.__cause__ or error!s:.200}" if tools else None)

    def _read_by_grammar(self, ids: list[int], prompt_tail: list[int], tools: list[Tool] | None) -> Message:
        source, call_format = self._source(tools), self._call_format(tools) if tools else None
        opened = next(filter(self._codec.spell(prompt_tail).rstrip().endswith, _THOUGHT_TAGS), "")
        thought, answer, calls = _split(self._spell(ids), opened, call_format, tools or [])
        if not calls:
            thought, answer, _ = _split(self._codec.decode(ids), opened, None, [])
        else:  # an argument keeps its control tokens, but no content has any
            for token in set(ids).difference(self._codec.without_control_tokens(ids)):
                thought, answer = (text.replace(self._codec.spell([token]), "") for text in (thought, answer))
        message: Message = {"content": thought + answer}
        tag = next(filter((opened + thought).lstrip().startswith, _REASONING_TAGS), None)
        if tag and "reasoning_content" in source:
            reasoning = thought.strip().removeprefix(tag).removesuffix(_THOUGHT_TAGS[tag]).strip()
            message = {"content": answer.lstrip("\n").rstrip(), "reasoning_content": reasoning}
        return message | {"content": message["content"].rstrip(), "tool_calls": calls} if calls else message

    def _read_harmony(self, ids: list[int], _: list[int], tools: list[Tool] | None) -> Message:
        """The template takes no content beside thinking and a call, so a preamble joins the thinking."""
        assert self._codec.harmony
        addressed = [part for part in self._codec.harmony.parts(ids, self._spell) if part.recipient and tools]
        if not all(part.channel for part in addressed):
            raise ValueError("its header names no channel")
        calls = [to_call(part.recipient.removeprefix("functions."), part.text) for part in addressed]
        rest = [part for part in self._codec.harmony.parts(ids) if not part.recipient]
        return _harmony_message("", rest) | {"tool_calls": calls} if calls else {}

    def _read_by_own_template(self, ids: list[int], prompt_tail: list[int], tools: list[Tool] | None) -> Message:
        tokenizer = self._codec.tokenizer
        known = [token for token in ids if token < len(tokenizer)]
        found: dict[str, Any] = tokenizer.parse_response(known, prefix=prompt_tail, tools=tools)
        calls = [call for item in found.get("tool_calls", ()) for call in calls_in(read_json(json.dumps(item)))]
        reasoning = {name: found[name] for name in REASONING_FIELDS if name in found}
        if (calls and not tools) or not (calls or reasoning):
            return {}
        return {"content": found.get("content", "")} | reasoning | ({"tool_calls": calls} if calls else {})

    def _has_grammar(self, tools: list[Tool] | None) -> bool:
        """Whether the tokenizer's own template describes a format that we know. Its patterns cut calls short."""
        call_format = self._call_format(tools)
        described = json.dumps(self._own_template, ensure_ascii=False).replace("\\\\", "")
        return bool(call_format and re.search(call_format.opening, described))

    def _call_format(self, tools: list[Tool] | None) -> CallFormat | None:
        source = self._source(tools)
        return next((each for each in CALL_FORMATS if re.search(each.sign, source)), None)

    def _source(self, tools: list[Tool] | None) -> str:
        return self._codec.template.source(tools)

    def _spell(self, ids: list[int]) -> str:
        return self._codec.spell(ids[:-1] if ids and ids[-1] in self._codec.silent_stops else ids)


def _split(text: str, opened: str, call_format: CallFormat | None, tools: list[Tool]) -> _Parts:
    """Read from left to right, so that a tag inside a thought or a call is text. The prompt ended with `opened`."""
    start = 0
    if tag := opened or next(filter(text.lstrip().startswith, _THOUGHT_TAGS), ""):
        start = _end_of_thought(text, tag, 0) or len(text)
    thought, rest = text[:start], text[start:]
    if not call_format:
        return _Parts(thought, rest, [])
    landmarks = re.compile(f"(?P<call>{call_format.opening})|(?P<debris>{call_format.debris})|{_THOUGHT_TAG}")
    answer, calls, place = "", list[ToolCall](), 0
    while found := landmarks.search(rest, place):
        if found["call"] is not None:
            answer += rest[place : found.start()]
            calls += call_format.read(cursor := Cursor(rest, found.end(), tools))
            place = cursor.place
        elif found["debris"] is not None:
            raise ValueError(f"{found[0]!r} is not part of a call in the right form")
        elif found[0] in _THOUGHT_TAGS:
            end = _end_of_thought(rest, found[0], found.end()) or found.end()  # if it never ends, it is only a word
            answer, place = answer + rest[place:end], end
        elif calls:
            raise ValueError(f"a call comes before {found[0]}, and so may be part of the thinking")
        else:
            answer, place = answer + rest[place : found.end()], found.end()
    return _Parts(thought, answer + rest[place:], calls)


def _end_of_thought(text: str, tag: str, start: int) -> int | None:
    closing = _THOUGHT_TAGS[tag]
    return place + len(closing) if (place := text.find(closing, start)) >= 0 else None


def _harmony_message(content: str, thoughts: list[HarmonyMessage]) -> Message:
    thinking = "\n".join(part.text for part in thoughts)
    return {"role": "assistant", "content": content} | ({"thinking": thinking} if thinking else {})
