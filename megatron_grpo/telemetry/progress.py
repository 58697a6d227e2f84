"""What the console shows of a run: a line for each step and evaluation, sample episodes, and a progress bar."""

import sys
from collections import deque
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

from tqdm import tqdm

from megatron_grpo.records import Episode
from megatron_grpo.telemetry.console import printable, say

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
# Characters and lines. The middle is left out: a text's end has the question, or the answer.
_PROMPT, _COMPLETION, _LABEL = (600, 10), (1200, 20), (120, 1)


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
    loss = [f"loss {result['loss']:.4f}"] if "loss" in result else []
    return f"{result['set']}: {', '.join(loss + (_describe_samples(result) if 'samples' in result else []))}"


def _describe_samples(result: Mapping[str, Any]) -> list[str]:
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
    return parts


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
    """Whether there are rewards to show. SFT has none. Nor need a run with a teacher, whose `reward` is then 0."""
    if "reward" not in record:
        return False
    return "teacher_kl" not in record or bool(record["reward"]) or any(key.startswith("reward/") for key in record)


def describe_sample(step: int, episode: Episode) -> str | None:
    """Describe an episode's last row, or return None for a replayed one that has no text."""
    row, (origin, answer, _), reward = episode.rows[-1], episode.data_row, episode.score.reward
    if row.text is None:
        return None
    facts = ["no reward" if reward is None else f"reward {reward:.3g}"]
    if answer is not None:
        facts.append(f"gold answer {_shorten(repr(answer), *_LABEL)}")
    if row.finish_reason == "length":
        facts.append("cut off")
    if episode.role:
        facts.append(f"the role {_shorten(episode.role, *_LABEL)}")
    if len(episode.rows) > 1:
        facts.append(f"the last of {len(episode.rows)} rows")
    source = f", from {_shorten(origin, *_LABEL)}" if origin else ""
    # Each line has a margin, so that no text can pass for a message of ours.
    prompt = [f"  > {line}" for line in _shorten(row.prompt_text or "", *_PROMPT).splitlines()]
    completion = [f"  | {line}" for line in _shorten(row.text, *_COMPLETION).split("\n")]
    return "\n".join([f"a sample of step {step}{source}: {', '.join(facts)}", *prompt, *completion])


def _shorten(text: str, most_characters: int, most_lines: int) -> str:
    text = printable(text if most_lines > 1 else text.replace("\n", " "))
    if len(text) > most_characters:
        text = f"{text[: most_characters // 2]} [...] {text[-most_characters // 2 :]}"
    if len(lines := text.split("\n")) > most_lines:
        text = "\n".join([*lines[: most_lines // 2], "[...]", *lines[-most_lines // 2 :]])
    return text
