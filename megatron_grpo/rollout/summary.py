"""Metrics of a set of episodes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, pstdev
from typing import Any

from megatron_grpo.algorithm.advantages import has_signal
from megatron_grpo.batching.headers import Rollouts
from megatron_grpo.records import AGENT, ENGINE, EpisodeHeader


def summarize_episodes(episodes: Sequence[EpisodeHeader]) -> dict[str, Any]:
    rewards = [episode.score.reward for episode in episodes if episode.score.reward is not None]
    parts = defaultdict(list)
    for episode in episodes:
        for name, value in episode.score.parts.items():
            parts[f"reward/{name}"].append(value)
    lengths = [episode.completion_tokens for episode in episodes]
    return {
        "reward": _mean(rewards),
        "reward_std": pstdev(rewards) if rewards else None,
        **{name: _mean(values) for name, values in parts.items()},
        **count_unscored(episodes),
        "completion_length": _mean(lengths),
        "completion_length_max": max(lengths),
        "truncated": _mean(episode.finish_reason == "length" for episode in episodes if episode.finish_reason),
        **_summarize_agents(episodes),
    }


def _summarize_agents(episodes: Sequence[EpisodeHeader]) -> dict[str, float]:
    if not (counts := [episode.counts for episode in episodes if episode.counts]):
        return {}
    return {
        "turns": fmean(each.turns for each in counts),
        "tool_calls": fmean(each.tool_calls for each in counts),
        "tool_failures": sum(each.tool_failures for each in counts),
    }


def count_unscored(episodes: Sequence[EpisodeHeader]) -> dict[str, int]:
    counts = {
        "reward_failures": sum(bool(episode.score.failures.keys() - {ENGINE, AGENT}) for episode in episodes),
        "engine_failures": sum(ENGINE in episode.score.failures for episode in episodes),
        "unscored": sum(episode.score.reward is None for episode in episodes),
    }
    if any(episode.counts for episode in episodes):
        counts["agent_failures"] = sum(AGENT in episode.score.failures for episode in episodes)
    return counts


def summarize_step(step: int, rollouts: Rollouts, replayed: bool) -> dict[str, Any]:
    versions = [episode.weight_version for episode in rollouts.episodes if episode.weight_version is not None]
    rewards = [[episode.score.reward for episode in header.episodes] for header in rollouts.headers]
    return {
        **summarize_episodes(rollouts.episodes),
        "zero_advantage_groups": _mean(not has_signal(group) for group in rewards),
        "staleness": step - 1 - min(versions) if versions and not replayed else None,
    }


def first_failures(episodes: Sequence[EpisodeHeader]) -> dict[str, str]:
    """The first cause for each reward function, engine or agent that failed, by the name that a message uses."""
    failures = [item for episode in reversed(episodes) for item in episode.score.failures.items()]
    return {name if name in (ENGINE, AGENT) else f"reward {name}": cause for name, cause in failures}


def pass_at_k(
    groups: Sequence[Sequence[EpisodeHeader]], pass_reward: float, pass_on: str | None = None
) -> dict[str, float]:
    """The unbiased estimate that one of k episodes passes, for powers of two and for all the episodes."""
    samples = len(groups[0])
    values = [[e.score.parts.get(pass_on) if pass_on else e.score.reward for e in group] for group in groups]
    failing = [sum(value is None or value < pass_reward for value in group) for group in values]
    return {
        f"pass@{k}": fmean(1 - math.comb(count, k) / math.comb(samples, k) for count in failing)
        for k in sorted({*(2**power for power in range(samples.bit_length())), samples})
    }


def _mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None
