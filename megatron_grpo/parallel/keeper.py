"""A process that stays behind a process of the user's code, to end all that it started."""

import ctypes
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from megatron_grpo.parallel.lifetime import die_with_parent

END = signal.SIGALRM  # to a keeper: end your process. No scheduler or shell sends or ignores this one
_PR_SET_CHILD_SUBREAPER = 36


def fork_under_keeper(parent: int, let_go: Callable[[], None], grace_seconds: float = 0) -> None:
    """Returns in a new process. This one calls `let_go`, becomes its keeper, and in the end exits as it did.

    On `END`, or when `parent` ends in any way, the new process has `grace_seconds` before it is killed.
    """
    if sys.platform == "linux":  # an orphan, such as a daemon, then becomes our child and not init's
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    die_with_parent(parent, END)
    keeper = os.getpid()
    if not (child := os.fork()):
        os.setpgid(0, 0)
        die_with_parent(keeper)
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
    let_go()
    while (ended := os.wait())[0] != child:
        pass
    signal.signal(END, signal.SIG_IGN)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGKILL)
    while has_children() and kill_descendants(keeper):
        os.wait()
    _exit_with(os.waitstatus_to_exitcode(ended[1]))


def has_children() -> bool:
    """Far quicker than a list of them. One that has ended is reaped."""
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def kill_descendants(pid: int) -> bool:
    """Also those that have left its group. Returns whether it could kill a child."""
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
