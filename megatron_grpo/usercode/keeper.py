"""A process that stays behind a process of the user's code, to end all that it started."""

import ctypes
import os
import resource
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

import psutil

from megatron_grpo.lifetime import die_with_parent

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
END = signal.SIGALRM  # to a keeper: end your process. No scheduler or shell sends or ignores this one
_PR_SET_CHILD_SUBREAPER = 36


def fork_under_keeper(connection: Connection, parent: int, grace_seconds: float) -> None:
    """Returns in a new process, which alone holds `connection`. This one is its keeper, and exits as it did.

    On `END`, or when `parent` ends in any way, the new process has `grace_seconds` before it is killed.
    """
    os.set_inheritable(connection.fileno(), False)
    outlast_stop_signals()
    if sys.platform == "linux":  # an orphan, such as a daemon, then becomes our child and not init's
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    die_with_parent(parent, END)
    keeper = os.getpid()
    if not (child := os.fork()):
        os.setpgid(0, 0)
        die_with_parent(keeper)
        outlast_stop_signals()  # a fork undoes it
        os.register_at_fork(after_in_child=connection.close)
        return

    deadlines: list[float] = []

    def end(*_: object) -> None:
        """Linux sends the signal again for each thread of a parent that ends, and so does the timer."""
        deadlines.append(time.monotonic() + grace_seconds)
        if (left := deadlines[0] - time.monotonic()) > 0:
            signal.setitimer(signal.ITIMER_REAL, left + 0.001)
        else:
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)

    signal.signal(END, end)
    connection.close()
    while (ended := os.wait())[0] != child:
        pass
    signal.signal(END, signal.SIG_IGN)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGKILL)
    while has_children() and kill_descendants(keeper):
        os.wait()
    _exit_with(os.waitstatus_to_exitcode(ended[1]))


def has_children() -> bool:
    """This is far quicker than listing them. A child that has ended is reaped."""
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def kill_descendants(pid: int) -> bool:
    """Kill them all, also those that have left its process group. Returns whether it could kill a child."""
    killed = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):  # it has ended, or runs as another user
            parent = process.ppid()
            process.kill()
            killed.append(parent)
    return pid in killed


def _exit_with(code: int) -> None:
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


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
