"""Get lost servers back, on the first leader: start the run's own again, and take back attached ones that return."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import wait

from megatron_grpo.engines.loop import BackgroundLoop, together
from megatron_grpo.engines.vllm.fleet import Fleet
from megatron_grpo.engines.vllm.launch.process import ServerProcess
from megatron_grpo.engines.vllm.server import Server
from megatron_grpo.errors import InputError, RunError

logger = logging.getLogger(__name__)

MAX_IN_A_ROW = 3  # restarts of one server. The count starts anew once it lasts from one sync to the next
_POLL_SECONDS = 0.1
_HEALTH_SECONDS = 1.0


class Restarts:
    def __init__(
        self,
        loop: BackgroundLoop,
        fleet: Fleet,
        processes: list[ServerProcess],  # none, for attached servers
        get_ready: Callable[[Server], Awaitable[None]],
    ) -> None:
        self._loop, self._fleet, self._get_ready = loop, fleet, get_ready
        self._processes = dict(zip(fleet.servers, processes, strict=False))
        self._tries: Counter[Server] = Counter()
        self._returned: set[Server] = set()  # attached ones that answer again

    @property
    def due(self) -> list[Server]:
        """The lost servers to get back now. An attached one that is silent is waited for only if no other is left."""
        lost = [server for server in self._fleet.servers if server.lost_because and self._tries[server] < MAX_IN_A_ROW]
        return lost if self._processes or not self._fleet.alive else [each for each in lost if each in self._returned]

    async def poll_servers(self) -> None:
        """Before a sync, find the servers that ended or returned while nothing was asked of them."""

        async def look(server: Server) -> None:
            process = self._processes.get(server)
            if server.lost_because:
                if not process and await server.is_healthy(_HEALTH_SECONDS):
                    self._returned.add(server)
            elif process and not process.running:
                self._fleet.lose(server, str(await server.failure("was idle")))
            else:
                self._tries.pop(server, None)

        await together(map(look, self._fleet.servers))

    def run(self, is_stopping: Callable[[], bool]) -> list[Server]:
        """Return the servers that are ready again. Raise if no server is left, nor will be."""
        ready: list[Server] = []
        while not ready and (due := self.due) and not is_stopping():
            self._returned.clear()
            for server in due:
                self._tries[server] += 1
                action = "Starting" if self._processes else "Attaching to"
                logger.warning("%s %s again (%d of %d tries)", action, server, self._tries[server], MAX_IN_A_ROW)
                if self._processes:
                    self._processes[server].restart()
            starts = self._loop.start(together(self._await_start(server, ready) for server in due))
            while wait([starts], _POLL_SECONDS).not_done and not is_stopping():
                pass
            if not starts.cancel():
                starts.result()
        if not (ready or self._fleet.alive or is_stopping()):
            raise RunError(
                f"no vLLM server is left, after {MAX_IN_A_ROW} restarts in a row: {self._fleet.last_failure}"
            )
        return list(ready)

    async def _await_start(self, server: Server, ready: list[Server]) -> None:
        try:
            await self._get_ready(server)
            ready.append(server)
        except (RunError, InputError) as error:
            if self._processes:
                self._processes[server].ask_to_stop()
            logger.warning("%s", error)
