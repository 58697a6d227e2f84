"""Say when a reward function first fails, and stop a run that gets no rewards."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence

from megatron_grpo.batching.headers import GroupHeader
from megatron_grpo.config import Config
from megatron_grpo.errors import RunError
from megatron_grpo.records import AGENT, ENGINE, Score
from megatron_grpo.rollout.summary import counted, first_failures

logger = logging.getLogger(__name__)

# Both must be reached, as a few rows in a row may well have no gold answer.
_UNSCORED_STEPS, _UNSCORED_GROUPS = 3, 12
_KINDS_SHOWN = 8
_PLACE = re.compile(r"\([^\s()]+:\d+\)$")


class RewardWatch:
    """The same on every rank, so all stop together."""

    def __init__(self, config: Config, warns: bool) -> None:
        self._weighted = [name for name, weight in config.reward_weights.items() if weight]
        self._functions = set(list(config.reward_weights)[: len(config.rewards)]).intersection(self._weighted)
        self._last_step, self._warns = config.train.steps, warns
        self._hint = "A built-in does so for a row with no gold answer"
        if any(reward.sources for reward in config.rewards):
            self._hint += ". A function also gives None for a prompt that is not from its `sources`"
        self._reported: set[str] = set()
        self._unscored: list[int] = []  # the groups of each step since the last score

    def observe(self, step: int, groups: Sequence[GroupHeader]) -> None:
        """`groups` are all that the step drew, discarded ones included."""
        episodes = counted([episode for group in groups for episode in group.episodes])
        for name, cause in first_failures(episodes).items():
            if self._warns and name not in self._reported:
                logger.warning("step %d: %s failed: %s", step, name, cause)
            self._reported.add(name)
        scores = [episode.score for episode in episodes]
        # An unfinished episode has a reward even where a function failed, which must not hide that all did.
        if any(score.reward is not None and self._functions.isdisjoint(score.failures) for score in scores):
            self._unscored.clear()
            return
        failed = {name for score in scores for name in score.failures}
        if failed & {AGENT, *self._weighted}:
            raise RunError(f"step {step}: {self._summary(scores)}{self._causes(scores)}")
        self._unscored.append(len(groups))
        steps = len(self._unscored)
        if (steps >= _UNSCORED_STEPS and sum(self._unscored) >= _UNSCORED_GROUPS) or 1 < steps == self._last_step:
            reason = f": {', '.join(self._weighted)} returned None. {self._hint}"
            raise RunError(
                f"step {step}: no sample has had a reward for {steps} steps, so nothing is being learned"
                f"{self._causes(scores) if ENGINE in failed else reason}"
            )

    def _summary(self, scores: Sequence[Score]) -> str:
        if all(AGENT in score.failures for score in scores):
            return f"the agent failed in all {len(scores)} episodes"
        if all(score.failures.keys() & self._weighted for score in scores):
            return f"the rewards failed on all {len(scores)} samples"
        return f"none of the {len(scores)} episodes has a reward"

    def _causes(self, scores: Sequence[Score]) -> str:
        """The end of the error: each kind of failure with its count, and then a traceback of each."""
        kinds = defaultdict(list)
        for score in scores:
            causes = {name: score.failures[name] for name in (ENGINE, AGENT, *self._weighted) if name in score.failures}
            for name, cause in causes.items() or [(", ".join(self._weighted), "returned None")]:
                place = _PLACE.search(cause)
                kinds[name, re.split("[: ]", cause)[0], place[0] if place else cause.endswith("None")].append(cause)
        shown = sorted(kinds.items(), key=lambda kind: -len(kind[1]))[:_KINDS_SHOWN]
        counts = "".join(f"; {len(causes)} × {name}: {causes[0]}" for (name, *_), causes in shown)
        more = f"; and {len(kinds) - len(shown)} more kinds" if len(kinds) > len(shown) else ""
        tracebacks = filter(None, (getattr(causes[0], "traceback", "") for _, causes in shown))
        return counts + more + "".join(f"\n\n{each.rstrip()}" for each in tracebacks)
