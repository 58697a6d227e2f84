"""Sections for the reward functions, and the processes that run them."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from megatron_grpo.config.base import Location, Section


class RewardConfig(Section):
    """One reward function. A sample's reward is the weighted sum. docs/rewards.md has the signatures."""

    function: Annotated[str, Location.FUNCTION] = Field(min_length=1)
    """A built-in's name, file.py:name or module:name."""
    weight: float = 1.0
    """Its weight in the sum. With 0 it is only a metric."""
    name: str | None = Field(None, min_length=1)
    """Its metric is `reward/<name>`. null: the function's name."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Extra keyword arguments for the function."""


def reward_names(rewards: Sequence[RewardConfig]) -> list[str]:
    """Distinct names: a second `correct` becomes `correct_2`."""
    names: list[str] = []
    for reward in rewards:
        name = stem = reward.name or reward.function.rpartition(":")[2]
        copy = 1
        while name in names:
            copy += 1
            name = f"{stem}_{copy}"
        names.append(name)
    return names


class ScoringConfig(Section):
    """The worker processes that run reward functions."""

    timeout: float = Field(60.0, gt=0)
    """Seconds that one function may spend on one group."""
    workers: int = Field(1, ge=1, le=1024)
    """Processes on each DP leader. Raise it for plain functions that are slow."""
    concurrency: int = Field(64, ge=1, le=4096)
    """Calls of async functions that may run at once on each DP leader."""
