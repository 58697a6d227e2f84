"""Score groups in real worker processes."""

import asyncio
from pathlib import Path

from megatron_grpo.config.sections.rewards import RewardConfig, ScoringConfig
from megatron_grpo.engines.loop import together
from megatron_grpo.records import Prompt
from megatron_grpo.rewards import Scorer
from megatron_grpo.rewards.workers.calls import GroupInput

HABITS = Path(__file__).with_name("habits.py")

FUNCTIONS = Path(__file__).with_name("functions.py")


def reward(function, **settings):
    return RewardConfig(function=f"{FUNCTIONS}:{function}", **settings)


def start(*rewards, **scoring):
    return Scorer(rewards, ScoringConfig(**scoring))


def group(content="p", texts=("a", "bb"), **columns):
    return GroupInput(
        Prompt(content, columns, "a.jsonl:1"), list(texts), [[5, 2] for _ in texts], ["stop"] * len(texts)
    )


def score_groups(scorer, groups):
    """Score all at once, as a step does."""
    return asyncio.run(together(scorer.score_group(each) for each in groups))


def totals(scorer, *groups):
    return [[score.reward for score in scores] for scores in score_groups(scorer, groups)]
