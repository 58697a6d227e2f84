"""Check a config as `train` would open it, and print what was found."""

import heapq
import textwrap

from megatron_grpo.chat.codec import Codec
from megatron_grpo.check.agent import try_agent
from megatron_grpo.check.description import describe_batch, describe_data, describe_models
from megatron_grpo.check.layout import describe_layout
from megatron_grpo.check.memory_plan import Plan, Target
from megatron_grpo.check.readiness import check_run_folder, check_this_machine, verdict
from megatron_grpo.check.rewards import try_rewards
from megatron_grpo.config import Config
from megatron_grpo.data import Data
from megatron_grpo.records import Prompt
from megatron_grpo.rollout.replay import replayed_sizes
from megatron_grpo.rollout.task import Task
from megatron_grpo.session.inputs import rehearse_inputs

_MEASURED_PROMPTS = 2000  # of each set, those with the most characters


def check(config: Config, world_size: int | None, gpu_gib: float | None) -> None:
    target = Target.find(config, world_size, gpu_gib)
    warnings: list[str] = []
    with rehearse_inputs(config) as inputs:
        config = inputs.config
        if task := inputs.task:
            longest = _longest_prompt(task.data, task.codec)
            _show("Data", *describe_data(task.data, longest))
            warnings, environment, first = _show_first_episode(task)
            longest = max(longest, first)  # an agent may add to it
            if config.rewards:
                lines, more = try_rewards(config, task, environment)
                _show("Rewards, tried on that prompt", *lines)
                warnings += more
            _show("Each step", *describe_batch(config, task.data, inputs.stage_began))
        else:
            prompt, tokens = replayed_sizes(inputs.recorded, config)
            longest = max(prompt, tokens - config.episode_tokens)
            _show("Rollouts", f"The records in {config.rollout.replay_path} are valid. They set each step's size.")
        frozen = {role: each.architecture for role, each in inputs.frozen.items()}
        plan = Plan(config, inputs.source.architecture, target, longest, inputs.source.adapter, frozen)
        _show("Model", *describe_models(plan))
        _show("Layout", *describe_layout(plan))
        if warnings:
            _show("Warnings", *warnings)
        check_run_folder(config, inputs, target.layout)
    if gpu_gib is None:  # with it, the plan is for another machine
        check_this_machine(config, target)
    print(verdict(plan, inputs.source, len(warnings)))


def _show(title: str, *lines: str) -> None:
    print(title, textwrap.indent("\n".join(lines), "  "), "", sep="\n", flush=True)


def _show_first_episode(task: Task) -> tuple[list[str], bytes | None, int]:
    """Returns warnings, a snapshot of the agent's environment, and the prompt's tokens."""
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


def _longest_prompt(data: Data, codec: Codec) -> int:
    """In tokens. The bound that `train` finds for a large set is too loose to plan memory with."""
    sets = (data.train, *data.eval.values())
    longest = (heapq.nlargest(_MEASURED_PROMPTS, prompts, key=lambda row: len(str(row.content))) for prompts in sets)
    return max(len(codec.encode(prompt)) for prompts in longest for prompt in prompts)
