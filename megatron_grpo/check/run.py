"""Check a config as `train` would open it, with its folder and this machine, and print what was found."""

import heapq
import textwrap
from dataclasses import replace

import torch

from megatron_grpo.agents.conversation.demonstrator import Demonstrator
from megatron_grpo.check.agent import try_agent
from megatron_grpo.check.description import describe_batch, describe_data, describe_models
from megatron_grpo.check.episodes import plan_episodes
from megatron_grpo.check.images import describe_images, placeholders, try_images
from megatron_grpo.check.layout import describe_layout
from megatron_grpo.check.memory_plan import Hardware, MemoryPlan
from megatron_grpo.check.rewards import try_rewards
from megatron_grpo.check.suggestions import Search
from megatron_grpo.checkpoint.manifest import readable_checkpoints
from megatron_grpo.config import Config
from megatron_grpo.config.sections.training import RolloutConfig
from megatron_grpo.data import Data
from megatron_grpo.errors import InputError
from megatron_grpo.kernels.choice import choose_kernels
from megatron_grpo.models import ModelSource
from megatron_grpo.models.source import resolve_dtype
from megatron_grpo.outputs.folder import RunFolder
from megatron_grpo.parallel.device import require_usable_gpus
from megatron_grpo.parallel.layout import Layout
from megatron_grpo.records import Prompt
from megatron_grpo.rollout.replay import replayed_sizes
from megatron_grpo.rollout.task import Task
from megatron_grpo.session.inputs import Inputs, rehearse_inputs
from megatron_grpo.session.resume.start import Start
from megatron_grpo.session.scorable import require_scorable

_MEASURED_PROMPTS = 2000  # of each set, those with the most characters


def check(config: Config, world_size: int | None, gpu_gib: float | None) -> None:
    target = Hardware.find(config, world_size, gpu_gib)
    warnings: list[str] = []
    with rehearse_inputs(config) as inputs:
        config = inputs.config
        if task := inputs.task:
            longest = _longest_prompt(task)
            _show("Data", *describe_data(task.data, longest, "row" if task.demonstrator else "prompt"))
            if task.data.has_images:
                _show("Images", *try_images(task), *describe_images(task.codec, task.data.train[0]))
            if task.demonstrator:
                _show_demonstration(task.data.train[0], task.demonstrator)
                longest = max(longest - config.episode_tokens, 1)  # the plan adds a completion
            if config.engine:
                warnings, first = _try_sampling(config, task)
                longest = max(longest, first)  # an agent may add to it
            _show("Each step", *describe_batch(config, task.data, inputs.stage_began))
        else:
            prompt, tokens = replayed_sizes(inputs.recorded, config)
            longest = max(prompt, tokens - config.episode_tokens)
            _show("Rollouts", f"The records in {config.rollout.replay_path} are valid. They set each step's size.")
        frozen = {role: each.architecture for role, each in inputs.frozen.items()}
        plan = MemoryPlan(config, inputs.source.architecture, target, longest, inputs.source.adapter, frozen)
        _show("Model", *describe_models(plan))
        _show("Layout", *describe_layout(plan, Search(plan, inputs.source, config, {})))
        if warnings:
            _show("Warnings", *warnings)
        check_run_folder(config, inputs, target.layout)
    if gpu_gib is None:  # with it, the plan is for another machine
        check_this_machine(config, target)
    print(verdict(plan, inputs.source, len(warnings)))


def check_episodes(config: Config, tokens: int, world_size: int | None, gpu_gib: float | None) -> None:
    search, notes = plan_episodes(config, tokens, Hardware.find(config, world_size, gpu_gib))
    _show("Model", *describe_models(search.plan))
    _show("Episodes", *notes)
    _show("Layout", *describe_layout(search.plan, search))
    _require_fit(search.plan)
    outcome = "Give --gpu-gib to compare this with a GPU" if search.plan.trainer.room_gib is None else "This fits"
    print(f"{outcome}. Only memory was checked; without --episode-tokens, the data and the rewards are too.")


def _show(title: str, *lines: str) -> None:
    print(title, textwrap.indent("\n".join(lines), "  "), "", sep="\n", flush=True)


def _try_sampling(config: Config, task: Task) -> tuple[list[str], int]:
    """Returns warnings, and the tokens of the longest prompt that was tried."""
    if task.demonstrator:  # only its evaluations sample
        task = replace(task, data=Data(next(iter(task.data.eval.values())), task.data.eval))
    warnings, environments, longest = _show_first_episodes(task, config.rollout)
    if config.rewards:
        lines, more = try_rewards(config, task, environments)
        _show("Rewards, tried on that prompt", *lines)
        warnings += more
    return warnings, longest


def _show_demonstration(prompt: Prompt, demonstrator: Demonstrator) -> None:
    rows = demonstrator.rows(prompt)
    text = rows[-1].text or ""
    for start, end in reversed(rows[-1].sampled_spans or ()):
        text = f"{text[:start]}⟦{text[start:end]}⟧{text[end:]}"
    cut = f", the last of the {len(rows)} that the chat template's rewriting makes" if len(rows) > 1 else ""
    title = f"First row ({prompt.origin}{cut}), with the replies that are trained on in ⟦ ⟧"
    _show(title, _printable(f"{rows[-1].prompt_text}{text}"))


def _show_first_episodes(task: Task, rollout: RolloutConfig) -> tuple[list[str], dict[str | None, bytes | None], int]:
    """Show the first prompt, and the first of each other source that has an agent.

    Returns warnings, a snapshot of each source's environment, and the tokens of the longest of those prompts.
    """
    warnings, environments, longest = [], {}, 0
    sets = (*task.data.eval.values(), task.data.train)
    firsts = {name: rows[span.start] for rows in sets for name, span in rows.spans.items() if name in task.agents}
    for name, prompt in ({task.data.train[0].source: task.data.train[0]} | firsts).items():
        text, tokens = task.codec.render(prompt), len(task.codec.encode(prompt))
        trial = try_agent(task.agents[name], prompt, rollout) if name in task.agents else None
        if trial:
            row, environments[name] = trial.attempt.rows[0], trial.attempt.environment
            text, tokens = row.prompt_text or "", len(row.prompt_ids)
        _show_prompt(prompt, text, tokens)
        if trial:
            _show("Agent, tried on that prompt", *trial.lines)
            warnings += trial.warnings
        longest = max(longest, tokens)
    return warnings, environments, longest


def _show_prompt(prompt: Prompt, text: str, tokens: int) -> None:
    _show(f"First prompt ({prompt.origin}, {tokens:,} tokens)", _printable(text))


def _printable(text: str) -> str:
    text = text if len(text) <= 3000 else f"{text[:1500]}\n[{len(text) - 3000:,} characters]\n{text[-1500:]}"
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text).rstrip("\n")


def _longest_prompt(task: Task) -> int:
    """Its tokens, with any demonstration. The bound that `train` finds for a large set is too loose for a plan."""

    def tokens(prompt: Prompt) -> int:
        if task.demonstrator and prompt.demonstration:
            return len(task.demonstrator.longest_row(prompt))
        return len(task.codec.encode(prompt))

    def characters(prompt: Prompt) -> int:
        return len(str(prompt.content)) + len(str(prompt.demonstration)) + 4 * sum(placeholders(task.codec, prompt))

    sets = (task.data.train, *task.data.eval.values())
    return max(tokens(row) for prompts in sets for row in heapq.nlargest(_MEASURED_PROMPTS, prompts, key=characters))


def check_run_folder(config: Config, inputs: Inputs, layout: Layout) -> None:
    """Refuse a run that `train` would not begin or continue. Nothing is written."""
    if inputs.task:
        require_scorable(config, inputs.task)
    folder = RunFolder(config.output_dir)
    start = Start(config, folder, inputs)
    if not start.is_finished():
        start.check(next(readable_checkpoints(folder.checkpoints), None), str(layout))


def check_this_machine(config: Config, target: Hardware) -> None:
    require_usable_gpus()
    if not target.is_here:
        return
    device, ranks = torch.device("cuda" if target.on_gpu else "cpu"), target.layout.world_size
    gpus = torch.cuda.device_count() if target.on_gpu else 0
    if 0 < gpus < ranks:
        raise InputError(f"{ranks} ranks need a GPU each, but this machine has {gpus}; --world-size plans for others")
    choose_kernels(config.train.kernels, device.type, resolve_dtype(config.model.dtype, device))
    if config.engine == "vllm" and not config.vllm.urls:
        from megatron_grpo.engines.vllm.launch.command import assign_gpus, find_executable

        find_executable(config.vllm)
        assign_gpus(config.vllm, gpus, ranks)


def _require_fit(plan: MemoryPlan) -> None:
    for need in plan.needs:
        if not need.fits:
            raise InputError(
                f"this does not fit. {need.holder} needs {need.gib:.1f} GiB, and {need.room} is {need.room_gib:.1f} GiB"
                + ("; --gpu-gib plans for other hardware" if plan.target.is_here else "")
            )


def verdict(plan: MemoryPlan, source: ModelSource, warnings: int) -> str:
    """The last line of `check`, which names what could not be checked."""
    _require_fit(plan)
    provisos = []
    if plan.trainer.room_gib is None:
        provisos.append("its hardware has the memory planned above (--gpu-gib compares)")
    if software := _unseen_software(plan):
        provisos.append(f"its machines can run {' and '.join(software)}")
    if plan.config.teacher.urls and plan.config.rollout.engine != "replay":
        provisos.append("the servers at teacher.urls have the student's vocabulary and context")
    if not source.has_weights:
        provisos.append(f"the weights, which are not in {source.home} yet, match their config")
    if warnings:
        provisos.append(f"the {warnings} warning(s) above are as you meant")
    return "The config is ready to train" + (f", provided that {', and that '.join(provisos)}." if provisos else ".")


def _unseen_software(plan: MemoryPlan) -> list[str]:
    config = plan.config
    needed = {
        f"vllm.executable={config.vllm.executable}": plan.starts_servers,
        f"train.kernels={config.train.kernels}": config.train.kernels not in ("auto", "torch"),
    }
    return [name for name, is_needed in needed.items() if is_needed and not plan.target.is_here]
