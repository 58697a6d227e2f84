"""On a leader: run each group's episodes on the engine's loop, and score the group as soon as they have ended."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from megatron_grpo.chat.codec import Codec
from megatron_grpo.data import sample_seed
from megatron_grpo.engines.base import SampleError, Sampler
from megatron_grpo.engines.loop import together
from megatron_grpo.errors import RunError
from megatron_grpo.records import (
    ENGINE,
    Attempt,
    Completion,
    DataRow,
    Episode,
    Group,
    Prompt,
    Request,
    Row,
    Sample,
    Sampling,
    Score,
)
from megatron_grpo.rewards.gold import gold_answer
from megatron_grpo.rewards.workers.calls import GroupInput
from megatron_grpo.rollout.shaping import masked, score_unfinished
from megatron_grpo.rollout.task import Task
from megatron_grpo.telemetry.stopwatch import Stopwatch


class GroupRunner:
    def __init__(
        self, engine: Sampler, task: Task, seed: int, annotate: Callable[[Group], Awaitable[Group]] | None = None
    ) -> None:
        """`annotate` adds values to the rows of a group that has been scored."""
        self.task, self.sampling_time, self.reward_time = task, Stopwatch(), Stopwatch()
        self._engine, self._seed, self._annotate = engine, seed, annotate

    def start(
        self, prompts: Sequence[tuple[int, Prompt]], size: int, sampling: Sampling, stream: str, trained_steps: int
    ) -> list[Future[Group]]:
        """Each prompt comes with the number that seeds it within `stream`."""

        # From the loop, so that all requests reach the engine together, and its batches do not depend on timing.
        async def launch() -> list[Future[Group]]:
            groups = (self._run(number, prompt, size, sampling, stream, trained_steps) for number, prompt in prompts)
            return [asyncio.run_coroutine_threadsafe(group, asyncio.get_running_loop()) for group in groups]

        return self._engine.loop.run(launch())

    async def _run(
        self, number: int, prompt: Prompt, size: int, sampling: Sampling, stream: str, trained_steps: int
    ) -> Group:
        codec, agent = self.task.codec, self.task.agent
        prompt, ids = replace(prompt, rendered=codec.render(prompt)), codec.encode(prompt)
        array = np.array(ids, np.int32)
        run = partial(agent.run, prompt) if agent else partial(_single_turn, codec, prompt, array)

        async def attempt(index: int) -> Attempt:
            label = f"sample {index} of {stream} draw {number} ({prompt.origin})"
            request = Request(label, ids, sampling, sample_seed(self._seed, number, index, stream))
            try:
                return await run(request, self._sample)
            except SampleError as error:
                return Attempt((), failures={ENGINE: str(error)})

        try:
            with self.sampling_time.running():
                attempts = await together(map(attempt, range(size)))
        finally:
            if not self.sampling_time.is_running:
                self._engine.forget_prefixes()
        with self.reward_time.running():
            given = iter(await self._score(prompt, [each for each in attempts if not each.failures], trained_steps))
        scores = [Score(None, failures=each.failures) if each.failures else next(given) for each in attempts]
        if agent:
            unfinished = [each.is_unfinished for each in attempts]
            own_name = self.task.scorer.agent_reward
            scores = score_unfinished(scores, unfinished, own_name, agent.config.unfinished_reward)
        episodes = [
            Episode(
                each.rows or _unanswered(prompt, array),
                score,
                each.counts,
                DataRow(prompt.origin, gold_answer(prompt.columns), prompt.source),
            )
            for each, score in zip(attempts, scores, strict=True)
        ]
        group = tuple(masked(episode) if episode.score.reward is None else episode for episode in episodes)
        return await self._annotate(group) if self._annotate else group

    async def _score(self, prompt: Prompt, attempts: Sequence[Attempt], trained_steps: int) -> list[Score]:
        if not attempts:
            return []
        group = GroupInput(
            prompt,
            texts=[each.text for each in attempts],
            completion_ids=[
                [token for row in each.rows for token in row.completion_ids[row.loss_mask].tolist()]
                for each in attempts
            ],
            finish_reasons=[str(each.rows[-1].finish_reason) for each in attempts],
            messages=[each.messages for each in attempts if each.messages] or None,
            environments=[each.environment for each in attempts if each.environment] or None,
            conversation=self.task.conversation(prompt),
            state=self.task.scorer.length.state_after(trained_steps),
        )
        return await self.task.scorer.score_group(group, [each.reward for each in attempts])

    async def _sample(self, request: Request) -> Completion:
        completion = await self._engine.sample(request)
        check_completion(completion, request.label)
        return completion


def check_completion(completion: Completion, label: str) -> None:
    if not completion.ids or len(completion.logprobs) != len(completion.ids):
        raise RunError(
            f"the engine gave {len(completion.logprobs)} log-probs for {len(completion.ids)} tokens in {label}"
        )
    if len(broken := np.flatnonzero(~np.isfinite(np.array(completion.logprobs, np.float32)))):
        raise RunError(
            f"the engine gave the log-prob {completion.logprobs[broken[0]]} for token {broken[0]} of {label}"
        )


async def _single_turn(
    codec: Codec, prompt: Prompt, ids: NDArray[np.int32], request: Request, sample: Sample
) -> Attempt:
    """`ids` are the request's, as the one array that all the group's rows share."""
    completion = await sample(request)
    text = codec.decode(completion.ids)
    row = Row.from_completion(ids, completion, np.ones(len(completion.ids), np.bool_), prompt.rendered, text)
    return Attempt((row,), text)


def _unanswered(prompt: Prompt, ids: NDArray[np.int32]) -> tuple[Row, ...]:
    """The record of an episode that failed before anything was sampled."""
    return (Row(ids, np.zeros(0, np.int32), np.zeros(0, np.bool_), prompt_text=prompt.rendered),)
