"""Whether a model fits a parallel layout, and how its layers are assigned to pipeline stages."""

import math
from collections.abc import Iterable, Mapping
from itertools import islice

from megatron_grpo.config.sections.training import ParallelConfig
from megatron_grpo.errors import InputError
from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.layers.block import Block
from megatron_grpo.models.layers.site import HandedKey
from megatron_grpo.models.weights import Role

_MOST_CONTEXT = 128  # that an error message lists


def tensor_sizes(model: Architecture) -> list[int]:
    """Return the TP sizes that fit the model. Experts do not count here: they have a TP size of their own."""
    return [size for size in _divisors(_most_parts(model, experts=False)) if _blocks_fit(model, size, 1)]


def expert_sizes(model: Architecture) -> list[int]:
    return _divisors(model.experts.count) if model.experts else [1]


def check_fit(model: Architecture, parallel: ParallelConfig, frozen: Mapping[str, Architecture] = {}) -> None:
    """Refuse a layout that does not fit. `frozen` has the other models that share it, by their roles."""
    _check_one(model, without_idle_experts(parallel, model) if any(f.experts for f in frozen.values()) else parallel)
    for role, each in frozen.items():
        try:
            _check_one(each, without_idle_experts(parallel, each))
        except InputError as error:
            raise InputError(f"the {role} shares the policy's layout, but {error}") from None


def _check_one(model: Architecture, parallel: ParallelConfig) -> None:
    if parallel.tensor not in tensor_sizes(model):
        raise InputError(
            f"parallel.tensor={parallel.tensor} does not fit a model with {_in_words(_blocks(model))}; "
            f"sizes that work: {_listed(tensor_sizes(model))}"
        )
    if misfits := [block for block in _blocks(model) if not block.fits(parallel.tensor, parallel.context)]:
        sizes = (size for size in range(1, _MOST_CONTEXT + 1) if _blocks_fit(model, parallel.tensor, size))
        raise InputError(
            f"parallel.context={parallel.context} with parallel.tensor={parallel.tensor} does not fit a model with "
            f"{_in_words(misfits)}; sizes that work: {_listed(sizes)}"
        )
    if parallel.pipeline * parallel.virtual_pipeline > (layers := len(model.layers)):
        chunks = f" × virtual_pipeline={parallel.virtual_pipeline}" if parallel.virtual_pipeline > 1 else ""
        raise InputError(
            f"parallel.pipeline={parallel.pipeline}{chunks} gives more stages than the model's {layers} "
            f"layers; sizes that work: 1 to {layers}"
        )
    _check_stages(model, parallel)
    if parallel.expert not in expert_sizes(model):
        raise InputError(
            f"parallel.expert={parallel.expert} does not fit a model with "
            f"{model.experts.count if model.experts else 'no'} experts; sizes that work: {_listed(expert_sizes(model))}"
        )
    if not model.experts and parallel.expert_tensor_size != parallel.tensor:
        raise InputError("parallel.expert_tensor is set, but the model has no experts")
    if (
        model.experts
        and (parts := math.gcd(model.experts.width, _most_parts(model, experts=True))) % parallel.expert_tensor_size
        != 0
    ):
        raise InputError(
            f"experts of width {model.experts.width} do not split over {parallel.expert_tensor_size} TP ranks; values "
            f"of parallel.expert_tensor that work: {_listed(_divisors(math.gcd(parts, parallel.tensor)))}"
        )
    if model.experts and parallel.tensor > 1 and not parallel.sequence:
        raise InputError("a model with experts needs parallel.sequence=true when parallel.tensor is above 1")


def _check_stages(model: Architecture, parallel: ParallelConfig) -> None:
    """Only the residual stream goes from one pipeline stage to the next."""
    layers = enumerate(model.layers)
    for stage, count in enumerate(layers_per_stage(len(model.layers), parallel.pipeline * parallel.virtual_pipeline)):
        given: set[HandedKey] = set()
        for index, layer in islice(layers, count):
            if missing := [key for key in layer.taken(index) if key not in given]:
                what = "per-layer embedding" if isinstance(missing[0], int) else "keys and values"
                raise InputError(
                    f"parallel.pipeline={parallel.pipeline} does not fit this model: layer {index}, on stage {stage}, "
                    f"takes its {what} from an earlier stage. Use parallel.tensor or parallel.context instead"
                )
            given.update(layer.given)


def without_idle_experts(parallel: ParallelConfig, model: Architecture) -> ParallelConfig:
    """Drop the experts' sizes for a model that has none, as they may be meant for another model of the run."""
    return parallel if model.experts else parallel.model_copy(update={"expert": 1, "expert_tensor": None})


def layers_per_stage(layers: int, stages: int) -> list[int]:
    """Count each stage's layers. Spare ones go to the middle first, and never to the last, which runs the head."""
    counts = [layers // stages] * stages
    for stage in [*range(1, stages - 1), 0][: layers % stages]:
        counts[stage] += 1
    return counts


def _blocks(model: Architecture) -> list[Block]:
    return [layer.blocks[name] for name in model.layers[0].blocks for layer in model.kinds]


def _blocks_fit(model: Architecture, tensor: int, context: int) -> bool:
    return all(block.fits(tensor, context) for block in _blocks(model))


def _most_parts(model: Architecture, experts: bool) -> int:
    weights = (weight for layer in model.kinds for weight in layer.table.values())
    return math.gcd(*(weight.most_parts for weight in weights if (weight.role is Role.EXPERT) == experts))


def _in_words(blocks: Iterable[Block]) -> str:
    *others, last = dict.fromkeys(size for block in blocks for size in block.sizes())
    return f"{', '.join(others)} and {last}" if others else last


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _listed(sizes: Iterable[int]) -> str:
    return ", ".join(map(str, sizes))
