"""The part of `check` about the layout: what each rank holds, whether that fits, and what else would."""

from collections.abc import Iterator
from dataclasses import asdict

from megatron_grpo.check.memory_plan import GIB, MemoryPlan
from megatron_grpo.check.suggestions import Search


def describe_layout(plan: MemoryPlan, search: Search | None = None) -> Iterator[str]:
    target = plan.target
    yield f"{target.layout.world_size} rank(s): {target.layout}" + (", as slurm: places them" if target.is_job else "")
    if target.server_gpus:
        yield f"{target.server_gpus} more GPU(s) run vLLM."
    device = "GPU" if target.on_gpu else "CPU"
    sizes = f"prompts of {plan.prompt_tokens:,} tokens and micro-batches of {plan.fitted.train.token_budget:,}"
    yield f"Estimated GiB on each rank, on {device}, with {sizes}:"
    stages = [asdict(stage) | {"total": stage.total} for stage in plan.stages]
    hidden = {"host", *["others"] * ("teacher" not in plan.frozen)}
    columns = {column: "teacher" if column == "others" else column for column in stages[0] if column not in hidden}
    widths = {column: max(len(title), 6) + 2 for column, title in columns.items()}
    yield "  stage" + "".join(f"{title:>{widths[column]}}" for column, title in columns.items())
    for index, stage in enumerate(stages):
        yield f"  {index:>5}" + "".join(f"{stage[column] / GIB:>{widths[column]}.2f}" for column in columns)
    for need in plan.needs:
        verdict = f" This {'fits' if need.fits else 'does not fit'} in {need.room_gib or 0:.1f} GiB, {need.room}."
        yield f"{need.holder} needs {need.gib:.1f} GiB." + (verdict if need.room_gib else "")
    if target.on_gpu and plan.host_bytes and not plan.host:
        yield f"A rank also pins up to {plan.host_bytes / GIB:.1f} GiB of its host's memory, for what it offloads."
    if plan.config.engine == "vllm" and target.on_gpu and plan.reloads_directly and plan.layerwise_bytes:
        yield (
            "That is for servers with VLLM_RELOAD_MODE=direct, which needs vLLM 0.34. On others a sync takes "
            f"{plan.layerwise_bytes / GIB:.1f} GiB more of each GPU."
        )
    if target.on_gpu and target.gpu_gib:
        yield from (search or Search(plan, None, plan.config, {})).lines()
