"""Reward functions, and the worker processes that run them. Only a reward model's worker imports torch."""

from typing import TYPE_CHECKING, Any

from megatron_grpo.rewards.registry import load_reward
from megatron_grpo.rewards.scorer import Scorer

if TYPE_CHECKING:
    from megatron_grpo.rewards.code.reward import unit_tests
    from megatron_grpo.rewards.code.tool import run_python as run_python
    from megatron_grpo.rewards.maths import math_answer
    from megatron_grpo.rewards.puzzles import countdown
    from megatron_grpo.rewards.text import addition_sentence, exact_match, regex_format, think_answer_format

__all__ = [
    "Scorer",
    "addition_sentence",
    "countdown",
    "exact_match",
    "math_answer",
    "regex_format",
    "think_answer_format",
    "unit_tests",
]
# `run_python` is not in `__all__`, as it cannot be imported without a sandbox.
_CODE = {"unit_tests": "code.reward", "run_python": "code.tool"}


def __getattr__(name: str) -> Any:
    # Lazy, because math_answer brings SymPy with it.
    if name in _CODE:
        return load_reward(f"{__name__}.{_CODE[name]}:{name}")
    if name in __all__:
        return load_reward(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
