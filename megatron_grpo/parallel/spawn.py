"""Start the ranks of a job on this machine, and wait for them."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from megatron_grpo.errors import RunError
from megatron_grpo.parallel.environment import LISTENER_VARIABLE, PARENT_VARIABLE, STORE_VARIABLE

_GRACE_SECONDS = 10.0  # after one rank has failed, for the others to say why and leave


class RanksFailed(RunError):
    """Some rank has failed, and has already printed why."""

    def __init__(self, code: int) -> None:
        super().__init__(f"the run failed with exit code {code}; its message is on stderr")
        self.code = code


def run_local_ranks(arguments: Sequence[str], size: int, listener: Callable[..., Any] | None = None) -> None:
    """Run `python -m megatron_grpo ARGUMENTS` as each of `size` ranks. The first can call `listener` here."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ranks: list[subprocess.Popen] = []
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="megatron-grpo-"))
        stack.callback(_kill, ranks)
        _forward_signals(ranks, stack)
        environment = {
            "OMP_NUM_THREADS": str(max(1, cores // size)),
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, map(os.path.abspath, sys.path))),  # for module:name functions
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size),
            STORE_VARIABLE: str(Path(scratch) / "store"),
            PARENT_VARIABLE: str(os.getpid()),
        }
        ours, theirs = (stack.enter_context(end) for end in Pipe())
        for rank in map(str, range(size)):
            listener_variable = {LISTENER_VARIABLE: str(theirs.fileno())} if listener and rank == "0" else {}
            # In sessions of their own, ranks get a terminal's Ctrl-C once, from us.
            ranks.append(
                subprocess.Popen(
                    [sys.executable, "-m", "megatron_grpo", *arguments],
                    env=environment | {"RANK": rank, "LOCAL_RANK": rank} | listener_variable,
                    pass_fds=[theirs.fileno()] if listener_variable else [],
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,
                )
            )
        _wait(ranks, ours, listener)


def launchers_listener() -> Callable[..., Any] | None:
    """On the first rank that `run_local_ranks` started, return a function that calls its `listener`, if any."""
    if not (handle := os.environ.pop(LISTENER_VARIABLE, None)):
        return None
    os.set_inheritable(int(handle), False)
    connection = Connection(int(handle))

    def call(*arguments: Any) -> Any:
        connection.send(arguments)
        return connection.recv()

    return call


def _wait(ranks: list[subprocess.Popen], calls: Connection, listener: Callable[..., Any] | None) -> None:
    deadline = float("inf")
    while None in (codes := [rank.poll() for rank in ranks]) and time.monotonic() < deadline:
        if any(codes):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if calls.poll(0.05) and listener:
            calls.send(listener(*calls.recv()))
    for rank, code in enumerate(codes):
        if code and code < 0:
            hint = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
            raise RunError(f"rank {rank} was killed by {signal.Signals(-code).name}{hint}")
    if any(codes):
        raise RanksFailed(max(code for code in codes if code))


def _forward_signals(ranks: list[subprocess.Popen], stack: ExitStack) -> None:
    interrupted = False

    def forward(number: int, frame: object) -> None:
        nonlocal interrupted
        if number == signal.SIGINT and interrupted:
            raise KeyboardInterrupt
        interrupted |= number == signal.SIGINT
        for rank in ranks:
            rank.send_signal(number)

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, forward))


def _kill(ranks: list[subprocess.Popen]) -> None:
    for rank in ranks:
        rank.kill()
        rank.wait()
