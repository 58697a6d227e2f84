"""Score groups in worker processes, so that a reward that loops or crashes costs one group and not the run."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import wait
from typing import Self

from megatron_grpo.config.inputs import RewardConfig, ScoringConfig
from megatron_grpo.errors import InputError, RunError
from megatron_grpo.parallel import heartbeat
from megatron_grpo.records import MAX_REWARD, Completion, Prompt, Score
from megatron_grpo.rewards.calling import GroupInput, Outcome
from megatron_grpo.rewards.registry import reward_names
from megatron_grpo.rewards.worker import Worker

_LOAD_SECONDS = 600  # a reward file may load a model
_POLL_SECONDS = 0.2  # how soon a call on another thread notices `close`

Job = tuple[int, int]  # group, function


class Scorer:
    """Each function is called once for each group, so a score never depends on the layout."""

    def __init__(self, rewards: Sequence[RewardConfig], scoring: ScoringConfig) -> None:
        self._rewards, self._timeout = tuple(rewards), scoring.timeout
        self.names = reward_names(rewards)
        self._closed = False
        self._in_use = threading.RLock()
        self._workers: list[Worker] = []
        # Linux ties a child's life to the thread that started it, and callers' threads come and go.
        self._parent_thread = ThreadPoolExecutor(1, "reward-workers")
        try:
            for worker in [self._start() for _ in range(scoring.workers)]:
                self._await_loaded(worker)
        except BaseException:
            self.close()
            raise

    def score(self, groups: Sequence[tuple[Prompt, Sequence[str], Sequence[Completion]]]) -> list[list[Score]]:
        """A score for each completion of each (prompt, decoded texts, completions)."""
        inputs = [
            GroupInput(prompt, list(texts), [list(c.ids) for c in completions], [c.finish_reason for c in completions])
            for prompt, texts, completions in groups
        ]
        with self._in_use:
            outcomes = self._run(inputs)
        return [
            [
                self._combine([outcomes[index, function][sample] for function in range(len(self.names))])
                for sample in range(len(group.texts))
            ]
            for index, group in enumerate(inputs)
        ]

    def close(self) -> None:
        self._closed = True
        with self._in_use:
            while self._workers:
                self._workers.pop().kill()
        self._parent_thread.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, inputs: list[GroupInput]) -> dict[Job, list[Outcome]]:
        waiting = deque((group, function) for group in range(len(inputs)) for function in range(len(self.names)))
        running: dict[Worker, tuple[Job, float]] = {}
        outcomes: dict[Job, list[Outcome]] = {}
        while waiting or running:
            self._check_open()
            for worker in [worker for worker in self._workers if worker not in running][: len(waiting)]:
                worker = self._replace(worker) if worker.has_ended() else worker
                group, function = job = waiting.popleft()
                with contextlib.suppress(ConnectionError):  # it has just died, which the next read shows
                    worker.connection.send((function, inputs[group]))
                running[worker] = job, time.monotonic() + self._timeout
            wait([worker.connection for worker in running], min(_POLL_SECONDS, self._timeout))
            for worker, (job, deadline) in list(running.items()):
                if (result := self._collect(worker, deadline)) is not None:
                    outcomes[job] = [result] * len(inputs[job[0]].texts) if isinstance(result, str) else result
                    del running[worker]
                    heartbeat.beat()
        return outcomes

    def _collect(self, worker: Worker, deadline: float) -> list[Outcome] | str | None:
        """The worker's answer, why there will be none, or None while it is still at work."""
        if worker.connection.poll() or worker.has_ended():
            with contextlib.suppress(EOFError, ConnectionError):
                if worker.connection.poll():
                    return list(worker.connection.recv())
            return f"ended its process ({worker.kill()})"
        if time.monotonic() < deadline:
            return None
        worker.kill()
        return f"timed out after {self._timeout:g} s (scoring.timeout)"

    def _combine(self, outcomes: list[Outcome]) -> Score:
        named = dict(zip(self.names, outcomes, strict=True))
        failures = {name: cause for name, cause in named.items() if isinstance(cause, str)}
        parts = {name: None if isinstance(value, str) else value for name, value in named.items()}
        terms = [r.weight * value for r, value in zip(self._rewards, parts.values(), strict=True) if value is not None]
        if not abs(total := sum(terms)) <= MAX_REWARD:
            failures[self.names[0]] = f"the weighted sum of the rewards is {total}, beyond ±{MAX_REWARD}"
        return Score(total if terms and not failures else None, parts, failures)

    def _start(self) -> Worker:
        self._workers.append(self._parent_thread.submit(Worker, self._rewards).result())
        return self._workers[-1]

    def _replace(self, worker: Worker) -> Worker:
        self._workers.remove(worker)
        worker.kill()
        self._await_loaded(worker := self._start())
        return worker

    def _await_loaded(self, worker: Worker) -> None:
        deadline = time.monotonic() + _LOAD_SECONDS
        while not worker.connection.poll(_POLL_SECONDS):
            self._check_open()
            heartbeat.beat()  # this wait has a limit of its own
            if time.monotonic() > deadline:
                raise InputError(f"the reward functions did not load in {_LOAD_SECONDS} s")
        try:
            problem = worker.connection.recv()
        except (EOFError, ConnectionError):
            problem = f"importing the reward functions ({', '.join(self.names)}) ended the process that did it"
        if problem:
            raise InputError(problem)

    def _check_open(self) -> None:
        if self._closed:
            raise RunError("the reward workers have been closed")
