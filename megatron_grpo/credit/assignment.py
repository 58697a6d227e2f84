"""Give a step's episodes and tokens their credit."""

from collections.abc import Mapping

import torch

from megatron_grpo.backend.network import Network
from megatron_grpo.batching.headers import Rollouts
from megatron_grpo.config import Config
from megatron_grpo.credit.advantages import compute_advantages, whiten
from megatron_grpo.credit.teacher import TEACHER, Teacher
from megatron_grpo.learner.update_batch import CreditedRollouts, count_loss_tokens


def assign_credit(rollouts: Rollouts, config: Config, frozen: Mapping[str, Network]) -> CreditedRollouts:
    """It reads only the headers, so every rank gets the same. `frozen` is the learner's."""
    algorithm = config.algorithm
    rewards = [[episode.score.reward for episode in header.episodes] for header in rollouts.headers]
    advantages = compute_advantages(rewards, algorithm)
    if algorithm.whiten_advantages != "none":
        parts = rollouts.split(algorithm.updates_per_step if algorithm.whiten_advantages == "update" else 1)
        by_part = zip(advantages.split([len(part.episodes) for part in parts]), parts, strict=True)
        advantages = torch.cat([whiten(values, count_loss_tokens(part)) for values, part in by_part])
    return CreditedRollouts(
        rollouts, advantages, [Teacher(config, frozen.get(TEACHER))] if config.teacher.is_on else []
    )
