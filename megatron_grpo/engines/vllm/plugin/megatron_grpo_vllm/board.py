"""The notice board on which senders announce their buckets, and workers read them. The trainer's first rank hosts it.

Messages are numbered, so all workers take them in one order, and broadcasts from several senders cannot cross.
Every wait in a sync goes through `Board.wait`, and so ends when anyone reports a failure, or the trainer is gone.
"""

import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from . import channels

_CONNECT_SECONDS = 20  # torch keeps trying that long, even if the trainer has just been killed
_POLL_SECONDS = (0.0005, 0.02)  # the least and the most; between them, a small share of the time waited so far
_FAILURE_SECONDS = 0.1  # between looks for a failure, which would otherwise compete with a broadcast for the CPU


class SyncFailed(Exception):
    """Another party has given the sync up, and this is its reason."""


class Board:
    def __init__(self, store: dist.TCPStore, timeout: float) -> None:
        self._store, self.timeout = store, timeout

    @classmethod
    def connect(cls, host: str, port: int, timeout: float) -> "Board":
        store = dist.TCPStore(host, port, timeout=timedelta(seconds=_CONNECT_SECONDS), wait_for_workers=False)
        store.set_timeout(timedelta(seconds=timeout))
        return cls(store, timeout)

    def post(self, message: dict[str, Any]) -> None:
        self._store.set(f"message/{self._store.add('messages', 1) - 1}", json.dumps(message))

    def has(self, number: int) -> bool:
        return self._store.check([f"message/{number}"])

    def read(self, number: int) -> dict[str, Any]:
        """Wait for that message, and return it."""
        self.wait(lambda: self.has(number))
        return json.loads(self._store.get(f"message/{number}"))

    def remove(self, number: int) -> None:
        self._store.delete_key(f"message/{number}")

    def count_messages(self) -> int:
        return self._store.add("messages", 0)

    def mark_read(self, sender: int) -> None:
        """Note that a worker is done with a bucket in this sender's shared buffer."""
        self._store.add(f"reads/{sender}", 1)

    def count_reads(self, sender: int) -> int:
        return self._store.add(f"reads/{sender}", 0)

    def set_absent(self, workers: list[int]) -> None:
        """Before a sync, name the workers of lost servers, which senders must not wait for."""
        self._store.set("absent", json.dumps(workers))

    def read_absent(self) -> set[int]:
        return set(json.loads(self._store.get("absent"))) if self._store.check(["absent"]) else set()

    def join_group(self, sender: int, rank: int, size: int, address: str, device: torch.device) -> Any:
        """Join a sender's process group. If a peer never comes, the attempt is left behind on its thread."""
        joined: Future[Any] = Future()

        def join() -> None:
            try:
                # A connection of its own, because the group blocks on it. Each of a sender's groups is smaller than
                # the last, so the size tells their keys apart.
                store = dist.PrefixStore(f"group/{sender}/{size}", self._store.clone())  # type: ignore[attr-defined]
                joined.set_result(channels.join_group(store, rank, size, address, device, self.timeout))
            except Exception as error:
                joined.set_exception(error)

        threading.Thread(target=join, daemon=True).start()
        self.wait(joined.done)
        return joined.result()

    def report_failure(self, reason: str) -> None:
        """Only the first reason that is reported is kept."""
        with suppress(dist.DistError):
            self._store.compare_set("failure", "", reason)

    def read_failure(self) -> str | None:
        return self._store.get("failure").decode() if self._store.check(["failure"]) else None

    def wait(self, is_over: Callable[[], bool], timeout: float | None = None) -> None:
        start = checked = time.monotonic()
        least, most = _POLL_SECONDS
        while not is_over():
            now = time.monotonic()
            if now - checked > _FAILURE_SECONDS:
                checked = now
                if failure := self.read_failure():
                    raise SyncFailed(failure)
            if now - start > (timeout or self.timeout):
                raise TimeoutError(f"nothing moved for {now - start:.0f} s")
            time.sleep(min(max((now - start) / 20, least), most))

    def wait_for_failure(self, timeout: float) -> str | None:
        """Return the reason for a failure, if someone reports one in time."""
        try:
            self.wait(lambda: False, timeout)
        except SyncFailed as failure:
            return str(failure)
        except (TimeoutError, dist.DistError):
            pass
        return None

    def wait_for_work(self, work: dist.Work) -> None:
        """NCCL's own wait would not notice that a peer has died."""
        self.wait(work.is_completed)
        work.wait()  # raises if it failed
