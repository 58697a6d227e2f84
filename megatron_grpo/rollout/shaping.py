"""The treatment of long episodes: DAPO's, and a reward for those that an agent left unfinished."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from megatron_grpo.config.sections.training import AlgorithmConfig
from megatron_grpo.records import Episode, Group, Score


def score_unfinished(
    scores: Sequence[Score], unfinished: Sequence[bool], own_name: str | None, reward: float | None
) -> list[Score]:
    """Give a group's unfinished episodes the reward that they lack, or the policy would lose nothing by them.

    It stands for the agent's own reward, `own_name`. Where no total is left, it is the total too.
    """

    def in_place_of(others: Iterable[float | None]) -> float:
        return min([0.0, *(each for each in others if each is not None)]) if reward is None else reward

    own = in_place_of(score.parts.get(own_name or "") for score in scores)
    total = in_place_of(score.reward for score in scores)

    def filled(score: Score) -> Score:
        lacking = {own_name: own} if own_name and score.parts.get(own_name) is None else {}
        whole = total if score.reward is None else score.reward + sum(lacking.values())
        return replace(score, reward=whole, parts={**score.parts, **lacking})

    return [filled(score) if is_unfinished else score for score, is_unfinished in zip(scores, unfinished, strict=True)]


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
