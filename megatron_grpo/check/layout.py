"""The part of `check` about the layout: what each rank holds, whether that fits, and what else would."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import product
from typing import Any

from megatron_grpo.check.memory_plan import GIB, Hardware, MemoryPlan
from megatron_grpo.config import Config
from megatron_grpo.models.planning.fit import expert_sizes, tensor_sizes
from megatron_grpo.parallel.placement import has_server_gpus

_MAX_TENSOR = 8  # TP belongs inside a node
_SUGGESTIONS = 4

Changes = dict[str, Any]  # by dotted key


def describe_layout(plan: MemoryPlan) -> Iterator[str]:
    target = plan.target
    yield f"{target.layout.world_size} rank(s): {target.layout}" + (", as slurm: places them" if target.is_job else "")
    if target.server_gpus:
        yield f"{target.server_gpus} more GPU(s) run vLLM."
    device = "GPU" if target.on_gpu else "CPU"
    sizes = f"prompts of {plan.prompt_tokens:,} tokens and micro-batches of {plan.fitted.train.token_budget:,}"
    yield f"Estimated GiB on each rank, on {device}, with {sizes}:"
    stages = [asdict(stage) | {"total": stage.total} for stage in plan.stages]
    columns = [column for column in stages[0] if column != "others" or "teacher" in plan.frozen]
    yield "  stage" + "".join(f"{'teacher' if column == 'others' else column:>12}" for column in columns)
    for index, stage in enumerate(stages):
        yield f"  {index:>5}" + "".join(f"{stage[column] / GIB:>12.2f}" for column in columns)
    for need in plan.needs:
        verdict = f" This {'fits' if need.fits else 'does not fit'} in {need.room_gib or 0:.1f} GiB, {need.room}."
        yield f"{need.holder} needs {need.gib:.1f} GiB." + (verdict if need.room_gib else "")
    if plan.config.engine == "vllm" and target.on_gpu and plan.reloads_directly and plan.layerwise_bytes:
        yield (
            "That is for servers with VLLM_RELOAD_MODE=direct, which needs vLLM 0.34. On others a sync takes "
            f"{plan.layerwise_bytes / GIB:.1f} GiB more of each GPU."
        )
    if target.on_gpu and target.gpu_gib:
        yield from _suggest(plan)


def _suggest(plan: MemoryPlan) -> list[str]:
    ranks, servers = plan.target.layout.world_size, _fitting_servers(plan)
    if servers is None:
        return [f"No server of up to {_MAX_TENSOR} such GPUs holds the model. Start larger ones, and set vllm.urls."]
    if plan.sync and not plan.sync.fits:
        return ["Lower vllm.memory_share or parallel.pipeline, or use vLLM 0.34 or later without quantization."]
    for size in (ranks << doubling for doubling in range(9)):
        if fitting := [text for _, text in sorted(_fitting_layouts(plan, size, servers))]:
            opening = "Layouts" if size == ranks else f"Nothing fits on {ranks} rank(s). On {size}, layouts"
            heading = f"{opening} that fit, least communication and recomputation first, in place of --world-size:"
            return [heading, *fitting[:_SUGGESTIONS]]
    return ["No layout fits. Lower train.micro_batch_tokens or the longest prompt, or use vLLM on GPUs of its own."]


def _fitting_servers(plan: MemoryPlan) -> Changes | None:
    """The changes with which vLLM's servers fit, or None if none does, however wide."""
    for tensor in (plan.config.vllm.tensor, 2, 4, _MAX_TENSOR):
        changed = _changed(plan, {"vllm.tensor": tensor}, plan.target.layout.world_size)
        if changed and (not changed.server or changed.server.fits):
            return {"vllm.tensor": tensor}
    return None


def _fitting_layouts(plan: MemoryPlan, ranks: int, servers: Changes) -> Iterator[tuple[tuple, str]]:
    model = plan.model
    sparse = next((each for each in (model, *plan.frozen.values()) if each.experts), model)
    tensors = [size for size in tensor_sizes(model) if size <= _MAX_TENSOR]
    pipelines = [size for size in range(1, len(model.layers) + 1) if ranks % size == 0]
    for tensor, pipeline, context, expert in product(tensors, pipelines, (1, 2, 4, 8), expert_sizes(sparse)):
        data, left_over = divmod(ranks, tensor * pipeline * context)
        if left_over:
            continue
        sizes = {"tensor": tensor, "pipeline": pipeline, "context": context, "data": data, "expert": expert}
        # Whole experts make the widest GEMMs, and no rank gathers its peers' rows for them.
        expert_tensor = 1 if sparse.experts and tensor > 1 else None
        rest = {"expert_tensor": expert_tensor, "sequence": tensor > 1, "virtual_pipeline": 1}
        changes = {f"parallel.{key}": value for key, value in (sizes | rest).items()} | servers | _nodes(plan, ranks)
        for effort, recompute in enumerate(("none", "selective", "full")):
            changes["train.recompute"] = recompute
            if not (changed := _changed(plan, changes, ranks)):
                break
            # With `auto`, nearly anything fits in micro-batches that leave the card idle.
            if (
                all(need.fits for need in changed.needs)
                and changed.fitted.train.token_budget >= plan.config.train.token_budget
            ):
                order = (tensor * pipeline * context * (1 + effort / 2), context, pipeline, expert)
                yield order, f"  {changed.trainer.gib:6.1f} GiB  {changed.target.layout}:  {_overrides(plan, changes)}"
                break


def _nodes(plan: MemoryPlan, ranks: int) -> Changes:
    """What a job must ask SLURM for, to have this many ranks."""
    if not plan.target.is_job or ranks == plan.target.layout.world_size:
        return {}
    slurm = plan.config.slurm
    nodes, vllm_nodes = -(-ranks // slurm.gpus_per_node), slurm.vllm_nodes or int(has_server_gpus(plan.config))
    return {"slurm.nodes": nodes + vllm_nodes, "slurm.vllm_nodes": vllm_nodes, "slurm.ranks_per_node": ranks // nodes}


def _changed(plan: MemoryPlan, changes: Changes, ranks: int) -> MemoryPlan | None:
    """The plan that `check` would make with these overrides, or None if it would refuse them."""
    values = plan.config.model_dump()
    for key, value in changes.items():
        section, name = key.split(".")
        values[section][name] = value
    try:
        config = Config.model_validate(values)
        return replace(plan, config=config, target=Hardware.find(config, ranks, plan.target.gpu_gib))
    except ValueError:
        return None


def _overrides(plan: MemoryPlan, changes: Changes) -> str:
    now = plan.config.model_dump()
    differing = {key: value for key, value in changes.items() if now[key.split(".")[0]][key.split(".")[1]] != value}
    return " ".join(f"{key}={json.dumps(value).strip(chr(34))}" for key, value in differing.items()) or "as configured"
