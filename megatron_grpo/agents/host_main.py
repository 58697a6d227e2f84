"""The program inside the agents' host, and inside each process that it forks."""

import contextlib
import gc
import os
import pickle
import signal
import socket
import struct
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

from megatron_grpo.agents.program import Program
from megatron_grpo.errors import InputError
from megatron_grpo.parallel.lifetime import die_with_parent
from megatron_grpo.user_code import describe_error, ending_forked_children, outlast_stop_signals

HEADER = struct.Struct("!Q")  # the size of a reply
INTERRUPT = signal.SIGUSR2  # the trainer's sign that a call is out of time


class _Interrupted(BaseException):
    """Not an `Exception`, which the user's code may catch."""


def serve(connection: Connection, parent: int) -> None:
    """After the config, the trainer sends None and a socket to have a process forked, or its id to have it ended."""
    os.set_inheritable(connection.fileno(), False)
    die_with_parent(parent)
    outlast_stop_signals()
    os.register_at_fork(after_in_child=connection.close)
    try:
        program = Program(connection.recv())
    except InputError as error:
        connection.send(str(error))
        return
    gc.freeze()  # a collection would write to every object, and so copy the memory that the processes share
    connection.send(None)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            pid = connection.recv()
            connection.send(_end(pid) if pid else _fork(program, recv_handle(connection)))


def _fork(program: Program, handle: int) -> int:
    host = os.getpid()
    with socket.socket(fileno=handle) as channel:
        channel.set_inheritable(False)
        if pid := os.fork():
            os.setpgid(pid, pid)  # before its first question, so that all it starts is in its group
            return pid
        try:
            die_with_parent(host)
            outlast_stop_signals()
            _answer(program, channel)
        finally:
            os._exit(1)


def _end(pid: int) -> int:
    """Only this function reaps a child, so its id cannot have passed to another process."""
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _answer(program: Program, channel: socket.socket) -> None:
    """Each (method, arguments) gets (failure, result)."""
    questions = channel.makefile("rb")
    os.register_at_fork(after_in_child=lambda: os.close(handle) if (handle := channel.detach()) >= 0 else None)
    reply: tuple[str | None, Any]
    while True:
        method, arguments = pickle.load(questions)
        try:
            try:
                signal.signal(INTERRUPT, _interrupt)
                with ending_forked_children():
                    reply = None, getattr(program, method)(*arguments)
            finally:
                signal.signal(INTERRUPT, signal.SIG_IGN)
        except BaseException as error:
            reply = describe_error(error), None
        answer = pickle.dumps(reply)
        channel.sendall(HEADER.pack(len(answer)) + answer)


def _interrupt(*_: object) -> None:
    raise _Interrupted
