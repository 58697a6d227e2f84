"""For SFT: a step's groups from the data's own completions, and the loss on an evaluation set's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from megatron_grpo.batching.headers import Rollouts, describe
from megatron_grpo.config import Config
from megatron_grpo.learner.scoring import score_rollouts
from megatron_grpo.parallel import heartbeat
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.records import DataRow, Episode, Group, Prompt, Score
from megatron_grpo.rollout.source import Position
from megatron_grpo.rollout.task import Task

if TYPE_CHECKING:
    from megatron_grpo.backend.network import Network

_ROWS_AT_ONCE = 256  # of an evaluation set, for each leader
IMAGE_ROWS_AT_ONCE = 64  # as their images and features are held


class Demonstrations:
    """Each row is a group of one episode. Only leaders have a `task`."""

    def __init__(self, config: Config, ranks: Ranks, task: Task | None, position: Position) -> None:
        self._config, self._ranks, self._task = config, ranks, task
        self._next_draw, self._first_draw = position.next_draw, position.first_draw

    def collect(self, step: int) -> Rollouts:
        config, start = self._config, self._next_draw - self._first_draw
        self._next_draw += (size := config.rollout.prompts_per_step)
        with self._ranks.monitor.phase("generate"):
            return _share_out(
                config,
                self._ranks,
                self._task,
                range(start, start + size),
                lambda task, draw: task.data.draw(draw, config.seed, config.data),
            )

    def wait_for_pending(self) -> None:
        pass

    def position(self) -> Position:
        return Position(self._next_draw, first_draw=self._first_draw)

    def gather_metrics(self) -> dict[str, float]:
        return {}


def measure_loss(
    network: Network, config: Config, task: Task | None, name: str, must_stop: Callable[[], bool]
) -> dict[str, float] | None:
    """The mean of −logp over an evaluation set's loss tokens, or None once `must_stop` holds. Collective."""
    ranks = network.ranks
    count, has_images = ranks.from_first((len(task.data.eval[name]), task.data.eval[name].has_images) if task else None)
    rows, size = range(count), (IMAGE_ROWS_AT_ONCE if has_images else _ROWS_AT_ONCE) * ranks.layout.data
    total, tokens = torch.zeros((), dtype=torch.float64), 0
    for start in rows[::size]:
        if ranks.max(must_stop()):
            return None
        rollouts = _share_out(config, ranks, task, rows[start : start + size], lambda task, n: task.data.eval[name][n])
        total -= sum(logprobs.double().sum() for _, logprobs in score_rollouts(network, config, rollouts, 1.0))
        tokens += sum(episode.loss_tokens for episode in rollouts.episodes)
    return {"prompts": len(rows), "loss": ranks.sum(total).item() / tokens, "loss_tokens": tokens}


def _share_out(
    config: Config, ranks: Ranks, task: Task | None, numbers: Sequence[int], read: Callable[[Task, int], Prompt]
) -> Rollouts:
    """The leaders tokenize the rows in turn."""
    held: dict[int, Group] = {}
    if task and task.demonstrator:
        places = range(ranks.place.data, len(numbers), ranks.layout.data)
        for place, prompt in zip(
            places, task.read_images([read(task, numbers[place]) for place in places]), strict=True
        ):
            data_row = DataRow(prompt.origin, source=prompt.source)
            held[place] = (Episode(task.demonstrator.rows(prompt), Score(0.0), data_row=data_row),)
            heartbeat.beat()
    shares = ranks.from_leaders({place: describe(group, config) for place, group in held.items()})
    headers = {place: header for share in shares for place, header in share.items()}
    return Rollouts([headers[place] for place in range(len(numbers))], held)
