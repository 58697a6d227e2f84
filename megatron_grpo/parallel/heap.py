"""Fit glibc's allocator to training on a CPU, where all tensors come from it."""

import ctypes
import platform
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # mallopt's parameters


def keep_freed_memory() -> None:
    """Call it before any thread starts. It cannot be undone, so it is only for a process that is all ours.

    By default each micro-batch's activations go back to the system, and the next one faults them in page by page.
    """
    if platform.libc_ver()[0] == "glibc" and not any(Path("/dev").glob("nvidia[0-9]*")):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_TRIM_THRESHOLD, -1)  # never
        mallopt(_MMAP_THRESHOLD, 32 << 20)  # where it would have risen to by itself
        mallopt(_ARENA_MAX, 1)  # so that training reuses what the decoding thread has freed


def return_freed_memory() -> None:
    """Give free pages back to the system, before a block is needed that is too large for the gaps in the heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
