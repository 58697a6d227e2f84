"""`megatron-grpo check CONFIG`: everything that can go wrong before step 1, without loading weights."""

import argparse
import heapq
import io
import os
import sys
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from megatron_grpo.chat.codec import Codec
from megatron_grpo.cli.arguments import add_config_arguments
from megatron_grpo.config import Config, load_config
from megatron_grpo.data import Data
from megatron_grpo.errors import InputError
from megatron_grpo.models import Architecture
from megatron_grpo.records import Prompt

if TYPE_CHECKING:
    from megatron_grpo.check.memory_plan import Plan
    from megatron_grpo.rollout.task import Task

_MEASURED_PROMPTS = 2000  # of each set, those with the most characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--world-size", type=int, metavar="RANKS", help="plan for this many ranks, or GPUs with vLLM's")
    parser.add_argument("--gpu-gib", type=float, metavar="GIB", help="compare the memory plan with GPUs of this size")


def run(options: argparse.Namespace) -> None:
    for flag, value in (("--world-size", options.world_size), ("--gpu-gib", options.gpu_gib)):
        if value is not None and not value > 0:
            raise InputError(f"{flag} must be above 0, not {value}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a prompt may not fit the terminal's encoding
    config = load_config(options.config, options.overrides)
    _check_output_dir(config)

    # These bring torch with them, so a mistake above is reported without that wait.
    from megatron_grpo.check.layout import describe_layout
    from megatron_grpo.check.memory_plan import Plan, Target
    from megatron_grpo.check.readiness import check_run_folder, check_this_machine, verdict
    from megatron_grpo.check.rewards import try_rewards
    from megatron_grpo.rollout.replay import replayed_sizes
    from megatron_grpo.session.inputs import rehearse_inputs

    target = Target.find(config, options.world_size, options.gpu_gib)
    warnings: list[str] = []
    with rehearse_inputs(config) as inputs:
        config = inputs.config
        if task := inputs.task:
            longest = _longest_prompt(task.data, task.codec)
            _show("Data", *_describe_data(task.data, longest))
            warnings, environment, first = _show_first_episode(task)
            longest = max(longest, first)  # an agent may add to it
            if config.rewards:
                lines, more = try_rewards(config, task, environment)
                _show("Rewards, tried on that prompt", *lines)
                warnings += more
            _show("Each step", *_describe_batch(config, task.data, inputs.stage_began))
        else:
            prompt, tokens = replayed_sizes(inputs.recorded, config)
            longest = max(prompt, tokens - config.episode_tokens)
            _show("Rollouts", f"The records in {config.rollout.replay_path} are valid. They set each step's size.")
        frozen = {role: each.architecture for role, each in inputs.frozen.items()}
        plan = Plan(config, inputs.source.architecture, target, longest, inputs.source.adapter, frozen)
        _show("Model", *_describe_models(plan))
        _show("Layout", *describe_layout(plan))
        if warnings:
            _show("Warnings", *warnings)
        check_run_folder(config, inputs, target.layout)
    if options.gpu_gib is None:  # with it, the plan is for another machine
        check_this_machine(config, target)
    print(verdict(plan, inputs.source, len(warnings)))


def _show(title: str, *lines: str) -> None:
    print(title, textwrap.indent("\n".join(lines), "  "), "", sep="\n", flush=True)


def _show_first_episode(task: "Task") -> tuple[list[str], bytes | None, int]:
    """Returns warnings, a snapshot of the agent's environment, and the prompt's tokens."""
    from megatron_grpo.check.agent import try_agent

    prompt = task.data.train[0]
    if not task.agent:
        _show_prompt(prompt, task.codec.render(prompt), tokens := len(task.codec.encode(prompt)))
        return [], None, tokens
    trial = try_agent(task.agent, prompt)
    row = trial.attempt.rows[0]
    _show_prompt(prompt, row.prompt_text or "", len(row.prompt_ids))
    _show("Agent, tried on that prompt", *trial.lines)
    return trial.warnings, trial.attempt.environment, len(row.prompt_ids)


def _show_prompt(prompt: Prompt, text: str, tokens: int) -> None:
    text = text if len(text) <= 3000 else f"{text[:1500]}\n[{len(text) - 3000:,} characters]\n{text[-1500:]}"
    text = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text).rstrip("\n")
    _show(f"First prompt ({prompt.origin}, {tokens:,} tokens)", text)


def _check_output_dir(config: Config) -> None:
    existing = next(path for path in (config.output_dir, *config.output_dir.parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"output_dir: {existing} is not a folder that can be written to")


def _longest_prompt(data: Data, codec: Codec) -> int:
    """In tokens. The bound that `train` finds for a large set is too loose to plan memory with."""
    sets = (data.train, *data.eval.values())
    longest = (heapq.nlargest(_MEASURED_PROMPTS, prompts, key=lambda row: len(str(row.content))) for prompts in sets)
    return max(len(codec.encode(prompt)) for prompts in longest for prompt in prompts)


def _describe_models(plan: "Plan") -> Iterator[str]:
    yield _describe_model(plan.model, "frozen" if plan.adapter else "trained")
    if plan.adapter:
        yield f"LoRA: {plan.adapter}."
    for role, model in plan.frozen.items():
        yield f"{'KL reference' if role == 'reference' else role.capitalize()}: {_describe_model(model, 'frozen')}"


def _describe_model(model: Architecture, kind: str) -> str:
    experts = f", {len(model.expert_layers)} of them with {model.experts.count} experts" if model.experts else ""
    return f"{model.parameter_count:,} {kind} parameters in {_count(len(model.layers), 'layer')}{experts}."


def _describe_data(data: Data, longest: int) -> Iterator[str]:
    columns = ", ".join(dict.fromkeys(name.lower() for name in data.train[0].columns)) or "none"
    yield f"{_count(len(data.train), 'training prompt')}. Columns for reward functions: {columns}."
    for name, prompts in data.eval.items():
        yield f"{_count(len(prompts), 'prompt')} in the evaluation set {name}."
    if not data.eval:
        yield "No evaluation set: data.eval or data.eval_split adds one."
    yield f"The longest prompt has {longest:,} tokens."


def _describe_batch(config: Config, data: Data, earlier_steps: int) -> Iterator[str]:
    rollout, algorithm, steps = config.rollout, config.algorithm, max(0, config.train.steps - earlier_steps)
    prompts, updates = rollout.prompts_per_step, algorithm.updates_per_step * algorithm.epochs
    yield (
        f"Draws {_count(prompts, 'prompt')} and samples {_count(rollout.group_size, 'completion')} for each: "
        f"{prompts * rollout.group_size:,} completions of up to {_count(config.episode_tokens, 'token')}."
    )
    if rollout.max_refills:
        yield f"Replaces groups whose rewards are all equal, in up to {_count(rollout.max_refills, 'more round')}."
    groups = prompts // algorithm.updates_per_step
    yield (
        f"Makes {_count(updates, 'optimizer update')}, on {_count(groups, 'group')} "
        f"({groups * rollout.group_size:,} completions){' each' if updates > 1 else ''}; "
        f"a completion is trained on {'once' if algorithm.epochs == 1 else f'{algorithm.epochs} times'}."
    )
    budget = config.train.micro_batch_tokens
    size = "that fit the device" if budget == "auto" else f"of {budget:,} tokens"
    yield f"Packs them into micro-batches {size}, which changes no update."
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
