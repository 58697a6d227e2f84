"""The advantage of each loss token, from the documented formulas."""

import statistics
from collections.abc import Sequence

import torch

from megatron_grpo.config.sections.training import AlgorithmConfig
from megatron_grpo.credit.advantages import compute_advantages, whiten
from megatron_grpo.records import Episode, Group


def token_advantages(groups: Sequence[Group], algorithm: AlgorithmConfig) -> list[torch.Tensor]:
    """For each episode, in group order."""
    episodes = [episode for group in groups for episode in group]
    counts = [sum(row.loss_tokens for row in episode.rows) for episode in episodes]
    if algorithm.objective == "sft":
        return [torch.ones(count) for count in counts]
    peers: dict[tuple[int, str | None], list[Episode]] = {}
    for number, group in enumerate(groups):
        for episode in (each for each in group if each.score.reward is not None):
            peers.setdefault((number, episode.role), []).append(episode)
    found = compute_advantages([[each.score.reward for each in same] for same in peers.values()], algorithm)
    own = dict(zip((each for same in peers.values() for each in same), found.tolist(), strict=True))
    advantages = torch.tensor([own.get(episode, 0.0) for episode in episodes], dtype=torch.float64)
    if algorithm.whiten_advantages != "none":
        advantages = whiten(advantages, torch.tensor(counts))
    gains = {episode: _turn_gains(episode, same, algorithm) for same in peers.values() for episode in same}
    return [value + gains.get(episode, torch.zeros(0)) for episode, value in zip(episodes, advantages, strict=True)]


def _turn_gains(episode: Episode, peers: Sequence[Episode], algorithm: AlgorithmConfig) -> torch.Tensor:
    def return_from(call: int, of: Episode) -> float | None:
        rewards = [each.reward for row in of.rows for each in row.calls][call:]
        return sum(algorithm.turn_discount**later * each for later, each in enumerate(rewards)) if rewards else None

    parts, number = [], 0
    for row in episode.rows:
        gains = torch.zeros(len(row.completion_ids), dtype=torch.float64)
        for call in row.calls:
            returns = [value for each in peers if (value := return_from(number, each)) is not None]
            if len(set(returns)) > 1:
                scale = 1 if algorithm.advantage_scale == "none" else statistics.stdev(returns) + 1e-6
                gains[call.first : call.stop] = (
                    (return_from(number, episode) or 0) - statistics.fmean(returns)
                ) / scale
            number += 1
        parts.append(algorithm.turn_weight * gains[torch.from_numpy(row.loss_mask)])
    return torch.cat(parts)
