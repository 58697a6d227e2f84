"""Search for the cheapest settings with which a run fits its GPUs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from megatron_grpo.check.memory_plan import GIB, Hardware, MemoryPlan
from megatron_grpo.check.overrides import Changes, as_overrides, with_changes
from megatron_grpo.config import Config
from megatron_grpo.config.sections.lora import ALL_LINEAR
from megatron_grpo.config.sections.training import USUAL_BUDGET
from megatron_grpo.errors import InputError
from megatron_grpo.models import ModelSource
from megatron_grpo.models.lora.opening import open_adapter
from megatron_grpo.models.lora.projections import select
from megatron_grpo.models.planning.fit import expert_sizes, tensor_sizes
from megatron_grpo.models.planning.memory import LEAST_BUDGET, with_budget
from megatron_grpo.models.quantization import with_quantization
from megatron_grpo.parallel.placement import has_server_gpus

_MAX_TENSOR = 8  # TP belongs inside a node
_DOUBLINGS = 8  # of the ranks
_LISTED = 4
_LORA_RANK = 16
_SMALL_TILE = 4096


class _Variant(NamedTuple):
    """What is trained, and how the rest is held."""

    plan: MemoryPlan
    changes: Changes
    caveat: str = ""  # how its update differs


class _Saving(NamedTuple):
    """A way to save memory that leaves the update as it is."""

    effort: int
    changes: Changes
    least_budget: int  # that must fit. With `auto`, nearly anything fits in micro-batches that leave the card idle


class _Fit(NamedTuple):
    cost: tuple[float, ...]
    plan: MemoryPlan
    changes: Changes


@dataclass(frozen=True)
class Search:
    plan: MemoryPlan
    source: ModelSource | None  # without it, nothing is quantized
    written: Config  # the config that the overrides are for
    given: Changes  # what the plan has changed in that already

    def lines(self) -> list[str]:
        plan, ranks, servers = self.plan, self.plan.target.layout.world_size, self._fitting_servers()
        if servers is None:
            return [
                f"No server of up to {_MAX_TENSOR} such GPUs holds the model. Start larger ones, and set vllm.urls."
            ]
        if plan.sync and not plan.sync.fits:
            return ["Lower vllm.memory_share or parallel.pipeline, or use vLLM 0.34 or later without quantization."]
        variants, lines = [each for each in self._variants() if _engine_fits(each.plan)], list[str]()
        for size in (ranks << doubling for doubling in range(_DOUBLINGS + 1)):
            for variant in variants:
                if (lines and variant.caveat) or not (fits := _fits(variant, size, servers)):
                    continue
                if not variant.caveat:
                    return lines + self._same_update(fits, size)
                heading = f"On {size} rank(s), the cheapest that fits changes the update: {variant.caveat}."
                lines = [heading, f"  {_sizes(fits[0].plan)}:  {self._overrides(fits[0])}"]
        advice = "Lower the longest episode, or use larger GPUs."
        if plan.config.engine == "torch":
            advice = (
                f"The embedded engine alone needs {plan.least_for_the_engine.gib:.1f} GiB on one GPU, for all the "
                "weights, a prefill and an episode's cache. With rollout.engine=vllm, several GPUs can share those."
            )
        return [*lines, f"No layout fits{' with the same update' if lines else ''}. {advice}"]

    def _same_update(self, fits: list[_Fit], size: int) -> list[str]:
        ranks = self.plan.target.layout.world_size
        heading = "These settings fit, and leave the update as it is"
        if size > ranks:
            heading = f"Nothing fits on {ranks} rank(s) with the same update. On {size}, these settings do"
        rows = (f"  {_sizes(fit.plan)}  {fit.plan.target.layout}:  {self._overrides(fit)}" for fit in fits)
        return [f"{heading}. Paste one in place of --world-size; the cheapest is first:", *rows]

    def _overrides(self, fit: _Fit) -> str:
        is_alone = fit.plan.target.layout.world_size == 1 and self.written.parallel.data is None
        changes = {key: value for key, value in fit.changes.items() if not (is_alone and key == "parallel.data")}
        return as_overrides(self.written, self.given | changes) or "as configured"

    def _fitting_servers(self) -> Changes | None:
        """The changes with which vLLM's servers fit, or None if none does, however wide."""
        for tensor in (self.plan.config.vllm.tensor, 2, 4, _MAX_TENSOR):
            changed = _changed(self.plan, {"vllm.tensor": tensor}, self.plan.target.layout.world_size)
            if changed and (not changed.server or changed.server.fits):
                return {"vllm.tensor": tensor}
        return None

    def _variants(self) -> Iterator[_Variant]:
        """Yield them from the one that changes the update least. `stored` holds the same values in less memory."""
        config, model = self.plan.config, self.plan.model
        adapters: list[tuple[Changes, str]] = [({}, "")]
        new: Changes = {} if config.lora.is_on else {"lora.rank": _LORA_RANK}
        if config.model.vision == "frozen":
            adapters += [(new, "it trains a LoRA adapter, which wants a higher optimizer.lr")] * bool(new)
            if model.experts and not config.lora.path and config.lora.targets == ALL_LINEAR:
                names = dict.fromkeys(key.rpartition(".")[2] for key in select(model, ALL_LINEAR) if "attn." in key)
                adapters.append((new | {"lora.targets": list(names)}, "it trains a LoRA adapter on attention alone"))
        exact = [config.model.quantize, *["stored"] * (config.model.quantize == "none")]
        options = [(adapter, setting, "") for adapter, setting in product(adapters, exact)]
        options += [
            (each, "nf4", "the frozen weights are rounded to 4 bits") for each in adapters if "nf4" not in exact
        ]
        for (changes, caveat), setting, rounding in options:
            changes = changes | {"model.quantize": setting}
            with suppress(ValueError, InputError):  # such as `stored` for a plain checkpoint, or either without LoRA
                yield _Variant(self._with_model(changes), changes, ", and ".join(filter(None, (caveat, rounding))))

    def _with_model(self, changes: Changes) -> MemoryPlan:
        plan = self.plan
        config, model, adapter = with_changes(plan.config, changes), plan.model, plan.adapter
        if config.model.quantize != plan.config.model.quantize:
            if not self.source:
                raise InputError("the model's folder is not known")
            model = with_quantization(self.source, config.model.quantize).architecture
        if config.lora != plan.config.lora:
            adapter = open_adapter(config.lora, None, model, config.seed)
        return replace(plan, config=config, model=model, adapter=adapter)


def _fits(variant: _Variant, ranks: int, servers: Changes) -> list[_Fit]:
    """Return the cheapest settings that fit at each layout, with the least communication and recomputation first."""
    plan, fits = variant.plan, list[_Fit]()
    if not plan.least_on(ranks).fits:
        return []
    savings, on_any_host = list(_savings(plan.config)), replace(plan, target=replace(plan.target, is_here=False))
    for replica, layout in sorted(_layouts(plan, ranks), key=lambda pair: pair[0]):
        if len(fits) == _LISTED and replica > fits[-1].cost[0]:
            break
        common = layout | servers | _nodes(plan, ranks)
        if not _fitting(on_any_host, common, savings[-1], ranks):
            continue
        for saving in savings:
            if changed := _fitting(plan, common, saving, ranks):
                sizes = changed.target.layout
                cost = (replica * (1 + saving.effort / 2), sizes.context, sizes.pipeline, sizes.expert)
                fits.append(_Fit(cost, changed, variant.changes | common | saving.changes))
                fits = sorted(fits, key=lambda fit: fit.cost)[:_LISTED]
                break
    return fits


def _engine_fits(plan: MemoryPlan) -> bool:
    """Whether a GPU could hold the embedded engine, which no layout splits."""
    return plan.config.engine != "torch" or plan.least_for_the_engine.fits


def _layouts(plan: MemoryPlan, ranks: int) -> Iterator[tuple[int, Changes]]:
    """Yield each with the ranks of its DP replica."""
    model = plan.model
    sparse = next((each for each in (model, *plan.frozen.values()) if each.experts), model)
    tensors = [size for size in tensor_sizes(model) if size <= _MAX_TENSOR]
    pipelines = [size for size in range(1, len(model.layers) + 1) if ranks % size == 0]
    for tensor, pipeline, context, expert in product(tensors, pipelines, (1, 2, 4, 8), expert_sizes(sparse)):
        data, left_over = divmod(ranks, tensor * pipeline * context)
        if left_over or ranks // pipeline % expert:
            continue
        sizes = {"tensor": tensor, "pipeline": pipeline, "context": context, "data": data, "expert": expert}
        # Whole experts make the widest GEMMs, and no rank gathers its peers' rows for them.
        expert_tensor = 1 if sparse.experts and tensor > 1 else None
        rest = {"expert_tensor": expert_tensor, "sequence": tensor > 1, "virtual_pipeline": 1}
        yield ranks // data, {f"parallel.{key}": value for key, value in (sizes | rest).items()}


def _savings(config: Config) -> Iterator[_Saving]:
    """Yield them from the cheapest on. The last saves most."""
    train, optimizer = config.train, config.optimizer
    levels: list[Changes] = [{"train.recompute": name} for name in ("none", "selective", "full", "offload")]
    if train.tile_size(on_gpu=True) > _SMALL_TILE:
        levels.append(levels[-1] | {"train.tile_tokens": _SMALL_TILE})
    budgets = [train.micro_batch_tokens, *["auto"] * (train.token_budget > USUAL_BUDGET)]
    offloads = sorted({optimizer.offload, optimizer.name == "adamw"})
    steps = [level | {"optimizer.offload": offload} for offload, level in product(offloads, levels)]
    for (effort, step), budget in product(enumerate(steps), budgets):
        least = USUAL_BUDGET if budget == "auto" else train.token_budget
        yield _Saving(effort, step | {"train.micro_batch_tokens": budget}, least)
    for effort, step in enumerate(steps if train.token_budget > LEAST_BUDGET else (), len(steps)):
        if step["train.recompute"] == "offload":
            yield _Saving(effort, step | {"train.micro_batch_tokens": "auto"}, LEAST_BUDGET)


def _nodes(plan: MemoryPlan, ranks: int) -> Changes:
    """What a job must ask SLURM for, to have this many ranks."""
    if not plan.target.is_job or ranks == plan.target.layout.world_size:
        return {}
    slurm = plan.config.slurm
    nodes, vllm_nodes = -(-ranks // slurm.gpus_per_node), slurm.vllm_nodes or int(has_server_gpus(plan.config))
    return {"slurm.nodes": nodes + vllm_nodes, "slurm.vllm_nodes": vllm_nodes, "slurm.ranks_per_node": ranks // nodes}


def _fitting(plan: MemoryPlan, changes: Changes, saving: _Saving, ranks: int) -> MemoryPlan | None:
    changed, least = _changed(plan, changes | saving.changes, ranks), saving.least_budget
    if not changed:
        return None
    if not replace(changed, config=with_budget(changed.config, least)).trainer.fits:  # this spares a search
        return None
    return changed if all(need.fits for need in changed.needs) and changed.fitted.train.token_budget >= least else None


def _changed(plan: MemoryPlan, changes: Changes, ranks: int) -> MemoryPlan | None:
    """The plan that `check` would make with these overrides, or None if it would refuse them."""
    try:
        config = with_changes(plan.config, changes)
        target = Hardware.find(config, ranks, plan.target.gpu_gib)
        is_here = plan.target.is_here and ranks == plan.target.layout.world_size
        return replace(plan, config=config, target=replace(target, is_here=is_here))
    except ValueError:
        return None


def _sizes(plan: MemoryPlan) -> str:
    host = f"{plan.host_bytes / GIB:.0f} GiB on the host, " if plan.host_bytes >= GIB else ""
    return f"{host}{plan.trainer.gib:.1f} GiB"
