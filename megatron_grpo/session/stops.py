"""Requests to stop, which all ranks honour together at the end of a step, or once its grace has run out."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_grpo.config.sections.training import TrainConfig
from megatron_grpo.parallel.ranks import Ranks

_REASONS = (None, "time budget", "stop file", "SIGTERM", "SIGINT", "callback")


class Stops:
    def __init__(self, ranks: Ranks, stop_file: Path, train: TrainConfig, started: float) -> None:
        self._ranks, self._stop_file, self._grace = ranks, stop_file, train.stop_grace
        self._deadline = None if train.time_budget is None else started + train.time_budget
        self._asked_at: float | None = None
        self._seen: str | None = None  # a reason that once held, as a stop file may be removed again
        self._signal: str | None = None
        self._last_check: float | None = None
        self._longest_step = 0.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        earlier = {}
        if threading.current_thread() is threading.main_thread():  # only the main thread may set a signal handler
            earlier = {number: signal.signal(number, self._on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def request(self, reason: str) -> None:
        self._seen, self._asked_at = reason, self._asked_at or time.monotonic()

    def agree_on_reason(self) -> str | None:
        """The reason to stop now, if any rank has one. Collective; call it once for each step."""
        reason = self._signal or self._seen
        if self._ranks.is_first:
            reason = reason or self._file_or_budget()
        if agreed := _REASONS[int(self._ranks.max(_REASONS.index(reason)))]:
            self._asked_at = self._asked_at or time.monotonic()
        return agreed

    def grace_left(self) -> float:
        """The seconds that running episodes have left, as this rank sees it. Infinite until a stop is asked for."""
        if self._asked_at is None and self._ranks.is_first and self._stop_file.exists():
            self.request("stop file")
        return math.inf if self._asked_at is None else self._asked_at + self._grace - time.monotonic()

    def must_leave_evaluation(self, heeds_budget: bool) -> bool:
        """Whether this rank knows of a reason to give up an evaluation. If so, all ranks will agree to stop."""
        if self._ranks.is_first and self._stop_file.exists():
            self.request("stop file")
        elif self._ranks.is_first and heeds_budget and time.time() > (self._deadline or math.inf):
            self.request("time budget")
        else:
            return self._signal is not None
        return True

    def _file_or_budget(self) -> str | None:
        now = time.time()
        self._longest_step = max(self._longest_step, now - (self._last_check or now))
        self._last_check = now
        if self._stop_file.exists():
            return "stop file"
        # One step always runs, or a budget shorter than the start-up would never let the run advance.
        out_of_time = self._deadline is not None and self._longest_step and now + self._longest_step > self._deadline
        return "time budget" if out_of_time else None

    def _on_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and self._signal == "SIGINT":
            raise KeyboardInterrupt
        if self._ranks.is_first and not self._signal:  # no logging in a handler: its lock may be held
            os.write(2, b"\nsaving and stopping; a second Ctrl-C quits at once\n")
        self._signal, self._asked_at = signal.Signals(number).name, self._asked_at or time.monotonic()
