"""Score groups in real worker processes."""

from pathlib import Path

from megatron_grpo.config.sections.rewards import RewardConfig, ScoringConfig
from megatron_grpo.records import Completion, Prompt
from megatron_grpo.rewards import Scorer

HABITS = Path(__file__).with_name("habits.py")

FUNCTIONS = Path(__file__).with_name("functions.py")


def reward(function, **settings):
    return RewardConfig(function=f"{FUNCTIONS}:{function}", **settings)


def start(*rewards, **scoring):
    return Scorer(rewards, ScoringConfig(**scoring))


def group(content="p", texts=("a", "bb"), **columns):
    completions = [Completion([5, 2], [0.0, 0.0], "stop", [0, 0]) for _ in texts]
    return Prompt(content, columns, "a.jsonl:1"), list(texts), completions


def totals(scorer, *groups):
    return [[score.reward for score in scores] for scores in scorer.score(groups)]
