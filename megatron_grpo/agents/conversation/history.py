"""From a conversation to token ids, in which each unchanged reply has the ids that were sampled.

The chat template renders a stand-in for such a reply, whose every text is a mark. What it makes of the stand-in is then
replaced with the ids. If it leaves a mark out, as Qwen3's does with earlier thinking, it has rewritten the reply, and
the real message is rendered and tokenized as any other.
"""

import json
import re
import secrets
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from megatron_grpo.agents.conversation.escaping import Escaper
from megatron_grpo.chat.album import Album
from megatron_grpo.chat.codec import Codec
from megatron_grpo.chat.template import REASONING_FIELDS
from megatron_grpo.chat.tools import Tool, function_of
from megatron_grpo.data.prompt_format import MAX_PROMPT_BYTES
from megatron_grpo.records import Message

_THINK_TAG = re.compile(r"([<\[]/?[\w:]*think[>\]])", re.IGNORECASE)
_OPEN_CHANNEL = "<|channel>thought\n"  # Gemma 4 samples it after a user's message, and is given it after a result
_MARK = re.compile(r"q[0-9a-f]{16}z")
_QUESTION = {"role": "user", "content": "."}
_PARAMETERS = {"type": "object", "properties": {"zzk": {"type": "string", "description": "."}}, "required": []}
_TOOL = {"type": "function", "function": {"name": "zzf", "description": ".", "parameters": _PARAMETERS}}
_CALL = {"type": "function", "id": "000000000", "function": {"name": "zzf", "arguments": {"zzk": "zzv"}}}


class TooLongError(Exception):
    """The conversation is not worth tokenizing."""


@dataclass(frozen=True, eq=False)
class SampledReply:
    """An assistant message, with the ids that it stands for."""

    message: Message
    ids: list[int]
    stand_in: Message
    mark: str
    renderings: list[str]  # what the template may make of the stand-in, longest first


Item = Message | SampledReply


class History:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self.escaper, self.bos = Escaper(codec), codec.tokenizer.bos_token_id
        self._roles: dict[str, bool] = {}
        stops = filter(None, (codec.spell([token]) for token in codec.silent_stops))
        self._turn_end = re.compile("|".join(map(re.escape, stops)) or "(?!)")

    def render(
        self, conversation: Sequence[Item], tools: list[Tool] | None, trusted: Container[str], limit: int
    ) -> list[str | SampledReply]:
        """Texts and unchanged replies by turns, up to the opening of the next reply. `trusted` has contents.

        Raises ValueError if the template refuses it.
        """
        kept = {item.mark: item for item in conversation if isinstance(item, SampledReply)}
        while True:
            text = self.write(list(self._messages(conversation, kept, trusted)), self.escaper.tools(tools))
            if self._is_far_over(text, limit):
                raise TooLongError
            pieces, intact = _cut_at_replies(text, kept)
            if len(intact) == len(kept):
                return pieces
            kept = {mark: kept[mark] for mark in intact}

    def encode(self, album: Album, text: str, is_start: bool) -> list[int]:
        """The `album`'s keys for a text that was rendered here."""
        return album.keys(text, self.escaper.encode(album.expanded(text), is_start))

    def shows_role(self, role: str) -> bool:
        """Whether the template shows such a message after a reply, and still shows the first system message."""
        if role == "tool":
            return self.shows_results
        if role not in self._roles:
            first = [{"role": "system", "content": "zzs"}] if self.shows_first_system else []
            later = [{"role": "assistant", "content": "."}, {"role": role, "content": "zzl"}, _QUESTION]
            text = self._try([*first, _QUESTION, *later], None)
            self._roles[role] = "zzl" in text and ("zzs" in text or not first)
        return self._roles[role]

    @cached_property
    def shows_first_system(self) -> bool:
        return "zzs" in self._try([{"role": "system", "content": "zzs"}, _QUESTION], None)

    @cached_property
    def shows_tools(self) -> bool:
        return "zzf" in self._try([_QUESTION], [_TOOL])

    @cached_property
    def shows_calls(self) -> bool:
        """Some templates expect a reply's calls in its content."""
        return "zzv" in self._try([_QUESTION, _calling(_CALL), tool_message(_CALL, ".")], [_TOOL])

    @cached_property
    def shows_results(self) -> bool:
        return "zzr" in self._try([_QUESTION, _calling(_CALL), tool_message(_CALL, "zzr")], [_TOOL])

    @cached_property
    def takes_result_without_call(self) -> bool:
        exchange = [{"role": "assistant", "content": "."}, tool_message(_CALL, "zzr")]
        return self._try([_QUESTION, *exchange, *exchange], [_TOOL]).count("zzr") == 2

    @cached_property
    def takes_several_calls(self) -> bool:
        results = [tool_message(_CALL, ".")] * 2
        text = self._try([_QUESTION, _calling(_CALL, _CALL), *results], [_TOOL])
        return bool(text) and text.count("zzv") != 1

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """DeepSeek's templates fail on a mapping."""
        for is_text, message in enumerate([_calling(_CALL), _with_arguments_as_text(_calling(_CALL))]):
            with suppress(ValueError):
                self._codec.template.write([_QUESTION, message, tool_message(_CALL, ".")], [_TOOL])
                return bool(is_text)
        return False

    @cached_property
    def _ends_replies_alike(self) -> bool:
        """GLM's stop token opens the next turn, and gpt-oss's is replaced once another turn follows."""
        chat = [_QUESTION, {"role": "assistant", "content": "zza"}]
        texts = self._try(chat, None, opens_reply=False), self._try([*chat, _QUESTION], None)
        last, earlier = (self._turn_end.findall(text.partition("zza")[2])[:1] for text in texts)
        return last == earlier

    def reply(self, real: Message, ids: list[int], tools: list[Tool] | None) -> SampledReply:
        """`tools` are those that were shown when `ids` were sampled."""
        mark = f"q{secrets.token_hex(8)}z"  # which no text can forge
        calls = real.get("tool_calls", []) if self.shows_calls else []
        pieces = _THINK_TAG.split(real["content"])
        tagged = zip(pieces[::2], pieces[1::2], strict=False)
        # An empty thought gets a mark as well, because templates drop those too.
        thoughts = (mark + tag if text.strip() or "/" in tag else tag for text, tag in tagged)
        message: Message = {"role": "assistant", "content": "".join(thoughts) + ("" if calls else mark)}
        message |= {name: mark for name in REASONING_FIELDS if name in real}
        if calls:
            marked = [call | {"function": call["function"] | {"arguments": {"k": mark}}} for call in calls]
            message["tool_calls"] = self.escaper.tools(marked)
        renderings = set(self._renderings(message, mark, tools, ids[-1]))
        if "<|channel>" not in self._codec.spell(ids[:4]):
            renderings = {each.removeprefix(_OPEN_CHANNEL) for each in renderings}
        return SampledReply(real, ids, message, mark, sorted(renderings, key=len, reverse=True))

    def _is_far_over(self, text: str, limit: int) -> bool:
        """Tokenizing megabytes would hold up the engine's loop, so the text's beginning is tried first."""
        if len(text) > MAX_PROMPT_BYTES:
            return True
        beginning = text[: 16 * limit]
        return len(beginning) < len(text) and len(self.escaper.encode(beginning, is_start=True)) > 2 * limit

    def _messages(
        self, conversation: Sequence[Item], kept: Container[str], trusted: Container[str]
    ) -> Iterator[Message]:
        follows_reply = False
        for item in conversation:
            message = item.message if isinstance(item, SampledReply) else item
            if isinstance(item, SampledReply) and item.mark in kept:
                yield item.stand_in
            else:
                yield self.escaper.message(message, follows_reply or str(message.get("content")) not in trusted)
            follows_reply |= message["role"] == "assistant"

    def _renderings(self, message: Message, mark: str, tools: list[Tool] | None, last_id: int) -> Iterator[str]:
        """What the template makes of a reply, as the latest message and as an earlier one, as far as it was sampled."""
        has_ended = last_id in self._codec.silent_stops
        plain = [_QUESTION, {"role": "assistant", "content": mark}, _QUESTION]
        openings = self._try([_QUESTION], tools), self._try(plain, tools).partition(mark)[0]
        after = [tool_message(call, ".") for call in message.get("tool_calls", ())] or [_QUESTION]
        for text in (self._try([_QUESTION, message, *rest], tools, bool(rest)) for rest in ([], after)):
            opening = next(filter(text.startswith, filter(None, openings)), None)
            if opening is None or text.count(mark) != str(message).count(mark):
                continue
            end = text.rindex(mark) + len(mark)
            if turn_end := self._turn_end.search(text, end):
                end = turn_end.end() if has_ended else turn_end.start()
            if not has_ended or self._ends_replies_alike or text.endswith(self._codec.spell([last_id]), 0, end):
                yield text[len(opening) : end]

    def write(self, messages: list[Message], tools: list[Tool] | None, opens_reply: bool = True) -> str:
        if self._takes_arguments_as_text:
            messages = list(map(_with_arguments_as_text, messages))
        return self._codec.template.write(messages, tools, opens_reply)

    def _try(self, messages: list[Message], tools: list[Tool] | None, opens_reply: bool = True) -> str:
        try:
            return self.write(messages, tools, opens_reply)
        except ValueError:
            return ""


def _cut_at_replies(text: str, replies: Mapping[str, SampledReply]) -> tuple[list[str | SampledReply], set[str]]:
    """The pieces, and the marks of the replies whose every mark lies in one of their renderings."""
    pieces: list[str | SampledReply] = []
    end, found, rewritten = 0, set(), set()
    for match in _MARK.finditer(text):
        if match.start() < end or not (reply := replies.get(mark := match[0])):
            continue
        for rendering in reply.renderings:
            if (start := match.start() - rendering.find(mark)) >= end and text.startswith(rendering, start):
                pieces += [text[end:start], reply]
                end = start + len(rendering)
                found.add(mark)
                break
        else:
            rewritten.add(mark)
    return [*pieces, text[end:]], found - rewritten


def tool_message(call: Message, content: str) -> Message:
    return {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": content}


def _with_arguments_as_text(message: Message) -> Message:
    def written(function: Message) -> Message:
        arguments = function.get("arguments", {})
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return function | {"arguments": text}

    calls = [call | {"function": written(function_of(call))} for call in message.get("tool_calls") or ()]
    return message | {"tool_calls": calls} if calls else message


def _calling(*calls: Message) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": list(calls)}
