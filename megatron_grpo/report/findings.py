"""The usual reasons why a run does not learn, read off its metrics."""

from collections.abc import Iterator
from statistics import fmean

from megatron_grpo.outputs.logs import Record
from megatron_grpo.report.causes import causes, is_learning
from megatron_grpo.report.runs import ReportedRun, number, series

_RECENT_STEPS = 10


def findings(run: ReportedRun) -> Iterator[str]:
    yield from causes(run)
    # Of a short run, the later half: it may well have got over how it began.
    count = min(_RECENT_STEPS, (len(run.metrics) + 1) // 2)
    if count:
        # A short run that learns may have just solved its task, or be about to stop running into the length limit.
        if count == _RECENT_STEPS or not is_learning(run):
            yield from _of_wasted_samples(run.metrics[-count:], run.settings)
        yield from _of_stale_samples(run.metrics[-count:], run.settings)
        yield from _of_entropy(run.metrics)
        yield from _of_failures(run.metrics)
    for name, results in run.evaluations.items():
        if lost := [(count, step) for step, count in series(results, "unscored") if count > 0]:
            most, step = max(lost)
            yield (
                f"Samples of {name} got no score in {len(lost)} of {len(results)} evaluations, most in step {step}: "
                f"{most:.0f}. They count as failed."
            )


def _of_wasted_samples(recent: list[Record], settings: dict[str, str]) -> Iterator[str]:
    """Findings from the recent steps alone, so that no earlier step can raise a warning or hide one."""
    is_taught = series(recent, "teacher_kl") and settings.get("teacher.coef") not in ("0", "0.0")
    if (share := _mean(recent, "zero_advantage_groups")) > 0.7 and not is_taught:
        yield (
            f"In {_span(recent)}, {share:.0%} of groups had equal rewards, and such groups teach nothing. The prompts "
            "are too hard or too easy for this model, or the reward does not recognise its answers: read the samples."
        )
    if (share := _mean(recent, "truncated")) > 0.3:
        others = ", or ran out of turns or context" if series(recent, "turns") else ""
        yield f"In {_span(recent)}, {share:.0%} of completions were cut off at rollout.max_new_tokens{others}."


def _of_stale_samples(recent: list[Record], settings: dict[str, str]) -> Iterator[str]:
    if (gap := _mean([step for step in recent if not number(step.get("staleness"))], "logprob_gap")) > 0.05:
        yield (
            f"In {_span(recent)}, the engine's and the trainer's log-probs differed by {gap:.2f} a token, so training "
            "is off-policy. See algorithm.importance."
        )
    if (share := _mean(recent, "clip_fraction")) > 0.2 and settings.get("algorithm.objective") != "gspo":
        yield (
            f"In {_span(recent)}, {share:.0%} of tokens were clipped: lower optimizer.lr, or make fewer updates a step."
        )


def _of_entropy(metrics: list[Record]) -> Iterator[str]:
    first, recent = metrics[:_RECENT_STEPS], metrics[-_RECENT_STEPS:]
    before, now = _mean(first, "entropy"), _mean(recent, "entropy")
    if len(metrics) >= 2 * _RECENT_STEPS and series(recent, "entropy") and now < 0.2 * before:
        yield (
            f"Entropy fell from {before:.2f} in {_span(first)} to {now:.2f} in {_span(recent)}: the model explores "
            "little now."
        )


def _of_failures(metrics: list[Record]) -> Iterator[str]:
    def steps_with(key: str) -> list[int]:
        return [step for step, value in series(metrics, key) if value > 0]

    explained = {*steps_with("reward_failures"), *steps_with("engine_failures"), *steps_with("agent_failures")}
    for key, what in (
        ("reward_failures", "A reward function failed, which masks its samples unless its weight is 0,"),
        ("engine_failures", "A server died or hung, which masks the samples that it held,"),
        ("agent_failures", "An agent raised, crashed or hung, which masks its episode,"),
        ("tool_failures", "A tool call was malformed, raised or timed out, which the model is told,"),
        ("unscored", "Some samples got no score, and were masked,"),
        ("skipped_updates", "Updates were skipped, for a non-finite gradient or for want of loss tokens,"),
    ):
        if (steps := steps_with(key)) and not (key == "unscored" and set(steps) <= explained):
            last = f" and last in step {steps[-1]}" if len(steps) > 1 else ""
            yield f"{what} in {len(steps)} of {len(metrics)} steps, first in step {steps[0]}{last}."


def _mean(records: list[Record], key: str) -> float:
    """0 where none of them has it."""
    return fmean([value for _, value in series(records, key)] or [0.0])


def _span(records: list[Record]) -> str:
    first, last = records[0]["step"], records[-1]["step"]
    return f"step {last}" if first == last else f"steps {first} to {last}"
