"""What has been said in an episode, and which of its messages the model sampled."""

import json
from collections.abc import Iterator, Sequence
from itertools import accumulate

from megatron_grpo.agents.history import Reply
from megatron_grpo.data.chat import REASONING_FIELDS
from megatron_grpo.records import Message


class Transcript:
    """A place is a message with all that came before it, so equal replies with different ids are told apart."""

    def __init__(self) -> None:
        self.messages: list[Message] = []  # those after the prompt, each once, in the order in which they came
        self._by_place: dict[int, Reply | None] = {}
        self._by_content: dict[str, Reply] = {}

    def recognize(self, messages: Sequence[Message]) -> list[Message | Reply]:
        """Replace each message that has come back unchanged by the reply that it was, wherever it now stands."""
        return [
            self._by_place.get(place, self._by_content.get(content)) or message
            for message, (place, content) in zip(messages, _places(messages), strict=True)
        ]

    def add(self, conversation: Sequence[Message | Reply], replies: Sequence[Reply]) -> None:
        """One call's recognized messages, and what it sampled."""
        messages = [item.message if isinstance(item, Reply) else item for item in conversation]
        new: list[Message] = []
        place = 0
        for item, (place, _) in zip(conversation, _places(messages), strict=True):
            if isinstance(item, Reply) or place in self._by_place:
                new = []  # a history that was rewritten before this point has been told once
            else:
                new.append(item)
            self._by_place.setdefault(place, item if isinstance(item, Reply) else None)
        self.messages += (new if self.messages else []) + [reply.message for reply in replies]
        for reply in replies:
            content = _content(reply.message)
            self._by_place[hash((place, content))] = self._by_content[content] = reply


def _places(messages: Sequence[Message]) -> Iterator[tuple[int, str]]:
    contents = list(map(_content, messages))
    _, *places = accumulate(contents, lambda place, content: hash((place, content)), initial=0)
    return zip(places, contents, strict=True)


def _content(message: Message) -> str:
    """All that the model wrote of it. Clients rebuild messages, and add or drop other fields."""
    reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), "")
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    calls = [(function.get("name"), function.get("arguments")) for function in functions]
    return json.dumps([message["role"], message.get("content") or "", reasoning, calls], sort_keys=True, default=str)
