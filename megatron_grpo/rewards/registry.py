"""From what a config calls a reward to its function."""

from collections.abc import Callable
from typing import Any

from megatron_grpo.config.sections.base import did_you_mean
from megatron_grpo.errors import InputError
from megatron_grpo.usercode.importing import load_function

BUILT_INS = {
    "math_answer": "maths:math_answer",
    "exact_match": "text:exact_match",
    "regex_format": "text:regex_format",
    "think_answer_format": "text:think_answer_format",
    "addition_sentence": "text:addition_sentence",
    "countdown": "puzzles:countdown",
    "reward_model": "classifier:RewardModel",
    "judge": "judge.judge:Judge",
    "unit_tests": "code.reward:UnitTests",
}


def load_reward(function: str) -> Callable[..., Any]:
    return load_function(import_path_of(function))


def import_path_of(function: str) -> str:
    if function in BUILT_INS:
        return f"megatron_grpo.rewards.{BUILT_INS[function]}"
    if ":" not in function and "/" in function and not function.endswith(".py"):
        raise InputError(f"for a reward model, write {{function: reward_model, kwargs: {{path: {function}}}}}")
    if ":" not in function:
        raise InputError(
            f"{function!r} is not file.py:name, module:name or a built-in ({', '.join(BUILT_INS)})"
            + did_you_mean(function, BUILT_INS)
        )
    if function.startswith("__main__:"):
        raise InputError(f"{function}: rewards run in other processes; put it in a file of its own, as file.py:name")
    return function
