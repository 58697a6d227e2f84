"""The processes that run the user's tools, environments and agents.

Each runs one episode at a time, so a crash or a hang costs only that.
"""

import asyncio
import contextlib
import logging
import math
import os
import pickle
import socket
from collections.abc import AsyncIterator, Awaitable
from typing import Any

import psutil

from megatron_grpo.agents.processes.host import AgentError, Host
from megatron_grpo.agents.processes.host_main import CLOSING_SECONDS
from megatron_grpo.agents.processes.process_main import GRACE_SECONDS, HEADER, INTERRUPT, Loaded
from megatron_grpo.agents.processes.program import Description
from megatron_grpo.config.sections.agent import AgentConfig
from megatron_grpo.errors import InputError, RunError
from megatron_grpo.parallel import heartbeat
from megatron_grpo.parallel.free_memory import host_share
from megatron_grpo.parallel.open_files import reserve_open_files
from megatron_grpo.usercode.failures import Cause, describe_exit
from megatron_grpo.usercode.process import LOAD_SECONDS

logger = logging.getLogger(__name__)

_EPISODES_PER_PROCESS = 64  # bounds what the user's code can leak
_USUAL_CONCURRENCY = 256
_WAVE_SECONDS = 10  # of imports that share the cores; later episodes may then find a process that is free again


class RaisedError(AgentError):
    """The user's code raised, and its process can still be used."""


class TimedOutError(AgentError):
    def __init__(self, seconds: float, stood: Cause | None, was_killed: bool) -> None:
        text = f"timed out after {seconds:g} s (agent.timeout)"
        super().__init__(Cause(f"{text}, {stood}", stood.traceback) if stood else text)
        self.was_killed = was_killed


class Processes:
    def __init__(self, config: AgentConfig, warns: bool, pools: int = 1) -> None:
        """`pools` is the number of agents in the run, which share the memory."""
        self.config, self.host, self._warns, self._pools = config, Host(), warns, pools
        self._idle: list[Process] = []
        self._has_warned = False

    async def prepare(self) -> Description:
        """Import the user's code to learn its libraries, and with those shared, again to learn what a process costs."""
        first, second = Process(self), Process(self)
        try:
            imports = (await first.load(measures=True)).imports
            await first.exit()
            await self.host.share(imports)
            self._set_limits(await second.load(measures=True))
            description: Description = await second.ask("describe", seconds=LOAD_SECONDS)
            await second.exit()
        except AgentError as error:
            is_named = error.cause.startswith("agent.")
            raise InputError(error.cause if is_named else f"agent: {error}") from None
        finally:
            first.end()
            second.end()
        return description

    @contextlib.asynccontextmanager
    async def for_episode(self, closing_seconds: float) -> AsyncIterator["Process"]:
        """Its environment is closed before the next episode gets its place."""
        async with self._places:
            process = self._take_idle() or await self._start()
            is_fit = False
            try:
                try:
                    yield process
                except Exception:
                    await self._close(process, closing_seconds)
                    raise
                is_fit = await self._close(process, closing_seconds) and process.finish_episode()
            finally:
                if is_fit:
                    self._idle.append(process)
                else:
                    process.end()

    def close(self) -> None:
        self.host.close()

    def _set_limits(self, loaded: Loaded) -> None:
        fitting = host_share() // self._pools // loaded.own_bytes
        places = self.config.concurrency or max(1, min(_USUAL_CONCURRENCY, fitting))
        if self._warns and not self.config.concurrency and places < _USUAL_CONCURRENCY:
            logger.warning(
                "each process of the agent takes %d MiB for its import, so %d episodes run at once. Set "
                "agent.concurrency, or name the modules that the processes may share in agent.preload",
                loaded.own_bytes >> 20,
                places,
            )
        # A socket to each process, and a function's connection to the endpoint.
        reserve_open_files("agent.concurrency", self._pools * places * (2 if self.config.function else 1))
        core_seconds = (psutil.cpu_count() or 1) * max(loaded.seconds, _WAVE_SECONDS)
        self._places = asyncio.Semaphore(places)
        self._importing = asyncio.Semaphore(math.ceil(core_seconds / max(loaded.cpu_seconds, 1e-3)))

    def _take_idle(self) -> "Process | None":
        while self._idle:
            if (process := self._idle.pop()).is_alive():
                return process
            process.end()
        return None

    async def _start(self) -> "Process":
        async with self._importing:
            if not (process := self._take_idle()):
                await (process := Process(self)).start()
            return process

    async def _close(self, process: "Process", seconds: float) -> bool:
        """A failure costs the process, but not the episode."""
        try:
            if self.config.environment and process.is_alive():
                await process.ask("close", seconds=seconds)
        except AgentError as error:
            if self._warns and not self._has_warned:
                logger.warning("closing the environment failed: %s", error)
            self._has_warned = True
            return False
        return True


class Process:
    """It is forked when it is first asked, and again after it has ended."""

    def __init__(self, processes: Processes) -> None:
        self._host, self._config, self._episodes = processes.host, processes.config, 0
        self._child: tuple[int, socket.socket] | None = None
        self._was_interrupted = False
        self._stood: Cause | None = None

    def is_alive(self) -> bool:
        """Call it only while no question is open, as it reads from the socket."""
        try:
            return bool(self._child and self._child[1].fileno() >= 0 and self._child[1].recv(1))
        except BlockingIOError:
            return True

    def finish_episode(self) -> bool:
        """Whether it may have another. What an interrupted call started may still be running."""
        self._episodes += 1
        return not self._was_interrupted and self._episodes < _EPISODES_PER_PROCESS

    async def load(self, measures: bool) -> Any:
        self._child = await self._host.fork()
        try:
            return await self.ask("load", self._config, measures, seconds=LOAD_SECONDS)
        except TimedOutError:
            raise AgentError(f"importing it took over {LOAD_SECONDS} s, {self._stood or 'and never ended'}") from None
        except RaisedError:
            raise
        except AgentError as error:
            raise AgentError(f"importing it {error}") from None

    async def start(self) -> None:
        try:
            await self.load(measures=False)
        except BaseException as error:
            self.end()
            if not isinstance(error, RaisedError):
                raise
            raise RunError(
                f"{error}. It could be imported before: each process of the agent imports it anew, so move what "
                "may happen only once, such as starting a server, to a module that agent.preload names"
            ) from None

    async def ask(
        self, method: str | None, *arguments: Any, seconds: float, overdue: Awaitable[None] | None = None
    ) -> Any:
        """Call a method of the `Program` there. It is interrupted after `seconds`, or else when `overdue` returns."""
        if not self._child:
            await self.start()
        assert self._child
        pid, channel = self._child
        self._stood = None
        exchange = asyncio.ensure_future(self._exchange(channel, (method, arguments)))
        clock = asyncio.ensure_future(overdue or asyncio.sleep(seconds))
        try:
            await asyncio.wait([exchange, clock], return_when=asyncio.FIRST_COMPLETED)
            if clock.done():
                clock.result()  # `overdue` may raise
            if not exchange.done():
                self._was_interrupted = True
                os.kill(pid, INTERRUPT)
                closing_seconds = GRACE_SECONDS if self._config.environment else 0
                await asyncio.wait([exchange], timeout=GRACE_SECONDS + closing_seconds)
                if was_killed := not exchange.done() or bool(exchange.exception()):
                    await _cancel(exchange)
                    await self._kill(pid)
                raise TimedOutError(seconds, self._stood, was_killed)
            kind, value = exchange.result()
        except (EOFError, OSError) as error:
            if clock.done() and clock.exception() is error:  # the engine's, and no sign of a crash
                raise
            raise AgentError(describe_exit(await self._kill(pid))) from None
        finally:
            clock.cancel()
            if not exchange.done():  # nobody will read its answer
                await _cancel(exchange)
                self.end()
            heartbeat.beat()
        if kind == "failure":
            raise RaisedError(value)
        return value

    async def exit(self) -> None:
        with contextlib.suppress(AgentError):  # it never answers
            await self.ask(None, seconds=CLOSING_SECONDS)

    def end(self) -> None:
        if self._child:
            self._host.end(self._child[0])
            self._child = None

    async def _kill(self, pid: int) -> int:
        self._child = None
        return await asyncio.shield(asyncio.wrap_future(self._host.kill(pid)))

    async def _exchange(self, channel: socket.socket, question: Any) -> tuple[str, Any]:
        await asyncio.get_running_loop().sock_sendall(channel, pickle.dumps(question))
        while True:
            (size,) = HEADER.unpack(await _receive(channel, HEADER.size))
            kind, value = pickle.loads(await _receive(channel, size))
            if kind != "stood":
                return kind, value
            self._stood = value


async def _cancel(exchange: asyncio.Future[Any]) -> None:
    """The loop must let go of the socket before another thread closes it."""
    exchange.cancel()
    await asyncio.wait([exchange])


async def _receive(channel: socket.socket, size: int) -> bytearray:
    received = bytearray()
    while len(received) < size:
        if not (part := await asyncio.get_running_loop().sock_recv(channel, min(size - len(received), 1 << 20))):
            raise EOFError
        received += part
    return received
