"""What the processes that run a user's rewards or agents have in common."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

FAILURES = (Exception, SystemExit, asyncio.CancelledError)
LOAD_SECONDS = 600  # a user's file may load a model
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), str(Path(__file__).parent) + os.sep, "<")
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class MisuseError(Exception):
    """A function could not be called, or what it returned is of no use. The text says all."""


def start_process(module: str, environment: Mapping[str, str] | None = None) -> tuple[subprocess.Popen, Connection]:
    """Run `module.serve(connection, parent_pid)`. The calling thread must outlive the process."""
    # Not multiprocessing: fork is unsafe beside CUDA and threads, and spawn runs the user's script again.
    program = (
        "import sys; _, handle, parent, *sys.path[:] = sys.argv; del sys.argv[1:]; "
        f"from multiprocessing.connection import Connection; from {module} import serve; "
        "serve(Connection(int(handle)), int(parent))"
    )
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-u", "-c", program, str(theirs.fileno()), str(os.getpid()), *sys.path, os.getcwd()],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=environment,
            start_new_session=True,  # so that killing its group also reaches what the user's code started
        )
    return process, Connection(ours.detach())


def outlast_stop_signals() -> None:
    """A scheduler signals every process of a job, and the trainer then finishes its step, which needs this one."""
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: [signal.signal(number, signal.SIG_DFL) for number in _STOP_SIGNALS])


@contextmanager
def ending_forked_children() -> Iterator[None]:
    """A child of `os.fork()` that leaves the function ends as a script would, and never goes on as a second worker."""
    worker, code = os.getpid(), 0
    try:
        yield
    except BaseException as error:
        code = error.code or 0 if isinstance(error, SystemExit) and not isinstance(error.code, str) else 1
        raise
    finally:
        if os.getpid() != worker:
            os._exit(code)


def describe_error(error: BaseException) -> str:
    """With the last place in the user's own code, if it passed through any."""
    frames = traceback.extract_tb(error.__traceback__)
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
        frames += traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if not frame.filename.startswith(_LIBRARIES)), frames[-1])
    placed = f"{type(error).__name__}: {error!s:.300} ({Path(frame.filename).name}:{frame.lineno})"
    text = str(error) if isinstance(error, MisuseError) else placed
    return text.encode(errors="replace").decode()  # it goes into files, which cannot hold half a surrogate pair


def describe_exit(code: int) -> str:
    ending = f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"
    return f"ended its process ({ending})"
