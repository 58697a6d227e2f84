"""Name what spoils a run as a whole: a hacked reward, updates of the wrong size, or too strong a KL penalty."""

import math
from collections.abc import Iterator
from statistics import fmean, linear_regression, median
from typing import NamedTuple

from megatron_grpo.config.sections.rewards import RewardConfig, reward_names
from megatron_grpo.outputs.logs import Record
from megatron_grpo.report.runs import Points, ReportedRun, number, series

_CLEAR = 2.0  # standard errors, beyond which a change is not put down to noise
_MIN_STEPS = 3


class _Sizes(NamedTuple):
    """Bounds on the change of a weight in one update, with AdamW's rates that are usual."""

    too_small: float
    risky: float  # named only if the run got worse
    too_large: float
    usual_rates: str


_OF_WEIGHTS = _Sizes(2e-8, 3e-5, 1e-4, "1e-6 to 1e-5")
_OF_ADAPTERS = _Sizes(4e-6, 1e-3, 3e-3, "1e-5 to 5e-4")
_RUINOUS_SIZE = 2e-2  # about the size of a weight itself, so no rise in the reward excuses it
# The KL penalty's pull on a token, over an advantage's. The lesser is named only if the run is not learning.
_STRONG_PULL, _CRUSHING_PULL = 0.2, 0.6
_CLEAR_LOSS_FALL, _CLEAR_LOSS_RISE = 1.02, 1.1  # ratios of the held-out loss, which has no noise of sampling
_LEAST_KL = 1e-3  # a policy that has learnt anything is at least this far from the reference
_NEAR_KL = 0.5  # beyond this, the penalty is plainly not holding the policy


def causes(run: ReportedRun) -> Iterator[str]:
    yield from _of_hacked_reward(run)
    # Updates that wreck the model also give a large KL, and the penalty is then not to blame.
    yield from list(_of_update_size(run)) or _of_kl_penalty(run)


def is_learning(run: ReportedRun) -> bool:
    """Whether some measure has clearly improved, and none has clearly got worse."""
    progress = _progress(run)
    return max(progress) > _CLEAR and min(progress) > -_CLEAR


def _of_hacked_reward(run: ReportedRun) -> Iterator[str]:
    rewards = series(run.metrics, "reward")
    for name, results in run.evaluations.items():
        results = _comparable(results)
        # Without `eval.pass_on`, a pass goes by the sum that was hacked, so each of its parts is looked at.
        parts = [key for key in results[-1] if key.startswith("reward/") and not results[-1].get("pass_on")]
        for key in ("pass@1", *(key for key in parts if key not in _penalties(run))):
            if not (fall := _clear_fall(results, key)):
                continue
            (start, best), (end, last) = fall
            held_out = [point for point in series(results, "reward") if point[0] in (start, end)]
            risen = [point for point in rewards if point[0] <= end]
            rose_here = len(held_out) == 2 and held_out[1][1] > held_out[0][1]
            if rose_here or (_trend(risen) > _CLEAR and _trend([each for each in risen if each[0] > start]) > -_CLEAR):
                before, after = (value for _, value in held_out) if rose_here else _ends(risen)
                yield (
                    f"The reward may be hacked: it rose from {before:.3g} to {after:.3g}, while held-out "
                    f"{'accuracy' if key == 'pass@1' else key} ({name}) fell from {best:.0%} at step {start} to "
                    f"{last:.0%} at step {end}. Read the latest samples for what it pays for. If they are right, the "
                    "model is overfitting its prompts."
                )
                break


def _penalties(run: ReportedRun) -> set[str]:
    """The metrics of the rewards with a negative weight, which ought to fall."""
    rewards: list[RewardConfig] = []
    while function := run.settings.get(f"rewards.{len(rewards)}.function"):
        name = run.settings.get(f"rewards.{len(rewards)}.name", "null")
        weight = _setting(run, f"rewards.{len(rewards)}.weight", 1)
        given = None if name == "null" else name
        rewards.append(RewardConfig.model_construct(function=function, name=given, weight=weight))
    return {f"reward/{name}" for name, each in zip(reward_names(rewards), rewards, strict=True) if each.weight < 0}


def _of_update_size(run: ReportedRun) -> Iterator[str]:
    trained = [step for step in run.metrics if number(step.get("grad_norm"))]
    # For runs from before `update_size` was logged: AdamW moves a weight by about half its rate.
    rates = [] if run.settings.get("optimizer.name") == "sgd" else series(trained, "lr")
    sizes = series(trained, "update_size") or [(step, rate / 2) for step, rate in rates]
    if not sizes or len(run.metrics) < 2:
        return
    is_lora = any(run.settings.get(key, "null") not in ("null", "") for key in ("lora.rank", "lora.path"))
    bounds, subject = (_OF_ADAPTERS, "LoRA adapter's weights") if is_lora else (_OF_WEIGHTS, "weights")
    step, size = max(sizes, key=lambda point: point[1])
    scaled = size * _setting(run, "lora.alpha", 0) / _setting(run, "lora.rank", 1) or size
    advice = (
        f"optimizer.lr ({run.settings.get('optimizer.lr', 'not known')}); with AdamW, {bounds.usual_rates} is usual"
    )
    has_improved, got_worse = is_learning(run), min(_progress(run)) < -_CLEAR
    if size > (_RUINOUS_SIZE if has_improved else bounds.risky if got_worse else bounds.too_large):
        yield (
            f"The learning rate is too high: an update in step {step} moved the {subject} by {size:.1e} each"
            f"{', and the model got worse' if got_worse else ''}. Lower {advice}."
        )
    is_warming_up = run.metrics[-1]["step"] < _setting(run, "optimizer.warmup_steps", 0)
    is_still = max(map(abs, _progress(run))) <= _CLEAR and len(run.metrics) >= _MIN_STEPS
    if scaled < bounds.too_small and is_still and not is_warming_up:
        yield (
            f"The learning rate is too low: no update moved the {subject} by more than {size:.1e} each, and the model "
            f"has not improved. Raise {advice}{' for LoRA' if is_lora else ''}."
        )


def _of_kl_penalty(run: ReportedRun) -> Iterator[str]:
    """The penalty's gradient on a token is kl_coef times its distance from the reference, about sqrt(2 KL)."""
    kls = [abs(value) for _, value in series(run.metrics, "kl") if value]
    coef, advantage = _setting(run, "algorithm.kl_coef", 0), 1.0
    if run.settings.get("algorithm.advantage_scale") == run.settings.get("algorithm.whiten_advantages") == "none":
        advantage = max((value for _, value in series(run.metrics, "reward_std")), default=0) or 1.0
    if len(kls) < 2 or (kl := median(kls[len(kls) // 2 :])) > _NEAR_KL:
        return
    kl, bound = (kl, _CRUSHING_PULL) if is_learning(run) else (max(kl, _LEAST_KL), _STRONG_PULL)
    if (pull := coef * math.sqrt(2 * kl) / advantage) > bound:
        yield (
            f"The KL penalty is too strong: at a KL of {kl:.2g}, it pulls each token back to the reference {pull:.2g} "
            f"times as hard as a typical advantage pushes it. Lower algorithm.kl_coef ({coef:g}); 0 to 0.04 is usual."
        )


def _progress(run: ReportedRun) -> list[float]:
    """How much better the run got by each of its measures, in standard errors."""
    rewards = series(run.metrics, "reward")
    falling = series(run.metrics, "teacher_kl") or ([] if rewards else series(run.metrics, "loss"))
    changes = [_trend(rewards)]
    if changes[0] <= _CLEAR:  # a rising reward may well lead away from the teacher
        changes.append(-_trend(falling))
        if falling and min(value for _, value in falling[len(falling) // 2 :]) > 2 * falling[0][1] > 0:
            changes.append(-math.inf)  # it leapt, and may since have sunk a little
    for results in map(_comparable, run.evaluations.values()):
        if losses := [value for _, value in series(results, "loss") if value > 0]:
            ratio = losses[0] / losses[-1]
            changes.append(_CLEAR * math.log(ratio, _CLEAR_LOSS_FALL if ratio > 1 else _CLEAR_LOSS_RISE))
        if shares := _shares(results, "pass@1"):
            changes.append(_change_of_share(shares[0][1], shares[-1][1], results[-1]))
    return changes


def _trend(points: Points) -> float:
    """The slope of a line through them, in standard errors. With few points, the scatter is less certain."""
    if len(points) <= _MIN_STEPS or not (scale := max(abs(value) for _, value in points)):
        return 0.0
    steps, values = [step for step, _ in points], [value / scale for _, value in points]
    slope, intercept = linear_regression(steps, values)
    scatter = sum((value - intercept - slope * step) ** 2 for step, value in zip(steps, values, strict=True))
    middle = fmean(steps)
    error = math.sqrt(scatter / (len(points) - 2) / sum((step - middle) ** 2 for step in steps))
    return slope / (error + 1e-12) / (1 + 3 / (len(points) - 2))


def _ends(points: Points) -> tuple[float, float]:
    """The means of the first quarter and of the last."""
    values, count = [value for _, value in points], max(len(points) // 4, 1)
    return fmean(values[:count]), fmean(values[-count:])


def _comparable(results: list[Record]) -> list[Record]:
    """A later stage may have changed the set, or how it is sampled."""
    return [result for result in results if result.get("conditions") == results[-1].get("conditions")]


def _shares(results: list[Record], key: str) -> Points:
    points = series(results, key)
    return points if all(0 <= value <= 1 for _, value in points) else []


def _clear_fall(results: list[Record], key: str) -> tuple[tuple[int, float], tuple[int, float]] | None:
    """The best evaluation and the last, if the last is worse. The best of many is high by luck, and needs more."""
    if len(shares := _shares(results, key)) < 2:
        return None
    best, last = max(shares, key=lambda point: point[1]), shares[-1]
    is_clear = -_change_of_share(best[1], last[1], results[-1]) > _CLEAR + math.log(len(shares) - 1) / 3
    return (best, last) if is_clear else None


def _change_of_share(before: float, after: float, result: Record) -> float:
    """In standard errors. A prompt's samples are far from independent, so several count as two at most."""
    prompts = number(result.get("judged_prompts", result.get("prompts"))) or 1
    count, mean = max(prompts * min(number(result.get("samples")) or 1, 2), 1), (before + after) / 2
    return (after - before) / (math.sqrt(2 * mean * (1 - mean) / count) or 1)


def _setting(run: ReportedRun, key: str, default: float) -> float:
    try:
        return float(run.settings[key]) or default
    except (KeyError, ValueError):
        return default
