"""What has been said in an episode, and which of its messages the model sampled."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from megatron_grpo.agents.conversation.history import SampledReply
from megatron_grpo.chat.template import REASONING_FIELDS, reasoning_of
from megatron_grpo.records import Message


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
    written = [message["role"], message.get("content") or "", reasoning_of(message), calls]
    return json.dumps(written, sort_keys=True, default=str)
