"""The sandbox's first process. It forks each program, and the examiner that tests it, and then ends all they started.

It never reads a program or a test, so a fork of it holds nothing of either.
"""

import ctypes
import gc
import json
import os
import resource
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise

from . import program
from .limits import (
    MAX_SLOWDOWN,
    OUTPUT_BYTES,
    PROCESSES,
    Job,
    limit_this_process,
    lower_limit,
    memory_in_use,
    seconds_waited,
)

_NOBODY = 65534
_PR_SET_DUMPABLE = 4
_TICK_SECONDS = 0.02
_prctl = ctypes.CDLL(None).prctl


def serve(descriptor: int) -> None:
    control = socket.socket(fileno=descriptor)
    _lock_down()
    untouched = _scratch_state()
    control.send(b"true")
    while True:
        request, files, *_ = socket.recv_fds(control, 4096, 5)
        if not request:
            os._exit(0)
        job = Job(*json.loads(request))
        failure = _watch(_start(job, *files), job, control, files[2], files[4:])
        _end_all()
        for file in files:
            os.close(file)
        control.send(json.dumps([failure, _scratch_state() == untouched]).encode())


def _lock_down() -> None:
    os.chmod("/tmp", 0o1777)
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # where memory runs out, the kernel kills these before the trainer
    if os.getuid() == 0:
        with suppress(OSError):  # a container may have only one user, who is then no real root
            os.setgroups([])
            os.setgid(_NOBODY)
            os.setuid(_NOBODY)
    _prctl(_PR_SET_DUMPABLE, 0)  # no program may read this process's memory or descriptors, nor an examiner's
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a namespace's first process gets only the signals that it handles
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGCHLD])
    if not all(os.access(path, os.R_OK) for path in (os.__file__, __file__)):
        sys.exit("root's programs run as the user nobody, who cannot read Python or megatron_grpo")
    if _can_fork(limit=1) or not _can_fork(limit=2):
        sys.exit("this kernel cannot limit the number of a sandbox's processes")
    lower_limit(resource.RLIMIT_NPROC, PROCESSES)
    gc.freeze()  # a collection in a fork would copy every page


def _can_fork(limit: int) -> bool:
    resource.setrlimit(resource.RLIMIT_NPROC, (limit, resource.getrlimit(resource.RLIMIT_NPROC)[1]))
    with suppress(BlockingIOError):
        os.waitpid(os.fork() or os._exit(0), 0)
        return True
    return False


def _scratch_state() -> tuple[int, list[str]]:
    """If a program changes this, the sandbox is thrown away. /tmp is all that one can write to."""
    return os.stat("/tmp").st_ctime_ns, os.listdir("/tmp")


def _start(job: Job, source: int, stdin: int, output: int, *for_examiner: int) -> list[int]:
    """Returns the new processes. The job ends when the first does."""

    def run(main: Callable[[], int]) -> int:
        _prctl(_PR_SET_DUMPABLE, 1)  # or it could not open /dev/stdin
        return main()

    errors = output if job.shows_errors else None
    if not for_examiner:
        script = partial(program.run_script, source, job.shows_errors)
        return [_fork(partial(run, script), job, (stdin, output, errors), [source])]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        examine = partial(_load_examiner(), ours.fileno(), output, *for_examiner, job.stops_at_failure)
        examiner = _fork(examine, job, (None, None, None), [ours.fileno(), output, *for_examiner])
        module = partial(program.serve_module, source, theirs.fileno())
        return [examiner, _fork(partial(run, module), job, (stdin, output, errors), [source, theirs.fileno()])]


@cache
def _load_examiner() -> Callable[..., int]:
    """Late, as a sandbox for one call of the tool need not wait for unittest."""
    from .examiner import examine

    gc.freeze()
    return examine


def _fork(main: Callable[[], int], job: Job, streams: tuple[int | None, ...], kept: Collection[int]) -> int:
    if pid := os.fork():
        return pid
    code = 1
    try:
        os.setsid()
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        null = os.open(os.devnull, os.O_RDWR)
        for number, stream in enumerate(streams):
            os.dup2(null if stream is None else stream, number)
        edges = [2, *sorted(kept), os.sysconf("SC_OPEN_MAX")]
        for low, high in pairwise(edges):
            os.closerange(low + 1, high)
        limit_this_process(job)
        code = main()
    finally:
        os._exit(code)


def _watch(pids: list[int], job: Job, control: socket.socket, output: int, verdicts: list[int]) -> str | None:
    """Wait for the job to end, or for a limit. Returns what went wrong."""
    judged, since, waited = 0, time.monotonic(), 0.0
    while True:
        signal.sigtimedwait([signal.SIGCHLD], _TICK_SECONDS)
        ended, status = os.waitpid(pids[0], os.WNOHANG)
        if os.fstat(output).st_size >= OUTPUT_BYTES:
            return f"printed over {OUTPUT_BYTES >> 20} MiB"
        if ended:
            code = os.waitstatus_to_exitcode(status)
            return (f"exit code {code}" if code > 0 else f"killed by signal {-code}") if code else None
        if select.select([control], [], [], 0)[0]:  # whoever asked has gone
            os._exit(0)
        if (size := sum(os.fstat(file).st_size for file in verdicts)) > judged:  # the next test has its own time
            judged, since, waited = size, time.monotonic(), seconds_waited(pids)
        elapsed = time.monotonic() - since
        if elapsed > job.seconds and max(elapsed - seconds_waited(pids) + waited, elapsed / MAX_SLOWDOWN) > job.seconds:
            return f"timed out after {job.seconds:g} s"
        if memory_in_use() > job.memory_mib << 20:
            return f"used over {job.memory_mib} MiB of memory"


def _end_all() -> None:
    assert os.getpid() == 1  # so -1 means this sandbox's other processes, and no more
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            os.wait()
