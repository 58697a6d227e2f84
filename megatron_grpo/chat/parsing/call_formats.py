"""The grammar of each family's tool calls. A reader takes all of a call or raises ValueError; it skips nothing."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from megatron_grpo.chat.parsing.arguments import MAX_DEPTH, read_json, read_json_at, typed, without_repeats
from megatron_grpo.chat.tools import Tool, function_of

ToolCall = dict[str, Any]
_GEMMA_STRING = r'<\|"\|>((?s:.*?))<\|"\|>'


class Cursor:
    """A place in a reply. It passes over white space before whatever it takes."""

    def __init__(self, text: str, place: int, tools: list[Tool]) -> None:
        self.text, self.place, self._tools = text, place, tools

    def take(self, pattern: str) -> re.Match[str] | None:
        if match := re.compile(rf"\s*+(?:{pattern})").match(self.text, self.place):
            self.place = match.end()
        return match

    def expect(self, pattern: str, shown: str | None = None) -> re.Match[str]:
        if match := self.take(pattern):
            return match
        rest = self.text[self.place :].strip()
        raise ValueError(f"expected {shown or pattern}, not {f'{rest[:30]!r}' if rest else 'the end of the reply'}")

    def json(self) -> Any:
        self.take("")
        value, self.place = read_json_at(self.text, self.place)
        return value

    def text_until(self, closing: str, follower: str, opening: str) -> str:
        """Bare text has no escapes, so it ends at the first `closing` that the rest of a call follows.

        If another argument's `opening` comes before that, the model may have left this one open.
        """
        end = re.compile(rf"{closing}(?=\s*+(?:{follower}))").search(self.text, self.place)
        if not end or re.compile(opening).search(self.text, self.place, end.start()):
            raise ValueError(f"an argument is not closed with {closing}")
        text, self.place = self.text[self.place : end.start()], end.end()
        return text

    def call_from_texts(self, name: str, texts: list[tuple[str, str]]) -> ToolCall:
        function = next((each for each in map(function_of, self._tools) if each["name"] == name), {})
        schema = function.get("parameters") or function.get("input_schema") or function.get("inputSchema")
        return to_call(name, {key: typed(text, key, schema) for key, text in without_repeats(texts).items()})


class CallFormat(NamedTuple):
    sign: str  # matches the source of a chat template that has this format
    opening: str  # matches where calls begin
    read: Callable[[Cursor], Iterator[ToolCall]]  # from just after the opening
    debris: str = "(?!)"  # outside a call, it shows one that the model got wrong


def to_call(name: Any, arguments: Any) -> ToolCall:
    if isinstance(arguments, str):  # as OpenAI writes them
        arguments = read_json(arguments or "{}")
    if not isinstance(name, str) or not name.strip() or not isinstance(arguments, dict | None):
        raise ValueError("it needs a name, and an object of arguments")
    return {"type": "function", "function": {"name": name.strip(), "arguments": arguments or {}}}


def calls_in(value: Any) -> Iterator[ToolCall]:
    """The calls in an object with a name and arguments, or in a list of such objects."""
    for item in value if isinstance(value, list) and value else [value]:
        function = function_of(item) if isinstance(item, dict) else {}
        key = "arguments" if "arguments" in function else "parameters"
        call = to_call(function.get("name"), function.get(key))
        if others := {*function, *item} - {"name", key, "type", "id"} - ({"function"} - function.keys()):
            raise ValueError(f"{min(others)!r:.60} stands outside the object of arguments")
        yield call


def _json(cursor: Cursor) -> Iterator[ToolCall]:
    yield from calls_in(cursor.json())


def _tagged_json(cursor: Cursor) -> Iterator[ToolCall]:
    yield from _json(cursor)
    cursor.expect("</tool_call>")


def _whole_reply(cursor: Cursor) -> Iterator[ToolCall]:
    yield from _json(cursor)
    cursor.expect(r"\Z", "the end of the reply")


def _function_tags(cursor: Cursor) -> Iterator[ToolCall]:
    parameter, follower = r"<parameter=([^<>\n]+)>", r"<parameter=|</function>\s*(?:</tool_call>|<function=)"
    while True:
        name = cursor.expect(r"<function=([^<>\n]+)>", "<function=name>")[1].strip()
        if cursor.take(r"(?=\{)"):
            yield to_call(name, cursor.json())
        else:
            texts = []
            while key := cursor.take(parameter):
                text = cursor.text_until("</parameter>", follower, r"<parameter[ =][^<>\n]*>")
                texts.append((key[1], text.removeprefix("\n").removesuffix("\n")))
            yield cursor.call_from_texts(name, texts)
        cursor.expect("</function>")
        if cursor.take("</tool_call>"):
            return


def _argument_tags(cursor: Cursor) -> Iterator[ToolCall]:
    name = cursor.expect(r"[^\s<{]+", "the tool's name")[0].strip()
    between = r"</arg_key>\s*<arg_value>"
    if cursor.take(r"(?=\{)"):
        yield to_call(name, cursor.json())
    else:
        texts = []
        while key := cursor.take(f"<arg_key>([^<]*){between}"):
            texts.append((key[1], cursor.text_until("</arg_value>", "<arg_key>|</tool_call>", between)))
        yield cursor.call_from_texts(name, texts)
    cursor.expect("</tool_call>")


def _deepseek(cursor: Cursor) -> Iterator[ToolCall]:
    """V3 fences the arguments, and V3.1 does not."""
    if fenced := cursor.take(r"function<｜tool▁sep｜>([^\s<`]+)\s*```json"):
        yield to_call(fenced[1], cursor.json())
        cursor.expect("```")
    else:
        yield to_call(cursor.expect(r"([^\s<]+)<｜tool▁sep｜>", "a name and <｜tool▁sep｜>")[1], cursor.json())
    cursor.expect("<｜tool▁call▁end｜>")
    cursor.take("<｜tool▁calls▁end｜>")


def _kimi(cursor: Cursor) -> Iterator[ToolCall]:
    """The name is part of the call's id, by which the model then finds the result."""
    head = cursor.expect(r"(functions\.([^\s<]+):\d+)\s*<\|tool_call_argument_begin\|>", "functions.name:number")
    yield to_call(head[2], cursor.json()) | {"id": head[1]}
    cursor.expect(r"<\|tool_call_end\|>", "<|tool_call_end|>")
    cursor.take(r"<\|tool_calls_section_end\|>")


def _name_and_json(cursor: Cursor) -> Iterator[ToolCall]:
    name = cursor.expect(r"([^\[]+)(?:\[CALL_ID\][^\[]*)?\[ARGS\]", "a name and [ARGS]")[1]
    yield to_call(name, cursor.json())
    cursor.expect(r"(?=\[TOOL_CALLS\])|\Z", "[TOOL_CALLS] or the end of the reply")


def _gemma(cursor: Cursor) -> Iterator[ToolCall]:
    name = cursor.expect(r"call:([^\s<{]+)\s*(?=\{)", "call:name{")[1]
    yield to_call(name, _gemma_value(cursor, MAX_DEPTH))
    cursor.expect(r"<tool_call\|>", "<tool_call|>")


def _gemma_value(cursor: Cursor, depth: int) -> Any:
    """As JSON, but keys are bare, and a string lies between two of one token, with no escapes."""

    def members(closing: str) -> Iterator[None]:
        if not depth:
            raise ValueError(f"a value is nested more than {MAX_DEPTH} deep")
        has_ended = bool(cursor.take(re.escape(closing)))
        while not has_ended:
            yield
            has_ended = cursor.expect(f"(,)|{re.escape(closing)}", f"a comma or {closing}")[1] is None

    def key() -> str:
        name = cursor.take(_GEMMA_STRING) or cursor.expect(r'([^:,{}\[\]<"]+)(?<!\s)', "a key")
        cursor.expect(":")
        return name[1]

    if string := cursor.take(_GEMMA_STRING):
        return string[1]
    if cursor.take(r"\{"):
        return without_repeats([(key(), _gemma_value(cursor, depth - 1)) for _ in members("}")])
    if cursor.take(r"\["):
        return [_gemma_value(cursor, depth - 1) for _ in members("]")]
    return None if cursor.take("None") else cursor.json()  # its earlier templates write null as Python does


_TAG_DEBRIS = "</tool_call>|<function="
CALL_FORMATS = (  # the first whose sign is found counts
    CallFormat("<function=", "<tool_call>", _function_tags, _TAG_DEBRIS),  # Qwen3-Coder, Qwen3.5
    CallFormat("<arg_key>", "<tool_call>", _argument_tags, _TAG_DEBRIS),  # GLM
    CallFormat("<tool_call>", "<tool_call>", _tagged_json, _TAG_DEBRIS),  # Qwen, Granite 4, SmolLM3
    CallFormat(
        "<｜tool▁call▁begin｜>",
        r"(?:<｜tool▁calls▁begin｜>\s*)?<｜tool▁call▁begin｜>",
        _deepseek,
        r"<｜tool▁calls?▁\w+｜>",
    ),
    CallFormat(
        r"<\|tool_call_argument_begin\|>",
        r"(?:<\|tool_calls_section_begin\|>\s*)?<\|tool_call_begin\|>",
        _kimi,
        r"<\|tool_calls?_\w+\|>",
    ),
    CallFormat(r"<\|tool_call>", r"<\|tool_call>", _gemma, r"<tool_call\|>"),  # Gemma 4
    CallFormat(r"<\|tool_call\|>", r"<\|tool_call\|>", _whole_reply),  # Granite 3
    CallFormat(r"\[ARGS\]", r"\[TOOL_CALLS\]", _name_and_json, r"\[ARGS\]"),  # Mistral, from tokenizer version 11
    CallFormat(r"\[TOOL_CALLS\]", r"\[TOOL_CALLS\]", _whole_reply),  # earlier Mistral
    CallFormat(  # Llama 3
        r'"parameters": (?s:.{0,80})\barguments',
        r'<\|python_tag\|>|\A(?=\s*\{\s*"(?:name|type)"(?s:.*)"(?:parameters|arguments)")',
        _whole_reply,
    ),
)
