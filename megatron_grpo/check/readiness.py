"""The end of `check`: what `train` would find in its folder and on this machine, and the verdict."""

import torch

from megatron_grpo.check.memory_plan import Plan, Target
from megatron_grpo.checkpoint.manifest import readable_checkpoints
from megatron_grpo.config import Config
from megatron_grpo.errors import InputError
from megatron_grpo.kernels.choice import choose_kernels
from megatron_grpo.models import ModelSource
from megatron_grpo.models.source import resolve_dtype
from megatron_grpo.outputs.folder import RunFolder
from megatron_grpo.parallel.device import require_usable_gpus
from megatron_grpo.parallel.layout import Layout
from megatron_grpo.session.inputs import Inputs
from megatron_grpo.session.resume.start import Start
from megatron_grpo.session.scorable import require_scorable


def check_run_folder(config: Config, inputs: Inputs, layout: Layout) -> None:
    """Refuse a run that `train` would not begin or continue. Nothing is written."""
    if inputs.task:
        require_scorable(config, inputs.task)
    folder = RunFolder(config.output_dir)
    start = Start(config, folder, inputs)
    if not start.is_finished():
        start.check(next(readable_checkpoints(folder.checkpoints), None), str(layout))


def check_this_machine(config: Config, target: Target) -> None:
    require_usable_gpus()
    if not target.is_here:
        return
    device, ranks = torch.device("cuda" if target.on_gpu else "cpu"), target.layout.world_size
    gpus = torch.cuda.device_count() if target.on_gpu else 0
    if 0 < gpus < ranks:
        raise InputError(f"{ranks} ranks need a GPU each, but this machine has {gpus}; --world-size plans for others")
    choose_kernels(config.train.kernels, device.type, resolve_dtype(config.model.dtype, device))
    if config.rollout.engine == "vllm" and not config.vllm.urls:
        from megatron_grpo.engines.vllm.launch.command import assign_gpus, find_executable

        find_executable(config.vllm)
        assign_gpus(config.vllm, gpus, ranks)


def verdict(plan: Plan, source: ModelSource, warnings: int) -> str:
    """The last line of `check`, which names what could not be checked."""
    for need in plan.needs:
        if not need.fits:
            raise InputError(
                f"this does not fit. {need.holder} needs {need.gib:.1f} GiB, and {need.room} is {need.room_gib:.1f} GiB"
                + ("; --gpu-gib plans for other hardware" if plan.target.is_here else "")
            )
    provisos = []
    if plan.trainer.room_gib is None:
        provisos.append("its hardware has the memory planned above (--gpu-gib compares)")
    if software := _unseen_software(plan):
        provisos.append(f"its machines can run {' and '.join(software)}")
    if plan.config.teacher.urls and plan.config.rollout.engine != "replay":
        provisos.append("the servers at teacher.urls have the student's vocabulary and context")
    if not source.has_weights:
        provisos.append(f"the weights, which are not in {source.folder} yet, match their config")
    if warnings:
        provisos.append(f"the {warnings} warning(s) above are as you meant")
    return "The config is ready to train" + (f", provided that {', and that '.join(provisos)}." if provisos else ".")


def _unseen_software(plan: Plan) -> list[str]:
    config = plan.config
    needed = {
        f"vllm.executable={config.vllm.executable}": plan.starts_servers,
        f"train.kernels={config.train.kernels}": config.train.kernels not in ("auto", "torch"),
    }
    return [name for name, is_needed in needed.items() if is_needed and not plan.target.is_here]
