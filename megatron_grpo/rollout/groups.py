"""On a leader: run each group's episodes on the engine's loop, and score the group as soon as they have ended."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_grpo.chat.codec import Codec
from megatron_grpo.data.sampler import TRAINING, group_seed, sample_seed
from megatron_grpo.engines.base import SampleError, Sampler
from megatron_grpo.engines.loop import together
from megatron_grpo.errors import RunError
from megatron_grpo.images import PlacedImage
from megatron_grpo.records import (
    ENGINE,
    Attempt,
    Completion,
    DataRow,
    Episode,
    Group,
    Occasion,
    Prompt,
    Request,
    Row,
    Sample,
    Sampling,
)
from megatron_grpo.rewards.gold import gold_answer
from megatron_grpo.rollout.group_scores import score_episodes, trained_roles
from megatron_grpo.rollout.shaping import masked
from megatron_grpo.rollout.task import Task
from megatron_grpo.telemetry.stopwatch import Stopwatch


class Draw(NamedTuple):
    prompt: Prompt
    number: int  # which seeds it within its stream
    step: int  # these two are as in `Occasion`
    group: int


class GroupRunner:
    def __init__(
        self, engine: Sampler, task: Task, seed: int, annotate: Callable[[Group], Awaitable[Group]] | None = None
    ) -> None:
        """`annotate` adds values to the rows of a group that has been scored."""
        self.task, self.sampling_time, self.reward_time = task, Stopwatch(), Stopwatch()
        self._engine, self._seed, self._annotate = engine, seed, annotate

    def start(
        self, draws: Sequence[Draw], size: int, sampling: Sampling, stream: str, trained_steps: int
    ) -> list[Future[Group]]:
        prompts = self.task.read_images([draw.prompt for draw in draws])  # here, where it holds up no other request
        draws = [draw._replace(prompt=prompt) for draw, prompt in zip(draws, prompts, strict=True)]

        # From the loop, so that all requests reach the engine together, and its batches do not depend on timing.
        async def launch() -> list[Future[Group]]:
            groups = (self._run(draw, size, sampling, stream, trained_steps) for draw in draws)
            return [asyncio.run_coroutine_threadsafe(group, asyncio.get_running_loop()) for group in groups]

        return self._engine.loop.run(launch())

    async def _run(self, draw: Draw, size: int, sampling: Sampling, stream: str, trained_steps: int) -> Group:
        codec, agent = self.task.codec, self.task.agents.get(draw.prompt.source)
        prompt = replace(draw.prompt, rendered=codec.render(draw.prompt))
        ids, images = codec.encode_with_images(prompt)
        array, shared_seed = np.array(ids, np.int32), group_seed(self._seed, draw.number, stream)

        async def play(index: int) -> list[Attempt]:
            label = f"sample {index} of {stream} draw {draw.number} ({prompt.origin})"
            request = Request(label, ids, sampling, sample_seed(self._seed, draw.number, index, stream), images)
            try:
                if not agent:
                    return [await _single_turn(codec, prompt, array, request, self._sample)]
                occasion = Occasion(draw.step, draw.group, index, shared_seed, is_evaluation=stream != TRAINING)
                return await agent.run(prompt, request, self._sample, occasion)
            except SampleError as error:
                return [Attempt((), failures={ENGINE: str(error)})]

        try:
            with self.sampling_time.running():
                played = await together(map(play, range(size)))
        finally:
            if not self.sampling_time.is_running:
                self._engine.forget_prefixes()
        with self.reward_time.running():
            scores = iter(await score_episodes(self.task, prompt, played, trained_steps))
        data_row = DataRow(prompt.origin, gold_answer(prompt.columns), prompt.source)
        episodes = [
            Episode(
                each.rows or _unanswered(prompt, array, images),
                next(scores),
                each.counts,
                data_row,
                each.role,
                place > 0,
            )
            for roles in played
            for place, each in enumerate(roles)
        ]
        trained = trained_roles(played)
        group = tuple(e if e.score.reward is not None and e.role in trained else masked(e) for e in episodes)
        return await self._annotate(group) if self._annotate else group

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
    loss_mask = np.ones(len(completion.ids), np.bool_)
    row = Row.from_completion(ids, completion, loss_mask, prompt.rendered, text, request.images)
    return Attempt((row,), text)


def _unanswered(prompt: Prompt, ids: NDArray[np.int32], images: tuple[PlacedImage, ...]) -> tuple[Row, ...]:
    """The record of an episode that failed before anything was sampled."""
    return (Row(ids, np.zeros(0, np.int32), np.zeros(0, np.bool_), prompt_text=prompt.rendered, images=images),)
