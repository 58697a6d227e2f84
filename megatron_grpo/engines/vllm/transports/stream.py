"""For servers with our plug-in: a sync is one request to each, during which its workers follow the notice board."""

import asyncio
import logging
import socket
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from megatron_grpo.engines.base import EngineContext
from megatron_grpo.engines.loop import BackgroundLoop, together
from megatron_grpo.engines.vllm.fleet import Fleet
from megatron_grpo.engines.vllm.plugin.megatron_grpo_vllm import channels
from megatron_grpo.engines.vllm.plugin.megatron_grpo_vllm.board import Board
from megatron_grpo.engines.vllm.server import Server, ServerLostError
from megatron_grpo.engines.vllm.transports.base import Transport
from megatron_grpo.engines.vllm.transports.stream_sender import ServerWorker, StreamSenderFactory
from megatron_grpo.errors import InputError, RunError
from megatron_grpo.parallel.environment import is_loopback
from megatron_grpo.sync.buckets import check_complete

logger = logging.getLogger(__name__)

_LEAVING_SECONDS = 2.0


class StreamTransport(Transport):
    sender_factory: StreamSenderFactory

    def __init__(
        self,
        loop: BackgroundLoop,
        fleet: Fleet,
        urls: Sequence[str],  # of the servers, for other nodes
        context: EngineContext,
        mode: str,
        run: str,
    ) -> None:
        self._loop, self._fleet, self._shapes, self._run = loop, fleet, context.shapes, run
        self._recovers = context.recovers
        workers: list[ServerWorker] = []
        self._numbers: dict[Server, range] = {}  # of its workers
        for server, replies in self._call_all("describe").items():
            self._numbers[server] = range(len(workers), len(workers) + len(replies))
            workers += [_read_worker(server, reply) for reply in sorted(replies, key=lambda reply: reply["rank"])]
        self._call_all("reset")

        # Listen only where the servers are reached: on loopback if that is all that they listen on.
        address = min((channels.local_address(urlsplit(url).hostname or "") for url in urls), key=is_loopback)
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        port = listener.getsockname()[1]
        timeout = fleet.servers[0].timeout + 5  # the limit on the request comes first, as its error names the server
        store = dist.TCPStore(
            address,
            port,
            is_master=True,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self._board = Board(store, timeout)
        self.sender_factory = StreamSenderFactory(
            address, port, timeout, mode, tuple(workers), channels.network_identity()
        )
        if reason := self.sender_factory.why_unreachable(context.device):
            raise InputError(reason)
        shares = self.sender_factory.shares(context.device)
        self.name = " and ".join(name for name, shared in (("shared", True), ("broadcast", False)) if shared in shares)

    @contextmanager
    def receiving(self, version: int) -> Iterator[None]:
        board, start = self._board, self._board.count_messages()
        servers = self._fleet.alive
        board.set_absent(
            [number for server, workers in self._numbers.items() if server not in servers for number in workers]
        )
        updates = self._loop.start(self._update_all(servers, start))
        try:
            yield
            if not board.read_failure():
                messages = map(board.read, range(start, board.count_messages()))
                sent = (message["shapes"] for message in messages if message["kind"] == "bucket")
                check_complete(({name: tuple(shape) for name, shape in each.items()} for each in sent), self._shapes)
                board.post({"kind": "end"})
        except BaseException as error:
            board.report_failure(f"the trainer gave the sync up: {error}")
            wait([updates], _LEAVING_SECONDS)
            raise
        updates.result()
        if failure := board.read_failure():
            if not (self._recovers and any(server.lost_because for server in servers)):
                raise RunError(failure)
            self.is_broken = True
            return
        for number in range(start, board.count_messages()):
            board.remove(number)

    async def leave(self) -> None:
        with suppress(RunError, TimeoutError):
            async with asyncio.timeout(_LEAVING_SECONDS):
                await together(server.call_plugin("reset") for server in self._fleet.alive)

    def close(self) -> None:
        vars(self).pop("_board", None)  # the store stops listening when its last reference goes

    async def _update_all(self, servers: Sequence[Server], start: int) -> None:
        """Have each server receive the sync. A failure goes on the board, where it ends the sync for all."""
        factory, board = self.sender_factory, self._board
        store = {"host": factory.host, "port": factory.port, "timeout": factory.timeout}

        async def update(server: Server) -> None:
            own = {"server": str(server), "first_worker": self._numbers[server][0]}
            try:
                await server.call_plugin("update", board.count_messages, run=self._run, start=start, **own, **store)
            except RunError as error:
                board.report_failure(str(error))
                if isinstance(error, ServerLostError) or not await server.is_healthy(server.timeout):
                    self._fleet.lose(server, str(error))

        await together(map(update, servers))

    def _call_all(self, call: str) -> dict[Server, list[dict[str, Any]]]:
        return self._loop.run(self._fleet.on_each(lambda server: server.call_plugin(call)))


def _read_worker(server: Server, reply: dict[str, Any]) -> ServerWorker:
    if reply["rank"] == 0 and reply["torch"].partition("+")[0] != torch.__version__.partition("+")[0]:
        logger.warning(
            "%s has torch %s and the trainer %s; if the sync fails, set vllm.transport=folder",
            server,
            reply["torch"],
            torch.__version__,
        )
    return ServerWorker(str(server), reply["device_type"], reply["device"], reply["nccl"])
