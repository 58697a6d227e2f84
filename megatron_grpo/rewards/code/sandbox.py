"""Run programs in sandboxes. Starting one costs far more than a small program, so a clean one is used again."""

import atexit
import json
import marshal
import os
import signal
import socket
import subprocess
from collections import deque
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from megatron_grpo.rewards.code.bubblewrap import NoSandboxError, memory_file, start_supervisor
from megatron_grpo.rewards.code.inside.limits import MAX_SLOWDOWN, OUTPUT_BYTES, Job

_SLACK_SECONDS = 60  # for the supervisor to answer, beyond the time that it gives a program


class Result(NamedTuple):
    failure: str | None  # how the program ended, unless it was with exit code 0
    output: str = ""
    verdicts: tuple[float | str, ...] = ()  # for each test that ended, its share that passed, or what is wrong with it


class Sandbox:
    """Runs one program at a time. It ends with this process, however that ends."""

    def __init__(self) -> None:
        self.is_clean = True
        self._socket, theirs = socket.socketpair()
        with ExitStack() as on_failure:
            on_failure.enter_context(self._socket)
            with theirs:
                self._process = start_supervisor(theirs.fileno())
            assert self._process.stderr
            with self._process.stderr as errors:
                if self._receive(_SLACK_SECONDS) is None:
                    self.close()
                    cause = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                    raise NoSandboxError(cause or f"bwrap ended with exit code {self._process.returncode}")
            on_failure.pop_all()

    def run(self, job: Job, source: str, stdin: str, tests: list[Any]) -> Result | None:
        """None if the sandbox has died. Texts travel as files, so that no later program finds one in its memory."""
        self.is_clean = False
        with ExitStack() as stack:
            texts = [text.encode(errors="replace") for text in (source, stdin, "")]
            contents = [*texts, marshal.dumps(tests), b""] if tests else texts
            files = [stack.enter_context(memory_file(content)) for content in contents]
            descriptors = [file.fileno() for file in files]
            with suppress(ConnectionError):
                socket.send_fds(self._socket, [json.dumps(job).encode()], descriptors, socket.MSG_NOSIGNAL)
            if (reply := self._receive(MAX_SLOWDOWN * job.seconds * (1 + len(tests)) + _SLACK_SECONDS)) is None:
                return None
            failure, self.is_clean = reply
            output, *lines = (_content(descriptor) for descriptor in descriptors[2::2])
        return Result(failure, output, tuple(map(json.loads, "".join(lines).splitlines())))

    def close(self) -> None:
        self._socket.close()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _receive(self, seconds: float) -> Any:
        self._socket.settimeout(seconds)
        with suppress(OSError, ValueError):
            return json.loads(self._socket.recv(4096))
        return None


def _content(descriptor: int) -> str:
    return os.pread(descriptor, min(os.fstat(descriptor).st_size, OUTPUT_BYTES), 0).decode(errors="replace")


_idle: deque[Sandbox] = deque()


def run_program(job: Job, source: str, stdin: str = "", tests: list[Any] | None = None) -> Result:
    """Threads may call it at once."""
    for may_reuse in (True, False):  # an idle sandbox may have been killed, which is not this program's fault
        sandbox = (_take_idle() if may_reuse else None) or Sandbox()
        try:
            if result := sandbox.run(job, source, stdin, tests or []):
                return result
        finally:
            if sandbox.is_clean:
                _idle.append(sandbox)
            else:
                sandbox.close()
    return Result("crashed the sandbox")


def require_sandbox() -> None:
    Sandbox().close()


def _take_idle() -> Sandbox | None:
    with suppress(IndexError):
        return _idle.pop()
    return None


@atexit.register
def close_idle_sandboxes() -> None:
    while sandbox := _take_idle():
        sandbox.close()


# A forked child must not share its parent's. It closes only its copy of each socket, and has nothing to wait for.
os.register_at_fork(after_in_child=close_idle_sandboxes)
