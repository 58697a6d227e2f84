"""What a program may use."""

import os
import resource
from contextlib import suppress
from typing import NamedTuple

OUTPUT_BYTES = 16 << 20  # also of any one file
PROCESSES = 64  # with their threads
MAX_SLOWDOWN = 5  # waiting for a core stretches a time limit at most so many times
_OPEN_FILES = 128
_INODE_BYTES = 1024


class Job(NamedTuple):
    seconds: float  # for the program, or for each of its tests
    memory_mib: int
    shows_errors: bool = False  # stderr is part of the output
    stops_at_failure: bool = True  # of a test


def lower_limit(kind: int, value: int) -> None:
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard),) * 2)


def limit_this_process(job: Job) -> None:
    lower_limit(resource.RLIMIT_AS, job.memory_mib << 20)
    lower_limit(resource.RLIMIT_FSIZE, OUTPUT_BYTES)
    lower_limit(resource.RLIMIT_NOFILE, _OPEN_FILES)
    lower_limit(resource.RLIMIT_CORE, 0)


def memory_in_use() -> int:
    """The bytes of all processes but the supervisor, and of /tmp. The kernel limits only each process alone."""
    disk = os.statvfs("/tmp")
    total = (disk.f_blocks - disk.f_bfree) * disk.f_frsize + (disk.f_files - disk.f_ffree) * _INODE_BYTES
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError):  # it has ended
            # From its last thread, as the first shows no memory once it has exited.
            pages = _second_number(f"/proc/{pid}/task/{os.listdir(f'/proc/{pid}/task')[-1]}/statm")
            total += (pid != "1") * pages * resource.getpagesize()
    return total


def seconds_waited(pids: list[int]) -> float:
    """For a core. On a busy machine, that is no fault of the program."""
    with suppress(OSError):  # not every kernel keeps it
        return sum(_second_number(f"/proc/{pid}/schedstat") for pid in pids) / 1e9
    return 0.0


def _second_number(path: str) -> int:
    with open(path, "rb") as file:
        return int(file.read().split()[1])
