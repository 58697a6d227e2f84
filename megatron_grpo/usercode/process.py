"""The trainer's handle on a process that runs the user's code."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import count
from multiprocessing.connection import Connection
from typing import Any

from megatron_grpo.usercode.failures import describe_exit
from megatron_grpo.usercode.keeper import END

LOAD_SECONDS = 600  # a user's file may load a model
SIGN_OF_LIFE = (None, None)  # a message that answers no job, and gives all of them more time

# Not multiprocessing: fork is unsafe beside CUDA and threads, and spawn runs the user's script again.
_PROGRAM = """\
import sys
_, module, handle, parent, grace_seconds, *sys.path[:] = sys.argv
del sys.argv[1:]
from importlib import import_module
from multiprocessing.connection import Connection
from megatron_grpo.usercode.keeper import fork_under_keeper
fork_under_keeper(connection := Connection(int(handle)), int(parent), float(grace_seconds))
import_module(module).serve(connection)
"""


class ProcessLostError(Exception):
    """The process ended before it answered. The text says how."""

    def __init__(self, cause: str, timed_out: bool, is_to_blame: bool) -> None:
        super().__init__(cause)
        self.timed_out = timed_out  # we killed it for its silence
        self.is_to_blame = is_to_blame  # this was the only open question


class UserProcess:
    """Runs `module.serve(connection)`, which answers each (job, question) with (job, reply), in any order.

    Threads may share it. The thread that starts it must outlive it. Whatever it has started ends with it.
    """

    def __init__(self, module: str, environment: Mapping[str, str] | None = None, grace_seconds: float = 0) -> None:
        """Once it is told to end, it has `grace_seconds` before it is killed."""
        self._socket, theirs = socket.socketpair()
        for end in (self._socket, theirs):
            end.setblocking(True)  # whatever the user's script gave `socket.setdefaulttimeout`
        with theirs:
            arguments = module, theirs.fileno(), os.getpid(), grace_seconds, *sys.path, os.getcwd()
            self._keeper = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # so that Ctrl-C reaches only the trainer
            )
        self._connection = Connection(self._socket.dup().detach())
        self._jobs, self._is_ending, self._timed_out, self._heard = count(), False, False, 0.0
        self._unreachable: str | None = None
        self._replies: dict[int, Future[Any]] = {}
        self.lock = threading.RLock()  # while it is held, no question is opened or answered
        self._sender = ThreadPoolExecutor(1, "user-code-sender")  # a write to a frozen process must not hold a caller
        self._listener = threading.Thread(target=self._listen, name="user-code-listener", daemon=True)
        self._listener.start()

    def ask(self, question: Any, seconds: float, descriptor: int | None = None) -> Any:
        """Wait for the reply. A process that is silent for `seconds` is ended. `descriptor` follows the question."""
        with self.lock:
            if self._is_ending:
                raise ProcessLostError("ended its process", timed_out=False, is_to_blame=False)
            job, asked = next(self._jobs), time.monotonic()
            message = pickle.dumps((job, question))
            reply = self._replies[job] = Future()
            self._sender.submit(self._send, message, descriptor)
        while (left := max(asked, self._heard) + seconds - time.monotonic()) > 0 and not reply.done():
            wait([reply], min(left, threading.TIMEOUT_MAX))
        if not reply.done():
            self._timed_out = True
            self.end()
        return reply.result()

    def is_busy(self) -> bool:
        return bool(self._replies)

    def has_ended(self) -> bool:
        return self._is_ending or self._keeper.poll() is not None

    def end(self) -> None:
        """Returns at once."""
        with self.lock, contextlib.suppress(OSError):
            if not self._is_ending:
                self._is_ending = True
                self._keeper.send_signal(END)
                self._socket.shutdown(socket.SHUT_WR)  # it reads the end of its questions

    def close(self) -> None:
        """End it, and wait for that."""
        self.end()
        self._listener.join()
        self._sender.shutdown()
        self._connection.close()
        self._socket.close()

    def _send(self, message: bytes, descriptor: int | None) -> None:
        try:
            self._connection.send_bytes(message)
            if descriptor is not None:
                socket.send_fds(self._socket, [b"."], [descriptor])
        except ConnectionError:
            pass  # it has ended, and the listener tells how
        except OSError as error:
            self._unreachable = f"could not be reached: {error}"
            self.end()

    def _listen(self) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    job, reply = self._connection.recv()
                    self._heard = time.monotonic()
                    with self.lock:
                        if job is not None:
                            self._replies.pop(job).set_result(reply)
        finally:
            self.end()
            code = self._keeper.wait()
            cause = self._unreachable or describe_exit(code)
            for waiting in self._replies.values():
                waiting.set_exception(ProcessLostError(cause, self._timed_out, len(self._replies) == 1))
