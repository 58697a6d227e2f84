"""A run's servers, and which of them are lost. A lost server is never used again."""

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar

from megatron_grpo.engines.loop import together
from megatron_grpo.engines.vllm.server import Server, ServerLostError
from megatron_grpo.errors import RunError

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Fleet:
    def __init__(self, servers: Sequence[Server], warns: bool) -> None:
        """Every leader has the servers in the same order, and one of them `warns` of losses."""
        self.servers, self._warns = list(servers), warns
        self._last_loss = ""

    @property
    def alive(self) -> list[Server]:
        return [server for server in self.servers if not server.loss]

    @property
    def losses(self) -> dict[int, str]:
        return {index: server.loss for index, server in enumerate(self.servers) if server.loss}

    def require_one(self) -> None:
        if not self.alive:
            raise RunError(self._last_loss)

    def lose(self, server: Server, reason: str) -> None:
        """Give a server up. Call it on the engine's loop."""
        if server.loss:
            return
        server.give_up(reason)
        self._last_loss = reason
        if self._warns and (left := len(self.alive)):
            logger.warning("Going on with %d of %d vLLM servers, because %s", left, len(self.servers), reason)

    async def adopt(self, losses: Sequence[Mapping[int, str]]) -> None:
        """Give up the servers that any leader has lost."""
        for found in losses:
            for index, reason in found.items():
                self.lose(self.servers[index], reason)
        self.require_one()

    async def on_each(self, work: Callable[[Server], Awaitable[T]]) -> dict[Server, T]:
        """The results of the servers that are still alive afterwards. Any failure but a loss is raised."""
        results = {}

        async def run(server: Server) -> None:
            try:
                results[server] = await server.unless_lost(work(server))
            except ServerLostError as error:
                self.lose(server, str(error))

        await together(map(run, self.alive))
        self.require_one()
        return {server: results[server] for server in self.alive}
