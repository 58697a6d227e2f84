"""End all ranks, with one message, when any of them fails, dies or hangs.

Ranks talk through the rendezvous store, on a thread of their own, because a rank that waits in a
collective can hear nothing else. The first rank to record a failure reports it; the others leave quietly.
"""

import json
import os
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import FrameType, TracebackType
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch.profiler import record_function

from megatron_grpo.errors import InputError, RunError
from megatron_grpo.parallel import heartbeat

_DISTRIBUTED_CODE = (f"torch{os.sep}distributed", "p2p_communication", f"pipeline_parallel{os.sep}schedules")
_POLL_SECONDS = 0.25
_ROLL_CALL_SECONDS = 5.0
_LONGEST_BETWEEN_REPORTS = 10.0  # seconds; thousands of ranks may share the store


class Whereabouts(NamedTuple):
    phase: str
    file: str
    line: int
    awaits_peers: bool  # it has entered an exchange that has not completed

    @classmethod
    def of(cls, phase: str, frame: FrameType) -> "Whereabouts":
        return cls(phase, frame.f_code.co_filename, frame.f_lineno, _has_unfinished_exchange())


def find_stuck_rank(ranks: Mapping[int, Whereabouts]) -> str:
    """Name the rank that keeps the others waiting, and where it is.

    On CUDA an exchange returns at once, and its rank waits at whichever line next reads the device.
    So the line alone tells only for what blocks on the host: gloo's messages, and the making of a group.
    """
    outside = [rank for rank, at in ranks.items() if not is_distributed_code(at.file)]
    stuck = [rank for rank in outside if not ranks[rank].awaits_peers]
    rank = (stuck or outside or list(ranks))[0]
    where = f"in {ranks[rank].phase}, at {ranks[rank].file}:{ranks[rank].line}"
    if not stuck:
        return f"every rank waits for another or for its device; rank {rank} is {where}"
    more = f"; ranks that wait for no other: {', '.join(map(str, stuck))}" if len(stuck) > 1 else ""
    return f"rank {rank} is stuck {where}{more}"


def is_distributed_code(filename: str) -> bool:
    return any(part in filename for part in _DISTRIBUTED_CODE)


def _has_unfinished_exchange() -> bool:
    """Torch records exchanges on the host, so asking does not wait for the device."""
    # Gloo's threads may report out of order, which leaves its counters wrong. So there we read each exchange's entry.
    gloo = _flight_record("_dump_fr_trace_json", entries=True).get("entries", ())
    nccl = _flight_record("_dump_nccl_trace_json", entries=False).get("pg_status", {}).values()
    return any(not entry["retired"] for entry in gloo) or any(
        int(group["last_enqueued_collective"]) > int(group["last_completed_collective"]) for group in nccl
    )


def _flight_record(name: str, entries: bool) -> dict[str, Any]:
    dump = getattr(torch._C._distributed_c10d, name, None)
    return json.loads(dump(includeCollectives=entries, onlyActive=False)) if dump else {}


class _HangDetector:
    """Finds a hang. Ranks count their signs of progress together, so one that waits for a busy peer sees none."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._beats = self._total = 0
        self._reported = self._since = time.monotonic()

    def exceeds(self, timeout: float) -> bool:
        now, interval = time.monotonic(), min(timeout / 10, _LONGEST_BETWEEN_REPORTS)
        if now - self._reported < interval:
            return False
        beats = heartbeat.count_beats()
        total = self._store.add("progress", int(beats != self._beats))
        if total != self._total:
            self._since = now
        self._beats, self._total, self._reported = beats, total, now
        return now - self._since > timeout + interval + _POLL_SECONDS  # a peer's report may be that late


class Monitor:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float | None) -> None:
        self.timeout = timeout  # seconds in which some rank must make progress
        self.seconds: dict[str, float] = defaultdict(float)  # spent in each phase; the reader clears it
        self._store, self._rank, self._size = store, rank, size
        self._main = threading.get_ident()
        self._done = threading.Event()
        # A connection of its own: one that the main thread waits on is blocked.
        own_store = store.clone() if size > 1 else store  # type: ignore[attr-defined]
        self._thread = threading.Thread(target=self._watch, args=(own_store,), daemon=True)
        self._enter("start-up")

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Name and time what this rank does. Phases do not nest, and one lasts in reports until the next begins."""
        self._enter(name)
        with record_function(f"phase/{name}"):  # for logging.profile_steps
            yield
        self.seconds[name] += time.monotonic() - self._since

    def __enter__(self) -> "Monitor":
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None or self._size == 1:
            self._done.set()
            self._thread.join()
            return
        # A lost connection is a symptom. Give the rank that caused it the time to say so, or find who is gone.
        lost = isinstance(error, RuntimeError) and is_distributed_code(traceback.extract_tb(trace)[-1].filename)
        silent = self._describe_silent(self._store, self._roll_call(self._store)) if lost else None
        self._done.set()
        self._thread.join()
        if not self._claim(self._store):
            self._leave(self._store)
        if silent:
            self._abort(self._store, silent)
        if isinstance(error, RunError | OSError):
            where = "" if isinstance(error, InputError) else f"rank {self._rank}, in {self._phase}: "
            self._abort(self._store, f"{where}{error}", 2 if isinstance(error, InputError) else 1)
        traceback.print_exception(error)
        self._abort(self._store, f"rank {self._rank} failed in {self._phase}: {type(error).__name__}: {error}")

    def _enter(self, name: str) -> None:
        self._phase, self._since = name, time.monotonic()
        heartbeat.beat()
        self._store.set(f"phase/{self._rank}", name)

    def _watch(self, store: dist.Store) -> None:
        silence = _HangDetector(store)
        try:
            while not self._done.wait(_POLL_SECONDS):
                if store.check(["failed"]):
                    self._leave(store)
                if store.check(["roll-call"]):
                    self._answer(store)
                if self.timeout is not None and silence.exceeds(self.timeout):
                    message = self._describe_hang(store)
                    if not self._claim(store):
                        self._leave(store)
                    self._abort(store, message)
        except dist.DistError as error:
            if not self._done.wait(_ROLL_CALL_SECONDS):  # at a clean end, the store's host may leave first
                self._abort(store, f"rank {self._rank} lost the job's first node in {self._phase}: {error}")

    def _answer(self, store: dist.Store) -> None:
        whereabouts = Whereabouts.of(self._phase, sys._current_frames()[self._main])
        store.set(f"answer/{self._rank}", json.dumps(whereabouts))

    def _roll_call(self, store: dist.Store) -> dict[int, Whereabouts]:
        """Return the whereabouts of each rank that is alive enough to answer."""
        store.set("roll-call", "")
        self._answer(store)
        keys = [f"answer/{rank}" for rank in range(self._size)]
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        while time.monotonic() < deadline and not store.check(keys) and not store.check(["failed"]):
            time.sleep(_POLL_SECONDS)
        return {rank: Whereabouts(*json.loads(store.get(key))) for rank, key in enumerate(keys) if store.check([key])}

    def _describe_silent(self, store: dist.Store, answers: dict[int, Whereabouts]) -> str | None:
        silent = [rank for rank in range(self._size) if rank not in answers]
        if not silent:
            return None
        key = f"phase/{silent[0]}"
        phase = store.get(key).decode() if store.check([key]) else "start-up"
        more = f", as did {len(silent) - 1} more" if len(silent) > 1 else ""
        return f"rank {silent[0]} died or froze in {phase}{more}"

    def _describe_hang(self, store: dist.Store) -> str:
        answers = self._roll_call(store)
        cause = self._describe_silent(store, answers) or find_stuck_rank(answers)
        return f"no progress for {self.timeout:g} s (train.timeout): {cause}"

    def _claim(self, store: dist.Store) -> bool:
        return store.add("failed", 1) == 1

    def _abort(self, store: dist.Store, message: str, code: int = 1) -> NoReturn:
        print(f"error: {message}", file=sys.stderr, flush=True)
        with suppress(dist.DistError):
            store.set("exit-code", str(code))
            time.sleep(2 * _POLL_SECONDS)  # this rank may host the store that the others are about to read
        os._exit(code)

    def _leave(self, store: dist.Store) -> NoReturn:
        """Wait until the message is out: a launcher kills every rank as soon as one exits."""
        code = 1
        with suppress(dist.DistError):
            deadline = time.monotonic() + _ROLL_CALL_SECONDS
            while not store.check(["exit-code"]) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS / 5)
            if store.check(["exit-code"]):
                code = int(store.get("exit-code"))
        os._exit(code)
