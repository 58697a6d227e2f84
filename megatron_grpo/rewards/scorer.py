"""Score groups in worker processes, so that a reward that loops or crashes costs one group and not the run."""

import asyncio
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from queue import SimpleQueue
from typing import Self

from megatron_grpo.config.sections.rewards import RewardConfig, ScoringConfig, reward_names, weights_by_name
from megatron_grpo.errors import InputError, RunError
from megatron_grpo.parallel import heartbeat
from megatron_grpo.records import MAX_REWARD, Prompt, Score
from megatron_grpo.rewards.gold import with_ground_truth
from megatron_grpo.rewards.workers.calls import (
    GroupInput,
    Rating,
    RewardTraits,
    RunContext,
    RunLength,
    failed,
    timed_out,
)
from megatron_grpo.rewards.workers.worker import RewardWorker
from megatron_grpo.usercode.process import ProcessLostError


class Scorer:
    """Each function is called once for each group, so a score never depends on the layout.

    A call of a plain function has a worker to itself. Calls of async functions share workers of their own.
    """

    def __init__(
        self,
        rewards: Sequence[RewardConfig],
        scoring: ScoringConfig,
        agent_rewards: Sequence[str] = (),
        is_optional: bool = False,
        context: RunContext | None = None,
    ) -> None:
        """`agent_rewards` name some more, of weight 1, which come with the episodes.

        With `is_optional`, or with no function, a group that gets no reward at all gets 0 and is not masked.
        """
        self.length = RunLength()  # for `trainer_state`; whoever knows it sets it
        self._is_optional, self._context = is_optional, context or RunContext()
        self._rewards, self._timeout, self._agent_rewards = tuple(rewards), scoring.timeout, agent_rewards
        self.names = reward_names(rewards)
        self.weights = weights_by_name(rewards) | dict.fromkeys(agent_rewards, 1.0)
        self._traits: list[RewardTraits] = []
        self._closed, self._starting, self._sharing = False, threading.Lock(), threading.Lock()
        self._workers: set[RewardWorker] = set()
        self._idle: SimpleQueue[RewardWorker | None] = (
            SimpleQueue()
        )  # None is a place for a worker, started when needed
        self._calls = [0] * scoring.workers  # in each of `_shared`
        # Linux ties a child's life to the thread that started it, and callers' threads come and go.
        self._threads = ThreadPoolExecutor(scoring.workers, "reward-workers")
        self._async_threads = ThreadPoolExecutor(scoring.concurrency, "reward-calls")
        try:
            started = self._start_all(scoring.workers if rewards else 0)
        except BaseException:
            self.close()
            raise
        places: list[RewardWorker | None] = [None] * scoring.workers
        all_async = all(traits.is_async for traits in self._traits)
        self._shared: list[RewardWorker | None] = started if all_async else places
        for worker in places if all_async else started:
            self._idle.put(worker)

    def reads(self, name: str) -> bool:
        """Whether any function can read the argument."""
        return any(traits.reads(name) for traits in self._traits)

    def require_columns(self, sets: Sequence[Sequence[Prompt]]) -> None:
        """Refuse what would fail on every prompt. A function of weight 0 is exempt, as it changes no reward."""
        for index, traits in enumerate(self._traits):
            if not self._rewards[index].weight:
                continue
            for columns, problem in traits.requirements:
                names = (name.lower() for rows in sets for row in rows for name in with_ground_truth(row.columns))
                if not columns or columns.isdisjoint(names):
                    raise InputError(f"rewards.{index}: {problem}")

    async def score_group(self, group: GroupInput, from_agent: Mapping[str, list[Rating]] | None = None) -> list[Score]:
        """`from_agent` has the ratings of the agent that ran the group, under the name of its reward."""
        calls = self._submit(group)
        all_done = asyncio.gather(*map(asyncio.wrap_future, calls), return_exceptions=True)
        try:
            while not all_done.done():
                await asyncio.wait([all_done], timeout=1)
                heartbeat.beat()  # each call has a time limit of its own
        finally:
            for call in calls:
                call.cancel()
        self._check_open()
        return self._scores(calls, from_agent or {}, len(group.texts))

    def close(self) -> None:
        with self._starting:
            self._closed = True
        for worker in list(self._workers):
            worker.end()
        self._threads.shutdown()
        self._async_threads.shutdown()
        while self._workers:
            self._workers.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_all(self, count: int) -> list[RewardWorker | None]:
        jobs = [self._threads.submit(self._start) for _ in range(count)]
        while True:
            done, pending = wait(jobs, timeout=1, return_when=FIRST_EXCEPTION)
            heartbeat.beat()  # each job has a time limit of its own
            if not pending or any(job.exception() for job in done):
                return [job.result() for job in jobs if job in done]

    def _submit(self, group: GroupInput) -> list[Future[list[Rating]]]:
        self._check_open()
        calls: list[Future[list[Rating]]] = []
        columns = with_ground_truth(group.prompt.columns)
        for function, traits in enumerate(self._traits):
            if not self._rewards[function].covers(group.prompt.source):
                calls.append(Future())
                calls[-1].set_result([Rating(None)] * len(group.texts))
                continue
            # A column that the function cannot read travels as its name alone, for the message about a missing one.
            sent = {key: value if traits.reads(key) else None for key, value in columns.items()}
            given = group.prompt
            prompt = Prompt(given.content, sent, given.origin, rendered=given.rendered, images=given.images)
            sent_group = replace(
                group, prompt=prompt, environments=group.environments if traits.reads("environments") else None
            )
            if traits.is_async:
                calls.append(self._async_threads.submit(self._run_shared, function, sent_group))
            else:
                calls.append(self._threads.submit(self._run_alone, function, sent_group))
        return calls

    def _run_alone(self, function: int, group: GroupInput) -> list[Rating]:
        worker = self._idle.get()
        try:
            worker = self._usable(worker)
            return worker.score(function, group, self._timeout)
        except ProcessLostError as error:
            return self._lost(error, group)
        finally:
            self._idle.put(worker)

    def _run_shared(self, function: int, group: GroupInput) -> list[Rating]:
        with self._sharing:
            place = self._calls.index(min(self._calls))
            worker = self._shared[place] = self._usable(self._shared[place], only_async=True)
            self._calls[place] += 1
        try:
            return worker.score(function, group, self._timeout)
        except ProcessLostError as error:
            if error.is_to_blame:
                return self._lost(error, group)
        finally:
            with self._sharing:
                self._calls[place] -= 1
        return self._run_alone(function, group)  # so that the call that ended the process costs only its own group

    def _lost(self, error: ProcessLostError, group: GroupInput) -> list[Rating]:
        return failed(timed_out(self._timeout) if error.timed_out else str(error), group)

    def _usable(self, worker: RewardWorker | None, only_async: bool = False) -> RewardWorker:
        if worker and worker.is_usable():
            return worker
        with self._starting:
            for ended in [other for other in self._workers if other.has_ended()]:
                ended.close()
                self._workers.remove(ended)
        return self._start(only_async)

    def _start(self, only_async: bool = False) -> RewardWorker:
        """A shared worker leaves the plain functions out, as one of them may hold a model."""
        rewards = {i: reward for i, reward in enumerate(self._rewards) if not only_async or self._traits[i].is_async}
        with self._starting:
            self._check_open()
            self._workers.add(worker := RewardWorker(rewards, self._context))
        traits = worker.load()
        self._traits = self._traits or traits
        return worker

    def _scores(
        self, calls: list[Future[list[Rating]]], from_agent: Mapping[str, list[Rating]], size: int
    ) -> list[Score]:
        ratings = [call.result() for call in calls]
        ratings += [from_agent.get(name, [Rating(None)] * size) for name in self._agent_rewards]
        if (self._is_optional or not ratings) and all(one.outcome is None for each in ratings for one in each):
            return [Score(0.0)] * size
        return list(map(self._combine, zip(*ratings, strict=True)))

    def _combine(self, ratings: Sequence[Rating]) -> Score:
        """A function of weight 0 is only a metric: whatever it does, the reward is as without it."""
        by_name = dict(zip(self.weights, ratings, strict=True))
        metrics = {f"{name}/{key}": value for name, one in by_name.items() for key, value in one.metrics.items()}
        extras = {f"{name}/{key}": value for name, one in by_name.items() for key, value in one.extras.items()}
        named = {name: rating.outcome for name, rating in by_name.items()}
        failures = {name: cause for name, cause in named.items() if isinstance(cause, str)}
        parts = {name: None if isinstance(value, str) else value for name, value in named.items()}
        weights = {name: weight for name, weight in self.weights.items() if weight}
        terms = [weight * value for name, weight in weights.items() if (value := parts[name]) is not None]
        if not abs(total := sum(terms, 0.0)) <= MAX_REWARD:
            failures[next(iter(weights))] = f"the weighted sum of the rewards is {total}, beyond ±{MAX_REWARD}"
        is_masked = weights and (not terms or weights.keys() & failures.keys())
        return Score(None if is_masked else total, parts, failures, metrics, extras)

    def _check_open(self) -> None:
        if self._closed:
            raise RunError("the reward workers have been closed")
