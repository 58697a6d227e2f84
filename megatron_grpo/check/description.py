"""The part of `check` that says what the run would train, on what, and in what steps."""

from collections.abc import Iterator

from megatron_grpo.check.memory_plan import MemoryPlan
from megatron_grpo.config import Config
from megatron_grpo.data import Data
from megatron_grpo.models import Architecture


def describe_models(plan: MemoryPlan) -> Iterator[str]:
    yield _describe_model(plan.model, "frozen" if plan.adapter else "trained")
    if quantization := plan.model.quantization:
        yield f"The base is held in {quantization.format.name}."
    if plan.adapter:
        yield f"LoRA: {plan.adapter}."
    for role, model in plan.frozen.items():
        yield f"{'KL reference' if role == 'reference' else role.capitalize()}: {_describe_model(model, 'frozen')}"


def _describe_model(model: Architecture, kind: str) -> str:
    experts = f", {len(model.expert_layers)} of them with {model.experts.count} experts" if model.experts else ""
    return f"{model.parameter_count:,} {kind} parameters in {_count(len(model.layers), 'layer')}{experts}."


def describe_data(data: Data, longest: int, noun: str) -> Iterator[str]:
    columns = ", ".join(dict.fromkeys(name.lower() for name in data.train[0].columns)) or "none"
    yield f"{_count(len(data.train), 'training prompt')}. Columns for reward functions: {columns}."
    for name, prompts in data.eval.items():
        yield f"{_count(len(prompts), 'prompt')} in the evaluation set {name}."
    if not data.eval:
        yield "No evaluation set: data.eval or data.eval_split adds one."
    yield f"The longest {noun} has {longest:,} tokens."


def describe_batch(config: Config, data: Data, earlier_steps: int) -> Iterator[str]:
    rollout, algorithm, steps = config.rollout, config.algorithm, max(0, config.train.steps - earlier_steps)
    prompts, updates = rollout.prompts_per_step, algorithm.updates_per_step * algorithm.epochs
    size = 1 if config.is_supervised else rollout.group_size
    if config.is_supervised:
        yield f"Draws {_count(prompts, 'row')}, and samples nothing."
    else:
        yield (
            f"Draws {_count(prompts, 'prompt')} and samples {_count(size, 'completion')} for each: "
            f"{prompts * size:,} completions of up to {_count(config.episode_tokens, 'token')}."
        )
    if rollout.max_refills:
        yield f"Replaces groups whose rewards are all equal, in up to {_count(rollout.max_refills, 'more round')}."
    groups = prompts // algorithm.updates_per_step
    yield (
        f"Makes {_count(updates, 'optimizer update')}, on {_count(groups, 'group')} "
        f"({groups * size:,} completions){' each' if updates > 1 else ''}; "
        f"a completion is trained on {'once' if algorithm.epochs == 1 else f'{algorithm.epochs} times'}."
    )
    budget = config.train.micro_batch_tokens
    limit = "that fit the device" if budget == "auto" else f"of {budget:,} tokens"
    yield f"Packs them into micro-batches {limit}, which changes no update."
    passes = steps * prompts / len(data.train)
    yield (
        f"In {_count(steps, 'step')} that is {_count(steps * updates, 'update')} and "
        f"{'at least ' if rollout.max_refills else ''}{passes:,.2f} passes over the training prompts."
    )
    for name, weight in data.weights.items():
        share, rows = weight / sum(data.weights.values()), len(data.train.spans[name])
        passes = steps * prompts * share / rows
        yield f"{name} gets {share:.1%} of the draws: {passes:,.2f} passes over its {_count(rows, 'prompt')}."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
