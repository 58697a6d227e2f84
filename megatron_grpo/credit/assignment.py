"""Give a step's episodes and tokens their credit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from megatron_grpo.backend.network import Network
from megatron_grpo.batching.headers import Rollouts
from megatron_grpo.config import Config
from megatron_grpo.config.sections.training import AlgorithmConfig
from megatron_grpo.credit.advantages import compute_advantages, whiten
from megatron_grpo.credit.peers import peers_in
from megatron_grpo.credit.teacher import TEACHER, Teacher
from megatron_grpo.credit.turns import Turns, call_advantages, with_call_advantages
from megatron_grpo.learner.update_batch import CreditedRollouts, TokenCredit, count_loss_tokens


def assign_credit(rollouts: Rollouts, config: Config, frozen: Mapping[str, Network]) -> CreditedRollouts:
    """It reads only the headers, so every rank gets the same. `frozen` is the learner's."""
    algorithm = config.algorithm
    if config.is_supervised:
        return CreditedRollouts(rollouts, torch.ones(len(rollouts.episodes), dtype=torch.float64))
    groups = zip(rollouts.headers, rollouts.first_episodes, strict=False)
    comparisons = [[first + place for place in peers] for each, first in groups for peers in peers_in(each.episodes)]
    advantages = _episode_advantages(rollouts, comparisons, algorithm)
    token_credits: list[TokenCredit] = [Teacher(config, frozen.get(TEACHER))] if config.teacher.is_on else []
    if algorithm.turn_weight:
        rollouts, turns = _credit_calls(rollouts, comparisons, algorithm)
        token_credits.append(turns)
    return CreditedRollouts(rollouts, advantages, token_credits)


def _episode_advantages(rollouts: Rollouts, comparisons: Sequence[list[int]], config: AlgorithmConfig) -> torch.Tensor:
    episodes = rollouts.episodes
    advantages = torch.zeros(len(episodes), dtype=torch.float64)
    rewards = [[episodes[place].score.reward for place in peers] for peers in comparisons]
    advantages[[place for peers in comparisons for place in peers]] = compute_advantages(rewards, config)
    if config.whiten_advantages == "none":
        return advantages
    parts = rollouts.split(config.updates_per_step if config.whiten_advantages == "update" else 1)
    by_part = zip(advantages.split([len(part.episodes) for part in parts]), parts, strict=True)
    return torch.cat([whiten(values, count_loss_tokens(part)) for values, part in by_part])


def _credit_calls(
    rollouts: Rollouts, comparisons: Sequence[list[int]], config: AlgorithmConfig
) -> tuple[Rollouts, Turns]:
    episodes, firsts = rollouts.episodes, rollouts.first_episodes
    gains: dict[int, np.ndarray] = {}
    for peers in comparisons:
        gains |= zip(peers, call_advantages([episodes[place] for place in peers], config), strict=True)
    held = {
        index: tuple(
            with_call_advantages(episode, gains[place]) if place in gains else episode
            for place, episode in enumerate(group, firsts[index])
        )
        for index, group in rollouts.held.items()
    }
    return replace(rollouts, held=held), Turns(changes_advantages=any(each.any() for each in gains.values()))
