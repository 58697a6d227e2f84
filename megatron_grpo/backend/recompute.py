"""Run a layer so that it keeps for backward only what `train.recompute` allows."""

from typing import Any

import torch
from megatron.core import tensor_parallel

from megatron_grpo.backend.forest import Forest
from megatron_grpo.backend.site import RankSite
from megatron_grpo.models.layers.site import ResidualStream


def run_layer(module: Any, stream: ResidualStream, forest: Forest) -> ResidualStream:
    """`module` is the layer's `LayerModule`, which cannot be imported here."""
    layer = module.layer
    if forest.recompute != "full" or not torch.is_grad_enabled():
        return layer.forward(stream, RankSite(module, forest, forest.handed))
    taken, given = layer.taken(module.index), layer.given

    def run(hidden: torch.Tensor, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        handed = dict(zip(taken, tensors, strict=True))
        total = layer.forward(ResidualStream(hidden), RankSite(module, forest, handed)).total()
        return total, *(handed[key] for key in given)

    total, *tensors = tensor_parallel.checkpoint(run, False, stream.total(), *(forest.handed[key] for key in taken))
    forest.handed.update(zip(given, tensors, strict=True))
    return ResidualStream(total)
