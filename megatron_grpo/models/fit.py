"""Whether a model fits a parallel layout, and how its layers are dealt to pipeline stages."""

import math
from collections.abc import Iterable

from megatron_grpo.config.training import ParallelConfig
from megatron_grpo.errors import InputError
from megatron_grpo.models.architecture import Architecture


def tensor_sizes(model: Architecture) -> list[int]:
    """The experts are apart: they have a TP size of their own."""
    qkv_rows = (model.heads + 2 * model.kv_heads) * model.head_dim
    return [
        size
        for size in _divisors(model.heads)
        if (model.experts or model.mlp_width % size == 0)
        and qkv_rows % size == 0
        and (model.kv_heads % size == 0 or size % model.kv_heads == 0)
    ]


def expert_sizes(model: Architecture) -> list[int]:
    return _divisors(model.experts.count) if model.experts else [1]


def check_fit(model: Architecture, parallel: ParallelConfig) -> None:
    if parallel.tensor not in tensor_sizes(model):
        mlp = "" if model.experts else f" and an MLP width of {model.mlp_width}"
        raise InputError(
            f"parallel.tensor={parallel.tensor} does not fit a model with {model.heads} heads, {model.kv_heads} "
            f"KV heads{mlp}; sizes that work: {_listed(tensor_sizes(model))}"
        )
    if parallel.pipeline * parallel.virtual_pipeline > model.layers:
        chunks = f" × virtual_pipeline={parallel.virtual_pipeline}" if parallel.virtual_pipeline > 1 else ""
        raise InputError(
            f"parallel.pipeline={parallel.pipeline}{chunks} gives more stages than the model's {model.layers} "
            f"layers; sizes that work: 1 to {model.layers}"
        )
    if parallel.expert not in expert_sizes(model):
        raise InputError(
            f"parallel.expert={parallel.expert} does not fit a model with "
            f"{model.experts.count if model.experts else 'no'} experts; sizes that work: {_listed(expert_sizes(model))}"
        )
    if not model.experts and parallel.expert_tensor_size != parallel.tensor:
        raise InputError("parallel.expert_tensor is set, but the model has no experts")
    if model.experts and model.experts.width % parallel.expert_tensor_size:
        raise InputError(
            f"experts of width {model.experts.width} do not split over {parallel.expert_tensor_size} TP ranks; values "
            f"of parallel.expert_tensor that work: {_listed(_divisors(math.gcd(model.experts.width, parallel.tensor)))}"
        )
    if model.experts and parallel.tensor > 1 and not parallel.sequence:
        raise InputError("a model with experts needs parallel.sequence=true when parallel.tensor is above 1")


def layers_per_stage(layers: int, stages: int) -> list[int]:
    """Spare layers go to the middle stages first, and never to the last, which also runs the head."""
    counts = [layers // stages] * stages
    for stage in [*range(1, stages - 1), 0][: layers % stages]:
        counts[stage] += 1
    return counts


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _listed(sizes: Iterable[int]) -> str:
    return ", ".join(map(str, sizes))
