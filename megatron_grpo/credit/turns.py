"""Credit for single calls: each gains by how its return compares with that of the same call in other episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from megatron_grpo.algorithm.objectives import HeadInput, LossTokens
from megatron_grpo.config.sections.training import AlgorithmConfig
from megatron_grpo.learner.update_batch import UpdateBatch
from megatron_grpo.records import TURN_ADVANTAGES, Episode, EpisodeHeader

_STD_EPSILON = 1e-6
_ROUNDING = 1e-12  # of the largest return: sums of the same rewards in another order are still equal


def call_advantages(peers: Sequence[EpisodeHeader], config: AlgorithmConfig) -> list[NDArray[np.float64]]:
    """What each call gains, for the episodes of one role in one group."""
    returns = np.full((len(peers), max(len(each.call_rewards) for each in peers)), np.nan)
    for row, episode in zip(returns, peers, strict=True):
        if episode.score.reward is not None:
            backwards = accumulate(episode.call_rewards[::-1], lambda later, own: own + config.turn_discount * later)
            row[: len(episode.call_rewards)] = list(backwards)[::-1]
    gains = np.zeros_like(returns)
    for call, column in enumerate(returns.T):
        values = column[has_call := ~np.isnan(column)]
        if len(values) > 1 and np.ptp(values) > _ROUNDING * np.abs(values).max():
            scale = 1.0 if config.advantage_scale == "none" else values.std(ddof=1) + _STD_EPSILON
            gains[has_call, call] = config.turn_weight * (values - values.mean()) / scale
    return [row[: len(episode.call_rewards)] for row, episode in zip(gains, peers, strict=True)]


def with_call_advantages(episode: Episode, gains: NDArray[np.float64]) -> Episode:
    remaining, rows = iter(gains), []
    for row in episode.rows:
        values = np.zeros(len(row.completion_ids), np.float32)
        for call in row.calls:
            values[call.first : call.stop] = next(remaining)
        rows.append(row.with_value(TURN_ADVANTAGES, values))
    return replace(episode, rows=tuple(rows))


@dataclass(frozen=True)
class Turns:
    """A `TokenCredit`, for rows that have been through `with_call_advantages`."""

    changes_advantages: bool
    metrics: tuple[str, ...] = ()

    def prepare(self, update_batch: UpdateBatch) -> None:
        pass

    def assign(self, head: HeadInput, tokens: LossTokens) -> None:
        tokens.advantages = tokens.advantages + tokens.value(TURN_ADVANTAGES)
