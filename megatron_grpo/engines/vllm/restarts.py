"""Start a run's own servers again when they are lost. Only the first leader has their processes."""

import logging
from collections import Counter
from collections.abc import Callable
from concurrent.futures import wait

from megatron_grpo.engines.loop import BackgroundLoop, together
from megatron_grpo.engines.vllm.fleet import Fleet
from megatron_grpo.engines.vllm.process import ServerProcess
from megatron_grpo.engines.vllm.server import Server
from megatron_grpo.errors import InputError, RunError

logger = logging.getLogger(__name__)

MAX_IN_A_ROW = 3  # of one server, unless it lasts from one sync to the next in between
_POLL_SECONDS = 0.1


class Restarts:
    def __init__(self, loop: BackgroundLoop, fleet: Fleet, processes: list[ServerProcess], timeout: float) -> None:
        self._loop, self._fleet, self._timeout = loop, fleet, timeout
        self._processes = dict(zip(fleet.servers, processes, strict=False))  # none, for attached servers
        self._in_a_row: Counter[Server] = Counter()

    @property
    def due(self) -> list[Server]:
        return [server for server in self._processes if server.loss and self._in_a_row[server] < MAX_IN_A_ROW]

    async def take_stock(self) -> None:
        """Before a sync. A server may have ended while nothing was asked of it."""
        for server in self._fleet.alive:
            if server in self._processes and not self._processes[server].running:
                self._fleet.lose(server, str(await server.failure("was idle")))
            else:
                self._in_a_row.pop(server, None)

    def run(self, is_stopping: Callable[[], bool]) -> list[Server]:
        """Return the servers that are ready again. Raise if no server is left, nor will be."""
        ready: list[Server] = []
        while (due := [server for server in self.due if server not in ready]) and not is_stopping():
            for server in due:
                self._in_a_row[server] += 1
                logger.warning("Starting %s again (%d of %d tries)", server, self._in_a_row[server], MAX_IN_A_ROW)
                self._processes[server].restart()
            starts = self._loop.start(together(self._await_start(server, ready) for server in due))
            while wait([starts], _POLL_SECONDS).not_done and not is_stopping():
                pass
            if not starts.cancel():
                starts.result()
        if not (ready or self._fleet.alive or is_stopping()):
            tries = f", after {MAX_IN_A_ROW} restarts in a row" * bool(self._processes)
            raise RunError(f"no vLLM server is left{tries}: {self._fleet.last_loss}")
        return list(ready)

    async def _await_start(self, server: Server, ready: list[Server]) -> None:
        try:
            await server.wait_until_healthy(self._timeout)
            ready.append(server)
        except (RunError, InputError) as error:
            self._processes[server].ask_to_stop()
            logger.warning("%s", error)
