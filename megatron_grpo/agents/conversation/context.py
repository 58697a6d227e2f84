"""The ids of one episode's growing conversation, without rendering all of it at every turn.

A chat template takes a whole conversation. So a long one is stood in for by a short one, which has its beginning and
its latest round of each shape. If a new round only adds to the short one's text, it is taken to add the same to the
long one's. Each time that the conversation has doubled, the whole of it is rendered to check that.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

from megatron_grpo.agents.conversation.history import History, Item, SampledReply
from megatron_grpo.chat.album import Album
from megatron_grpo.chat.tools import Tool
from megatron_grpo.records import Message

SHORT = 32  # messages


class Context:
    def __init__(self, history: History, limit: int, album: Album) -> None:
        """The ids that it gives are the `album`'s keys."""
        self._history, self._limit = history, limit
        self._encode = cache(partial(history.encode, album))  # each call repeats the pieces of the one before
        self._trusted: set[str] = set()
        # Of the latest call:
        self._items: list[Item] = []
        self._tools: list[Tool] | None = None
        self._ids: list[int] = []
        self._beginning: list[Item] = []  # up to the first reply
        self._rounds: dict[Any, list[Item]] = {}  # a reply and what followed it, by shape
        self._check_at: int | None = 0  # None once a check has failed

    def trust(self, messages: Sequence[Message]) -> None:
        """Trust the texts that are sent before the first reply. Any later one may quote a tool."""
        self._trusted.update(str(message.get("content")) for message in messages)
        self._items = []

    def encode(self, items: list[Item], tools: list[Tool] | None) -> list[int]:
        """Up to the opening of the next reply. Raises ValueError if the template refuses it, or `TooLongError`."""
        known = len(self._items)
        goes_on = 0 < known < len(items) and isinstance(items[known], SampledReply) and items[:known] == self._items
        ids = None
        if goes_on and known > SHORT and tools == self._tools and self._check_at is not None:
            ids = self._extended(items[known:], tools)
        if ids is None or len(items) >= (self._check_at or 0):
            whole = self._to_ids(self._history.render(items, tools, self._trusted, self._limit), is_start=True)
            if ids is not None:
                self._check_at = 2 * len(items) if ids == whole else None
            ids = whole
        self._remember(items, known if goes_on else 0)
        self._items, self._tools, self._ids = items, tools, ids
        return ids

    def _extended(self, new: list[Item], tools: list[Tool] | None) -> list[int] | None:
        short = [*self._beginning, *(item for items in self._rounds.values() for item in items)]
        try:
            before, after = (self._history.render(x, tools, self._trusted, self._limit) for x in (short, short + new))
        except ValueError:
            return None
        return self._ids + self._to_ids(after[len(before) :], False) if after[: len(before)] == before else None

    def _remember(self, items: list[Item], start: int) -> None:
        edges = [*(index for index in range(start, len(items)) if isinstance(items[index], SampledReply)), len(items)]
        if not start:
            self._beginning, self._rounds = items[: edges[0]], {}
        for first, stop in pairwise(edges):
            self._rounds.pop(shape := tuple(map(_shape, items[first:stop])), None)
            self._rounds[shape] = items[first:stop]

    def _to_ids(self, pieces: list[str | SampledReply], is_start: bool) -> list[int]:
        ids: list[int] = []
        for index, piece in enumerate(pieces):
            ids += piece.ids if isinstance(piece, SampledReply) else self._encode(piece, is_start and index == 0)
        return ids[1:] if is_start and ids[:2] == [self._history.bos] * 2 else ids


def _shape(item: Item) -> tuple[Any, ...]:
    if isinstance(item, SampledReply):
        return item.stand_in["content"].replace(item.mark, "."), *item.stand_in, len(item.renderings)
    return item["role"], *(key for key, value in item.items() if value)
