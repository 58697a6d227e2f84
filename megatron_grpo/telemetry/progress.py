"""One line for each step, and below the lines a progress bar on a terminal."""

import sys
from collections import deque
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

from tqdm import tqdm

from megatron_grpo.telemetry.console import say

_SHOWN = {
    "completion_length": "length {:.0f}",
    "truncated": "truncated {:.0%}",
    "loss": "loss {:.3g}",
    "grad_norm": "grad {:.3g}",
    "kl": "kl {:.3g}",
    "teacher_kl": "teacher kl {:.3g}",
}
_SHOWN_IF_ANY = (
    "reward_failures",
    "engine_failures",
    "agent_failures",
    "unscored",
    "discarded_groups",
    "skipped_updates",
)
_TIMED_STEPS = 100  # enough to include evaluations and saves, yet it follows completions that grow
_BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]"


class Progress:
    """Prints each step. What matters is in the lines, because a bar is cut to the terminal's width."""

    def __init__(self, done: int, steps: int) -> None:
        self._steps = steps
        self._seconds: deque[float] = deque(maxlen=_TIMED_STEPS)
        self._bar = (
            tqdm(initial=done, total=steps, bar_format=_BAR, dynamic_ncols=True) if sys.stderr.isatty() else None
        )

    def step(self, metrics: Mapping[str, Any], reward_names: Iterable[str]) -> None:
        self._seconds.append(metrics["time/step"])
        left = f"{tqdm.format_interval(fmean(self._seconds) * (self._steps - metrics['step']))} left"
        parts = [_describe_rewards(metrics, reward_names)] if _has_rewards(metrics) else []
        parts += [form.format(metrics[key]) for key, form in _SHOWN.items() if metrics.get(key) is not None]
        parts += [f"{key} {metrics[key]}" for key in _SHOWN_IF_ANY if metrics.get(key)]
        parts += [f"{count} unscored by {name}" for name, count in _unscored_by_function(metrics)]
        if self._bar is not None:
            self._bar.set_postfix_str(left, refresh=False)
            self._bar.update()
        say(f"step {metrics['step']}/{self._steps}: {', '.join(parts)}, {metrics['time/step']:.1f} s, {left}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def describe_evaluation(result: Mapping[str, Any]) -> str:
    attempts = result.get("judged_prompts", result["prompts"]) * result["samples"]
    if result["pass_on"] and attempts:
        parts = [f"accuracy {round(result['pass@1'] * attempts)}/{attempts} ({result['pass@1']:.1%})"]
        parts += [f"{key} {value:.1%}" for key, value in result.items() if key.startswith("pass@") and key != "pass@1"]
    else:  # a format reward alone may reach the sum that passes
        parts = [
            f"{key} {value:.3f}" for key, value in result.items() if key.startswith("reward/") and value is not None
        ]
    parts += [f"mean reward {result['reward']:.3f}"] if result["reward"] is not None and _has_rewards(result) else []
    parts += [f"teacher kl {result['teacher_kl']:.3f}"] if result.get("teacher_kl") is not None else []
    parts += [f"{result['unscored']} unscored"] if result["unscored"] else []
    parts += [f"{count} unscored by {name}" for name, count in _unscored_by_function(result)]
    return f"{result['set']}: {', '.join(parts)}"


def _describe_rewards(metrics: Mapping[str, Any], names: Iterable[str]) -> str:
    def show(mean: float | None) -> str:
        return "none" if mean is None else f"{mean:.3g}"

    means = {name: metrics[f"reward/{name}"] for name in names}
    if list(means.values()) in ([], [metrics["reward"]]):  # one function that is the whole reward
        return f"reward {show(metrics['reward'])}"
    return f"reward {show(metrics['reward'])} ({', '.join(f'{name} {show(mean)}' for name, mean in means.items())})"


def _unscored_by_function(record: Mapping[str, Any]) -> list[tuple[str, int]]:
    """Return the functions that left more episodes unscored than the whole reward did, with their counts."""
    counts = [(key.removeprefix("unscored/"), count) for key, count in record.items() if key.startswith("unscored/")]
    return [(name, count) for name, count in counts if count > record.get("unscored", 0)]


def _has_rewards(record: Mapping[str, Any]) -> bool:
    """Whether there are rewards to show. A run with a teacher may have none, and its `reward` is then always 0."""
    return "teacher_kl" not in record or bool(record["reward"]) or any(key.startswith("reward/") for key in record)
