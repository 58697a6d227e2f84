"""Tie a process's life to its parent's."""

import ctypes
import os
import signal
import sys
import threading
import time

_PR_SET_PDEATHSIG = 1


def die_with_parent(parent_pid: int | None = None, number: int = signal.SIGKILL) -> None:
    """Have this process killed, or sent another signal, when its parent ends, even by SIGKILL.

    Pass `parent_pid` to also catch a parent that ended before this call. On Linux the parent is the
    *thread* that started this process, so start children from a thread that outlives them.
    """
    parent = parent_pid or os.getppid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
    else:
        threading.Thread(target=_watch, args=(parent, number), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def _watch(parent: int, number: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), number)
