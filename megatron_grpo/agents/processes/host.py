"""The trainer's handle on the host, which has the heavy libraries imported and forks the agents' processes."""

import asyncio
import contextlib
import os
import signal
import socket
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from megatron_grpo.agents.processes.host_main import CLOSING_SECONDS
from megatron_grpo.agents.processes.libraries import Import
from megatron_grpo.usercode.process import LOAD_SECONDS, ProcessLostError, UserProcess


class AgentError(Exception):
    """The user's code raised, crashed or hung."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause  # which may have a traceback


class Host:
    def __init__(self) -> None:
        # Only this thread uses the attributes below. Linux ties the host's life to the thread that started it.
        self._thread = ThreadPoolExecutor(1, "agent-host")
        self._process: UserProcess | None = None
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
        """Kill a process and all that it started. The future has its exit code."""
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
                pid = self._ask("fork", descriptor=theirs.fileno())
            except AgentError:
                ours.close()
                raise
        ours.setblocking(False)
        self._children[pid] = ours
        return pid, ours

    def _let_go(self, method: str, pid: int) -> Any:
        if pid in self._children and self._process:
            self._children.pop(pid).close()
            with contextlib.suppress(ProcessLostError):  # a host takes its processes with it
                return self._process.ask((method, [pid]), LOAD_SECONDS)
        return -signal.SIGKILL

    def _ask(self, method: str, *arguments: Any, descriptor: int | None = None) -> Any:
        try:
            if not self._process or self._process.has_ended():
                self._stop()
                self._process = UserProcess("megatron_grpo.agents.processes.host_main", _variables(), CLOSING_SECONDS)
                self._process.ask(("share", [self._imports]), LOAD_SECONDS)
            return self._process.ask((method, arguments), LOAD_SECONDS, descriptor)
        except ProcessLostError as error:
            cause = f"did not answer in {LOAD_SECONDS} s" if error.timed_out else error
            raise AgentError(f"could not be started: its host {cause}") from None
        except OSError as error:
            raise AgentError(f"could not be started: {error}") from None

    def _stop(self) -> None:
        while self._children:
            self._children.popitem()[1].close()
        if self._process:
            self._process.close()


def _variables() -> dict[str, str]:
    """Hundreds run at once, and OpenMP's threads do not survive a fork. No proxy can reach our loopback."""
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    direct = direct if direct == "*" else ",".join(filter(None, [direct, "127.0.0.1"]))
    unless_set = {"OPENAI_AGENTS_DISABLE_TRACING": "1"}  # the Agents SDK would send each conversation to OpenAI
    return unless_set | os.environ | {"OMP_NUM_THREADS": "1", "no_proxy": direct, "NO_PROXY": direct}
