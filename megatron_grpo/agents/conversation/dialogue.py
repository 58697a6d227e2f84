"""One episode's calls of the model, as messages in and messages out, within its limits."""

import asyncio
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import NamedTuple

from megatron_grpo.agents.conversation.context import Context
from megatron_grpo.agents.conversation.fitting import fit_reply, fit_roles, require_paired_results
from megatron_grpo.agents.conversation.history import History, Item, SampledReply, TooLongError
from megatron_grpo.agents.conversation.transcript import (
    Chain,
    Recognized,
    Transcript,
    add_call,
    in_order_of_calls,
    to_rows,
)
from megatron_grpo.agents.limits import LimitError
from megatron_grpo.chat.codec import Codec
from megatron_grpo.chat.image_parts import images_in
from megatron_grpo.chat.parsing.replies import Parsed, ReplyParser
from megatron_grpo.chat.template import NO_VISION, REASONING_FIELDS
from megatron_grpo.chat.tools import Tool
from megatron_grpo.engines.loop import together
from megatron_grpo.errors import InputError
from megatron_grpo.images import Image
from megatron_grpo.records import AgentCounts, Attempt, Completion, FinishReason, Message, Request, Sample


class ConversationError(Exception):
    """The chat template cannot show the model the whole conversation."""


class Turn(NamedTuple):
    message: Message
    finish_reason: FinishReason
    malformed: str | None  # what is wrong with its tool call
    prompt_tokens: int
    completion_tokens: int
    stop: str | None  # the stop string that ended it


@dataclass
class Chat:
    """What all of a run's dialogues share."""

    codec: Codec
    max_turns: int
    max_tokens: int  # of a conversation with its reply

    def __post_init__(self) -> None:
        self.history, self.parser = History(self.codec), ReplyParser(self.codec)

    def check_tool_use(self, tools: list[Tool]) -> None:
        if not self.history.shows_results:
            raise ConversationError("the model's chat template does not show a tool's result")
        if not self.parser.knows_calls(tools):
            raise ConversationError(
                "the model's chat template has no known format for tool calls; "
                "describe it as response_template in tokenizer_config.json"
            )


@dataclass
class _Speaker:
    """What one role has seen and said."""

    context: Context
    transcript: Transcript = field(default_factory=Transcript)
    chains: list[Chain] = field(default_factory=list)
    tool_calls: int = 0
    tool_failures: int = 0


class Dialogue:
    """Calls may overlap. One that is cancelled leaves no trace, so that its retry is as if it were the first."""

    def __init__(self, chat: Chat, opening: Request, sample: Sample) -> None:
        """`opening` is the request that a run without an agent would make."""
        self.chat, self.opening, self._sample = chat, opening, sample
        self.ran_out: LimitError | None = None  # unless a later call succeeded
        self.calls: list[tuple[str | None, str | None]] = []  # the role and reply id of each, as they were answered
        self.album = chat.codec.album(each.image for each in opening.images)
        self._speakers: dict[str | None, _Speaker] = {}
        self._spelled: tuple[list[int], str] = [], ""
        self._seeds: set[int] = set()  # of the calls that were made, or are running
        self._settled = asyncio.Event()

    async def call(
        self,
        messages: Sequence[Message],
        tools: list[Tool] | None,
        *,
        callable_tools: list[Tool] | None,
        as_text: bool = False,
        samples: int = 1,
        max_new_tokens: int | None = None,
        stop: Sequence[str] = (),
        role: str | None = None,
        reply_id: str | None = None,
    ) -> list[Turn]:
        """`tools` are shown, and `callable_tools` are looked for. `stop` strings are left out of the message.

        An agent's result names `role` and `reply_id` to reward this call.
        """
        await self.add_images(images_in(messages))
        await self._wait_for_turns(samples)
        earlier_refusal, speaker = self.ran_out, self._speaker(role)
        conversation, keys = self._encode(speaker, messages, tools)
        ids, images = self.album.ids(keys), self.album.placed(keys)
        usual = self.opening.sampling
        most = min(usual.max_new_tokens, max_new_tokens or usual.max_new_tokens, self.chat.max_tokens - len(ids))
        sampling = replace(usual, max_new_tokens=most, stop_texts=(*usual.stop_texts, *stop))
        seeds = self._take_seeds(
            keys, samples, is_opening=(ids, images) == (self.opening.prompt_ids, self.opening.images)
        )
        try:
            requests = (Request(self.opening.label, ids, sampling, seed, images) for seed in seeds)
            completions = await together(map(self._sample, requests))
        except BaseException:
            self._seeds -= set(seeds)
            raise
        finally:
            self._settled.set()

        turns, replies = [], []
        for seed, completion in zip(seeds, completions, strict=True):
            message, malformed = self._read(completion, ids, callable_tools, as_text)
            message = _without_stop(_with_call_ids(message, seed), stop)
            ended_by = _first_stop(self.chat.codec.decode(completion.ids), stop) if stop else None
            turns.append(Turn(message, completion.finish_reason, malformed, len(ids), len(completion.ids), ended_by))
            replies.append(self.chat.history.reply(message, completion.ids, tools))
            add_call(speaker.chains, len(self.calls), keys, completion)
            self.calls.append((role, reply_id))
            speaker.tool_calls += len(message.get("tool_calls", ())) + bool(malformed)
            speaker.tool_failures += bool(malformed)
        speaker.transcript.add(conversation, replies)
        if self.ran_out is earlier_refusal:
            self.ran_out = None
        return turns

    async def add_images(self, images: Iterable[Image]) -> None:
        """Put the new ones in the album. Other episodes go on while these are decoded."""
        codec = self.chat.codec
        for image in images:
            if image not in self.album:
                if not codec.sees_images:
                    raise ConversationError(NO_VISION)
                try:
                    await asyncio.to_thread(codec.image_processor.prepare, image)
                except InputError as error:
                    raise ConversationError(str(error)) from error
                self.album.add([image])

    def attempt(self, role: str | None = None, rewards: Mapping[int, float] | None = None) -> Attempt:
        """One role's part. With `rewards`, by each call's place in `calls`, its rows have the calls in that order."""
        speaker, codec = self._speaker(role), self.chat.codec
        chains = speaker.chains if rewards is None else in_order_of_calls(speaker.chains)
        return Attempt(
            rows=to_rows(chains, codec, self.album, bool(self.ran_out), rewards or {}),
            text=codec.decode(chains[-1].calls[-1].completion.ids) if chains else "",
            messages=speaker.transcript.messages,
            counts=AgentCounts(sum(len(chain.calls) for chain in chains), speaker.tool_calls, speaker.tool_failures),
            role=role,
        )

    def count_tool_failure(self) -> None:
        self._speaker(None).tool_failures += 1

    def require_turns(self, wanted: int = 1) -> None:
        if (left := self.chat.max_turns - len(self.calls)) < wanted:
            message = f"the episode has {left} of its {self.chat.max_turns} calls of the model left (agent.max_turns)"
            self.ran_out = LimitError("max_turns_exceeded", message)
            raise self.ran_out

    def refuse_length(self, size: str) -> LimitError:
        """Note that the episode is out of context, and return the error that says so."""
        message = f"This model's maximum context length is {self.chat.max_tokens} tokens, and the messages have {size}"
        self.ran_out = LimitError("context_length_exceeded", f"{message} (agent.max_context_tokens)")
        return self.ran_out

    async def _wait_for_turns(self, wanted: int) -> None:
        """A running call may yet be abandoned, and give its turn back."""
        while True:
            self.require_turns(wanted)
            if len(self._seeds) + wanted <= self.chat.max_turns:
                return
            self._settled.clear()
            await self._settled.wait()

    def _speaker(self, role: str | None) -> _Speaker:
        if role is not None and not re.fullmatch(r"[\w .-]{1,64}", role):
            raise ConversationError(f"a role names metrics, so use up to 64 letters, digits, _, - and .: {role!r:.80}")
        if role not in self._speakers:
            self._speakers[role] = _Speaker(Context(self.chat.history, self.chat.max_tokens, self.album))
        return self._speakers[role]

    def _encode(
        self, speaker: _Speaker, messages: Sequence[Message], tools: list[Tool] | None
    ) -> tuple[Recognized, list[int]]:
        size = "far more"
        try:
            if len(messages) >= self.chat.max_tokens:  # each takes a token at least
                raise TooLongError
            messages = fit_roles(messages, self.chat.history)
            if not self.calls:
                speaker.context.trust(messages)
            conversation = speaker.transcript.recognize(messages)
            new = slice(conversation.already_added, None)
            require_paired_results(messages[new])
            conversation.items[new] = map(self._fit, conversation.items[new])
            ids = speaker.context.encode(conversation.items, tools)
            if ids and len(ids) < self.chat.max_tokens:
                return conversation, ids
            size = str(len(ids))
        except ValueError as error:
            raise ConversationError(str(error)) from error
        except TooLongError:
            pass
        raise self.refuse_length(size)

    def _fit(self, item: Item) -> Item:
        return (
            item
            if isinstance(item, SampledReply) or item["role"] != "assistant"
            else fit_reply(item, self.chat.history)
        )

    def _take_seeds(self, ids: list[int], samples: int, is_opening: bool) -> list[int]:
        """A call is known by its ids, and by how many equal ones came first: the order of overlapping calls varies."""
        earlier, spelled = self._spelled  # the ids as text, of which only the new end is written
        known = len(earlier) if ids[: len(earlier)] == earlier else 0
        spelled = ", ".join([*[spelled] * bool(known), *map(str, ids[known:])])
        self._spelled = ids, spelled

        def seed(repeat: int) -> int:
            if not repeat and is_opening:
                return self.opening.seed
            return int(_digest(self.opening.seed, repeat, f"[{spelled}]"), 16) >> 1

        seeds = list(islice((each for each in map(seed, count()) if each not in self._seeds), samples))
        self._seeds.update(seeds)
        return seeds

    def _read(self, completion: Completion, ids: list[int], tools: list[Tool] | None, as_text: bool) -> Parsed:
        parser = self.chat.parser
        parsed = parser.as_text(completion) if as_text else parser.parse(completion, ids, tools)
        if len(parsed.message.get("tool_calls", ())) > 1 and not self.chat.history.takes_several_calls:
            return Parsed(parser.as_text(completion).message, "a reply may have only one")
        return parsed


def _digest(*values: object) -> str:
    return hashlib.blake2b(f"({', '.join(map(str, values))})".encode(), digest_size=8).hexdigest()


def _with_call_ids(message: Message, seed: int) -> Message:
    """Mistral's template shows the model the ids, and wants nine letters or digits."""
    calls = [{"id": _digest(seed, index)[:9]} | call for index, call in enumerate(message.get("tool_calls", ()))]
    return message | {"tool_calls": calls} if calls else message


def _first_stop(text: str, stop: Sequence[str]) -> str | None:
    return min((each for each in stop if each in text), key=text.index, default=None)


def _without_stop(message: Message, stop: Sequence[str]) -> Message:
    for name in message.keys() & {"content", *REASONING_FIELDS}:
        if found := _first_stop(message[name], stop):
            message = message | {name: message[name].partition(found)[0]}
    return message
