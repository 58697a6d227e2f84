"""The trainer's handle on the processes that run the user's tools, environments and agents.

One host imports the user's code, and forks them. Each runs one episode at a time, so a crash or a hang costs only that.
"""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

from megatron_grpo.agents.host_main import HEADER, INTERRUPT
from megatron_grpo.config.agent import AgentConfig
from megatron_grpo.errors import InputError
from megatron_grpo.open_files import reserve_open_files
from megatron_grpo.parallel import heartbeat
from megatron_grpo.user_code import LOAD_SECONDS, describe_exit, start_process

_GRACE_SECONDS = 3.0  # for a call to end once it is interrupted
_EPISODES_PER_PROCESS = 64  # bounds what the user's code can leak


class AgentError(Exception):
    """The user's code raised, crashed or hung. The text is the cause."""


class RaisedError(AgentError):
    """The user's code raised, and its process can still be used."""


class TimedOutError(AgentError):
    def __init__(self, seconds: float, was_killed: bool = False) -> None:
        super().__init__(f"timed out after {seconds:g} s (agent.timeout)")
        self.was_killed = was_killed


class Host:
    def __init__(self, config: AgentConfig) -> None:
        # A socket to each process, and a function's connection to the endpoint.
        reserve_open_files("agent.concurrency", config.concurrency * (2 if config.function else 1))
        self._config = config
        self._places = asyncio.Semaphore(config.concurrency)
        self._idle: list[Process] = []
        # Only this thread uses the attributes below. Linux ties the host's life to the thread that started it.
        self._thread = ThreadPoolExecutor(1, "agent-host")
        self._running: tuple[subprocess.Popen, Connection] | None = None
        self._children: dict[int, socket.socket] = {}

    @contextlib.asynccontextmanager
    async def process(self) -> AsyncIterator["Process"]:
        """For one episode."""
        async with self._places:
            process = self._idle.pop() if self._idle else Process(self)
            process.begin_episode()
            try:
                yield process
            except BaseException:
                process.end()
                raise
            if process.is_worn:
                process.end()
            else:
                self._idle.append(process)

    def close(self) -> None:
        if (running := self._running) and not self._children:
            running[0].kill()  # it may be in a long import, for which the thread waits
        self._thread.submit(self._stop)
        self._thread.shutdown()

    async def fork(self) -> tuple[int, socket.socket]:
        forking = self._thread.submit(self._fork)
        try:
            return await asyncio.wrap_future(forking)
        except asyncio.CancelledError:
            if not forking.cancel():  # so it is done by the time that the thread gets to this
                self._thread.submit(lambda: self._end(forking.result()[0]))
            raise

    def end(self, pid: int) -> Future[int]:
        """Kill a process and all that it started. The future has its exit code."""
        return self._thread.submit(self._end, pid)

    def _fork(self) -> tuple[int, socket.socket]:
        if not self._running or self._running[0].poll() is not None:
            self._stop()
            self._start()
        assert self._running
        host, connection = self._running
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                connection.send(None)
                send_handle(connection, theirs.fileno(), host.pid)
            pid = connection.recv()
        except (EOFError, OSError) as error:
            ours.close()
            host.kill()  # if it lives, it waits for the rest of the message
            ending = f"its host {describe_exit(host.wait())}"
            cause = ending if isinstance(error, EOFError | ConnectionError) else error
            raise AgentError(f"could not be started: {cause}") from None
        ours.setblocking(False)
        self._children[pid] = ours
        return pid, ours

    def _end(self, pid: int) -> int:
        if pid in self._children and self._running:
            self._children.pop(pid).close()
            with contextlib.suppress(EOFError, OSError):  # a host takes its processes with it
                self._running[1].send(pid)
                return int(self._running[1].recv())
        return -signal.SIGKILL

    def _start(self) -> None:
        # Hundreds run at once, and OpenMP's threads do not survive a fork. No proxy can reach our loopback.
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        direct = direct if direct == "*" else ",".join(filter(None, [direct, "127.0.0.1"]))
        environment = os.environ | {"OMP_NUM_THREADS": "1", "no_proxy": direct, "NO_PROXY": direct}
        host, connection = self._running = start_process("megatron_grpo.agents.host_main", environment)
        connection.send(self._config)
        try:
            is_late = not connection.poll(LOAD_SECONDS)
            problem = f"the agent did not load in {LOAD_SECONDS} s" if is_late else connection.recv()
        except (EOFError, OSError):
            problem = f"importing the agent {describe_exit(host.wait())}"
        if problem:
            self._stop()
            raise InputError(problem)

    def _stop(self) -> None:
        for pid in list(self._children):
            self._end(pid)
        if self._running:
            host, connection = self._running
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(host.pid, signal.SIGKILL)
            host.wait()
            connection.close()
            self._running = None


class Process:
    """It is forked when it is first asked, and again after it has ended."""

    def __init__(self, host: Host) -> None:
        self._host, self._episodes = host, 0
        self._child: tuple[int, socket.socket] | None = None
        self._has_timed_out = False

    @property
    def is_worn(self) -> bool:
        """Whether to replace the process, as what an interrupted call started may still be running."""
        return self._has_timed_out or self._episodes >= _EPISODES_PER_PROCESS

    def begin_episode(self) -> None:
        self._episodes += 1
        with contextlib.suppress(BlockingIOError):
            if self._child and (self._child[1].fileno() < 0 or not self._child[1].recv(1)):  # it died while idle
                self.end()

    async def start(self) -> tuple[int, socket.socket]:
        self._child = self._child or await self._host.fork()
        return self._child

    async def ask(self, method: str, *arguments: Any, seconds: float | None) -> Any:
        """Call a method of the `Program` there."""
        pid, channel = await self.start()
        exchange = asyncio.ensure_future(_exchange(channel, (method, arguments)))
        try:
            await asyncio.wait([exchange], timeout=seconds)
            if seconds and not exchange.done():
                self._has_timed_out = True
                os.kill(pid, INTERRUPT)
                await asyncio.wait([exchange], timeout=_GRACE_SECONDS)
                if was_killed := not exchange.done() or bool(exchange.exception()):
                    exchange.cancel()
                    await asyncio.wait([exchange])
                    self.end()
                raise TimedOutError(seconds, was_killed)
            failure, result = exchange.result()
        except (EOFError, OSError):
            self._child = None
            raise AgentError(describe_exit(await asyncio.wrap_future(self._host.end(pid)))) from None
        finally:
            exchange.cancel()
            await asyncio.wait([exchange])  # the loop lets go of the socket before another thread closes it
            heartbeat.beat()
        if failure:
            raise RaisedError(failure)
        return result

    def end(self) -> None:
        if self._child:
            self._host.end(self._child[0])
            self._child = None


async def _exchange(channel: socket.socket, question: Any) -> Any:
    await asyncio.get_running_loop().sock_sendall(channel, pickle.dumps(question))
    (size,) = HEADER.unpack(await _receive(channel, HEADER.size))
    return pickle.loads(await _receive(channel, size))


async def _receive(channel: socket.socket, size: int) -> bytearray:
    received = bytearray()
    while len(received) < size:
        if not (part := await asyncio.get_running_loop().sock_recv(channel, min(size - len(received), 1 << 20))):
            raise EOFError
        received += part
    return received
