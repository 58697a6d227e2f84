"""The trainer's handle on the host, which has the heavy libraries imported and forks the agents' processes."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

from megatron_grpo.agents.processes.libraries import Import
from megatron_grpo.usercode.keeper import END
from megatron_grpo.usercode.process import describe_exit, start_process


class AgentError(Exception):
    """The user's code raised, crashed or hung."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause  # which may have a traceback


class Host:
    def __init__(self) -> None:
        # Only this thread uses the attributes below. Linux ties the host's life to the thread that started it.
        self._thread = ThreadPoolExecutor(1, "agent-host")
        self._running: tuple[subprocess.Popen, Connection] | None = None
        self._children: dict[int, socket.socket] = {}
        self._imports: list[Import] = []

    async def share(self, imports: list[Import]) -> None:
        """Processes that are forked from now on have these modules."""
        await asyncio.wrap_future(self._thread.submit(self._share, imports))

    async def fork(self) -> tuple[int, socket.socket]:
        forking = self._thread.submit(self._fork)
        try:
            return await asyncio.wrap_future(forking)
        except asyncio.CancelledError:
            if not forking.cancel():  # so it is done by the time that the thread gets to this
                self._thread.submit(lambda: self._let_go("kill", forking.result()[0]))
            raise

    def end(self, pid: int) -> None:
        """Have a process close its environment and exit. It is killed if it takes too long."""
        self._thread.submit(self._let_go, "end", pid)

    def kill(self, pid: int) -> Future[int]:
        """With all that it started. The future has its exit code."""
        return self._thread.submit(self._let_go, "kill", pid)

    def close(self) -> None:
        self._thread.submit(self._stop)
        self._thread.shutdown()

    def _share(self, imports: list[Import]) -> None:
        self._imports = imports
        self._ask("share", imports)

    def _fork(self) -> tuple[int, socket.socket]:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                pid = self._ask("fork", handle=theirs.fileno())
            except AgentError:
                ours.close()
                raise
        ours.setblocking(False)
        self._children[pid] = ours
        return pid, ours

    def _let_go(self, method: str, pid: int) -> Any:
        if pid in self._children and self._running:
            self._children.pop(pid).close()
            with contextlib.suppress(EOFError, OSError):  # a host takes its processes with it
                return self._exchange(method, pid)
        return -signal.SIGKILL

    def _ask(self, method: str, *arguments: Any, handle: int | None = None) -> Any:
        try:
            if not self._running or self._running[1].poll():  # it says nothing unasked, so it has ended
                self._stop()
                self._start()
            return self._exchange(method, *arguments, handle=handle)
        except (EOFError, OSError) as error:
            ending = f"its host {describe_exit(self._stop())}"
            cause = ending if isinstance(error, EOFError | ConnectionError) else error
            raise AgentError(f"could not be started: {cause}") from None

    def _exchange(self, method: str, *arguments: Any, handle: int | None = None) -> Any:
        assert self._running
        host, connection = self._running
        connection.send((method, arguments))
        if handle is not None:
            send_handle(connection, handle, host.pid)
        return connection.recv()

    def _start(self) -> None:
        # Hundreds run at once, and OpenMP's threads do not survive a fork. No proxy can reach our loopback.
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        direct = direct if direct == "*" else ",".join(filter(None, [direct, "127.0.0.1"]))
        environment = os.environ | {"OMP_NUM_THREADS": "1", "no_proxy": direct, "NO_PROXY": direct}
        self._running = start_process("megatron_grpo.agents.processes.host_main", environment)
        self._exchange("share", self._imports)

    def _stop(self) -> int:
        """Returns the host's exit code. Once its connection is closed, it ends its processes and exits."""
        while self._children:
            self._children.popitem()[1].close()
        if not self._running:
            return 0
        (host, connection), self._running = self._running, None
        connection.close()
        host.send_signal(END)  # in case it does not
        return host.wait()
