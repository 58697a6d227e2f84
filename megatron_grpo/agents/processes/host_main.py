"""The program inside the agents' host, which runs no episode: it imports what may be shared, and forks."""

import contextlib
import gc
import os
import secrets
import signal
import socket
import time
from multiprocessing.connection import Connection

import psutil

from megatron_grpo.agents.processes.generators import Generators
from megatron_grpo.agents.processes.libraries import Import, import_all
from megatron_grpo.agents.processes.process_main import (
    INTERRUPT,
    answer_questions,
    exit_as_a_script,
    forget_inherited_cleanups,
)
from megatron_grpo.lifetime import die_with_parent
from megatron_grpo.usercode.keeper import kill_descendants, outlast_stop_signals

CLOSING_SECONDS = 15.0  # for a process to close its environment and exit; `docker stop` may take 10
_TICK_SECONDS = 0.02


def serve(connection: Connection) -> None:
    """Each (method, arguments) of `_Children` gets its result. When the trainer is gone, all of them are ended."""
    children = _Children(connection)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            if connection.poll(_TICK_SECONDS if children.reap_the_ending() else None):
                job, (method, arguments) = connection.recv()
                connection.send((job, getattr(children, method)(*arguments)))
    for pid in children.alive:
        children.end(pid)
    while children.reap_the_ending():
        time.sleep(_TICK_SECONDS)
    exit_as_a_script()


class _Children:
    """Only `kill` reaps a child, so an id in `alive` cannot have passed to another process."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.alive: set[int] = set()
        self._deadlines: dict[int, float] = {}
        self._generators = Generators()

    def share(self, imports: list[Import]) -> None:
        with self._generators.finding():
            import_all(imports)
        gc.freeze()  # a collection would write to every object, and so copy the memory that the processes share

    def fork(self) -> int:
        """The child's socket follows the request."""
        host = os.getpid()
        with socket.socket(fileno=os.dup(self._connection.fileno())) as trainer:
            trainer.setblocking(True)  # a shared module may have called `socket.setdefaulttimeout`
            _, (descriptor,), _, _ = socket.recv_fds(trainer, 1, 1)
        with socket.socket(fileno=descriptor) as channel:
            channel.setblocking(True)
            channel.set_inheritable(False)
            if pid := os.fork():
                os.setpgid(pid, pid)  # before its first question, so that all it starts is in its group
                self.alive.add(pid)
                return pid
            try:
                signal.signal(INTERRUPT, lambda *_: None)
                die_with_parent(host)
                outlast_stop_signals()
                forget_inherited_cleanups()
                self._generators.seed(secrets.randbits(63))
                answer_questions(channel, self._generators)
            finally:
                os._exit(1)

    def end(self, pid: int) -> None:
        """Its socket has been closed, so it exits once its call is interrupted."""
        if pid not in self._deadlines:
            self._deadlines[pid] = time.monotonic() + CLOSING_SECONDS
            os.kill(pid, INTERRUPT)

    def kill(self, pid: int) -> int:
        """Kill a child and all that it started. Returns its exit code."""
        if not _has_exited(pid):
            kill_descendants(pid)
        for kill in (os.kill, os.killpg):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(pid, signal.SIGKILL)
        self.alive.remove(pid)
        self._deadlines.pop(pid, None)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def reap_the_ending(self) -> bool:
        """Returns whether any still has time."""
        for pid, deadline in list(self._deadlines.items()):
            if _has_exited(pid) or time.monotonic() > deadline:
                self.kill(pid)
        return bool(self._deadlines)


def _has_exited(pid: int) -> bool:
    return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
