"""The program inside a process that runs episodes. It imports the user's code itself, as a script would."""

import atexit
import gc
import io
import logging
import multiprocessing.process
import multiprocessing.util
import os
import pickle
import signal
import socket
import struct
import threading
import time
import weakref
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import psutil

from megatron_grpo.agents.processes.generators import Generators
from megatron_grpo.agents.processes.libraries import Import, recording_imports
from megatron_grpo.agents.processes.program import Program
from megatron_grpo.config.sections.agent import AgentConfig
from megatron_grpo.errors import InputError
from megatron_grpo.usercode.failures import MisuseError, describe_error, describe_stack
from megatron_grpo.usercode.keeper import ending_forked_children, has_children, kill_descendants

HEADER = struct.Struct("!Q")  # the size of a message
INTERRUPT = signal.SIGUSR2  # the sign that a call is out of time, or that its episode is over
GRACE_SECONDS = 3.0  # for a call to end once it is interrupted


class Loaded(NamedTuple):
    """What the import of the user's code took."""

    imports: list[Import]  # that the host could have made
    seconds: float
    cpu_seconds: float
    own_bytes: int  # that the process shares with no other


class _Interrupted(KeyboardInterrupt):
    """Libraries that retry on every other error let this one through."""


def answer_questions(channel: socket.socket, generators: Generators) -> None:
    """Each (method, arguments) gets ("result", value) or ("failure", cause), and before it perhaps ("stood", place).

    The first method is `load`. Any other is the `Program`'s, and None asks the process to exit.
    """
    questions, handle = channel.makefile("rb"), channel.fileno()
    os.register_at_fork(after_in_child=lambda: os.close(handle) if channel.detach() >= 0 else None)
    process = _Responder(channel, generators)
    try:
        while (question := pickle.load(questions))[0]:
            process.answer(*question)
    finally:
        process.exit()


class _Responder:
    def __init__(self, channel: socket.socket, generators: Generators) -> None:
        self._channel, self._generators, self._may_interrupt = channel, generators, False
        self._program: Program | None = None
        self._has_environment = False
        self._giving_up: threading.Timer | None = None

    def answer(self, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            try:
                signal.signal(INTERRUPT, self._interrupt)
                self._may_interrupt = method != "close"
                with ending_forked_children():
                    reply = "result", getattr(self._program or self, method)(*arguments)
            finally:
                self._may_interrupt = False
                if self._giving_up:
                    self._giving_up.cancel()
        except BaseException as error:
            reply = "failure", describe_error(error)
        self._send(reply)

    def load(self, config: AgentConfig, measures: bool) -> Loaded | None:
        started, self._has_environment = (time.monotonic(), time.process_time()), bool(config.environment)
        try:
            with recording_imports(config.preload) as imports:
                self._program = Program(config, self._generators)
        except InputError as error:
            raise MisuseError(str(error)) from error
        if not measures:
            return None
        seconds = time.monotonic() - started[0], time.process_time() - started[1]
        return Loaded(imports, *seconds, psutil.Process().memory_full_info().uss)

    def exit(self) -> None:
        with suppress(BaseException):
            if self._program:
                self._program.close()
        exit_as_a_script()

    def _interrupt(self, _: int, frame: FrameType | None) -> None:
        """The place is sent first, as a bare `except` may swallow the interruption."""
        if self._may_interrupt:
            self._may_interrupt = False
            with suppress(OSError):
                self._send(("stood", describe_stack(frame)))
            if self._has_environment:  # which is closed even if the call never ends, as when it waits for a thread
                self._giving_up = threading.Timer(GRACE_SECONDS, self.exit)
                self._giving_up.start()
            raise _Interrupted

    def _send(self, message: tuple[str, Any]) -> None:
        pickled = pickle.dumps(message)
        self._channel.sendall(HEADER.pack(len(pickled)) + pickled)


def forget_inherited_cleanups() -> None:
    """Call it after a fork, or the first process to exit would stop a server or remove a folder that all share."""
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    multiprocessing.process._children.clear()  # type: ignore[attr-defined]
    atexit._clear()
    for function in (logging.shutdown, finalize._exitfunc, multiprocessing.util._exit_function):  # type: ignore[attr-defined]
        atexit.register(function)


def exit_as_a_script() -> NoReturn:
    """The parts of Python's own exit that a script counts on. The rest would copy all the memory that is shared."""
    for child in multiprocessing.active_children():
        if not child.daemon:  # an exit function would wait for it. A `Pool` ends its own, and hangs if one was killed
            child.kill()
    atexit._run_exitfuncs()
    for file in [each for each in gc.get_objects() if issubclass(type(each), io.TextIOWrapper | io.BufferedWriter)]:
        with suppress(Exception):
            file.flush()
    if has_children():
        kill_descendants(os.getpid())
    os._exit(0)
