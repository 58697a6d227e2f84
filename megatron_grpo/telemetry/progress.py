"""A progress bar on a terminal, and one plain line for each step anywhere else."""

import sys
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

_SHOWN = {
    "reward": "reward",
    "loss": "loss",
    "grad_norm": "grad",
    "completion_length": "length",
    "kl": "kl",
    "teacher_kl": "teacher kl",
}
_SHOWN_IF_ANY = ("reward_failures", "engine_failures", "unscored", "skipped_updates")


class Progress:
    def __init__(self, done: int, steps: int) -> None:
        self._steps = steps
        self._bar = tqdm(initial=done, total=steps, unit="step", dynamic_ncols=True) if sys.stderr.isatty() else None

    def step(self, metrics: Mapping[str, Any]) -> None:
        shown = {label: metrics[key] for key, label in _SHOWN.items() if metrics.get(key) is not None}
        if not _has_rewards(metrics):
            shown.pop("reward", None)
        shown |= {key: metrics[key] for key in _SHOWN_IF_ANY if metrics[key]}
        text = ", ".join(f"{label} {value:.3g}" for label, value in shown.items())
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update()
        else:
            self.say(f"step {metrics['step']}/{self._steps}: {text}, {metrics['time/step']:.1f} s")

    def say(self, text: str) -> None:
        tqdm.write(text, file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def describe_evaluation(result: Mapping[str, Any]) -> str:
    attempts = result["prompts"] * result["samples"]
    if result["pass_on"]:
        parts = [f"accuracy {round(result['pass@1'] * attempts)}/{attempts} ({result['pass@1']:.1%})"]
        parts += [f"{key} {value:.1%}" for key, value in result.items() if key.startswith("pass@") and key != "pass@1"]
    else:  # a format reward alone may reach the sum that passes
        parts = [
            f"{key} {value:.3f}" for key, value in result.items() if key.startswith("reward/") and value is not None
        ]
    parts += [f"mean reward {result['reward']:.3f}"] if result["reward"] is not None and _has_rewards(result) else []
    parts += [f"teacher kl {result['teacher_kl']:.3f}"] if result.get("teacher_kl") is not None else []
    parts += [f"{result['unscored']} unscored"] if result["unscored"] else []
    return f"{result['set']}: {', '.join(parts)}"


def _has_rewards(record: Mapping[str, Any]) -> bool:
    """A run with a teacher may have none. Its `reward` is then always 0."""
    return "teacher_kl" not in record or bool(record["reward"]) or any(key.startswith("reward/") for key in record)
