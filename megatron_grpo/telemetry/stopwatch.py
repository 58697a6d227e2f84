"""Measure the time during which at least one of many overlapping jobs runs, on any threads."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs, self._since, self._busy, self._idle = 0, time.monotonic(), 0.0, 0.0

    @property
    def is_running(self) -> bool:
        return self._jobs > 0

    @contextmanager
    def running(self) -> Iterator[None]:
        self._add(1)
        try:
            yield
        finally:
            self._add(-1)

    def lap(self) -> tuple[float, float]:
        """Return the seconds since the last lap in which a job ran, and those in which none did."""
        self._add(0)
        with self._lock:
            seconds, self._busy, self._idle = (self._busy, self._idle), 0.0, 0.0
        return seconds

    def _add(self, jobs: int) -> None:
        with self._lock:
            now = time.monotonic()
            if self._jobs:
                self._busy += now - self._since
            else:
                self._idle += now - self._since
            self._jobs, self._since = self._jobs + jobs, now
