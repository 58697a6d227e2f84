"""A process that runs reward functions, and is replaced when they leak or hang."""

import contextlib
import logging
import re
import resource
from collections.abc import Mapping

import psutil

from megatron_grpo.config.sections.rewards import RewardConfig, reward_names
from megatron_grpo.errors import InputError
from megatron_grpo.rewards.workers.calls import GroupInput, Outcome, Rating, RewardTraits, RunContext, timed_out
from megatron_grpo.usercode.process import LOAD_SECONDS, ProcessLostError, UserProcess

logger = logging.getLogger(__name__)

_LEAKED_BYTES, _LEAKED_FILES = 1 << 30, 512


class RewardWorker(UserProcess):
    """Threads may share it for calls of async functions only. It keeps the time of those calls itself."""

    def __init__(self, rewards: Mapping[int, RewardConfig], context: RunContext) -> None:
        """`rewards` are those that it is to load, by their place in the config."""
        super().__init__("megatron_grpo.rewards.workers.worker_main")
        self._rewards, self._context, self._is_retiring = dict(rewards), context, False
        self._called: set[int] = set()
        self._settled = (0, 0)  # bytes and open files, once each function has loaded what it needs

    def load(self) -> list[RewardTraits]:
        try:
            reply = self.ask((self._rewards, self._context), LOAD_SECONDS)
        except ProcessLostError as error:
            names = ", ".join(reward_names(list(self._rewards.values())))
            reply = f"loading the reward functions ({names}) ended the process"
            if error.timed_out:
                reply = f"the reward functions did not load in {LOAD_SECONDS} s"
        if isinstance(reply, str):
            raise InputError(reply)
        self._pid, traits = reply
        return list(traits)

    def score(self, function: int, group: GroupInput, seconds: float) -> list[Rating]:
        ratings: list[Rating] = self.ask((function, group, seconds), seconds)
        outcomes = [rating.outcome for rating in ratings]
        with self.lock, contextlib.suppress(psutil.Error):  # it has ended, which `has_ended` shows
            self._is_retiring |= timed_out(seconds) in outcomes  # a cancelled call's threads and processes live on
            if self.is_busy():  # what running calls hold is no leak, and they may finish
                return ratings
            if leak := self._leak(function, outcomes):
                logger.warning("replacing a reward worker, as it %s", leak)
            if leak or self._is_retiring:
                self.end()
        return ratings

    def is_usable(self) -> bool:
        return not self._is_retiring and not self.has_ended()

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
