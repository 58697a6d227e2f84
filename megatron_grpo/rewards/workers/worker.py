"""The trainer's handle on one process that runs reward functions."""

import contextlib
import logging
import pickle
import re
import resource
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import count
from typing import Any

import psutil

from megatron_grpo.config.sections.rewards import RewardConfig, reward_names
from megatron_grpo.errors import InputError
from megatron_grpo.rewards.workers.calls import GroupInput, Outcome, RunContext, Traits, Verdict, timed_out
from megatron_grpo.usercode.keeper import END
from megatron_grpo.usercode.process import LOAD_SECONDS, describe_exit, start_process

logger = logging.getLogger(__name__)

_LEAKED_BYTES, _LEAKED_FILES = 1 << 30, 512


class WorkerLostError(Exception):
    """The process ended before it answered. The text is the cause of a failed score."""

    def __init__(self, cause: str, is_to_blame: bool) -> None:
        super().__init__(cause)
        self.is_to_blame = is_to_blame  # the call was the only one in the process


class Worker:
    """The thread that starts it must outlive it. Threads may share it for calls of async functions only."""

    def __init__(self, rewards: Mapping[int, RewardConfig], context: RunContext) -> None:
        """`rewards` are those that it is to load, by their place in the config."""
        self._keeper, self._connection = start_process("megatron_grpo.rewards.workers.worker_main")
        self._rewards, self._context = dict(rewards), context
        self._jobs, self._killed, self._lock = count(), False, threading.RLock()
        self._replies: dict[int, Future[Any]] = {}
        self._heard, self._overran, self._is_retiring = 0.0, False, False
        self._called: set[int] = set()
        self._settled = (0, 0)  # bytes and open files, once each function has loaded what it needs
        self._sender = ThreadPoolExecutor(1, "reward-sender")  # a write to a frozen process must not hold a caller
        self._listener = threading.Thread(target=self._listen, name="reward-listener", daemon=True)
        self._listener.start()

    def load(self) -> list[Traits]:
        try:
            reply = self._ask((self._rewards, self._context), LOAD_SECONDS)
        except WorkerLostError:
            names = ", ".join(reward_names(list(self._rewards.values())))
            reply = f"loading the reward functions ({names}) ended the process"
            if self._overran:
                reply = f"the reward functions did not load in {LOAD_SECONDS} s"
        if isinstance(reply, str):
            raise InputError(reply)
        self._pid, traits = reply
        return list(traits)

    def score(self, function: int, group: GroupInput, seconds: float) -> list[Verdict]:
        verdicts: list[Verdict] = self._ask((function, group, seconds), seconds)
        outcomes = [verdict.outcome for verdict in verdicts]
        with self._lock, contextlib.suppress(psutil.Error):  # it has ended, which `has_ended` shows
            self._is_retiring |= timed_out(seconds) in outcomes  # a cancelled call's threads and processes live on
            if self._replies:  # what running calls hold is no leak, and they may finish
                return verdicts
            if leak := self._leak(function, outcomes):
                logger.warning("replacing a reward worker, as it %s", leak)
            if leak or self._is_retiring:
                self.kill()
        return verdicts

    def is_usable(self) -> bool:
        return not self._is_retiring and not self.has_ended()

    def has_ended(self) -> bool:
        return self._killed or self._keeper.poll() is not None

    def kill(self) -> None:
        with self._lock:
            if not self._killed:
                self._killed = True
                self._keeper.send_signal(END)

    def close(self) -> None:
        self.kill()
        self._listener.join()
        self._sender.shutdown()
        self._connection.close()

    def _ask(self, question: Any, seconds: float) -> Any:
        """A process that is silent for `seconds` is killed. One that runs async calls keeps their time itself."""
        with self._lock:
            if self._killed:
                raise WorkerLostError("ended its process", is_to_blame=False)
            job, asked = next(self._jobs), time.monotonic()
            message = pickle.dumps((job, question))
            reply = self._replies[job] = Future()
            self._sender.submit(self._connection.send_bytes, message)  # if that fails, the listener tells why
        while (left := max(asked, self._heard) + seconds - time.monotonic()) > 0 and not reply.done():
            wait([reply], min(left, threading.TIMEOUT_MAX))
        if not reply.done():
            self._overran = True
            self.kill()
        if isinstance(error := reply.exception(), WorkerLostError) and self._overran:
            raise WorkerLostError(timed_out(seconds), error.is_to_blame)
        return reply.result()

    def _listen(self) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    job, reply = self._connection.recv()
                    self._heard = time.monotonic()
                    with self._lock:
                        if job is not None:
                            self._replies.pop(job).set_result(reply)
        finally:
            self.kill()
            cause = describe_exit(self._keeper.wait())
            for waiting in self._replies.values():
                waiting.set_exception(WorkerLostError(cause, len(self._replies) == 1))

    def _leak(self, function: int, outcomes: list[Outcome]) -> str | None:
        process = psutil.Process(self._pid)
        memory, files = process.memory_info().rss, process.num_fds()
        if function not in self._called:
            self._called.add(function)
            self._settled = memory, files
        if any(isinstance(cause, str) and re.match(r"MemoryError|OSError: \[Errno 24\]", cause) for cause in outcomes):
            return "ran out of memory or file descriptors"
        if files > min(self._settled[1] + _LEAKED_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2):
            return f"holds {files} open files"
        if memory > self._settled[0] + max(_LEAKED_BYTES, self._settled[0]):
            return f"has grown to {memory / 2**30:.1f} GiB"
        return None
