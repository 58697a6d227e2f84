"""What has been said in an episode: as messages for rewards, and as rows for the trainer."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from megatron_grpo.agents.conversation.history import SampledReply
from megatron_grpo.chat.album import Album
from megatron_grpo.chat.codec import Codec
from megatron_grpo.chat.image_parts import IMAGES
from megatron_grpo.chat.template import REASONING_FIELDS, reasoning_of
from megatron_grpo.records import Call, Completion, Message, Row


class Recognized(NamedTuple):
    messages: list[Message]  # as they were sent
    items: list[Message | SampledReply]  # with each unchanged reply in place of its message
    places: list[int]
    already_added: int  # how many of them the transcript had when they came


class Transcript:
    """A place is a message with all that came before it, so equal replies with different ids are told apart."""

    def __init__(self) -> None:
        self.messages: list[Message] = []  # those after the prompt, each once, in the order in which they came
        self._by_place: dict[int, SampledReply | None] = {}
        self._by_content: dict[str, SampledReply] = {}
        self._by_calls: dict[tuple[Any, ...], SampledReply] = {}
        self._latest = Recognized([], [], [], 0)

    def recognize(self, messages: Sequence[Message]) -> Recognized:
        """Find each reply that has come back unchanged, wherever it now stands."""
        messages, latest = list(messages), self._latest
        known = len(latest.messages) if messages[: len(latest.messages)] == latest.messages else 0
        items, places = latest.items[:known], latest.places[:known]
        for message in messages[known:]:
            # Some clients have no field for thinking. The ids of its calls still tell which reply it was.
            twin = self._by_calls.get(_calls_key(message)) if message.get("tool_calls") else None
            content = _content(twin.message if twin and not reasoning_of(message) else message)
            places.append(hash((places[-1] if places else 0, content)))
            items.append(self._by_place.get(places[-1], self._by_content.get(content)) or message)
        return Recognized(messages, items, places, known)

    def add(self, call: Recognized, replies: Sequence[SampledReply]) -> None:
        """Record one call's messages, and what it sampled."""
        new: list[Message] = []
        for item, place in zip(call.items[call.already_added :], call.places[call.already_added :], strict=True):
            if isinstance(item, SampledReply) or place in self._by_place:
                new = []  # a history that was rewritten before this point has been told once
            else:
                new.append(item)
            self._by_place.setdefault(place, item if isinstance(item, SampledReply) else None)
        self.messages += (new if self.messages else []) + [reply.message for reply in replies]
        for reply in replies:
            content = _content(reply.message)
            self._by_place[hash((call.places[-1], content))] = self._by_content[content] = reply
            if "tool_calls" in reply.message:
                self._by_calls[_calls_key(reply.message)] = reply
        self._latest = call


def _calls_key(message: Message) -> tuple[Any, ...]:
    without_reasoning = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    return _content(without_reasoning), *(str(call.get("id")) for call in message["tool_calls"])


def _content(message: Message) -> str:
    """All that the model wrote of it. Clients rebuild messages, and add or drop other fields."""
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    calls = [(function.get("name"), function.get("arguments")) for function in functions]
    written = [message["role"], message.get("content") or "", reasoning_of(message), calls, message.get(IMAGES)]
    return json.dumps(written, sort_keys=True, default=str)


class ChainedCall(NamedTuple):
    number: int  # among all the calls of its episode
    prompt_length: int
    completion: Completion


@dataclass(eq=False)
class Chain:
    """The calls of one row."""

    ids: list[int]  # of the last call's prompt and reply, as an `Album`'s keys
    calls: list[ChainedCall]

    def leads_to(self, prompt_ids: list[int], completion: Completion) -> bool:
        """Whether a call continues these ids and their routing. Recomputing a context can change its routing."""
        _, start, last = self.calls[-1]
        if prompt_ids[start : len(self.ids)] != last.ids:  # quick, and rules out most
            return False
        before, now = last.routing, completion.routing
        is_routed_alike = before is None or now is None or np.array_equal(before, now[: len(before)])
        return is_routed_alike and prompt_ids[: len(self.ids)] == self.ids


def add_call(chains: list[Chain], number: int, prompt_ids: list[int], completion: Completion) -> None:
    """Add a call to the longest chain that it continues, or to a new one. That chain becomes the last."""
    extended = (chain for chain in chains if chain.leads_to(prompt_ids, completion))
    if chain := max(extended, key=lambda chain: chain.calls[-1].prompt_length, default=None):
        chains.remove(chain)
    chain = chain or Chain([], [])
    chain.ids = prompt_ids + completion.ids
    chain.calls.append(ChainedCall(number, len(prompt_ids), completion))
    chains.append(chain)


def in_order_of_calls(chains: Iterable[Chain]) -> list[Chain]:
    """Cut each chain wherever another's call came between two of its own."""
    calls = sorted(((call, chain) for chain in chains for call in chain.calls), key=lambda pair: pair[0].number)
    runs = [(chain, [call for call, _ in run]) for chain, run in groupby(calls, lambda pair: pair[1])]
    return [Chain(chain.ids[: run[-1].prompt_length] + run[-1].completion.ids, run) for chain, run in runs]


def to_rows(
    chains: Sequence[Chain], codec: Codec, album: Album, ran_out: bool, rewards: Mapping[int, float]
) -> tuple[Row, ...]:
    """The last row holds the last call, and counts as cut off if the episode `ran_out` of turns or context.

    `rewards` are those of single calls, by their numbers.
    """
    rows = [_join(chain, codec, album, rewards) for chain in chains]
    return (*rows[:-1], replace(rows[-1], finish_reason="length")) if rows and ran_out else tuple(rows)


def _join(chain: Chain, codec: Codec, album: Album, rewards: Mapping[int, float]) -> Row:
    prompt, calls = chain.ids[: chain.calls[0].prompt_length], []
    logprobs: list[float] = []
    versions: list[int] = []
    texts, spans, end = [], list[tuple[int, int]](), 0
    for number, prompt_length, completion in chain.calls:
        context = chain.ids[len(prompt) + len(logprobs) : prompt_length]
        logprobs += [math.nan] * len(context) + completion.logprobs
        calls.append(Call(prompt_length - len(prompt), len(logprobs), rewards.get(number, 0.0)))
        versions += completion.versions[:1] * len(context) + completion.versions
        texts += [codec.spell(album.shortened(context)), codec.decode(completion.ids)]
        spans.append((start := end + len(texts[-2]), end := start + len(texts[-1])))
    ids = album.ids(chain.ids)
    joined = replace(chain.calls[-1].completion, ids=ids[len(prompt) :], logprobs=logprobs, versions=versions)
    prompt_ids, prompt_text = np.array(ids[: len(prompt)], np.int32), codec.spell(album.shortened(prompt))
    row = Row.from_completion(
        prompt_ids, joined, np.isfinite(logprobs), prompt_text, "".join(texts), album.placed(chain.ids)
    )
    return replace(row, sampled_spans=tuple(spans), calls=tuple(calls))
