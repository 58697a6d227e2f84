"""The part of `check` about the layout: whether it fits, what each rank holds, and what else would fit."""

import json
from collections.abc import Iterator
from dataclasses import astuple, fields
from itertools import product

import torch

from megatron_grpo.config import Config
from megatron_grpo.errors import InputError
from megatron_grpo.models import Architecture
from megatron_grpo.models.fit import check_fit, expert_sizes, tensor_sizes
from megatron_grpo.models.memory import ASSUMED_PROMPT_TOKENS, StageMemory, estimate_memory
from megatron_grpo.parallel.layout import Layout

_GIB = 2**30
_USABLE_SHARE = 0.85  # the rest is for the CUDA context, NCCL, temporaries and fragmentation
_MAX_TENSOR = 8  # TP belongs inside a node
_SUGGESTIONS = 4


def describe_layout(config: Config, architecture: Architecture, world_size: int | None, gpu_gib: float | None) -> str:
    check_fit(architecture, config.parallel)
    layout = Layout.resolve(config.parallel, world_size)
    on_gpu = gpu_gib is not None or torch.cuda.is_available()
    stages = estimate_memory(architecture, config, layout, on_gpu)
    prompt = config.data.max_prompt_tokens or ASSUMED_PROMPT_TOKENS
    columns = [field.name for field in fields(StageMemory)] + ["total"]
    lines = [
        f"{layout.world_size} rank(s): {layout}",
        f"Estimated GiB on each rank, on {'GPU' if on_gpu else 'CPU'}, with prompts of {prompt} tokens:",
        "  stage" + "".join(f"{column:>12}" for column in columns),
        *(
            f"  {index:>5}" + "".join(f"{size / _GIB:>12.2f}" for size in (*astuple(stage), stage.total))
            for index, stage in enumerate(stages)
        ),
    ]
    if gpu_gib is not None:
        usable = gpu_gib * _USABLE_SHARE
        verdict = "fits" if max(stage.total for stage in stages) / _GIB <= usable else "does not fit"
        lines.append(f"This {verdict} in {usable:.1f} GiB, the {_USABLE_SHARE:.0%} of a GPU that we plan with.")
        lines += _suggest(config, architecture, layout.world_size, usable)
    return "\n".join(lines)


def _suggest(config: Config, model: Architecture, world_size: int, usable_gib: float) -> list[str]:
    for size in (world_size << doubling for doubling in range(9)):
        if fitting := [text for _, text in sorted(_fitting_layouts(config, model, size, usable_gib))]:
            opening = "Layouts" if size == world_size else f"Nothing fits on {world_size} rank(s). On {size}, layouts"
            return [f"{opening} that fit, least communication and recomputation first:", *fitting[:_SUGGESTIONS]]
    return ["No layout fits. Lower train.micro_batch_tokens, or use rollout.engine=vllm."]


def _fitting_layouts(
    config: Config, model: Architecture, world_size: int, usable_gib: float
) -> Iterator[tuple[tuple, str]]:
    tensors = [size for size in tensor_sizes(model) if size <= _MAX_TENSOR]
    pipelines = [size for size in range(1, model.layers + 1) if world_size % size == 0]
    for tensor, pipeline, context, expert in product(tensors, pipelines, (1, 2, 4, 8), expert_sizes(model)):
        sizes = {"tensor": tensor, "pipeline": pipeline, "context": context, "expert": expert, "sequence": tensor > 1}
        # Whole experts make the widest GEMMs, and no rank gathers its peers' rows for them.
        expert_tensor = 1 if model.experts and tensor > 1 else None
        parallel = config.parallel.model_copy(
            update=sizes | {"data": None, "virtual_pipeline": 1, "expert_tensor": expert_tensor}
        )
        try:
            layout = Layout.resolve(parallel, world_size)
        except InputError:
            continue
        for effort, recompute in enumerate(("none", "selective", "full")):
            train = config.train.model_copy(update={"recompute": recompute})
            stages = estimate_memory(
                model, config.model_copy(update={"parallel": parallel, "train": train}), layout, True
            )
            if (peak := max(stage.total for stage in stages) / _GIB) <= usable_gib:
                changes = [
                    f"parallel.{key}={json.dumps(value)}"
                    for key, value in parallel
                    if value != getattr(config.parallel, key) and key != "data"
                ]
                changes += [f"train.recompute={recompute}"] * (recompute != config.train.recompute)
                order = (parallel.replica_size * (1 + effort / 2), context, pipeline, expert)
                yield order, f"  {peak:6.1f} GiB  {layout}:  {' '.join(changes) or 'as configured'}"
                break
