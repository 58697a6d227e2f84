"""Decide when each of a leader's requests is sent, and to which server. Leaders do not talk to each other.

- The leaders split `servers × limit` slots between them, and a slot serves on any server. So a leader fills its share
  however few its groups are, and no leader has more than `limit` on one server.
- A request gets its server only when a slot is free. That is the one where this leader has the fewest, so a slow one
  gets less. Each leader breaks ties from another starting point, so together they cover the servers evenly.
- A request that equals or extends an earlier one follows it, as that server has the prefix in its cache.
"""

import asyncio
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import numpy as np

from megatron_grpo.engines.vllm.server import Server

# With so many more requests than the idlest server, one attracts no more: a prefix is then cheaper to compute again.
MAX_IMBALANCE = 128
_MOST_RECENT_PROMPTS = 1 << 16
_HASH_BASE = 0x9E3779B97F4A7C15


@dataclass(eq=False)
class _Ticket:
    prompt_ids: Sequence[int]
    granted: "asyncio.Future[_Target | None]"  # None: no server is left


@dataclass(eq=False)
class _Target:
    server: Server
    in_flight: int = 0
    queue: deque[_Ticket] = field(default_factory=deque)  # requests that follow a prefix here, and wait for room

    @property
    def load(self) -> int:
        return self.in_flight + len(self.queue)


class RequestSlots:
    def __init__(self, servers: Sequence[Server], limit: int, leader_index: int, leader_count: int) -> None:
        self._limit, self._leader_index, self._leader_count = limit, leader_index, leader_count
        self._waiting: deque[_Ticket] = deque()
        self._recent = RecentPrompts()
        self._all_targets = [_Target(server) for server in servers]
        self._arrange(self._all_targets)

    @asynccontextmanager
    async def take(self, prompt_ids: Sequence[int]) -> AsyncIterator[Server | None]:
        """Wait for a slot, in order of arrival. There is no server if all are lost."""
        ticket = _Ticket(prompt_ids, asyncio.get_running_loop().create_future())
        self._waiting.append(ticket)
        try:
            self._grant()
            target = await ticket.granted
            yield target.server if target else None
        finally:
            # A cancellation can come between the grant and the wake-up.
            if not ticket.granted.cancel() and not ticket.granted.cancelled() and (target := ticket.granted.result()):
                target.in_flight -= 1
            self._grant()

    def forget_prompts(self) -> None:
        self._recent.clear()

    def _arrange(self, targets: list[_Target]) -> None:
        self._targets = targets
        start = self._leader_index * len(targets) // self._leader_count
        self._preference = targets[start:] + targets[:start]
        # Cutting at multiples spreads the remainder over the leaders, and so over the servers.
        total, index, count = len(targets) * self._limit, self._leader_index, self._leader_count
        self.share = max(1, (index + 1) * total // count - index * total // count)

    def _drop_lost_servers(self) -> None:
        if (alive := [target for target in self._all_targets if not target.server.lost_because]) != self._targets:
            for target in (target for target in self._targets if target.server.lost_because):
                self._waiting.extendleft(reversed(target.queue))
                target.queue.clear()
            self._arrange(alive)

    def _grant(self) -> None:
        self._drop_lost_servers()
        while self._waiting and not self._targets:
            if not (granted := self._waiting.popleft().granted).done():
                granted.set_result(None)
        while sum(target.in_flight for target in self._targets) < self.share:
            with_room = (target for target in self._targets if target.queue and target.in_flight < self._limit)
            if target := next(with_room, None):
                if not (granted := target.queue.popleft().granted).done():
                    target.in_flight += 1
                    granted.set_result(target)
            elif not self._waiting:
                return
            elif not (ticket := self._waiting.popleft()).granted.done():
                self._choose(ticket.prompt_ids).queue.append(ticket)

    def _choose(self, prompt_ids: Sequence[int]) -> _Target:
        idlest = min(self._preference, key=lambda target: target.load)
        if len(self._targets) == 1:
            return idlest
        hashes = hash_prefixes(prompt_ids)
        target = self._recent.find(hashes)
        if target is None or target.server.lost_because or target.load - idlest.load >= MAX_IMBALANCE:
            target = idlest
        self._recent.add(hashes, target)
        return target


def hash_prefixes(ids: Sequence[int]) -> list[int]:
    """A hash of each prefix, the shortest first. A collision costs only a worse choice of server."""
    powers = np.cumprod(np.full(len(ids), _HASH_BASE, np.uint64))
    return np.cumsum((np.array(ids, np.uint64) + np.uint64(1)) * powers).tolist()


class RecentPrompts:
    """Finds where the longest earlier prompt went that a new one equals or extends.

    Only whole prompts are kept, so two that merely begin alike, as under one system prompt, are unrelated.
    """

    def __init__(self) -> None:
        self._places: OrderedDict[int, _Target] = OrderedDict()

    def find(self, hashes: list[int]) -> _Target | None:
        return next((self._places[each] for each in reversed(hashes) if each in self._places), None)

    def add(self, hashes: list[int], place: _Target) -> None:
        if hashes:
            self._places[hashes[-1]] = place
            self._places.move_to_end(hashes[-1])
        if len(self._places) > _MOST_RECENT_PROMPTS:
            self._places.popitem(last=False)

    def clear(self) -> None:
        self._places.clear()
