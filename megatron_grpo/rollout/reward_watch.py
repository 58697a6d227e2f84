"""Say when a reward function first fails, and stop a run that gets no rewards."""

import logging
from collections.abc import Sequence

from megatron_grpo.batching.headers import GroupHeader
from megatron_grpo.config import Config
from megatron_grpo.errors import RunError
from megatron_grpo.records import AGENT
from megatron_grpo.rollout.summary import first_failures

logger = logging.getLogger(__name__)

# Both must be reached, as a few rows in a row may well have no gold answer.
_UNSCORED_STEPS, _UNSCORED_GROUPS = 3, 12


class RewardWatch:
    """The same on every rank, so all stop together."""

    def __init__(self, config: Config, speaks: bool) -> None:
        self._weighted = [name for name, weight in config.reward_weights.items() if weight]
        self._last_step, self._speaks = config.train.steps, speaks
        self._hint = "A built-in does so for a row with no gold answer" + (
            ", and agent.function if it raises on running out of turns or context" if config.agent.function else ""
        )
        if any(reward.sources for reward in config.rewards):
            self._hint += ". A function also gives None for a prompt that is not from its `sources`"
        self._reported: set[str] = set()
        self._unscored: list[int] = []  # the groups of each step since the last score

    def observe(self, step: int, groups: Sequence[GroupHeader]) -> None:
        """`groups` are all that the step drew, discarded ones included."""
        episodes = [episode for group in groups for episode in group.episodes]
        for name, cause in first_failures(episodes).items():
            if self._speaks and name not in self._reported:
                logger.warning("step %d: %s failed: %s", step, name, cause)
            self._reported.add(name)
        scores = [episode.score for episode in episodes]
        if any(score.reward is not None for score in scores):
            self._unscored.clear()
            return
        if all(AGENT in score.failures for score in scores):
            raise RunError(
                f"step {step}: the agent failed in all {len(scores)} episodes; the first: {scores[0].failures[AGENT]}"
            )
        causes = [[f"{name}: {s.failures[name]}" for name in self._weighted if name in s.failures] for s in scores]
        if all(causes):
            raise RunError(
                f"step {step}: the rewards failed on all {len(scores)} samples; the first was {causes[0][0]}"
            )
        self._unscored.append(len(groups))
        steps = len(self._unscored)
        if (steps >= _UNSCORED_STEPS and sum(self._unscored) >= _UNSCORED_GROUPS) or 1 < steps == self._last_step:
            raise RunError(
                f"step {step}: no sample has had a reward for {steps} steps, so nothing is being learned: "
                f"{', '.join(self._weighted)} returned None. {self._hint}"
            )
