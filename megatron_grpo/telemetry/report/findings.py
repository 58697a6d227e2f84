"""The usual reasons why a run does not learn, read off its metrics."""

from collections.abc import Iterator
from statistics import fmean

from megatron_grpo.telemetry.report.runs import Run, series

_RECENT_STEPS = 10


def findings(run: Run) -> Iterator[str]:
    def recent(key: str) -> float:
        return fmean([value for _, value in series(run.metrics[-_RECENT_STEPS:], key)] or [0.0])

    def steps_with(key: str) -> list[int]:
        return [step for step, value in series(run.metrics, key) if value > 0]

    if (share := recent("zero_advantage_groups")) > 0.7 and not series(run.metrics, "teacher_kl"):
        yield (
            f"In recent steps {share:.0%} of groups had equal rewards, and such groups teach nothing. The prompts are "
            "too hard or too easy for this model, or the reward does not recognise its answers: read the samples."
        )
    if (share := recent("truncated")) > 0.3:
        limits = "rollout.max_new_tokens" + ", or ran out of turns or context" * bool(recent("turns"))
        yield f"In recent steps {share:.0%} of completions were cut off at {limits}."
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
            yield f"{what} in {len(steps)} of {len(run.metrics)} steps, first in step {steps[0]}."
    entropy = [value for _, value in series(run.metrics, "entropy")]
    if len(entropy) >= 2 * _RECENT_STEPS and recent("entropy") < 0.2 * (start := fmean(entropy[:_RECENT_STEPS])):
        yield f"Entropy fell from {start:.2f} to {recent('entropy'):.2f}: the model explores little now."
    if (gap := recent("logprob_gap")) > 0.05 and not recent("staleness"):
        yield (
            f"The engine's and the trainer's log-probs differ by {gap:.2f} a token, so training is off-policy. "
            "See algorithm.importance."
        )
    if (share := recent("clip_fraction")) > 0.2 and run.settings.get("algorithm.objective") != "gspo":
        yield f"In recent steps {share:.0%} of tokens were clipped: lower optimizer.lr, or make fewer updates a step."
