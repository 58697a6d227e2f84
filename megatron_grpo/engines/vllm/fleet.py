"""A run's servers, and which of them are lost."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar

from megatron_grpo.engines.loop import together
from megatron_grpo.engines.vllm.server import Server, ServerLostError
from megatron_grpo.errors import RunError

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Fleet:
    def __init__(self, servers: Sequence[Server], warns: bool, recovers: bool = False) -> None:
        """Every leader has the servers in the same order, and one of them `warns` of losses."""
        self.servers, self._warns = list(servers), warns
        self.recovers = recovers  # if so, losing the last server is no error: `Restarts` deals with it
        self.last_failure = ""
        self.is_serving = asyncio.Event()  # clear from the loss of the last server until one has weights again
        self.is_serving.set()

    @property
    def alive(self) -> list[Server]:
        return [server for server in self.servers if not server.lost_because]

    @property
    def lost_servers(self) -> dict[int, str]:
        return {index: server.lost_because for index, server in enumerate(self.servers) if server.lost_because}

    def require_one(self) -> None:
        if not self.alive and not self.recovers:
            raise RunError(self.last_failure)

    def lose(self, server: Server, reason: str) -> None:
        """Give a server up. Call it on the engine's loop."""
        if server.lost_because:
            return
        server.give_up(reason)
        self.last_failure = reason
        if self._warns and (left := len(self.alive)):
            logger.warning("Going on with %d of %d vLLM servers, because %s", left, len(self.servers), reason)
        elif not self.alive and self.recovers:
            self.is_serving.clear()
            if self._warns:
                logger.warning("Requests wait, because %s", reason)

    async def take_back(self, indices: Sequence[int]) -> None:
        for index in indices:
            self.servers[index].take_back()

    async def serve(self) -> None:
        """Let requests go on, once the live servers have weights and are awake."""
        if self.alive:
            self.is_serving.set()

    async def lose_all(self, lost_servers: Sequence[Mapping[int, str]]) -> None:
        """Give up the servers that any leader has lost."""
        for found in lost_servers:
            for index, reason in found.items():
                self.lose(self.servers[index], reason)
        self.require_one()

    async def on_each(
        self, work: Callable[[Server], Awaitable[T]], among: Sequence[Server] | None = None
    ) -> dict[Server, T]:
        """Run `work` on each live server, and return the survivors' results. Other failures are raised."""
        results = {}

        async def run(server: Server) -> None:
            try:
                results[server] = await server.unless_lost(work(server))
            except ServerLostError as error:
                self.lose(server, str(error))

        await together(run(server) for server in among or self.servers if not server.lost_because)
        self.require_one()
        return {server: results[server] for server in self.alive if server in results}
