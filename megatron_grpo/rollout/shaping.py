"""DAPO's treatment of long episodes."""

from dataclasses import replace

import numpy as np

from megatron_grpo.config.training import AlgorithmConfig
from megatron_grpo.records import Episode, Group


def penalize_overlong(group: Group, config: AlgorithmConfig, episode_tokens: int) -> Group:
    def penalize(episode: Episode) -> Episode:
        if not config.overlong_buffer or (score := episode.score).reward is None:
            return episode
        excess = max(0, episode.header().completion_tokens - (episode_tokens - config.overlong_buffer))
        penalty = -excess / config.overlong_buffer * config.overlong_penalty
        parts = {**score.parts, "overlong_penalty": penalty}
        return replace(episode, score=replace(score, reward=score.reward + penalty, parts=parts))

    return tuple(map(penalize, group))


def mask_truncated(group: Group, config: AlgorithmConfig) -> Group:
    return tuple(
        masked(episode) if config.mask_truncated and episode.rows[-1].finish_reason == "length" else episode
        for episode in group
    )


def masked(episode: Episode) -> Episode:
    return replace(episode, rows=tuple(replace(row, loss_mask=np.zeros_like(row.loss_mask)) for row in episode.rows))
