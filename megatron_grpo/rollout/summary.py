"""Metrics of a set of episodes, some of which may have been lost and have no value."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from statistics import fmean, pstdev
from typing import Any, NamedTuple

from megatron_grpo.batching.headers import Rollouts
from megatron_grpo.config import Config
from megatron_grpo.credit.peers import teaches
from megatron_grpo.records import AGENT, ENGINE, EpisodeHeader

Episodes = Sequence[EpisodeHeader]


class Tally(NamedTuple):
    """What `checkpoint.best` needs to compare two means that left different episodes out."""

    mean: float  # of the episodes that have a value
    lowest: float
    highest: float
    present: int
    missing: int

    def with_missing_at(self, value: float) -> float:
        if not self.missing:
            return self.mean
        return (self.mean * self.present + value * self.missing) / (self.present + self.missing)


class EpisodeValues(NamedTuple):
    """One quantity, over the episodes that it applies to."""

    found: Sequence[float]
    episodes: int
    lost: int  # those with no value because something failed, or because they have no reward
    skipped: int = 0  # those that a function gave None, and another function scored

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "EpisodeValues":
        """Each None is a lost episode."""
        values = list(values)
        found = [float(value) for value in values if value is not None]
        return cls(found, len(values), len(values) - len(found))

    def mean(self) -> float | None:
        return fmean(self.found) if self.found else None

    def mean_with_lost(self, lower_is_better: bool) -> float | None:
        """A lost episode counts as 0, or as the worst value if that is worse."""
        if not self.found:
            return None
        worst = (max if lower_is_better else min)(0.0, *self.found)
        return fmean([*self.found, *[worst] * self.lost])

    def tally(self) -> Tally:
        missing = self.lost + self.skipped
        return Tally(fmean(self.found), min(self.found), max(self.found), self.episodes - missing, missing)


def counted(episodes: Episodes) -> list[EpisodeHeader]:
    """Without the roles that are not trained on, which were not lost. Each episode keeps one role at least."""
    return [each for roles in by_attempt(episodes) for each in roles]


def by_attempt(episodes: Episodes) -> list[list[EpisodeHeader]]:
    """The roles of each attempt that count. Its calls without a role come first, if they are among them."""
    attempts: list[list[EpisodeHeader]] = []
    for episode in episodes:
        if not episode.joins_previous:
            attempts.append([])
        attempts[-1].append(episode)
    ordered = (sorted(roles, key=lambda each: each.role is not None) for roles in attempts)
    return [[e for e in roles if e.score.reward is not None or e.score.failures] or roles[:1] for roles in ordered]


def summarize_episodes(episodes: Episodes, min_sources: int = 2, costs: Collection[str] = ()) -> dict[str, Any]:
    """Each source gets metrics of its own, if there are `min_sources` of them. For `costs`, see `cost_keys`."""
    rewards = [episode.score.reward for episode in episodes if episode.score.reward is not None]
    metrics = {
        **summarize_rewards(episodes, min_sources, costs),
        "reward_std": pstdev(rewards) if rewards else None,
        **count_unscored(episodes),
        **{key: values.mean() for key, values in _other_values(episodes).items()},
        "completion_length_max": max(episode.completion_tokens for episode in episodes),
    }
    if counts := [episode.counts for episode in episodes if episode.counts]:
        metrics["tool_failures"] = sum(each.tool_failures for each in counts)
    for prefix, of_source in _shares(episodes, min_sources).items():
        metrics[f"{prefix}share"] = len(of_source) / len(episodes)
        metrics[f"{prefix}completion_length"] = _lengths(of_source).mean()
    return metrics


def summarize_rewards(episodes: Episodes, min_sources: int, costs: Collection[str]) -> dict[str, Any]:
    """Each mean reward, and under `unscored` how many episodes gave it no value, if any did."""
    metrics: dict[str, Any] = {}
    for prefix, share in {"": episodes, **_shares(episodes, min_sources)}.items():
        for key, values in _reward_values(share).items():
            if values.found or key == "reward" or not prefix:
                metrics[prefix + key] = values.mean_with_lost(lower_is_better=key in costs)
            if (missing := values.lost + values.skipped) and (key == "reward" or not prefix):
                metrics[prefix + key.replace("reward", "unscored", 1)] = missing
    return metrics


def cost_keys(config: Config) -> set[str]:
    """The mean rewards that are better when lower: by their weight, or as `checkpoint.best_mode` says."""
    costs = {f"reward/{name}" for name, weight in config.reward_weights.items() if weight < 0}
    best = config.checkpoint.best or ""
    if config.checkpoint.best_mode == "min" and "/logged/" not in best:
        keys = ["reward", *(f"reward/{name}" for name in config.reward_weights)]
        costs |= {key for key in keys if best.endswith(f"/{key}")}
    return costs


def tally_means(episodes: Episodes) -> dict[str, dict[str, float]]:
    """A `Tally` for each mean of `summarize_episodes`."""
    by_key = _reward_values(episodes) | _other_values(episodes)
    for prefix, of_source in _shares(episodes, 2).items():
        of_this = _reward_values(of_source) | {"completion_length": _lengths(of_source)}
        by_key |= {prefix + key: values for key, values in of_this.items()}
    return {key: values.tally()._asdict() for key, values in sorted(by_key.items()) if values.found}


def _reward_values(episodes: Episodes) -> dict[str, EpisodeValues]:
    by_key = {"reward": EpisodeValues.of(episode.score.reward for episode in episodes)}
    for name in dict.fromkeys(name for episode in episodes for name in episode.score.parts):
        by_key[f"reward/{name}"] = _function_values(episodes, name)
    return by_key


def _function_values(episodes: Episodes, name: str) -> EpisodeValues:
    """One function's rewards. A source in which it gave nothing but None is left out, as it is not for that."""
    asked = {episode.source for episode in episodes if name in episode.score.parts}
    answered = {e.source for e in episodes if e.score.parts.get(name) is not None or name in e.score.failures}
    scores = [e.score for e in episodes if e.source in answered or e.source not in asked]
    found = [value for score in scores if (value := score.parts.get(name)) is not None]
    lost = sum(s.parts.get(name) is None and (s.reward is None or name in s.failures) for s in scores)
    return EpisodeValues(found, len(scores), lost, len(scores) - len(found) - lost)


def _other_values(episodes: Episodes) -> dict[str, EpisodeValues]:
    by_key = {
        "completion_length": _lengths(episodes),
        "truncated": EpisodeValues.of(
            episode.finish_reason == "length" if episode.finish_reason and _ran_to_its_end(episode) else None
            for episode in episodes
        ),
    }
    if any(episode.counts for episode in episodes):
        counts = [episode.counts if _ran_to_its_end(episode) else None for episode in episodes]
        by_key["turns"] = EpisodeValues.of(each.turns if each else None for each in counts)
        by_key["tool_calls"] = EpisodeValues.of(each.tool_calls if each else None for each in counts)
    scores = [episode.score for episode in episodes]
    # Sorted, as the order of an evaluation's episodes depends on the layout.
    for name in sorted({name for score in scores for name in score.metrics}):
        function = name.partition("/")[0]
        lost = sum(name not in s.metrics and (s.reward is None or function in s.failures) for s in scores)
        by_key[f"logged/{name}"] = EpisodeValues(
            [s.metrics[name] for s in scores if name in s.metrics], len(scores), lost
        )
    return by_key


def _lengths(episodes: Episodes) -> EpisodeValues:
    return EpisodeValues.of(episode.completion_tokens if _ran_to_its_end(episode) else None for episode in episodes)


def _ran_to_its_end(episode: EpisodeHeader) -> bool:
    """False after a crash, as such an episode would pass for a short one in the lengths."""
    return episode.score.failures.keys().isdisjoint((ENGINE, AGENT))


def _shares(episodes: Episodes, min_sources: int) -> dict[str, Episodes]:
    """Each source's episodes and each role's, under the prefix of their metrics."""
    by_source, by_role = defaultdict(list), defaultdict(list)
    for episode in episodes:
        if episode.source is not None:
            by_source[f"source/{episode.source}/"].append(episode)
        if episode.role is not None:
            by_role[f"role/{episode.role}/"].append(episode)
    return dict([*(sorted(by_source.items()) if len(by_source) >= min_sources else ()), *sorted(by_role.items())])


def count_unscored(episodes: Sequence[EpisodeHeader]) -> dict[str, int]:
    counts = {
        "reward_failures": sum(bool(episode.score.failures.keys() - {ENGINE, AGENT}) for episode in episodes),
        "engine_failures": sum(ENGINE in episode.score.failures for episode in episodes),
        "unscored": sum(episode.score.reward is None for episode in episodes),
    }
    if any(episode.counts for episode in episodes):
        counts["agent_failures"] = sum(AGENT in episode.score.failures for episode in episodes)
    return counts


def summarize_step(step: int, rollouts: Rollouts, config: Config) -> dict[str, Any]:
    if config.is_supervised:
        return {"completion_length": _lengths(rollouts.episodes).mean()}
    replayed = config.rollout.engine == "replay"
    versions = [episode.weight_version for episode in rollouts.episodes if episode.weight_version is not None]
    return {
        **summarize_episodes(counted(rollouts.episodes), min_sources=1, costs=cost_keys(config)),
        "zero_advantage_groups": fmean(not teaches(each.episodes, config.algorithm) for each in rollouts.headers),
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
