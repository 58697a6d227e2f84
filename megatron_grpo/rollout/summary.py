"""Metrics of a set of episodes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

from megatron_grpo.algorithm.advantages import has_signal
from megatron_grpo.batching.headers import Rollouts
from megatron_grpo.records import AGENT, ENGINE, EpisodeHeader


def summarize_episodes(episodes: Sequence[EpisodeHeader], min_sources: int = 2) -> dict[str, Any]:
    """Each source gets metrics of its own, if there are `min_sources` of them."""
    rewards = [episode.score.reward for episode in episodes if episode.score.reward is not None]
    logged = _means("logged/", (episode.score.metrics for episode in episodes))
    lengths = [episode.completion_tokens for episode in episodes]
    return {
        "reward": _mean(rewards),
        "reward_std": pstdev(rewards) if rewards else None,
        **_means("reward/", (episode.score.parts for episode in episodes)),
        **count_unscored(episodes),
        "completion_length": _mean(lengths),
        "completion_length_max": max(lengths),
        "truncated": _mean(episode.finish_reason == "length" for episode in episodes if episode.finish_reason),
        **_summarize_agents(episodes),
        **dict(sorted(logged.items())),  # the order of an evaluation's episodes depends on the layout
        **_summarize_sources(episodes, min_sources),
    }


def _summarize_sources(episodes: Sequence[EpisodeHeader], min_sources: int) -> dict[str, float | None]:
    by_source = defaultdict(list)
    for episode in episodes:
        if episode.source is not None:
            by_source[episode.source].append(episode)
    if len(by_source) < min_sources:
        return {}
    metrics: dict[str, float | None] = {}
    for name, source_episodes in sorted(by_source.items()):
        parts = _means(f"source/{name}/reward/", (episode.score.parts for episode in source_episodes))
        metrics |= {
            f"source/{name}/share": len(source_episodes) / len(episodes),
            f"source/{name}/reward": _mean(episode.score.reward for episode in source_episodes),
            **{key: mean for key, mean in parts.items() if mean is not None},
            f"source/{name}/completion_length": _mean(episode.completion_tokens for episode in source_episodes),
        }
    return metrics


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
        **summarize_episodes(rollouts.episodes, min_sources=1),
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


def _means(prefix: str, records: Iterable[Mapping[str, float | None]]) -> dict[str, float | None]:
    """Of each name, over the records that have a value for it."""
    values = defaultdict(list)
    for record in records:
        for name, value in record.items():
            values[prefix + name].append(value)
    return {name: _mean(each) for name, each in values.items()}


def _mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None
